// Lower bounds of distances from projected codes: the head for every pair, the tail for those that the head leaves.
#pragma once

#include "parzen/accumulator.h"

namespace lf::LF_ISA {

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
      const Index real = min(q, queries.count - 1);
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

  struct Hit {
    std::uint16_t q, row;
    float lower;
  };

  template <bool Weighted>
  Index screen_heads(Index first, Index rows, bool fetch_tails) {
    alignas(64) float padded[kScreenBatch * kHead], norms[kScreenBatch] = {}, precision[kScreenBatch] = {},
                                                    log_weight[kScreenBatch] = {};
    const float* heads = scan_.y_projected.head + first * kHead;
    if (rows < kScreenBatch) {
      for (Index k = 0; k < kScreenBatch * kHead; ++k) padded[k] = k < rows * kHead ? heads[k] : 0;
      heads = padded;
    }
    for (Index r = 0; r < rows; ++r) {
      norms[r] = scan_.y_projected.norm[first + r];
      if constexpr (Weighted)
        precision[r] = scan_.sample_precision[first + r], log_weight[r] = scan_.log_weight[first + r];
    }
    const char* tail = reinterpret_cast<const char*>(scan_.y_projected.tail + first * scan_.x_projected.tail_width);
    const char* const tails_end = fetch_tails ? tail + rows * scan_.x_projected.tail_width * sizeof(float) : tail;
    const Index lines = (tails_end - tail) / 64 / (heads_.panels * kScreenBatch / kStack) + 1;

    Hit* hit = hits_;
    for (Index q = 0; q < lanes_; q += P) {
      const std::uint64_t real_lanes = (std::uint64_t{1} << min<Index>(P, queries_.count - q)) - 1;
      alignas(64) float lower[kScreenBatch * P];
      std::uint64_t open[(kScreenBatch * P + 63) / 64] = {};
      for (Index top = 0; top < rows; top += kStack) {
        for (Index line = 0; line < lines && tail < tails_end; ++line, tail += 64) __builtin_prefetch(tail, 0, 2);
        Vec<float> sum[kStack][2];
        LF_UNROLL for (int v = 0; v < 2 * kStack; ++v) sum[v / 2][v % 2] =
            norms[top + v / 2] + load<L>(norms_ + q + v % 2 * L);
        accumulate<false>(sum, heads + top * kHead, kHead, heads_.at(0, q / P), kHead);
        LF_UNROLL for (int r = 0; r < kStack; ++r) {
          unsigned closed = 0;
          LF_UNROLL for (int half = 0; half < 2; ++half) {
            Vec<float> cost = sum[r][half];
            store<L>(lower + (top + r) * P + half * L, cost);
            if constexpr (Weighted)
              cost = precision[top + r] * cost - log_weight[top + r] * load<L>(per_nat_ + q + half * L);
            closed |= bits_of(cost > load<L>(reach_ + q + half * L)) << half * L;
          }
          const std::uint32_t bits = top + r < rows ? ~closed & real_lanes : 0;
          __builtin_memcpy(reinterpret_cast<char*>(open) + (top + r) * P / 8, &bits, P / 8);
        }
      }
      for (unsigned word = 0; word < sizeof open / 8; ++word)
        for (std::uint64_t bits = open[word]; bits; bits &= bits - 1) {
          const unsigned at = 64 * word + __builtin_ctzll(bits);
          *hit++ = {static_cast<std::uint16_t>(q + at % P), static_cast<std::uint16_t>(at / P), lower[at]};
        }
    }
    return hit - hits_;
  }

  void screen_tails(Index first, Index hits) {
    const Index tail = scan_.x_projected.tail_width;
    const ProjectedCodes x = scan_.x_projected, y = scan_.y_projected;
    for (Index h = 0; h < hits; ++h) {
      const Index q = hits_[h].q, i = queries_.first + q, j = first + hits_[h].row;
      const float *ours = x.tail + i * tail, *theirs = y.tail + j * tail;
      Vec<float> sum[2] = {};
      for (Index k = 0; k < tail; k += kHead) {
        LF_UNROLL for (int v = 0; v < kHead / L; ++v) sum[v % 2] +=
            load<L>(ours + k + v * L) * load<L>(theirs + k + v * L);
      }
      // The tail replaces the head's last entry, the norm of what the head left out.
      const float left_out = x.head[i * kHead + kHead - 1] * y.head[j * kHead + kHead - 1];
      const float lower = hits_[h].lower + 2 * (left_out - sum_lanes<L, float>(sum[0] + sum[1]));
      if (!scan_.sample_precision && lower > reach_[q]) continue;
      queries_.consider(q, j, lower, lower + 2 * ours[tail - 1] * theirs[tail - 1]);
      reach_[q] = queries_.float_reach(q);
    }
  }

  const Scan& scan_;
  QueryAccumulator<T>& queries_;
  Packed<float> heads_;
  const Index lanes_;
  Memory query_memory_, hit_memory_;
  float *const norms_, *const reach_, *const per_nat_;
  Hit* const hits_;
};

}  // namespace lf::LF_ISA
