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
//   halve:    output i      = sum over k < taps[0] of weight k * input[2 i + offset[0] + k]
//   twice:    output 2j + p = sum over k < taps[p] of weight k * input[j + offset[p] + k]
enum class Stencil { none, identity, halve, twice };

// Output i is the sum over k < length of weight k * input[first + k].
struct TableRow {
  Index first, length;
  Index low, high;  // No later output reads an input below `low`, and no earlier one an input from `high` on.
  Index weights;    // where they start
};

// The stored rows, with the `period` rows at `seam` repeated `repeats` more times, each `advance` inputs further on.
struct Axis {
  Index inputs, outputs;
  Index seam, period, advance, repeats;
  const TableRow* stored;
  const void* weights;  // in the type of the arithmetic, as are the varying weights

  Stencil stencil;
  Span regular;  // the outputs that follow the stencil; it begins and ends on a whole period
  int offset[2], taps[2];
  // Null if all regular outputs of a phase have the same weights. Otherwise [taps[0] + taps[1], varying_pitch].
  const void* varying;
  Index varying_pitch;

  [[gnu::always_inline]] TableRow row(Index i) const {
    const Index past = (i - seam) >> (period - 1);  // The period is 1 or 2.
    const Index skipped = past < 0 ? 0 : past < repeats ? past : repeats, shift = skipped * advance;
    const TableRow& row = stored[i - skipped * period];
    return {row.first + shift, row.length, row.low + shift, row.high + shift, row.weights};
  }
  [[gnu::always_inline]] Span inputs_of(Span outputs) const {
    const Index low = row(outputs.begin).low, high = row(outputs.end - 1).high;
    return {low, high > low ? high : low + 1};
  }
};

// Owns the stored rows, which all lengths of one parity share.
class Table {
 public:
  // `weights` is [outputs, width].
  Table(Index inputs, Index outputs, Index width, const std::int64_t* first, const std::int64_t* length,
        const double* weights);
  Table(const Table&) = delete;
  Axis axis(bool wide, Index seam, Index period, Index advance, Index repeats) const;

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
  std::vector<float> narrow_weights_, narrow_varying_;
  Axis axis_{};
};

}  // namespace lf
