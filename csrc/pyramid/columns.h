// A table applied along rows of one to four interleaved channels, with whole vectors of pixels.
//
// Across rows, a weighted sum needs only plain loads (mix.h). Along a row, halving reads every second pixel and
// doubling writes every second pixel, so lanes have to be shuffled. This file holds those shuffles (Pixels), the two
// loops that use them (halve_rows and double_rows), and the entry point that chooses between them (mix_columns).
//
// The loops apply the table's stencil to all outputs, and run on from one row into the next where the rows are
// adjacent, so that small images fill the vectors too. That gives wrong values at the borders, which mix_columns then
// computes again from the table.
//
// Throughout, T is float or double, C is the number of channels, and L is the number of lanes in a vector.
#pragma once

#include "pyramid/mix.h"

namespace lf::LF_ISA {

// The shuffles for vectors of kPixels pixels. With three channels the last lane is spare.
// Each pattern's source(lane) names the lane of the input, or of two inputs end to end, that this lane receives.
template <class T, int C>
struct Pixels {
  static constexpr int lanes() {
    // Moving three channels between the halves of a 32-byte vector costs more than that vector gains.
    if (C == 3 && kLanes<T> < 16) return 4;
    return kLanes<T> < C ? C : kLanes<T>;
  }
  static constexpr int L = lanes();
  static constexpr int kPixels = L / C;
  using V = Vec<T, L>;

  // Shuffles that cross a 16-byte block are slow. So where a block holds two pixels or more, even and odd ones are
  // picked within blocks, which scrambles their order, and only the finished sum is put back in order. For example,
  // eight lanes of one float channel then hold the outputs 0 1 4 5 | 2 3 6 7.
  static constexpr int kBlockLanes = 16 / sizeof(T);
  static constexpr int kHalfBlock = kBlockLanes / 2;
  static constexpr bool kScrambled = C <= kHalfBlock;

  // The element of the output that a lane holds while a halving sum is being made.
  static constexpr int output_in(int lane) {
    if (!kScrambled) return lane;
    const int block = lane / kBlockLanes;
    const int half = lane % kBlockLanes / kHalfBlock;
    return half * L / 2 + block * kHalfBlock + lane % kHalfBlock;
  }
  // Puts a finished sum in order. It is the inverse of output_in.
  struct Unscramble {
    static constexpr int source(int lane) {
      if (!kScrambled) return lane;
      const int block = lane % (L / 2) / kHalfBlock;
      const int half = lane / (L / 2);
      return block * kBlockLanes + half * kHalfBlock + lane % kHalfBlock;
    }
  };
  // Takes the even or the odd pixels of two vectors, in the order of output_in.
  template <int Odd>
  struct Pick {
    static constexpr int source(int lane) {
      const int pixel = output_in(lane) / C * 2 + Odd;
      const int channel = output_in(lane) % C;
      return (pixel * C + channel) % (2 * L);  // The remainder keeps a spare lane in range.
    }
  };
  // Turns one value for each pixel into one for each lane.
  template <bool Scrambled>
  struct Spread {
    static constexpr int source(int lane) { return (Scrambled ? output_in(lane) : lane) / C; }
  };
  // Interleaves a vector of even outputs with one of odd outputs. That fills two vectors, and Half says which this is.
  template <int Half>
  struct Zip {
    static constexpr int source(int lane) {
      const int pixel = Half * kPixels + lane / C;
      const int lane_in_input = (pixel / 2 * C + lane % C) % L;
      return pixel % 2 * L + lane_in_input;
    }
  };

  template <int Half>
  static LF_INLINE V zip(V evens, V odds) {
    if constexpr (kPixels == 1) return Half ? odds : evens;
    return shuffle<Zip<Half>>(evens, odds);
  }

  // Loads every second pixel, starting with the one at `from`, or with the next if Odd is 1.
  template <int Odd>
  static LF_INLINE V pick(const T* from) {
    if constexpr (kPixels == 1) return load<L>(from + Odd * C);
    return shuffle<Pick<Odd>>(load<L>(from), load<L>(from + L));
  }
};

// The weights of one phase of a stencil, as vectors. Taps is their number, or zero if that is known only at run time.
// Varying weights differ from output to output and are loaded each time. Others stay in registers if Taps is known.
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

  // The weights of one tap, for the vector of outputs that starts at `position`.
  LF_INLINE typename P::V at(int tap, Index position) const {
    if constexpr (!Varying) return Taps ? held_[tap] : splat<P::L>(weights_[tap]);
    const auto each_pixel = load<P::L>(weights_ + tap * pitch_ + position);
    return shuffle<typename P::template Spread<Scrambled>>(each_pixel, each_pixel);
  }

 private:
  const int taps_;
  const Index pitch_;
  const T* weights_;
  typename P::V held_[Taps + 1];  // One is spare, since an array cannot be empty.
};

// Applies a halving stencil. In each row it writes exactly `count` outputs, from the output `first` on. `in` points at
// the input 2 * first.
template <class T, int C, int Taps, bool Varying>
void halve_rows(const Axis& axis, Index first, Index count, const Rows<T> in, const Rows<T> out, Index rows) {
  using P = Pixels<T, C>;
  const Weights<T, C, Taps, Varying, true> weights(axis, 0, first);
  const Index offset = axis.offset[0] * C;
  for (Index r = 0; r < rows; ++r) {
    const T* const row = in.at(0, r) + offset;
    T* const to = out.at(0, r);
    // Computes N vectors of outputs from output i on, and stores them at `to`.
    const auto outputs = [&](auto vectors, Index i, T* to) LF_LAMBDA {
      constexpr int N = vectors;
      typename P::V sums[N] = {};
      const auto add_tap = [&](int k, auto odd) LF_LAMBDA {
        LF_UNROLL for (int v = 0; v < N; ++v) {
          const Index at = i + v * P::kPixels;
          sums[v] = add_product(sums[v], weights.at(k + odd, at), P::template pick<odd>(row + (2 * at + k) * C));
        }
      };
      // An even tap and the odd one after it pick their pixels from the same two loads.
      for (int k = 0; k < weights.taps(); k += 2) {
        add_tap(k, Constant<0>{});
        if (k + 1 < weights.taps()) add_tap(k, Constant<1>{});
      }
      LF_UNROLL for (int v = 0; v < N; ++v)
          store<P::L>(to + v * P::kPixels * C, shuffle<typename P::Unscramble>(sums[v], sums[v]));
    };
    // Several sums at once hide the latency of each.
    constexpr int kAtOnce = 3;
    constexpr int kMorePixels = (kAtOnce - 1) * P::kPixels;
    Index i = 0;
    for (; (i + kMorePixels) * C + P::L <= count * C; i += kAtOnce * P::kPixels)
      outputs(Constant<kAtOnce>{}, i, to + i * C);
    for (; i * C + P::L <= count * C; i += P::kPixels) outputs(Constant<1>{}, i, to + i * C);
    if (i == count) continue;
    // A whole vector would overrun the row, so the last outputs go through a copy.
    T last[P::L];
    outputs(Constant<1>{}, i, last);
    __builtin_memcpy(to + i * C, last, (count - i) * C * sizeof(T));
  }
}

// Applies a doubling stencil. In each row it writes `count` pairs of an even and an odd output, from the pair `first`
// on, and may overrun them by up to two vectors. `in` points at the input `first`. Taps counts both phases.
template <class T, int C, int Taps, bool Varying>
void double_rows(const Axis& axis, Index first, Index count, const Rows<T> in, const Rows<T> out, Index rows) {
  using P = Pixels<T, C>;
  const Weights<T, C, (Taps + 1) / 2, Varying, false> even(axis, 0, first);
  const Weights<T, C, Taps / 2, Varying, false> odd(axis, 1, first);
  // Where Taps is known, so are the offsets (see usual_taps), which lets the two phases share their loads.
  const Index even_offset = Taps ? -(Taps > 2) : axis.offset[0];
  const Index odd_offset = Taps ? 0 : axis.offset[1];
  for (Index r = 0; r < rows; ++r) {
    const T* const from = in.at(0, r);
    T* const to = out.at(0, r);
    // Computes N vectors of even outputs and N of odd ones, from pair j on, and stores them interleaved.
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
      add_taps(evens, even, even_offset);
      add_taps(odds, odd, odd_offset);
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

// Writes each of `count` values `channels` times in a row. It may overrun the end by up to a vector.
template <class T>
void repeat_each(const T* from, Index count, Index channels, T* to) {
  if (channels <= 4) {
    for (Index i = 0; i < count; ++i) store<4>(to + i * channels, splat<4>(from[i]));
    return;
  }
  for (Index i = 0; i < count; ++i)
    for (Index c = 0; c < channels; c += kLanes<T>) store<kLanes<T>>(to + i * channels + c, splat<kLanes<T>>(from[i]));
}

// The number of taps, if the stencil has the form that the specialised loops assume, and otherwise zero. For doubling,
// that is the form of the built-in filters: the even phase has the larger half of the taps and starts one input back,
// unless it has only one tap, and the odd phase starts at the input itself.
LF_INLINE int usual_taps(const Axis& axis) {
  if (axis.stencil == Stencil::halving) return axis.taps[0];
  const int taps = axis.taps[0] + axis.taps[1];
  const bool has_usual_offsets = axis.offset[0] == -(taps > 2) && axis.offset[1] == 0;
  return axis.taps[1] == taps / 2 && has_usual_offsets ? taps : 0;
}

// Applies the stencil to all outputs in `span`, with the loop that was compiled for these channels and taps.
template <class T>
void run_stencil(const Axis& axis, Index channels, Span span, Rows<T> in, Index first_input, Rows<T> out, Index rows) {
  const bool halves = axis.stencil == Stencil::halving;
  // `first` and `count` are in coarse pixels, whichever side those are on.
  const Index first = halves ? span.begin : span.begin / 2;
  Index count = halves ? span.size() : (span.size() + 1) / 2;
  in.data += ((halves ? 2 * first : first) - first_input) * channels;
  const Rows<T>& fine = halves ? in : out;
  const Rows<T>& coarse = halves ? out : in;
  const bool rows_are_adjacent = coarse.row == count * channels && fine.row == 2 * coarse.row;
  if (rows_are_adjacent && !axis.varying) {
    count *= rows;
    rows = 1;
  }
  // The built-in filters have 2 taps ("box"), 4 ("linear") or 5 ("binomial").
  with_constant<1, 2, 3, 4>(channels, [&](auto c) LF_LAMBDA {
    with_constant<2, 4, 5>(usual_taps(axis), [&](auto taps) LF_LAMBDA {
      if constexpr (c > 0) {
        const auto run = halves ? (axis.varying ? halve_rows<T, c, taps, true> : halve_rows<T, c, taps, false>)
                                : (axis.varying ? double_rows<T, c, taps, true> : double_rows<T, c, taps, false>);
        run(axis, first, count, in, out, rows);
      }
    });
  });
}

// Applies a table along `rows` rows, for the outputs in `span`, which begins on an even one. `in` starts at the input
// `first_input`, and needs kMargin readable elements on both sides. If the table makes rows longer, `out` needs such
// margins too, and room for a whole number of pairs in each row.
template <class T>
void mix_columns(const Axis& axis, Index channels, Span span, Rows<T> in, Index first_input, Rows<T> out, Index rows) {
  const auto by_table = [&](Span part) LF_LAMBDA {
    if (part.size() <= 0) return;
    // mix_along works across rows, so it is shown each row as an image, and each pixel as a row of channels.
    const Rows<T> from{in.data, in.row, channels};
    const Rows<T> to{out.data + (part.begin - span.begin) * channels, out.row, channels};
    mix_along<T>(axis, part, WeightedSum<T>::scaled(1, 1), from, first_input, {}, to, rows, channels);
  };
  if (axis.stencil == Stencil::none || channels > kMostChannels) return by_table(span);
  run_stencil(axis, channels, span, in, first_input, out, rows);
  by_table({span.begin, min(span.end, axis.regular.begin)});
  by_table({max(span.begin, axis.regular.end), span.end});
}

}  // namespace lf::LF_ISA
