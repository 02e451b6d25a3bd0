// What is known of a block of queries during a scan: their best terms so far, and the pairs still in doubt.
// Nothing about one query depends on the others, so blocks can follow the number of threads.
#pragma once

#include "parzen/product.h"

namespace lf::LF_ISA {

constexpr double kInfinity = __builtin_inf();

// A bit for each lane that a comparison found true.
template <class Mask>
LF_INLINE unsigned bits_of(Mask mask) {
  constexpr int lanes = sizeof mask / sizeof mask[0];
#ifdef __AVX512DQ__
  if constexpr (sizeof mask == 64 && lanes == 16) return _mm512_movepi32_mask(bit_cast<__m512i>(mask));
#endif
#ifdef __AVX__
  if constexpr (sizeof mask == 32 && lanes == 8) return _mm256_movemask_ps(bit_cast<__m256>(mask));
#endif
#ifdef __SSE2__
  if constexpr (sizeof mask == 16 && lanes == 4) return _mm_movemask_ps(bit_cast<__m128>(mask));
#endif
  unsigned bits = 0;
  for (int lane = 0; lane < lanes; ++lane) bits |= (mask[lane] & 1u) << lane;
  return bits;
}

template <class T>
class Ledger {
 public:
  Ledger(const Scan& scan, Index first, Index count, Index segment)
      : first(first),
        count(count),
        scan_(scan),
        segment_(segment),
        queries_(reserve<Query>(query_memory_, count)),
        levels_(reserve<double>(level_memory_, count * scan.sigmas)) {
    for (Index q = 0; q < count; ++q) {
      queries_[q] = {0, kInfinity, 0};
      for (Index s = 0; s < scan.sigmas; ++s) {
        level(s, q) = scan.floor[s * scan.x.rows + first + q];
        queries_[q].per_weight = min(queries_[q].per_weight, 1 / a(s, q));
      }
      update_reach(q);
    }
  }

  double a(Index s, Index q) const { return scan_.a[s * scan_.x.rows + first + q]; }
  // A term below this does not matter.
  double cutoff(Index s, Index q) const { return levels_[q * scan_.sigmas + s] - scan_.window; }
  // A pair matters at no bandwidth if b * distance - c * per_weight > reach.
  double reach(Index q) const { return queries_[q].reach; }
  double per_weight(Index q) const { return queries_[q].per_weight; }

  // Takes a pair that bounds could not rule out. One that looks like a new best is refined at once, which
  // tightens the reach. The others wait, since most will be out of reach by the end.
  void consider(Index q, Index j, double lower, double estimate) {
    const double bound = cost(q, j, lower);
    Query& query = queries_[q];
    if (bound > query.reach) return;
    const bool promising = !(term(0, q, j, estimate) <= level(0, q));
    if (promising || scan_.pairs || query.waiting == kMostWaiting) return refine(q, j);
    if (!waiting_) waiting_ = reserve<Doubt>(waiting_memory_, count * kMostWaiting);
    ++query.waiting;
    waiting_[waiting_count_++] = {static_cast<std::int32_t>(q), static_cast<std::int32_t>(j), bound};
  }

  void refine_waiting() {
    for (Index w = 0; w < waiting_count_; ++w)
      if (!(waiting_[w].bound > reach(waiting_[w].q))) refine(waiting_[w].q, waiting_[w].j);
  }

  void refine(Index q, Index j) {
    if (scan_.skip && scan_.skip[first + q] == j) return;
    double distance = squared_distance<T>(scan_.x, first + q, scan_.y, j);
    // Neighbours are ranked in float64, which only those within float32's error of the reach need.
    if (sizeof(T) == 4 && scan_.neighbours && distance * (1 - 2e-6) <= reach(q))
      distance = squared_distance<double>(scan_.x, first + q, scan_.y, j);
    if (!(distance < kInfinity)) return __atomic_store_n(scan_.not_finite, true, __ATOMIC_RELAXED);
    if (cost(q, j, distance) > reach(q)) return;
    if (scan_.pairs) {
      const Index slot = __atomic_fetch_add(scan_.pairs, 1, __ATOMIC_RELAXED);
      scan_.index[slot] = (first + q) * scan_.y.rows + j;
      scan_.distance[slot] = distance;
    } else if (scan_.neighbours) {
      add_neighbour(q, j, distance);
    } else {
      for (Index s = 0; s < scan_.sigmas; ++s) add(s, q, term(s, q, j, distance), 1);
    }
  }

  // Adds sum * exp(peak) to a query's total.
  void add(Index s, Index q, double peak, double sum) {
    if (!(peak >= cutoff(s, q) && peak > -kInfinity)) return;
    const Index at = (segment_ * scan_.sigmas + s) * scan_.x.rows + first + q;
    double &our_peak = scan_.peak[at], &our_sum = scan_.sum[at];
    if (peak > our_peak) {
      our_sum = our_sum * __builtin_exp(our_peak - peak) + sum;
      our_peak = peak;
      raise_level(s, q, peak);
    } else {
      our_sum += sum * __builtin_exp(peak - our_peak);
    }
  }

  const Index first, count;

 private:
  static constexpr int kMostWaiting = 512;

  struct Query {
    double reach, per_weight;
    int waiting;
  };
  struct Doubt {
    std::int32_t q, j;
    double bound;
  };

  double& level(Index s, Index q) { return levels_[q * scan_.sigmas + s]; }
  double cost(Index q, Index j, double distance) const {
    return scan_.b ? scan_.b[j] * distance - scan_.c[j] * per_weight(q) : distance;
  }
  double term(Index s, Index q, Index j, double distance) const {
    // Kept from fusing with a later sum: backward must get the same bits from torch, however large the term.
    const volatile double scaled = a(s, q) * (scan_.b ? scan_.b[j] * distance : distance);
    return (scan_.b ? scan_.c[j] : 0) - scaled;
  }

  void update_reach(Index q) {
    double reach = 0;
    for (Index s = 0; s < scan_.sigmas; ++s) reach = max(reach, -cutoff(s, q) / a(s, q));
    queries_[q].reach = reach * (1 + 1e-14);  // A huge term swallows the window, and must still reach itself.
  }

  void raise_level(Index s, Index q, double value) {
    if (value <= level(s, q)) return;
    level(s, q) = value;
    update_reach(q);
  }

  // The heap's root is its worst: the farthest, and of those the last.
  void add_neighbour(Index q, Index j, double distance) {
    const Index k = scan_.neighbours, start = (segment_ * scan_.x.rows + first + q) * k;
    double* distances = scan_.distance + start;
    Index* indices = scan_.index + start;
    const auto worse = [&](Index at, double d, Index i) {
      return distances[at] > d || (distances[at] == d && indices[at] > i);
    };
    if (!worse(0, distance, j)) return;
    Index at = 0;
    for (Index child; (child = 2 * at + 1) < k; at = child) {
      child += child + 1 < k && worse(child + 1, distances[child], indices[child]);
      if (!worse(child, distance, j)) break;
      distances[at] = distances[child], indices[at] = indices[child];
    }
    distances[at] = distance, indices[at] = j;
    raise_level(0, q, -distances[0]);
  }

  const Scan& scan_;
  const Index segment_;
  Memory query_memory_, level_memory_, waiting_memory_;
  Query* const queries_;
  double* const levels_;
  Doubt* waiting_ = nullptr;
  Index waiting_count_ = 0;
};

}  // namespace lf::LF_ISA
