// What is known of a block of queries during a scan: their best terms so far, and the pairs still in doubt.
// Nothing about one query depends on the others, so the size of a block can follow the number of threads.
//
// To rule pairs out with one comparison for all bandwidths, terms are restated in units of squared distance.
// - A query's per_nat is the distance that lowers its terms by one nat, at the narrowest bandwidth.
// - A pair's cost is sample_precision * distance - log_weight * per_nat. Without weights it is just the distance.
// - A query's reach is the highest cost at which a pair may still matter. It shrinks as better samples are found.
#pragma once

#include "parzen/product.h"

namespace lf::LF_ISA {

constexpr double kInfinity = __builtin_inf();

// Returns a bit for each lane that a comparison found true.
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
class QueryAccumulator {
 public:
  QueryAccumulator(const Scan& scan, Index first, Index count, Index segment)
      : first(first),
        count(count),
        scan_(scan),
        segment_(segment),
        queries_(reserve<Query>(query_memory_, count)),
        best_terms_(reserve<double>(term_memory_, count * scan.sigmas)) {
    clear_results();
    for (Index q = 0; q < count; ++q) {
      queries_[q] = {/*reach=*/0, /*per_nat=*/kInfinity, /*waiting=*/0};
      for (Index s = 0; s < scan.sigmas; ++s) {
        best_term(s, q) = scan.floor[s * scan.x.rows + first + q];
        queries_[q].per_nat = min(queries_[q].per_nat, 1 / precision(s, q));
      }
      update_reach(q);
    }
  }

  double precision(Index s, Index q) const { return scan_.query_precision[s * scan_.x.rows + first + q]; }
  // A term below this does not matter.
  double cutoff(Index s, Index q) const { return best_terms_[q * scan_.sigmas + s] - scan_.window; }
  double reach(Index q) const { return queries_[q].reach; }
  double per_nat(Index q) const { return queries_[q].per_nat; }
  // These two are for a cost in float32. They are moved so that its rounding cannot rule out a pair that matters.
  float float_reach(Index q) const { return reach(q) * (1 + kFloatMargin) + kFloatUnderflow; }
  float float_per_nat(Index q) const { return per_nat(q) * (1 - kFloatMargin); }

  // Returns a vector of value(query) from query q on. Lanes past the end repeat the last query.
  template <class U, class Value>
  Vec<U> per_lane(Index q, const Value& value) const {
    U values[kLanes<U>];
    for (Index lane = 0; lane < kLanes<U>; ++lane) values[lane] = value(min(q + lane, count - 1));
    return load<kLanes<U>>(values);
  }

  // Takes a pair that a screen or a tile could not settle, with a lower bound and an estimate of its distance. One that
  // looks like a new best is refined at once, which tightens the reach. The others wait, since most will be out of
  // reach by the end.
  void consider(Index q, Index j, double lower, double estimate) {
    const double bound = cost(q, j, lower);
    Query& query = queries_[q];
    if (bound > query.reach) return;
    // The comparison is negated so that a NaN estimate counts as promising.
    const bool promising = !(term(0, q, j, estimate) <= best_term(0, q));
    const bool reach_is_final = !scan_.peak && !scan_.neighbours;
    if (promising || reach_is_final || query.waiting == kMostWaiting) return refine(q, j);
    if (!waiting_) waiting_ = reserve<WaitingPair>(waiting_memory_, count * kMostWaiting);
    ++query.waiting;
    waiting_[waiting_count_++] = {static_cast<std::int32_t>(q), static_cast<std::int32_t>(j), bound};
  }

  // Refines the pairs that were put off and are still within reach. It must be called at the end of a scan.
  void refine_waiting() {
    for (Index w = 0; w < waiting_count_; ++w)
      if (!(waiting_[w].bound > reach(waiting_[w].q))) refine(waiting_[w].q, waiting_[w].j);
  }

  // Computes a pair's distance by direct differences, and adds the pair to the results if it matters.
  void refine(Index q, Index j) {
    if (scan_.left_out && scan_.left_out[first + q] == j) return;
    double distance = squared_distance<T>(scan_.x, first + q, scan_.y, j);
    // Neighbours are ranked in float64, which only those within float32's error of the reach need.
    if (sizeof(T) == 4 && scan_.neighbours && distance * (1 - kDifferenceError) <= reach(q))
      distance = squared_distance<double>(scan_.x, first + q, scan_.y, j);
    if (!(distance < kInfinity)) {
      __atomic_store_n(scan_.not_finite, true, __ATOMIC_RELAXED);
      return;
    }
    if (cost(q, j, distance) > reach(q)) return;
    if (scan_.pairs.count) list_pair(q, j, distance);
    if (scan_.neighbours) add_neighbour(q, j, distance);
    if (!scan_.peak) return;
    for (Index s = 0; s < scan_.sigmas; ++s) add(s, q, term(s, q, j, distance), 1);
  }

  // Adds sum * exp(peak) to a query's total.
  void add(Index s, Index q, double peak, double sum) {
    if (!(peak >= cutoff(s, q) && peak > -kInfinity)) return;
    double& our_peak = scan_.peak[sum_index(s, q)];
    double& our_total = scan_.total[sum_index(s, q)];
    if (peak > our_peak) {
      our_total = our_total * __builtin_exp(our_peak - peak) + sum;
      our_peak = peak;
      raise_best_term(s, q, peak);
    } else {
      our_total += sum * __builtin_exp(peak - our_peak);
    }
  }

  const Index first, count;  // The block is `count` queries, from query `first` on.

 private:
  struct Query {
    double reach, per_nat;
    int waiting;  // how many of its pairs have been put off
  };
  struct WaitingPair {
    std::int32_t q, j;
    double bound;  // a lower bound of its cost
  };

  Index sum_index(Index s, Index q) const { return (segment_ * scan_.sigmas + s) * scan_.x.rows + first + q; }
  Index heap_start(Index q) const { return (segment_ * scan_.x.rows + first + q) * scan_.neighbours; }

  void clear_results() {
    if (scan_.peak) {
      for (Index s = 0; s < scan_.sigmas; ++s)
        for (Index at = sum_index(s, 0); at < sum_index(s, count); ++at) {
          scan_.peak[at] = -kInfinity;
          scan_.total[at] = 0;
        }
    }
    for (Index at = heap_start(0); at < heap_start(count); ++at) {
      scan_.distance[at] = kInfinity;
      scan_.index[at] = kNoNeighbour;
    }
  }

  void list_pair(Index q, Index j, double distance) {
    const PairList& pairs = scan_.pairs;
    const Index slot = __atomic_fetch_add(pairs.count, 1, __ATOMIC_RELAXED);
    if (slot >= pairs.capacity) return;
    pairs.index[slot] = (first + q) * scan_.y.rows + j;
    pairs.distance[slot] = distance;
  }

  double& best_term(Index s, Index q) { return best_terms_[q * scan_.sigmas + s]; }
  double cost(Index q, Index j, double distance) const {
    return scan_.sample_precision ? scan_.sample_precision[j] * distance - scan_.log_weight[j] * per_nat(q) : distance;
  }
  double term(Index s, Index q, Index j, double distance) const {
    // `volatile` stops the compiler from fusing this product with the subtraction below. The backward pass computes the
    // term again in torch, which rounds twice, and a huge term that differed in its last bit would get a wrong share.
    const volatile double scaled =
        precision(s, q) * (scan_.sample_precision ? scan_.sample_precision[j] * distance : distance);
    return (scan_.sample_precision ? scan_.log_weight[j] : 0) - scaled;
  }

  void update_reach(Index q) {
    double reach = 0;
    for (Index s = 0; s < scan_.sigmas; ++s) reach = max(reach, -cutoff(s, q) / precision(s, q));
    // If the best term is huge, subtracting the window from it changes nothing, and the division may then round to less
    // than that term's own cost. Its pair would be dropped, so the reach is widened by more than that rounding.
    queries_[q].reach = reach * (1 + kDoubleMargin);
  }

  void raise_best_term(Index s, Index q, double value) {
    if (value <= best_term(s, q)) return;
    best_term(s, q) = value;
    update_reach(q);
  }

  // Each query keeps its k nearest in a heap, whose root is the worst: the farthest, and of those the highest index.
  // A better pair replaces the root and sinks to its place.
  void add_neighbour(Index q, Index j, double distance) {
    const Index k = scan_.neighbours;
    const Index start = heap_start(q);
    double* distances = scan_.distance + start;
    Index* indices = scan_.index + start;
    const auto worse = [&](Index at, double d, Index i) {
      return distances[at] > d || (distances[at] == d && indices[at] > i);
    };
    if (!worse(0, distance, j)) return;
    Index at = 0;
    while (2 * at + 1 < k) {
      Index child = 2 * at + 1;
      child += child + 1 < k && worse(child + 1, distances[child], indices[child]);  // Take the worse of the two.
      if (!worse(child, distance, j)) break;
      distances[at] = distances[child];
      indices[at] = indices[child];
      at = child;
    }
    distances[at] = distance;
    indices[at] = j;
    raise_best_term(0, q, -distances[0]);
  }

  const Scan& scan_;
  const Index segment_;
  Memory query_memory_, term_memory_, waiting_memory_;
  Query* const queries_;
  double* const best_terms_;
  WaitingPair* waiting_ = nullptr;
  Index waiting_count_ = 0;
};

}  // namespace lf::LF_ISA
