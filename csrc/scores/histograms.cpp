// The area between two sets' cumulative histograms, which is their Wasserstein distance in one dimension. It takes
// one step for each value, where sorting takes many. lapgan_fast/evaluation/wasserstein.py calls these.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdlib>

#include "address.h"
#include "runtime.h"

namespace lf {
namespace {

// Adds `sign` to counts[row, bin] for each of values [rows, columns], whose bin is value + origins[row], rounded down.
void count_values(const float* values, const float* origins, std::int32_t* counts, Index rows, Index columns,
                  Index bins, int sign, int threads) {
  parallel_for(rows, threads, [&](Index row, int) {
    constexpr Index kPiece = 1024;
    std::int32_t* histogram = counts + row * bins;
    const float origin = origins[row], last = bins - 1;
    for (Index start = 0; start < columns; start += kPiece) {
      // Apart from the counting, the compiler can vectorise this. No value, not even a NaN, leaves the histogram.
      std::int32_t bin[kPiece];
      const float* piece = values + row * columns + start;
      const Index n = std::min(kPiece, columns - start);
      for (Index k = 0; k < n; ++k) bin[k] = std::min(last, std::max(0.0f, piece[k] + origin));
      for (Index k = 0; k < n; ++k) histogram[bin[k]] += sign;
    }
  });
}

// areas[row] gets the sum of the sizes of the row's running totals. The counts are left at zero.
void take_areas(std::int32_t* counts, std::int64_t* areas, Index rows, Index bins, int threads) {
  parallel_for(rows, threads, [&](Index row, int) {
    std::int32_t* histogram = counts + row * bins;
    std::int64_t running = 0, area = 0;
    for (Index bin = 0; bin < bins; ++bin) {
      running += histogram[bin];
      area += std::abs(running);
    }
    std::fill(histogram, histogram + bins, 0);
    areas[row] = area;
  });
}

}  // namespace

void bind_histograms(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> unlocked;
  module.def(
      "count_values",
      [](Address values, Address origins, Address counts, Index rows, Index columns, Index bins, int sign,
         int threads) {
        count_values(Pointer{values}, Pointer{origins}, Pointer{counts}, rows, columns, bins, sign, threads);
      },
      unlocked);
  module.def(
      "take_areas",
      [](Address counts, Address areas, Index rows, Index bins, int threads) {
        take_areas(Pointer{counts}, Pointer{areas}, rows, bins, threads);
      },
      unlocked);
}

}  // namespace lf
