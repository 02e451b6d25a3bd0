// Lower bounds of distances from projected codes: the head for every pair, the tail for those that the head leaves.
#pragma once

#include "parzen/accumulator.h"

namespace lf::LF_ISA {

// A pair's bound is the sum of its two norms less twice the dot product of its codes. The queries' heads are packed
// with the factor -2, so the bounds from the heads are one matrix product that starts from the norms.
template <class T>
class ProjectedScreen {
 public:
  ProjectedScreen(const Scan& scan, QueryAccumulator<T>& queries)
      : scan_(scan),
        queries_(queries),
        heads_(queries.count, kHead),
        lanes_(heads_.panels * P),
        norms_(reserve<float>(query_memory_, 3 * lanes_)),
        reach_(norms_ + lanes_),
        per_nat_(reach_ + lanes_),
        hits_(reserve<Hit>(hit_memory_, kScreenBatch * lanes_)) {
    const Matrix heads{const_cast<float*>(scan.x_projected.head), DType::f32, scan.x.rows, kHead, kHead, 1};
    for (Index panel = 0; panel < heads_.panels; ++panel) {
      heads_.fill(panel, heads, queries.first + panel * P, min<Index>(P, queries.count - panel * P), nullptr);
      for (Index k = 0; k < kHead * P; ++k) heads_.at(0, panel)[k] *= -2;
    }
    for (Index q = 0; q < lanes_; ++q) {
      const Index real = min(q, queries.count - 1);  // Lanes past the end repeat the last query.
      norms_[q] = scan.x_projected.norm[queries.first + real];
      per_nat_[q] = queries.float_per_nat(real);
      reach_[q] = queries_.float_reach(real);
    }
  }

  void run(Index begin, Index end) {
    Index hits = 0;
    for (Index first = begin; first < end; first += kScreenBatch) {
      const Index rows = min(kScreenBatch, end - first);
      // Where most tails will be wanted, they can arrive while the heads are multiplied.
      const bool fetch_tails = hits > kScreenBatch / 2;
      hits = scan_.sample_precision ? screen_heads<true>(first, rows, fetch_tails)
                                    : screen_heads<false>(first, rows, fetch_tails);
      screen_tails(first, hits);
    }
  }

 private:
  static constexpr int L = kLanes<float>, P = kPanel<float>;

  // A pair that its heads could not rule out.
  struct Hit {
    std::uint16_t q;
    std::uint16_t row;  // of the batch of samples
    float lower;        // the bound from the heads
  };

  // Screens `rows` samples from `first` on against all the queries. Fills hits_, and returns how many there are.
  template <bool Weighted>
  Index screen_heads(Index first, Index rows, bool fetch_tails) {
    alignas(64) float padded[kScreenBatch * kHead];
    alignas(64) float norms[kScreenBatch] = {};
    alignas(64) float precision[kScreenBatch] = {};
    alignas(64) float log_weight[kScreenBatch] = {};
    const float* heads = scan_.y_projected.head + first * kHead;
    if (rows < kScreenBatch) {
      for (Index k = 0; k < kScreenBatch * kHead; ++k) padded[k] = k < rows * kHead ? heads[k] : 0;
      heads = padded;
    }
    for (Index r = 0; r < rows; ++r) {
      norms[r] = scan_.y_projected.norm[first + r];
      if constexpr (Weighted) {
        precision[r] = scan_.sample_precision[first + r];
        log_weight[r] = scan_.log_weight[first + r];
      }
    }
    const char* tail = reinterpret_cast<const char*>(scan_.y_projected.tail + first * scan_.x_projected.tail_width);
    const char* const tails_end = fetch_tails ? tail + rows * scan_.x_projected.tail_width * sizeof(float) : tail;
    // The tails' cache lines are prefetched a few at a time, before each multiplication of a stack by a panel.
    const Index multiplications = heads_.panels * kScreenBatch / kStack;
    const Index lines = (tails_end - tail) / 64 / multiplications + 1;

    Hit* hit = hits_;
    for (Index q = 0; q < lanes_; q += P) {
      const std::uint64_t real_lanes = (std::uint64_t{1} << min<Index>(P, queries_.count - q)) - 1;
      alignas(64) float lower[kScreenBatch * P];
      std::uint64_t passing[(kScreenBatch * P + 63) / 64] = {};  // a bit for each pair, [row][lane]
      for (Index top = 0; top < rows; top += kStack) {
        for (Index line = 0; line < lines && tail < tails_end; ++line, tail += 64) __builtin_prefetch(tail, 0, 2);
        Vec<float> sum[kStack][2];
        LF_UNROLL for (int v = 0; v < 2 * kStack; ++v) {
          const int r = v / 2;
          const int half = v % 2;
          sum[r][half] = norms[top + r] + load<L>(norms_ + q + half * L);
        }
        accumulate</*Differences=*/false>(sum, heads + top * kHead, kHead, heads_.at(0, q / P), kHead);
        LF_UNROLL for (int r = 0; r < kStack; ++r) {
          unsigned ruled_out = 0;
          LF_UNROLL for (int half = 0; half < 2; ++half) {
            Vec<float> cost = sum[r][half];
            store<L>(lower + (top + r) * P + half * L, cost);
            if constexpr (Weighted)
              cost = precision[top + r] * cost - log_weight[top + r] * load<L>(per_nat_ + q + half * L);
            ruled_out |= bits_of(cost > load<L>(reach_ + q + half * L)) << (half * L);
          }
          const std::uint32_t bits = top + r < rows ? ~ruled_out & real_lanes : 0;
          __builtin_memcpy(reinterpret_cast<char*>(passing) + (top + r) * P / 8, &bits, P / 8);
        }
      }
      for (unsigned word = 0; word < sizeof passing / 8; ++word)
        for (std::uint64_t bits = passing[word]; bits; bits &= bits - 1) {
          const unsigned at = 64 * word + __builtin_ctzll(bits);
          *hit++ = {static_cast<std::uint16_t>(q + at % P), static_cast<std::uint16_t>(at / P), lower[at]};
        }
    }
    return hit - hits_;
  }

  // Completes each hit's bound with the tails, and hands the pairs that still pass to the accumulator.
  void screen_tails(Index first, Index hits) {
    const Index tail_width = scan_.x_projected.tail_width;
    const ProjectedCodes x = scan_.x_projected, y = scan_.y_projected;
    for (Index h = 0; h < hits; ++h) {
      const Index q = hits_[h].q;
      const Index i = queries_.first + q;
      const Index j = first + hits_[h].row;
      const float* x_tail = x.tail + i * tail_width;
      const float* y_tail = y.tail + j * tail_width;
      Vec<float> sum[2] = {};
      for (Index k = 0; k < tail_width; k += kHead) {
        LF_UNROLL for (int v = 0; v < kHead / L; ++v) {
          sum[v % 2] += load<L>(x_tail + k + v * L) * load<L>(y_tail + k + v * L);
        }
      }
      // The tail replaces the head's last entry, the norm of what the head left out.
      const float head_residuals = x.head[i * kHead + kHead - 1] * y.head[j * kHead + kHead - 1];
      const float lower = hits_[h].lower + 2 * (head_residuals - sum_lanes<L, float>(sum[0] + sum[1]));
      if (!scan_.sample_precision && lower > reach_[q]) continue;
      // The bound takes the two residuals to be parallel. The estimate takes them to be orthogonal.
      const float estimate = lower + 2 * x_tail[tail_width - 1] * y_tail[tail_width - 1];
      queries_.consider(q, j, lower, estimate);
      reach_[q] = queries_.float_reach(q);
    }
  }

  const Scan& scan_;
  QueryAccumulator<T>& queries_;
  Packed<float> heads_;
  const Index lanes_;  // the number of queries, rounded up to whole panels
  Memory query_memory_, hit_memory_;
  float *const norms_, *const reach_, *const per_nat_;
  Hit* const hits_;
};

}  // namespace lf::LF_ISA
