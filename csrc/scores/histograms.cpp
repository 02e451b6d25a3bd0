// Histograms for the sliced Wasserstein distance, called from lapgan_fast/evaluation/wasserstein.py.
//
// In one dimension, the Wasserstein distance between two sets is the area between their cumulative histograms.
// Counting takes one step for each value, where sorting would take many.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdlib>

#include "address.h"
#include "runtime.h"

namespace lf {
namespace {

// Values are binned in blocks of this many, whose bin numbers take 4 KiB and so stay in the first-level cache.
constexpr Index kBlockValues = 1024;

// Counts each row of `values` [rows, columns] in that row of `histograms` [rows, bins]. A value's bin is
// value + origins[row], rounded down. `sign` is added to the bin: +1 for one set and -1 for the other.
void count_values(const float* values, const float* origins, std::int32_t* histograms, Index rows, Index columns,
                  Index bins, int sign, int threads) {
  parallel_for(rows, threads, [&](Index row, int) {
    std::int32_t* histogram = histograms + row * bins;
    const float origin = origins[row];
    const float last_bin = bins - 1;
    for (Index start = 0; start < columns; start += kBlockValues) {
      const float* block = values + row * columns + start;
      const Index count = std::min(kBlockValues, columns - start);
      // The bins are found in a loop of their own, which the compiler can vectorise. The order of the arguments of
      // std::max sends a NaN to bin 0, so no value can write outside the histogram.
      std::int32_t bin[kBlockValues];
      for (Index k = 0; k < count; ++k) bin[k] = std::min(last_bin, std::max(0.0f, block[k] + origin));
      for (Index k = 0; k < count; ++k) histogram[bin[k]] += sign;
    }
  });
}

// Sets areas[row] to the sum of the absolute running totals of that row of `histograms` [rows, bins]. It then clears
// the histograms for their next use.
void take_areas(std::int32_t* histograms, std::int64_t* areas, Index rows, Index bins, int threads) {
  parallel_for(rows, threads, [&](Index row, int) {
    std::int32_t* histogram = histograms + row * bins;
    std::int64_t running_total = 0;
    std::int64_t area = 0;
    for (Index bin = 0; bin < bins; ++bin) {
      running_total += histogram[bin];
      area += std::abs(running_total);
    }
    std::fill(histogram, histogram + bins, 0);
    areas[row] = area;
  });
}

}  // namespace

void bind_histograms(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> release_gil;
  module.def(
      "count_values",
      [](Address values, Address origins, Address histograms, Index rows, Index columns, Index bins, int sign,
         int threads) {
        count_values(Pointer{values}, Pointer{origins}, Pointer{histograms}, rows, columns, bins, sign, threads);
      },
      release_gil);
  module.def(
      "take_areas",
      [](Address histograms, Address areas, Index rows, Index bins, int threads) {
        take_areas(Pointer{histograms}, Pointer{areas}, rows, bins, threads);
      },
      release_gil);
}

}  // namespace lf
