// Whole tiles of distances, [samples][one vector of queries], reduced while they are in the L1 cache.
#pragma once

#include "parzen/accumulator.h"
#include "parzen/byte_product.h"

namespace lf::LF_ISA {

// Replaces each value v <= 0 by 2^v. It splits v into an integer and a fraction in [-1/2, 1/2], takes a Taylor series
// of the fraction, and adds the integer to the result's exponent bits.
// The N vectors advance in step, because one series alone is a chain that leaves the processor waiting.
template <class T, int N>
LF_INLINE void exp2_negative(Vec<T> (&values)[N]) {
  constexpr int L = kLanes<T>;
  constexpr int kDegree = sizeof(T) == 4 ? 6 : 12;
  constexpr int kMantissaBits = sizeof(T) == 4 ? 23 : 52;
  constexpr T kRounder = sizeof(T) == 4 ? 0x1.8p23 : 0x1.8p52;  // Adding it leaves an integer in the lowest bits.
  constexpr T kLeastExponent = -120;  // Lower values are raised to this, which is negligible but still a normal float.
  constexpr double kLn2 = 0.693147180559945309;
  struct Series {
    T terms[kDegree + 1] = {1};
    constexpr Series() {
      double term = 1;
      for (int n = 1; n <= kDegree; ++n) terms[n] = term *= kLn2 / n;
    }
  };
  static constexpr Series series;
  using Unsigned = Vec<std::make_unsigned_t<Bits<T>>, L>;
  Vec<T> shifted[N], fraction[N];
  LF_UNROLL for (int k = 0; k < N; ++k) values[k] = max(values[k], splat<L, T>(kLeastExponent));
  LF_UNROLL for (int k = 0; k < N; ++k) shifted[k] = values[k] + kRounder;
  LF_UNROLL for (int k = 0; k < N; ++k) {
    fraction[k] = values[k] - (shifted[k] - kRounder);
    values[k] = splat<L>(series.terms[kDegree]);
  }
  LF_UNROLL for (int n = kDegree - 1; n >= 0; --n) {
    LF_UNROLL for (int k = 0; k < N; ++k) values[k] = values[k] * fraction[k] + series.terms[n];
  }
  LF_UNROLL for (int k = 0; k < N; ++k) {
    const Unsigned exponent = bit_cast<Unsigned>(shifted[k]) << kMantissaBits;
    values[k] = bit_cast<Vec<T>>(bit_cast<Unsigned>(values[k]) + exponent);
  }
}

// Takes tiles of distances, hands the pairs that it cannot trust to the accumulator, and adds up the others.
template <class T>
class TileReducer {
 public:
  TileReducer(const Scan& scan, QueryAccumulator<T>& queries)
      : scan_(scan), queries_(queries), cancels_(scan.method == Method::dense) {}

  // Sets the samples of the tiles that follow. Their centred squared norms are needed only where distances cancel.
  void begin_samples(Index first, Index rows, const double* norms) {
    first_ = first;
    rows_ = rows;
    largest_norm_ = 0;
    for (Index r = 0; r < rows; ++r) {
      norms_[r] = cancels_ ? norms[r] : 0;
      largest_norm_ = norms_[r] < kFar ? max(norms_[r], largest_norm_) : kFar;
      precision_[r] = scan_.log_weight ? scan_.sample_precision[first + r] : 1;
      log_weight_[r] = scan_.log_weight ? scan_.log_weight[first + r] : 0;
    }
  }

  T sample_norm(Index r) const { return norms_[r]; }

  // Reduces the tile of one vector of queries, from q on. distance(r) gives their squared distances to the r-th sample.
  template <class Distance>
  LF_INLINE void reduce(Index q, Vec<T> query_norms, const Distance& distance) {
    const Vec<T> nearest = least([&](Index r) LF_LAMBDA { return tile_[r] = distance(r); });
    reduce_tile(q, query_norms, nearest);
  }

 private:
  static constexpr int L = kLanes<T>;
  static constexpr T kFar = kInfinity;  // the distance of a pair that has been taken out of the tile
  static constexpr T kUnderflow = sizeof(T) == 4 ? kFloatUnderflow : kDoubleUnderflow;
  static constexpr double kLog2OfE = 1.442695040888963407;

  template <class Value>
  Vec<T> per_query(Index q, const Value& value) const {
    return queries_.template per_lane<T>(q, value);
  }

  // Returns each lane's least value(r) over the rows. Two running minima hide the instruction's latency.
  template <class Value>
  LF_INLINE Vec<T> least(const Value& value) const {
    Vec<T> found[2] = {splat<L>(kFar), splat<L>(kFar)};
    const Index rows = rows_;
    Index r = 0;
    for (; r + 1 < rows; r += 2) {
      found[0] = min(value(r), found[0]);
      found[1] = min(value(r + 1), found[1]);
    }
    if (r < rows) found[0] = min(value(r), found[0]);
    return min(found[0], found[1]);
  }

  void reduce_tile(Index q, Vec<T> query_norms, Vec<T> nearest) {
    const Index lanes = min<Index>(L, queries_.count - q);
    bool removed = false;
    if (scan_.left_out) {
      for (Index lane = 0; lane < lanes; ++lane) {
        const Index r = scan_.left_out[queries_.first + q + lane] - first_;
        if (r < 0 || r >= rows_) continue;
        tile_[r][lane] = kFar;
        removed = true;
      }
    }
    // A sum can trust every distance that does not cancel. Neighbours trust none, because their order must be exact.
    if (cancels_ || scan_.neighbours)
      for (Index s = 0; s < scan_.sigmas; ++s) removed |= take_doubtful(s, q, lanes, query_norms, nearest);
    if (removed) nearest = least([&](Index r) LF_LAMBDA { return tile_[r]; });
    if (scan_.tile) {
      T* out = static_cast<T*>(scan_.tile) + first_ * scan_.x.rows + queries_.first + q;
      for (Index r = 0; r < rows_; ++r) __builtin_memcpy(out + r * scan_.x.rows, tile_ + r, lanes * sizeof(T));
    } else if (scan_.peak) {
      for (Index s = 0; s < scan_.sigmas; ++s) add_terms(s, q, lanes, nearest);
    }
  }

  // Moves to the accumulator the pairs that may matter and whose rounding may be too large, which includes any
  // whose distance is NaN. Returns whether there were any.
  bool take_doubtful(Index s, Index q, Index lanes, Vec<T> query_norms, Vec<T> nearest) {
    const Vec<T> per_nat = 1 / per_query(q, [&](Index i) { return queries_.precision(s, i); });
    const Vec<T> cutoff = per_query(q, [&](Index i) { return queries_.cutoff(s, i) * (1 + kFloatMargin); });
    const Vec<T> reach = -cutoff * per_nat;
    const Vec<T> allowed = scan_.neighbours ? splat<L>(-kFar) : static_cast<T>(scan_.trust.budget) * per_nat;
    const T worst = scan_.trust.worst;
    const T likely = scan_.trust.likely;
    const T relative = scan_.trust.relative;
    const unsigned real_lanes = (1u << lanes) - 1;
    // A pair with both the nearest distance and the largest norms would be more doubtful than any real one. If even
    // that pair is trusted or out of reach, as it usually is, there is no need to look at each.
    const Vec<T> largest_norms = cancels_ ? query_norms + largest_norm_ : nearest;
    auto all_settled = likely * largest_norms - relative * nearest <= allowed;
    if (!scan_.log_weight) all_settled |= nearest - worst * largest_norms - kUnderflow > reach;
    if (largest_norm_ < kFar && !(~bits_of(all_settled) & real_lanes)) return false;
    bool taken = false;
    for (Index r = 0; r < rows_; ++r) {
      const Vec<T> distance = tile_[r];
      const Vec<T> norms = cancels_ ? query_norms + norms_[r] : distance;
      const Vec<T> lower = distance - worst * norms - kUnderflow;
      const auto trusted = precision_[r] * (likely * norms - relative * distance) <= allowed;
      const auto out_of_reach = precision_[r] * lower - log_weight_[r] * per_nat > reach;
      for (unsigned bits = ~bits_of(trusted | out_of_reach) & real_lanes; bits; bits &= bits - 1) {
        const int lane = __builtin_ctz(bits);
        queries_.consider(q + lane, first_ + r, lower[lane], distance[lane]);
        tile_[r][lane] = kFar;
        taken = true;
      }
    }
    return taken;
  }

  // Adds the terms of the pairs that are still in the tile to their queries' sums, at bandwidth s.
  void add_terms(Index s, Index q, Index lanes, Vec<T> nearest) {
    const Vec<T> precision = per_query(q, [&](Index i) { return queries_.precision(s, i); });
    if (!scan_.log_weight) {
      // The nearest distance is subtracted before scaling, so that a large exponent costs no digits.
      const auto distance = [&](Index r) LF_LAMBDA { return tile_[r]; };
      const auto peak = [&](Index lane) { return -queries_.precision(s, q + lane) * nearest[lane]; };
      return add_exponentials(s, q, lanes, distance, nearest, precision, peak);
    }
    const auto cost = [&](Index r) LF_LAMBDA { return precision * (precision_[r] * tile_[r]) - log_weight_[r]; };
    const Vec<T> best = least(cost);
    add_exponentials(s, q, lanes, cost, best, splat<L, T>(1), [&](Index lane) { return -best[lane]; });
  }

  // Adds exp(peak(lane) - scale * (cost(r) - best)) over the rows.
  template <class Cost, class Peak>
  LF_INLINE void add_exponentials(Index s, Index q, Index lanes, const Cost& cost, Vec<T> best, Vec<T> scale,
                                  const Peak& peak) {
    bool matters = false;
    for (Index lane = 0; lane < lanes; ++lane) matters |= peak(lane) >= queries_.cutoff(s, q + lane);
    if (!matters) return;
    const Vec<T> slope = scale * static_cast<T>(-kLog2OfE);
    Vec<T> sum{};
    Index r = 0;
    for (; r + 4 <= rows_; r += 4) {
      Vec<T> shares[4];
      LF_UNROLL for (int k = 0; k < 4; ++k) shares[k] = (cost(r + k) - best) * slope;
      exp2_negative<T>(shares);
      sum += shares[0] + shares[1] + (shares[2] + shares[3]);
    }
    for (; r < rows_; ++r) {
      Vec<T> share[1] = {(cost(r) - best) * slope};
      exp2_negative<T>(share);
      sum += share[0];
    }
    for (Index lane = 0; lane < lanes; ++lane) queries_.add(s, q + lane, peak(lane), sum[lane]);
  }

  const Scan& scan_;
  QueryAccumulator<T>& queries_;
  const bool cancels_;  // Whether a distance is a difference of larger numbers. If not, its error is relative.
  Index first_ = 0, rows_ = 0;
  T largest_norm_, norms_[kTallestTile], precision_[kTallestTile], log_weight_[kTallestTile];
  Vec<T> tile_[kTallestTile];
};

// Scans the samples from `begin` to `end` in tiles of direct differences, or of a centred product.
template <class T, bool Direct>
void scan_float_tiles(const Scan& scan, QueryAccumulator<T>& queries, Index begin, Index end) {
  constexpr int L = kLanes<T>, P = kPanel<T>;
  const T* centre = Direct ? nullptr : static_cast<const T*>(scan.centre);
  Packed<T> packed(queries.count, scan.x.columns);
  for (Index panel = 0; panel < packed.panels; ++panel)
    packed.fill(panel, scan.x, queries.first + panel * P, min<Index>(P, queries.count - panel * P), centre);
  Memory memory;
  T* query_norms = reserve<T>(memory, packed.panels * P);
  const Matrix centre_row{const_cast<T*>(centre), kDType<T>, 1, scan.x.columns, 0, 1};
  for (Index q = 0; q < packed.panels * P; ++q)
    query_norms[q] = !Direct && q < queries.count ? squared_distance<T>(scan.x, queries.first + q, centre_row, 0) : 0;

  TileReducer<T> reducer(scan, queries);
  Multiplier<T> multiplier(packed);
  for (Index first = begin; first < end; first += multiplier.height) {
    const Index rows = min(multiplier.height, end - first);
    multiplier.template run<Direct>(scan.y, first, rows, centre, [&](Index panel, const T* tile) {
      if (panel == 0) reducer.begin_samples(first, rows, multiplier.norms);
      for (Index q = panel * P; q < min(panel * P + P, queries.count); q += L) {
        const Vec<T> norms = load<L>(query_norms + q);
        reducer.reduce(q, norms, [&](Index r) LF_LAMBDA {
          const Vec<T> sum = load<L>(tile + r * P + q % P);
          return Direct ? sum : norms + reducer.sample_norm(r) - 2 * sum;
        });
      }
    });
    // Direct differences are never refined for a sum, so those that overflow or are NaN would pass unseen.
    if constexpr (Direct)
      for (Index r = 0; r < rows; ++r)
        if (!(multiplier.norms[r] < kInfinity)) __atomic_store_n(scan.not_finite, true, __ATOMIC_RELAXED);
  }
}

// Scans the samples from `begin` to `end` in tiles of exact distances between bytes.
template <class T>
void scan_byte_tiles(const Scan& scan, QueryAccumulator<T>& queries, Index begin, Index end) {
  constexpr int L = kLanes<T>, P = kBytePanel;
  const PackedBytes packed(scan.x_bytes, queries.first, queries.count);
  Memory memory;
  std::uint32_t* query_norms = reserve<std::uint32_t>(memory, packed.panels * P);
  for (Index q = 0; q < packed.panels * P; ++q)
    query_norms[q] = q < queries.count ? centred_squares(bytes_of(scan.x_bytes, queries.first + q), scan.x.columns) : 0;

  TileReducer<T> reducer(scan, queries);
  ByteMultiplier multiplier(packed);
  for (Index first = begin; first < end; first += multiplier.kHeight) {
    const Index rows = min(multiplier.kHeight, end - first);
    std::uint32_t sample_norms[ByteMultiplier::kHeight];
    for (Index r = 0; r < rows; ++r) sample_norms[r] = centred_squares(bytes_of(scan.y, first + r), scan.y.columns);
    reducer.begin_samples(first, rows, nullptr);
    multiplier.run(scan.y, first, rows, [&](Index panel, const std::uint32_t* tile) {
      for (Index q = panel * P; q < min(panel * P + P, queries.count); q += L)
        reducer.reduce(q, Vec<T>{}, [&](Index r) LF_LAMBDA {
          const auto distance = load<L>(query_norms + q) + sample_norms[r] - 2 * load<L>(tile + r * P + q % P);
          return __builtin_convertvector(distance, Vec<T>);
        });
    });
  }
}

}  // namespace lf::LF_ISA
