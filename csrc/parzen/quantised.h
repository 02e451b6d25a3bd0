// Lower bounds of distances from rows that were rounded to bytes: the rounding, and the screen that uses it.
#pragma once

#include "parzen/accumulator.h"
#include "parzen/byte_product.h"

namespace lf::LF_ISA {

// Fills one row of `out`. `centred` is scratch space for one row. A row that is not finite gets a NaN error.
template <class T>
void quantise_row(const Matrix& rows, Index row, const T* centre, float* __restrict centred, const RoundedRows& out) {
  constexpr float kLargestCode = kByteZero - 1;
  constexpr float kLeastScale = 1e-25;  // This keeps the inverse finite for a row that equals the centre.
  constexpr float kLeastNormal = 0x1p-126;
  const Index count = rows.columns;
  std::uint32_t largest_bits = 0;  // Magnitudes are ordered as their bits are, and a NaN's are the highest.
  for (Index start = 0; start < count; start += kStretch<T>) {
    alignas(64) T spare[kStretch<T>];
    const Index n = min(kStretch<T>, count - start);
    const T* values = stretch_of(rows, row, start, n, spare);
    for (Index k = 0; k < n; ++k) {
      const float value = values[k] - centre[start + k];
      centred[start + k] = value;
      largest_bits = max(largest_bits, bit_cast<std::uint32_t>(value) & 0x7fffffff);
    }
  }
  const float scale = max(kLeastScale, bit_cast<float>(largest_bits) / kLargestCode);
  const float inverse = 1 / scale;
  std::uint8_t* __restrict bytes = static_cast<std::uint8_t*>(out.bytes.data) + row * out.bytes.row_stride;
  double squared_error = count * kLeastNormal;  // Any square may underflow.
  for (Index start = 0; start < count; start += kStretch<float>) {
    const Index n = min(kStretch<float>, count - start);
    const float* values = centred + start;
    // Floats near 1.5 * 2^23 are one apart, so adding this rounds a value to an integer. The lowest byte of the sum's
    // bits is then that integer plus kByteZero.
    constexpr float kRounder = 0x1.8p23 + kByteZero;
    alignas(64) float rounded[kStretch<float>];
    squared_error += sum_squares<float>(n, [&](auto lanes, Index k) LF_LAMBDA {
      const auto shifted = load<lanes>(values + k) * inverse + kRounder;
      store<lanes>(rounded + k, shifted);
      return load<lanes>(values + k) - (shifted - kRounder) * scale;
    });
    for (Index k = 0; k < n; ++k) bytes[start + k] = bit_cast<std::uint32_t>(rounded[k]);
  }
  const double norm = static_cast<double>(scale) * scale * centred_squares(bytes, count);
  out.scale[row] = scale;
  out.norm[row] = norm;
  // The second part covers the rounding of the centring, and of the products with the scale.
  out.error[row] = __builtin_sqrt(squared_error) * (1 + kDifferenceError) + kFloatMargin * __builtin_sqrt(norm);
}

template <class T>
class QuantisedScreen {
 public:
  QuantisedScreen(const Scan& scan, QueryAccumulator<T>& queries)
      : scan_(scan), queries_(queries), packed_(scan.x_quantised.bytes, queries.first, queries.count) {}

  void run(Index begin, Index end) {
    ByteMultiplier multiplier(packed_);
    for (Index first = begin; first < end; first += multiplier.kHeight) {
      const Index rows = min(multiplier.kHeight, end - first);
      multiplier.run(scan_.y_quantised.bytes, first, rows, [&](Index panel, const std::uint32_t* tile) {
        for (Index q = panel * P; q < min(panel * P + P, queries_.count); q += L)
          scan_.log_weight ? screen<true>(q, first, rows, tile + q % P) : screen<false>(q, first, rows, tile + q % P);
      });
    }
  }

 private:
  static constexpr int L = kLanes<float>, P = kBytePanel;

  // Screens one vector of queries, from q on, against a tile of dot products with `rows` samples from `first` on.
  template <bool Weighted>
  void screen(Index q, Index first, Index rows, const std::uint32_t* tile) {
    const QuantisedCodes& x = scan_.x_quantised;
    const QuantisedCodes y = scan_.y_quantised;
    const auto of_queries = [&](const float* values) {
      return queries_.template per_lane<float>(q, [&](Index i) { return values[queries_.first + i]; });
    };
    const Vec<float> scale = -2 * of_queries(x.scale);
    const Vec<float> norm = of_queries(x.norm);
    const Vec<float> per_nat = queries_.template per_lane<float>(q, [&](Index i) { return queries_.float_per_nat(i); });
    Vec<float> reach = queries_.template per_lane<float>(q, [&](Index i) { return queries_.float_reach(i); });
    const unsigned real_lanes = (1u << min<Index>(L, queries_.count - q)) - 1;
    for (Index r = 0; r < rows; ++r) {
      const Index j = first + r;
      const auto dots = __builtin_convertvector(bit_cast<Vec<std::int32_t>>(load<L>(tile + r * P)), Vec<float>);
      const Vec<float> lower = norm + y.norm[j] + scale * (y.scale[j] * dots);
      Vec<float> cost = lower;
      if constexpr (Weighted)
        cost =
            static_cast<float>(scan_.sample_precision[j]) * lower - static_cast<float>(scan_.log_weight[j]) * per_nat;
      // A NaN fails the comparison, so it passes the screen.
      const unsigned passing = ~bits_of(cost > reach) & real_lanes;
      if (__builtin_expect(passing != 0, false)) reach = consider(passing, q, j, lower, reach);
    }
  }

  // Hands the accumulator the pairs of sample j and the queries in these lanes, and returns the updated reach.
  __attribute__((noinline)) Vec<float> consider(unsigned lanes, Index q, Index j, Vec<float> lower, Vec<float> reach) {
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      queries_.consider(q + lane, j, lower[lane], lower[lane]);
      reach[lane] = queries_.float_reach(q + lane);
    }
    return reach;
  }

  const Scan& scan_;
  QueryAccumulator<T>& queries_;
  const PackedBytes packed_;
};

}  // namespace lf::LF_ISA
