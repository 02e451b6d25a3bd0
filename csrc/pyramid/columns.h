// A table applied along rows of one to four interleaved channels, with whole vectors of pixels.
//
// A stencil runs over all outputs, and on from one row into the next where they are adjacent, so that small images fill
// the vectors too. That gives wrong values at the borders, which `mix_along` then replaces.
#pragma once

#include "pyramid/mix.h"

namespace lf::LF_ISA {

// The shuffles for vectors of kPixels pixels. With three channels the last lane is spare.
template <class T, int C>
struct Pixels {
  // Moving three channels between the halves of a 32-byte vector costs more than that vector gains.
  static constexpr int L = C == 3 && kLanes<T> < 16 ? 4 : kLanes<T> < C ? C : kLanes<T>, kPixels = L / C;
  using V = Vec<T, L>;

  // Shuffles that cross a 16-byte block are slow. So where a block holds two pixels, even and odd ones are picked
  // within blocks, and only the finished sum is put back in order.
  static constexpr int kBlock = 16 / sizeof(T), kHalf = kBlock / 2;
  static constexpr bool kScrambled = C <= kHalf;
  static constexpr int output_in(int lane) {
    return kScrambled ? lane % kBlock / kHalf * L / 2 + lane / kBlock * kHalf + lane % kHalf : lane;
  }
  struct Unscramble {
    static constexpr int source(int i) {
      return kScrambled ? i % (L / 2) / kHalf * kBlock + i / (L / 2) * kHalf + i % kHalf : i;
    }
  };
  template <int Odd>
  struct Pick {
    static constexpr int source(int lane) {
      return ((output_in(lane) / C * 2 + Odd) * C + output_in(lane) % C) % (2 * L);
    }
  };
  // From one value for each pixel to one for each lane.
  template <bool Scrambled>
  struct Spread {
    static constexpr int source(int lane) { return (Scrambled ? output_in(lane) : lane) / C; }
  };
  // The first or the second half of the even and the odd outputs in turn.
  template <int Half>
  struct Zip {
    static constexpr int source(int lane) {
      const int pixel = Half * kPixels + lane / C;
      return pixel % 2 * L + (pixel / 2 * C + lane % C) % L;
    }
  };

  template <int Half>
  static LF_INLINE V zip(V evens, V odds) {
    if constexpr (kPixels == 1) return Half ? odds : evens;
    return shuffle<Zip<Half>>(evens, odds);
  }

  // Every second pixel, from the first or the second at `from`.
  template <int Odd>
  static LF_INLINE V pick(const T* from) {
    if constexpr (kPixels == 1) return load<L>(from + Odd * C);
    return shuffle<Pick<Odd>>(load<L>(from), load<L>(from + L));
  }
};

// The weights of one phase of a stencil. A Taps of zero stands for any number.
template <class T, int C, int Taps, bool Varying, bool Scrambled>
class Weights {
 public:
  using P = Pixels<T, C>;

  // Positions count from `first`, which is an output, or for doubling a pair of them.
  LF_INLINE Weights(const Axis& axis, int phase, Index first) : taps_(axis.taps[phase]), pitch_(axis.varying_pitch) {
    weights_ = Varying ? static_cast<const T*>(axis.varying) + phase * axis.taps[0] * pitch_ + first
                       : static_cast<const T*>(axis.weights) + axis.row(axis.regular.begin + phase).weights;
    LF_UNROLL for (int k = 0; k < (Varying ? 0 : Taps); ++k) held_[k] = splat<P::L>(weights_[k]);
  }

  LF_INLINE int taps() const { return Taps ? Taps : taps_; }

  LF_INLINE typename P::V at(int tap, Index position) const {
    if constexpr (!Varying) return Taps ? held_[tap] : splat<P::L>(weights_[tap]);
    const auto each_pixel = load<P::L>(weights_ + tap * pitch_ + position);
    return shuffle<typename P::template Spread<Scrambled>>(each_pixel, each_pixel);
  }

 private:
  const int taps_;
  const Index pitch_;
  const T* weights_;
  typename P::V held_[Taps + 1];
};

// Exactly `count` outputs from output `first` on, for each row. `in` points at input 2 * first.
template <class T, int C, int Taps, bool Varying>
void halve(const Axis& axis, Index first, Index count, const Rows<T> in, const Rows<T> out, Index rows) {
  using P = Pixels<T, C>;
  const Weights<T, C, Taps, Varying, true> weights(axis, 0, first);
  const Index offset = axis.offset[0] * C;
  for (Index r = 0; r < rows; ++r) {
    const T* const row = in.at(0, r) + offset;
    T* const to = out.at(0, r);
    const auto outputs = [&](auto vectors, Index i, T* to) LF_LAMBDA {
      constexpr int N = vectors;
      typename P::V sums[N] = {};
      const auto add_tap = [&](int k, auto odd) LF_LAMBDA {
        LF_UNROLL for (int v = 0; v < N; ++v) {
          const Index at = i + v * P::kPixels;
          sums[v] = add_product(sums[v], weights.at(k + odd, at), P::template pick<odd>(row + (2 * at + k) * C));
        }
      };
      for (int k = 0; k < weights.taps(); k += 2) {
        add_tap(k, Constant<0>{});
        if (k + 1 < weights.taps()) add_tap(k, Constant<1>{});
      }
      LF_UNROLL for (int v = 0; v < N; ++v)
          store<P::L>(to + v * P::kPixels * C, shuffle<typename P::Unscramble>(sums[v], sums[v]));
    };
    // Several sums at once hide the latency of each.
    constexpr int kAtOnce = 3, kMorePixels = (kAtOnce - 1) * P::kPixels;
    Index i = 0;
    for (; (i + kMorePixels) * C + P::L <= count * C; i += kAtOnce * P::kPixels)
      outputs(Constant<kAtOnce>{}, i, to + i * C);
    for (; i * C + P::L <= count * C; i += P::kPixels) outputs(Constant<1>{}, i, to + i * C);
    if (i == count) continue;
    T last[P::L];
    outputs(Constant<1>{}, i, last);
    __builtin_memcpy(to + i * C, last, (count - i) * C * sizeof(T));
  }
}

// `count` pairs of outputs from pair `first` on, and up to two vectors more. `in` points at input `first`.
template <class T, int C, int Taps, bool Varying>
void twice(const Axis& axis, Index first, Index count, const Rows<T> in, const Rows<T> out, Index rows) {
  using P = Pixels<T, C>;
  const Weights<T, C, (Taps + 1) / 2, Varying, false> even(axis, 0, first);
  const Weights<T, C, Taps / 2, Varying, false> odd(axis, 1, first);
  // Known offsets let the two phases share their loads.
  const Index even_offset = Taps ? -(Taps > 2) : axis.offset[0], odd_offset = Taps ? 0 : axis.offset[1];
  for (Index r = 0; r < rows; ++r) {
    const T* const from = in.at(0, r);
    T* const to = out.at(0, r);
    const auto pairs = [&](auto vectors, Index j) LF_LAMBDA {
      constexpr int N = vectors;
      typename P::V evens[N] = {}, odds[N] = {};
      const auto add_taps = [&](typename P::V* sums, const auto& weights, Index offset) LF_LAMBDA {
        for (int k = 0; k < weights.taps(); ++k) {
          LF_UNROLL for (int v = 0; v < N; ++v) {
            const Index at = j + v * P::kPixels;
            sums[v] = add_product(sums[v], weights.at(k, at), load<P::L>(from + (at + offset + k) * C));
          }
        }
      };
      add_taps(evens, even, even_offset), add_taps(odds, odd, odd_offset);
      LF_UNROLL for (int v = 0; v < N; ++v) {
        T* const pair = to + 2 * (j + v * P::kPixels) * C;
        store<P::L>(pair, P::template zip<0>(evens[v], odds[v]));
        store<P::L>(pair + P::kPixels * C, P::template zip<1>(evens[v], odds[v]));
      }
    };
    Index j = 0;
    for (; j + P::kPixels < count; j += 2 * P::kPixels) pairs(Constant<2>{}, j);
    if (j < count) pairs(Constant<1>{}, j);
  }
}

// Each of `count` values, `channels` times in a row. It writes up to a vector past the end.
template <class T>
void repeat_each(const T* from, Index count, Index channels, T* to) {
  if (channels <= 4) {
    for (Index i = 0; i < count; ++i) store<4>(to + i * channels, splat<4>(from[i]));
    return;
  }
  for (Index i = 0; i < count; ++i)
    for (Index c = 0; c < channels; c += kLanes<T>) store<kLanes<T>>(to + i * channels + c, splat<kLanes<T>>(from[i]));
}

// The number of taps of a stencil that is laid out as those of the built-in filters are, and otherwise zero.
LF_INLINE int usual_taps(const Axis& axis) {
  if (axis.stencil == Stencil::halve) return axis.taps[0];
  const int taps = axis.taps[0] + axis.taps[1];
  return axis.taps[1] == taps / 2 && axis.offset[0] == -(taps > 2) && axis.offset[1] == 0 ? taps : 0;
}

template <class T>
void run_stencil(const Axis& axis, Index channels, Span span, Rows<T> in, Index first_input, Rows<T> out, Index rows) {
  const bool halves = axis.stencil == Stencil::halve;
  const Index first = halves ? span.begin : span.begin / 2;
  Index count = halves ? span.size() : (span.size() + 1) / 2;
  in.data += ((halves ? 2 * first : first) - first_input) * channels;
  const Rows<T>&fine = halves ? in : out, &coarse = halves ? out : in;
  if (!axis.varying && coarse.row == count * channels && fine.row == 2 * coarse.row) count *= rows, rows = 1;
  with_constant<1, 2, 3, 4>(channels, [&](auto c) LF_LAMBDA {
    with_constant<2, 4, 5>(usual_taps(axis), [&](auto taps) LF_LAMBDA {
      if constexpr (c > 0) {
        const auto run = halves ? (axis.varying ? halve<T, c, taps, true> : halve<T, c, taps, false>)
                                : (axis.varying ? twice<T, c, taps, true> : twice<T, c, taps, false>);
        run(axis, first, count, in, out, rows);
      }
    });
  });
}

// The outputs in `span`, which begins on an even one, for `rows` rows of one image. `in` starts at `first_input`, and
// needs kMargin readable elements on both sides. If the table grows, so does `out`, whose rows hold whole pairs.
template <class T>
void mix_columns(const Axis& axis, Index channels, Span span, Rows<T> in, Index first_input, Rows<T> out, Index rows) {
  const auto by_table = [&](Span part) LF_LAMBDA {
    if (part.size() <= 0) return;
    const Rows<T> from{in.data, in.row, channels},
        to{out.data + (part.begin - span.begin) * channels, out.row, channels};
    mix_along<T>(axis, part, {nullptr, 0, 0, 1, 1, false}, from, first_input, {}, to, rows, channels);
  };
  if (axis.stencil == Stencil::none || channels > kMostChannels) return by_table(span);
  run_stencil(axis, channels, span, in, first_input, out, rows);
  by_table({span.begin, min(span.end, axis.regular.begin)});
  by_table({max(span.begin, axis.regular.end), span.end});
}

}  // namespace lf::LF_ISA
