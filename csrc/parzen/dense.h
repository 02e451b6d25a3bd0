// Whole tiles of distances, [samples][queries of one panel], reduced while they are in the first cache.
#pragma once

#include "parzen/ledger.h"

namespace lf::LF_ISA {

// 2^v in place, for v <= 0, as a Taylor series on [-1/2, 1/2]. Very small results become merely negligible.
// The vectors advance in step, because one series alone is a chain that leaves the processor waiting.
template <class T, int N>
LF_INLINE void exp2_negative(Vec<T> (&values)[N]) {
  constexpr int L = kLanes<T>, degree = sizeof(T) == 4 ? 6 : 12, mantissa = sizeof(T) == 4 ? 23 : 52;
  constexpr T rounder = sizeof(T) == 4 ? 0x1.8p23 : 0x1.8p52;
  struct Series {
    T terms[degree + 1] = {1};
    constexpr Series() {
      double term = 1;
      for (int n = 1; n <= degree; ++n) terms[n] = term *= 0.693147180559945309 / n;
    }
  };
  static constexpr Series series;
  using Unsigned = Vec<std::make_unsigned_t<Bits<T>>, L>;
  Vec<T> shifted[N], fraction[N];
  LF_UNROLL for (int k = 0; k < N; ++k) values[k] = max(values[k], splat<L, T>(-120));
  LF_UNROLL for (int k = 0; k < N; ++k) shifted[k] = values[k] + rounder;
  LF_UNROLL for (int k = 0; k < N; ++k) fraction[k] = values[k] - (shifted[k] - rounder),
                                        values[k] = splat<L>(series.terms[degree]);
  LF_UNROLL for (int n = degree - 1; n >= 0; --n) {
    LF_UNROLL for (int k = 0; k < N; ++k) values[k] = values[k] * fraction[k] + series.terms[n];
  }
  LF_UNROLL for (int k = 0; k < N; ++k) values[k] =
      bit_cast<Vec<T>>(bit_cast<Unsigned>(values[k]) + (bit_cast<Unsigned>(shifted[k]) << mantissa));
}

template <class T>
class DenseScan {
 public:
  DenseScan(const Scan& scan, Ledger<T>& ledger)
      : scan_(scan),
        ledger_(ledger),
        centre_(scan.method == Method::dense ? static_cast<const T*>(scan.centre) : nullptr),
        queries_(ledger.count, scan.x.columns),
        query_norms_(reserve<T>(norm_memory_, queries_.panels * P)) {
    for (Index panel = 0; panel < queries_.panels; ++panel)
      queries_.fill(panel, scan.x, ledger.first + panel * P, min<Index>(P, ledger.count - panel * P), centre_);
    const Matrix centre{centre_, kDType<T>, 1, scan.x.columns, 0, 1};
    for (Index q = 0; q < queries_.panels * P; ++q)
      query_norms_[q] = centre_ && q < ledger.count ? squared_distance<T>(scan.x, ledger.first + q, centre, 0) : 0;
  }

  void run(Index begin, Index end) {
    Multiplier<T> multiplier(queries_);
    for (first_ = begin; first_ < end; first_ += rows_) {
      rows_ = min(multiplier.height, end - first_);
      const auto use = [&](Index panel, T* tile) {
        if (panel == 0) note_samples(multiplier.norms);
        for (Index q = panel * P; q < min(panel * P + P, ledger_.count); q += L) use_lanes(q, tile + q % P);
      };
      centre_ ? multiplier.template run<false>(scan_.y, first_, rows_, centre_, use)
              : multiplier.template run<true>(scan_.y, first_, rows_, nullptr, use);
    }
  }

 private:
  static constexpr int L = kLanes<T>, P = kPanel<T>;
  static constexpr T kFar = kInfinity, kUnderflow = sizeof(T) == 4 ? 1e-30 : 1e-300;

  void note_samples(const double* norms) {
    largest_norm_ = 0;
    for (Index r = 0; r < rows_; ++r) {
      norms_[r] = norms[r];
      largest_norm_ = norms_[r] < kFar ? max(norms_[r], largest_norm_) : kFar;
      b_[r] = scan_.b ? scan_.b[first_ + r] : 1;
      c_[r] = scan_.b ? scan_.c[first_ + r] : 0;
      // Direct differences that overflow or are NaN would pass unseen.
      if (!centre_ && !(norms[r] < kInfinity)) __atomic_store_n(scan_.not_finite, true, __ATOMIC_RELAXED);
    }
  }

  template <class F>
  Vec<T> per_query(Index q, const F& f) const {
    T values[L];
    for (Index lane = 0; lane < L; ++lane) values[lane] = f(min(q + lane, ledger_.count - 1));
    return load<L>(values);
  }

  template <class Value>
  LF_INLINE Vec<T> least(const Value& value) const {
    Vec<T> found[2] = {splat<L>(kFar), splat<L>(kFar)};
    Index r = 0;
    for (; r + 1 < rows_; r += 2) found[0] = min(value(r), found[0]), found[1] = min(value(r + 1), found[1]);
    return min(r < rows_ ? min(value(r), found[0]) : found[0], found[1]);
  }

  void use_lanes(Index q, T* tile) {
    const Index lanes = min<Index>(L, ledger_.count - q);
    const Vec<T> query_norms = load<L>(query_norms_ + q);
    const auto stored = [&](Index r) LF_LAMBDA { return load<L>(tile + r * P); };
    const auto from_product = [&](Index r) LF_LAMBDA {
      const Vec<T> distance = query_norms + norms_[r] - 2 * stored(r);
      store<L>(tile + r * P, distance);
      return distance;
    };
    Vec<T> nearest = centre_ ? least(from_product) : least(stored);
    bool removed = false;
    for (Index lane = 0; scan_.skip && lane < lanes; ++lane)
      if (const Index r = scan_.skip[ledger_.first + q + lane] - first_; r >= 0 && r < rows_)
        tile[r * P + lane] = kFar, removed = true;
    for (Index s = 0; (centre_ || scan_.neighbours) && s < scan_.sigmas; ++s)
      removed |= take_doubtful(s, q, lanes, tile, nearest);
    if (removed) nearest = least(stored);
    if (scan_.tile) {
      T* out = static_cast<T*>(scan_.tile) + first_ * scan_.x.rows + ledger_.first + q;
      for (Index r = 0; r < rows_; ++r) convert(tile + r * P, out + r * scan_.x.rows, lanes);
    } else if (scan_.peak) {
      for (Index s = 0; s < scan_.sigmas; ++s) fold(s, q, lanes, tile, nearest);
    }
  }

  // Moves to the ledger the pairs that may matter and whose rounding may be too large. A NaN is both.
  bool take_doubtful(Index s, Index q, Index lanes, T* tile, Vec<T> nearest) {
    const Vec<T> unit = per_query(q, [&](Index i) { return 1 / ledger_.a(s, i); }),
                 query_norms = load<L>(query_norms_ + q);
    const Vec<T> reach = per_query(q, [&](Index i) { return -ledger_.cutoff(s, i) / ledger_.a(s, i) * (1 + 1e-6); });
    const Vec<T> allowed = scan_.neighbours ? splat<L>(-kFar) : static_cast<T>(scan_.budget) * unit;
    const T worst = scan_.worst, likely = scan_.likely, relative = scan_.relative;
    // The nearest distance with the largest norm is worse than any real pair, and usually still settles them all.
    const Vec<T> most = centre_ ? query_norms + largest_norm_ : nearest;
    auto all_settled = likely * most - relative * nearest <= allowed;
    if (!scan_.b) all_settled |= nearest - worst * most - kUnderflow > reach;
    if (largest_norm_ < kFar && !(~bits_of(all_settled) & ((1u << lanes) - 1))) return false;
    bool taken = false;
    for (Index r = 0; r < rows_; ++r) {
      const Vec<T> distance = load<L>(tile + r * P), norms = centre_ ? query_norms + norms_[r] : distance;
      const Vec<T> lower = distance - worst * norms - kUnderflow;
      const auto settled =
          (b_[r] * (likely * norms - relative * distance) <= allowed) | (b_[r] * lower - c_[r] * unit > reach);
      for (unsigned bits = ~bits_of(settled) & ((1u << lanes) - 1); bits; bits &= bits - 1) {
        const int lane = __builtin_ctz(bits);
        ledger_.consider(q + lane, first_ + r, lower[lane], distance[lane]);
        tile[r * P + lane] = kFar, taken = true;
      }
    }
    return taken;
  }

  void fold(Index s, Index q, Index lanes, const T* tile, Vec<T> nearest) {
    const Vec<T> a = per_query(q, [&](Index i) { return ledger_.a(s, i); });
    const auto run = [&](const auto& cost, Vec<T> scale, bool scaled) LF_LAMBDA {
      const Vec<T> best = scaled ? nearest : least(cost), slope = scale * static_cast<T>(-1.442695040888963407);
      double peaks[L];
      bool matters = false;
      for (Index lane = 0; lane < lanes; ++lane) {
        peaks[lane] = -(scaled ? ledger_.a(s, q + lane) : 1) * best[lane];
        matters |= peaks[lane] >= ledger_.cutoff(s, q + lane);
      }
      if (!matters) return;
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
      for (Index lane = 0; lane < lanes; ++lane) ledger_.add(s, q + lane, peaks[lane], sum[lane]);
    };
    if (!scan_.b) return run([&](Index r) LF_LAMBDA { return load<L>(tile + r * P); }, a, true);
    run([&](Index r) LF_LAMBDA { return a * (b_[r] * load<L>(tile + r * P)) - c_[r]; }, splat<L, T>(1), false);
  }

  const Scan& scan_;
  Ledger<T>& ledger_;
  const T* const centre_;  // null for direct differences
  Packed<T> queries_;
  Memory norm_memory_;
  T* const query_norms_;
  Index first_ = 0, rows_ = 0;  // the samples of the current tile
  T largest_norm_, norms_[kTallestTile], b_[kTallestTile], c_[kTallestTile];
};

}  // namespace lf::LF_ISA
