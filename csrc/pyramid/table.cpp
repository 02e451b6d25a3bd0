#include "pyramid/table.h"

#include <algorithm>
#include <cstdlib>

namespace lf {
namespace {

// Varying weights are read a whole vector at a time, and so up to this many past the last.
constexpr Index kWidestVector = 16;

}  // namespace

Table::Table(Index inputs, Index outputs, Index width, const std::int64_t* first, const std::int64_t* length,
             const double* weights)
    : rows_(outputs), weights_(weights, weights + outputs * width), float_weights_(weights_.begin(), weights_.end()) {
  for (Index i = 0, high = 0; i < outputs; ++i) {
    high = std::max<Index>(high, first[i] + length[i]);
    rows_[i] = {first[i], length[i], first[i], high, i * width};
  }
  for (Index i = outputs - 2; i >= 0; --i) rows_[i].low = std::min(rows_[i].low, rows_[i + 1].low);
  axis_.inputs = inputs;
  axis_.outputs = outputs;
  axis_.stored = rows_.data();
  find_stencil();
}

Axis Table::axis(bool in_float64, Index seam, Index period, Index advance, Index repeats) const {
  Axis axis = axis_;
  axis.seam = seam;
  axis.period = period;
  axis.advance = advance;
  axis.repeats = repeats;
  axis.inputs += repeats * advance;
  axis.outputs += repeats * period;
  axis.regular.end += repeats * period;
  axis.weights = in_float64 ? static_cast<const void*>(weights_.data()) : float_weights_.data();
  if (!varying_.empty()) axis.varying = in_float64 ? static_cast<const void*>(varying_.data()) : float_varying_.data();
  return axis;
}

// The longest span around the middle whose outputs read the same pattern of inputs, and if asked with the same weights.
// The patterns must match exactly, because reading one more input would spread a NaN even if its weight were zero.
Span Table::outputs_like_the_middle(bool same_weights) const {
  const Index period = phases();
  const Index middle = (axis_.outputs - period) / 2 / period * period;
  const auto period_is_alike = [&](Index start) {
    for (Index phase = 0; phase < period; ++phase) {
      const TableRow &row = rows_[start + phase], &model = rows_[middle + phase];
      if (row.length != model.length || row.first - origin(start) != model.first - origin(middle)) return false;
      const double* weights = &weights_[row.weights];
      if (same_weights && !std::equal(weights, weights + row.length, &weights_[model.weights])) return false;
    }
    return true;
  };
  Span alike{middle, middle + period};
  while (alike.begin > 0 && period_is_alike(alike.begin - period)) alike.begin -= period;
  while (alike.end + period <= axis_.outputs && period_is_alike(alike.end)) alike.end += period;
  return alike;
}

// Sets the stencil, if the matrix is the identity or if it halves or doubles the length.
void Table::find_stencil() {
  const Index inputs = axis_.inputs, outputs = axis_.outputs;
  const Span constant = outputs_like_the_middle(true);
  if (inputs == outputs) {
    if (constant.size() == outputs && rows_[0].first == 0 && rows_[0].length == 1 && weights_[0] == 1) {
      axis_.stencil = Stencil::identity;
      axis_.regular = constant;
    }
    return;
  }
  if (std::abs(std::max(inputs, outputs) - 2 * std::min(inputs, outputs)) > 1) return;
  for (int phase = 0; phase < phases(); ++phase) {
    const TableRow& row = rows_[constant.begin + phase];
    const Index offset = row.first - origin(constant.begin);
    if (row.length == 0 || row.length > kMostTaps || std::abs(offset) > kMostTaps) return;
    axis_.offset[phase] = offset;
    axis_.taps[phase] = row.length;
  }
  axis_.stencil = phases() == 2 ? Stencil::doubling : Stencil::halving;
  // Weights that differ only near the borders count as constant, and those outputs as irregular.
  const Span same_taps = outputs_like_the_middle(false);
  const bool varies = constant.size() == phases() && same_taps.size() > constant.size();
  axis_.regular = varies ? same_taps : constant;
  if (varies) spell_out_varying_weights();
}

// Lays the weights out tap by tap, so that one load gives a tap's weights for several neighbouring outputs.
void Table::spell_out_varying_weights() {
  axis_.varying_pitch = axis_.outputs / phases() + 1 + kWidestVector;
  varying_.assign((axis_.taps[0] + axis_.taps[1]) * axis_.varying_pitch, 0);
  for (Index i = axis_.regular.begin; i < axis_.regular.end; ++i) {
    const Index first_tap = i % phases() * axis_.taps[0];
    for (Index k = 0; k < rows_[i].length; ++k)
      varying_[(first_tap + k) * axis_.varying_pitch + i / phases()] = weights_[rows_[i].weights + k];
  }
  float_varying_.assign(varying_.begin(), varying_.end());
}

}  // namespace lf
