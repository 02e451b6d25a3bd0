// The banded matrix that a step applies along one axis. See lapgan_fast/pyramid/tables.py.
#pragma once

#include <vector>

#include "runtime.h"

namespace lf {

// The half-open range [begin, end).
struct Span {
  Index begin, end;
  [[gnu::always_inline]] Index size() const { return end - begin; }
};

// The most taps that a stencil has, and the farthest that it reaches.
constexpr int kMostTaps = 32;

// What the outputs away from the borders have in common, if anything.
//   identity: output i      = input i
//   halving:  output i      = sum over k < taps[0] of weight k * input[2 i + offset[0] + k]
//   doubling: output 2j + p = sum over k < taps[p] of weight k * input[j + offset[p] + k]
// p is the output's phase: 0 for an even output and 1 for an odd one. The other stencils have only phase 0.
enum class Stencil { none, identity, halving, doubling };

// Output i is the sum over k < length of weight k * input[first + k].
struct TableRow {
  Index first, length;
  Index low, high;  // No later output reads an input below `low`, and no earlier one an input from `high` on.
  Index weights;    // the position of its first weight in Axis::weights
};

// The stored rows, with the `period` rows at `seam` repeated `repeats` more times, each `advance` inputs further on.
struct Axis {
  Index inputs, outputs;
  Index seam, period, advance, repeats;
  const TableRow* stored;
  const void* weights;  // in the type of the arithmetic, as are the varying weights

  Stencil stencil;
  Span regular;            // the outputs that follow the stencil; it begins and ends on a whole period
  int offset[2], taps[2];  // for each phase
  // Null if all regular outputs of a phase have the same weights. Interpolation with aligned corners is an exception:
  // its weights drift along the axis. They are then here, as [taps[0] + taps[1], varying_pitch].
  const void* varying;
  Index varying_pitch;

  [[gnu::always_inline]] TableRow row(Index i) const {
    const Index past = (i - seam) >> (period - 1);  // This divides by the period, which is 1 or 2.
    const Index skipped = past < 0 ? 0 : past < repeats ? past : repeats;  // periods that are not stored
    const Index shift = skipped * advance;
    const TableRow& row = stored[i - skipped * period];
    return {row.first + shift, row.length, row.low + shift, row.high + shift, row.weights};
  }
  // The inputs that these outputs read. The span is never empty.
  [[gnu::always_inline]] Span inputs_of(Span outputs) const {
    const Index low = row(outputs.begin).low;
    const Index high = row(outputs.end - 1).high;
    return {low, high > low ? high : low + 1};
  }
};

// Owns the stored rows of a matrix. All long axes of even length share one Table, and those of odd length another.
class Table {
 public:
  // `weights` is [outputs, width].
  Table(Index inputs, Index outputs, Index width, const std::int64_t* first, const std::int64_t* length,
        const double* weights);
  Table(const Table&) = delete;
  Axis axis(bool in_float64, Index seam, Index period, Index advance, Index repeats) const;

 private:
  void find_stencil();
  Span outputs_like_the_middle(bool same_weights) const;
  void spell_out_varying_weights();
  int phases() const { return axis_.outputs > axis_.inputs ? 2 : 1; }
  // The input at which a stencil's offsets for this output are zero.
  Index origin(Index output) const {
    return phases() == 2 ? output / 2 : axis_.outputs == axis_.inputs ? output : 2 * output;
  }

  std::vector<TableRow> rows_;
  std::vector<double> weights_, varying_;
  std::vector<float> float_weights_, float_varying_;
  Axis axis_{};
};

}  // namespace lf
