// One block of one step: widen the operands, run the two passes, and finish into the target.
#include "convert.h"
#include "pyramid/stream.h"

namespace lf::LF_ISA {
namespace {

template <class T>
class BlockRunner {
 public:
  explicit BlockRunner(const Block& block)
      : block_(block),
        height_(block.bottom - block.top),
        width_(block.columns->outputs * block.channels),
        in_width_(block.columns->inputs * block.channels),
        a_(block.a),
        b_(block.b) {
    for (Index r = block.top; r < block.bottom; ++r) {
      in_top_ = min<Index>(in_top_, block.rows->first[r]);
      in_bottom_ = max<Index>(in_bottom_, block.rows->first[r] + block.rows->length[r]);
    }
  }

  double run() {
    const bool direct = block_.target.dtype == kDType<T> && !block_.score && !block_.round;
    const Rows<T> out = direct ? dense(static_cast<T*>(block_.target.data) + block_.top * width_, height_, width_)
                               : dense(buffer(kResult), height_, width_);
    Rows<T> product = out;
    const bool grows = block_.columns->outputs > block_.columns->inputs;
    const bool sweepable = suits_sweep<T>(*block_.columns);
    const bool sweeps = sweepable && (block_.channels == 1 || block_.channels == 3);
    // The columns cost more than the rows, so they run on whichever side has fewer rows. But a sweep mixes the rows
    // first, and where one channel would be swept, any number of channels must round as it does.
    const bool columns_lead = grows && !sweepable;
    const bool adds = grows && (sweeps || columns_lead) && block_.base.data && !block_.round;
    if (block_.rows->stencil == Stencil::identity && block_.columns->stencil == Stencil::identity) {
      product = fetch(block_.source, block_.top, height_, width_, kSource);
    } else if (sweeps) {
      const auto stream = adds    ? stream_rows<false, true, T>
                          : grows ? stream_rows<false, false, T>
                                  : stream_rows<true, false, T>;
      stream(block_, source(), in_top_, adds ? base() : Rows<T>{}, out);
    } else if (columns_lead) {
      const Rows<T> widened = columns_first();
      const auto finish = adds ? mix_rows<true, T> : mix_rows<false, T>;
      finish(*block_.rows, block_.top, block_.bottom, widened, in_top_, adds ? base() : Rows<T>{}, out, block_.planes,
             width_, a_, b_);
    } else {
      product = rows_first(out);
    }
    if (block_.round) {
      store_rounded(product);
      return 0;
    }
    if ((!adds && (block_.base.data || b_ != 1)) || product.data != out.data) combine(product, out);
    if (block_.score) return score(out.data);
    if (block_.mask.data) clear_masked(out.data);
    if (!direct) narrow(out.data, block_.target.data, block_.target.dtype, block_.top * width_, count());
    return 0;
  }

 private:
  enum Buffer { kSource, kPadded, kColumns, kResult };

  T* buffer(Buffer which) const { return reinterpret_cast<T*>(block_.buffers + which * block_.buffer_bytes); }
  Index count() const { return block_.planes * height_ * width_; }
  static Rows<T> dense(T* data, Index height, Index pitch) { return {data, height * pitch, pitch}; }

  // Calls f(plane, row, length) on the longest contiguous runs that two sets of rows have in common.
  template <class A, class B, class F>
  LF_INLINE void for_runs(const A& one, const B& other, Index height, Index width, const F& f) const {
    Index planes = block_.planes;
    if (one.row == width && other.row == width) {
      width *= height, height = 1;
      if (one.plane == width && other.plane == width) width *= planes, planes = 1;
    }
    for (Index p = 0; p < planes; ++p)
      for (Index r = 0; r < height; ++r) f(p, r, width);
  }

  void copy(const Planes& from, Index top, Index height, Index width, Rows<T> to) const {
    if (from.dtype == kDType<T>) {
      with_lanes<T>(width, [&](auto lanes) LF_LAMBDA {
        for_runs(from, to, height, width, [&](Index p, Index r, Index n) LF_LAMBDA {
          const T* row = static_cast<const T*>(from.data) + p * from.plane + (top + r) * from.row;
          for_vectors<lanes>(n, [&](Index x) LF_LAMBDA { store<lanes>(to.at(p, r) + x, load<lanes>(row + x)); });
        });
      });
    } else {
      for_runs(from, to, height, width, [&](Index p, Index r, Index n) LF_LAMBDA {
        widen(from.data, from.dtype, p * from.plane + (top + r) * from.row, to.at(p, r), n);
      });
    }
  }

  // The rows themselves where they already have our type, and else a widened copy.
  Rows<T> fetch(const Planes& from, Index top, Index height, Index width, Buffer spare) const {
    if (from.dtype == kDType<T>) return {static_cast<T*>(from.data) + top * from.row, from.plane, from.row};
    const Rows<T> rows = dense(buffer(spare), height, width);
    copy(from, top, height, width, rows);
    return rows;
  }

  Rows<T> source() const { return fetch(block_.source, in_top_, in_bottom_ - in_top_, in_width_, kSource); }
  // By the time that the base or the mask is needed, the padded rows are not.
  Rows<T> base() const { return fetch(block_.base, block_.top, height_, width_, kPadded); }

  Rows<T> padded(Index height) const {
    const Rows<T> rows = dense(buffer(kPadded) + kPad, height, round_up(in_width_, kPad) + kPad);
    for (Index r = 0; r < block_.planes * height; ++r) {
      store<kPad>(rows.at(0, r) - kPad, Vec<T, kPad>{});
      store<kPad>(rows.at(0, r) + in_width_, Vec<T, kPad>{});
    }
    return rows;
  }

  Rows<T> with_overrun(Index height) const {
    return dense(buffer(kColumns), height, round_up(width_, kPad) + min<Index>(kOverrun, 2 * kLanes<T>));
  }

  Rows<T> columns_first() const {
    const Index height = in_bottom_ - in_top_;
    const Rows<T> in = padded(height), out = with_overrun(height);
    copy(block_.source, in_top_, height, in_width_, in);
    mix_columns(*block_.columns, block_.channels, in.data, in.row, out.data, out.row, block_.planes * height);
    return out;
  }

  Rows<T> rows_first(Rows<T> out) const {
    const Rows<T> in = source(), between = padded(height_);
    mix_rows<false>(*block_.rows, block_.top, block_.bottom, in, in_top_, {}, between, block_.planes, in_width_, a_,
                    b_);
    if (block_.channels > 1) out = with_overrun(height_);
    mix_columns(*block_.columns, block_.channels, between.data, between.row, out.data, out.row,
                block_.planes * height_);
    return out;
  }

  void combine(Rows<T> product, Rows<T> out) const {
    const bool add = block_.base.data;
    const Rows<T> added = add ? base() : product;
    const T a = a_, b = b_;
    for_runs(product, added, height_, width_, [&](Index p, Index r, Index n) LF_LAMBDA {
      const T *from = product.at(p, r), *other = added.at(p, r);
      T* to = out.at(p, r);
      if (add) {
        for (Index x = 0; x < n; ++x) to[x] = a * other[x] + b * from[x];
      } else {
        for (Index x = 0; x < n; ++x) to[x] = b * from[x];
      }
    });
  }

  // Integer steps have a = 1 and b = 1 or -1.
  template <class Base, class Target>
  void store_rounded(Rows<T> product) const {
    constexpr bool add = !std::is_void_v<Base>;
    const Planes &base = add ? block_.base : block_.target, &target = block_.target;
    const bool subtract = b_ < 0;
    for_runs(product, base, height_, width_, [&](Index p, Index r, Index n) LF_LAMBDA {
      const T* __restrict from = product.at(p, r);
      Target* __restrict to = static_cast<Target*>(target.data) + p * target.plane + (block_.top + r) * target.row;
      const Index offset = p * base.plane + (block_.top + r) * base.row;
      const Base* __restrict other = static_cast<const Base*>(base.data);
      for (Index x = 0; x < n; ++x) {
        int value = round_half_up(from[x]);
        if constexpr (add) value = subtract ? other[offset + x] - value : other[offset + x] + value;
        to[x] = saturated<Target>(value);
      }
    });
  }

  void store_rounded(Rows<T> product) const {
    const auto into = [&](auto target) {
      using Target = decltype(target);
      if (!block_.base.data) return store_rounded<void, Target>(product);
      if (block_.base.dtype == DType::u8) return store_rounded<std::uint8_t, Target>(product);
      store_rounded<std::int16_t, Target>(product);
    };
    block_.target.dtype == DType::u8 ? into(std::uint8_t{}) : into(std::int16_t{});
  }

  void clear_masked(T* values) const {
    const Rows<T> mask = fetch(block_.mask, block_.top, height_, width_, kPadded), all = dense(values, height_, width_);
    for_runs(mask, all, height_, width_, [&](Index p, Index r, Index length) LF_LAMBDA {
      const T* __restrict weight = mask.at(p, r);
      T* __restrict value = all.at(p, r);
      for (Index x = 0; x < length; ++x) value[x] = weight[x] != 0 ? value[x] : 0;
    });
  }

  double score(T* values) const {
    const Index n = count(), offset = block_.top * width_;
    if (block_.mask.data) {
      const Rows<T> mask = fetch(block_.mask, block_.top, height_, width_, kPadded),
                    all = dense(values, height_, width_);
      for_runs(mask, all, height_, width_, [&](Index p, Index r, Index length) LF_LAMBDA {
        const T* __restrict weight = mask.at(p, r);
        T* __restrict value = all.at(p, r);
        if (block_.target.data) {
          T* __restrict sign = static_cast<T*>(block_.target.data) + offset + (value - values);
          for (Index x = 0; x < length; ++x) sign[x] = value[x] > 0 ? weight[x] : value[x] < 0 ? -weight[x] : 0;
        }
        for (Index x = 0; x < length; ++x) value[x] = weight[x] != 0 ? weight[x] * value[x] : 0;
      });
    } else if (block_.target.data) {
      std::int8_t* __restrict sign = static_cast<std::int8_t*>(block_.target.data) + offset;
      for (Index x = 0; x < n; ++x) sign[x] = (values[x] > 0) - (values[x] < 0);
    }
    return sum_magnitudes(values, n);
  }

  static double sum_magnitudes(const T* values, Index n) {
    constexpr int L = kLanes<T>;
    double total = 0;
    Index x = 0;
    while (x + 4 * L <= n) {
      Vec<T> sum[4] = {};
      for (const Index end = min<Index>(n, x + 64 * L); x + 4 * L <= end; x += 4 * L) {
        LF_UNROLL for (int s = 0; s < 4; ++s) {
          const auto v = load<L>(values + x + s * L);
          sum[s] += max(v, -v);
        }
      }
      total += sum_lanes<L, T>(sum[0] + sum[1] + (sum[2] + sum[3]));
    }
    for (; x < n; ++x) total += __builtin_fabs(values[x]);
    return total;
  }

  const Block& block_;
  const Index height_, width_, in_width_;
  const T a_, b_;
  Index in_top_ = INT64_MAX, in_bottom_ = 0;
};

}  // namespace

double run_block(const Block& block) {
  return block.wide ? BlockRunner<double>(block).run() : BlockRunner<float>(block).run();
}

}  // namespace lf::LF_ISA
