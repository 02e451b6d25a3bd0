// Both axes in one sweep along a row, with nothing stored in between, so that arithmetic overlaps with memory.
// It serves what most calls are: up to five taps at a stride of two, on one or three interleaved channels.
#pragma once

#include "pyramid/passes.h"

namespace lf::LF_ISA {

// Whether an image of one channel is swept. On narrow rows, starting and ending each sweep costs more than the
// separate passes do.
template <class T>
bool suits_sweep(const Axis& columns) {
  const auto within = [&](int phase, int low, int high) {
    return columns.offset[phase] >= low && columns.offset[phase] + columns.taps[phase] - 1 <= high;
  };
  if (columns.stencil == Stencil::halve)
    return columns.inputs >= 4 * kLanes<T> && columns.outputs == (columns.inputs + 1) / 2 && within(0, -2, 2);
  return columns.stencil == Stencil::twice && columns.inputs >= 8 * kLanes<T> &&
         columns.inputs == (columns.outputs + 1) / 2 && within(0, -1, 1) && within(1, 0, 1);
}

// Shuffles, spelled as the cheap ones: whole 16-byte blocks, or within such blocks.
template <class T>
struct Lanes {
  static constexpr int L = kLanes<T>, B = 16 / sizeof(T);
  using V = Vec<T>;

  template <int Odd>
  struct Blocks {
    static constexpr int source(int i) { return (i / B * 2 + Odd) * B + i % B; }
  };
  template <int Odd>
  struct Within {
    static constexpr int source(int i) { return i % B / (B / 2) * L + i / B * B + i % (B / 2) * 2 + Odd; }
  };
  static LF_INLINE void unzip(V left, V right, V& even, V& odd) {
    const V first = shuffle<Blocks<0>>(left, right), second = shuffle<Blocks<1>>(left, right);
    even = shuffle<Within<0>>(first, second), odd = shuffle<Within<1>>(first, second);
  }

  template <int N>
  struct From {
    static constexpr int source(int i) { return i + N; }
  };
  // Lanes [N, N + L) of left followed by right. As integers, since only they have an instruction for it.
  template <int N>
  static LF_INLINE V from(V left, V right) {
    using Integers = Vec<Bits<T>, L>;
    return bit_cast<V>(shuffle<From<N>>(bit_cast<Integers>(left), bit_cast<Integers>(right)));
  }

  // Three is odd, so the three vectors of L pixels hold each channel in each lane exactly once: two blends
  // collect a channel, and one permutation orders it.
  template <int Vector, int Channel>
  struct Take {
    static constexpr int source(int i) { return (Vector * L + i) % 3 == Channel ? L + i : i; }
  };
  template <int Channel>
  struct Order {
    static constexpr int source(int pixel) { return (3 * pixel + Channel) % L; }
  };
  template <int Channel>
  struct Scatter {
    static constexpr int source(int i) {
      return (i % 3 == Channel ? i : (L + i) % 3 == Channel ? L + i : 2 * L + i) / 3;
    }
  };
  template <int Channel>
  static LF_INLINE V channel(const V* v) {
    const V mixed = shuffle<Take<2, Channel>>(shuffle<Take<1, Channel>>(v[0], v[1]), v[2]);
    return shuffle<Order<Channel>>(mixed, mixed);
  }
  template <int Vector>
  static LF_INLINE V interleaved(V red, V green, V blue) {
    return shuffle<Take<Vector, 2>>(shuffle<Take<Vector, 1>>(red, green), blue);
  }

  template <int C>
  static LF_INLINE void split(V* v) {
    if constexpr (C == 3) {
      const V red = channel<0>(v), green = channel<1>(v), blue = channel<2>(v);
      v[0] = red, v[1] = green, v[2] = blue;
    }
  }
  template <int C>
  static LF_INLINE void join(V* v) {
    if constexpr (C == 3) {
      const V red = shuffle<Scatter<0>>(v[0], v[0]), green = shuffle<Scatter<1>>(v[1], v[1]),
              blue = shuffle<Scatter<2>>(v[2], v[2]);
      v[0] = interleaved<0>(red, green, blue), v[1] = interleaved<1>(red, green, blue),
      v[2] = interleaved<2>(red, green, blue);
    }
  }
};

// Sweeps rows a chunk of L coarse pixels at a time. With Full, the columns have all five taps.
template <bool Halve, bool Full, int C, bool Add, class T>
class Stream {
 public:
  static void run(const Block& block, Rows<T> in, Index in_top, Rows<T> base, Rows<T> out) {
    const Axis rows = *block.rows;
    const Stream stream(block, in.row);
    for (Index p = 0; p < block.planes; ++p)
      for (Index r = block.top; r < block.bottom; ++r) {
        const int length = rows.length[r];
        const auto sweep = [&](auto known) LF_LAMBDA {
          stream.template sweep<known>(static_cast<const T*>(rows.weights) + r * rows.width, length,
                                       in.at(p, rows.first[r] - in_top), Add ? base.at(p, r - block.top) : nullptr,
                                       out.at(p, r - block.top));
        };
        constexpr int kUsual = Halve ? 5 : 3;
        length == kUsual ? sweep(Constant<kUsual>{}) : length == 2 ? sweep(Constant<2>{}) : sweep(Constant<0>{});
      }
  }

 private:
  using V = Vec<T>;
  using Shuffles = Lanes<T>;
  static constexpr int L = kLanes<T>, kIn = Halve ? 2 * C : C, kOut = Halve ? C : 2 * C;  // vectors per chunk

  LF_INLINE Stream(const Block& block, Index in_pitch)
      : in_pitch_(in_pitch),
        whole_(block.columns->inputs * C / (kIn * L)),
        in_leftover_(block.columns->inputs * C % (kIn * L)),
        out_leftover_(block.columns->outputs * C % (kOut * L)),
        a_(block.a),
        b_(block.b) {
    // Halving has taps at -2 to 2. Doubling has -1, 0, 1 for even outputs and 0, 1 for odd ones.
    const Axis& columns = *block.columns;
    LF_UNROLL for (int t = 0; t < 5; ++t) {
      const int phase = !Halve && t >= 3, k = (Halve ? t - 2 : phase ? t - 3 : t - 1) - columns.offset[phase];
      const Index row = phase * columns.taps[0] + k;
      taps_[t] =
          k >= 0 && k < columns.taps[phase] ? static_cast<const T*>(columns.lanes) + row * columns.lane_pitch : nullptr;
    }
  }

  // From the order in memory to a vector per channel, and for halving per channel and parity.
  static LF_INLINE void arrange(const V* raw, V* chunk) {
    LF_UNROLL for (int v = 0; v < kIn; ++v) chunk[v] = raw[v];
    Shuffles::template split<C>(chunk);
    if constexpr (Halve) {
      Shuffles::template split<C>(chunk + C);
      LF_UNROLL for (int c = 0; c < C; ++c) Shuffles::unzip(chunk[c], chunk[C + c], chunk[c], chunk[C + c]);
    }
  }

  LF_INLINE void filter(Index chunk, const V* before, const V* now, const V* after, V* result) const {
    const auto tap = [&](V& sum, int t, V value) LF_LAMBDA {
      if (Full || taps_[t]) sum += load<L>(taps_[t] + chunk * L) * value;
    };
    LF_UNROLL for (int c = 0; c < C; ++c) {
      const V left = Shuffles::template from<L - 1>(before[c], now[c]),
              right = Shuffles::template from<1>(now[c], after[c]);
      // Taps are added from left to right, as table_columns adds them, so that the layout changes no bit.
      V sum{}, other{};
      if constexpr (Halve) {
        tap(sum, 0, left), tap(sum, 1, Shuffles::template from<L - 1>(before[C + c], now[C + c]));
        tap(sum, 2, now[c]), tap(sum, 3, now[C + c]), tap(sum, 4, right);
        result[c] = sum;
      } else {
        tap(sum, 0, left), tap(other, 3, now[c]), tap(sum, 1, now[c]), tap(other, 4, right), tap(sum, 2, right);
        result[c] = shuffle<Zip<L, 0>>(sum, other), result[C + c] = shuffle<Zip<L, L / 2>>(sum, other);
      }
    }
    Shuffles::template join<C>(result);
    if constexpr (!Halve) Shuffles::template join<C>(result + C);
  }

  __attribute__((noinline)) static void store_part(const T* values, Index n, const T* added, T* to, T a, T b) {
    with_lanes<T>(n, [&](auto lanes) LF_LAMBDA {
      for_vectors<lanes>(n, [&](Index x) LF_LAMBDA {
        store<lanes>(to + x, Add ? a * load<lanes>(added + x) + b * load<lanes>(values + x) : load<lanes>(values + x));
      });
    });
  }

  template <int Length>
  LF_INLINE void sweep(const T* weights, int length, const T* from, const T* added, T* to) const {
    V held[Length + 1], raw[kIn], before[kIn] = {}, now[kIn], after[kIn];
    LF_UNROLL for (int k = 0; k < Length; ++k) held[k] = splat<L>(weights[k]);
    const auto mixed = [&](Index x) LF_LAMBDA { return mix<Length, L>(held, weights, length, from + x, in_pitch_); };
    const auto read = [&](Index chunk)
                          LF_LAMBDA { LF_UNROLL for (int v = 0; v < kIn; ++v) raw[v] = mixed((chunk * kIn + v) * L); };
    Index chunk = 0;
    const auto emit = [&](Index part) LF_LAMBDA {
      V result[kOut];
      filter(chunk, before, now, after, result);
      const Index x = chunk++ * kOut * L;
      if (part) {
        alignas(64) T values[kOut * L];
        LF_UNROLL for (int v = 0; v < kOut; ++v) store<L>(values + v * L, result[v]);
        return store_part(values, part, Add ? added + x : nullptr, to + x, a_, b_);
      }
      LF_UNROLL for (int v = 0; v < kOut; ++v)
          store<L>(to + x + v * L, Add ? a_ * load<L>(added + x + v * L) + b_ * result[v] : result[v]);
      LF_UNROLL for (int v = 0; v < kIn; ++v) before[v] = now[v], now[v] = after[v];
    };

    read(0), arrange(raw, now), read(1);
    // Reading runs two chunks ahead, so that no instruction in the loop waits for a sum just begun.
    while (chunk + 2 < whole_) arrange(raw, after), read(chunk + 2), emit(0);
    arrange(raw, after), emit(0);
    if (in_leftover_) {
      alignas(64) T end[(kIn + 1) * L];  // the partial chunk, from end[L] on
      LF_UNROLL for (int v = 1; v <= kIn; ++v) store<L>(end + v * L, V{});
      for (Index x = in_leftover_ - L; x > -L; x -= L) store<L>(end + L + x, mixed(whole_ * kIn * L + x));
      LF_UNROLL for (int v = 0; v < kIn; ++v) raw[v] = load<L>(end + L + v * L);
      arrange(raw, after), emit(0);
    }
    LF_UNROLL for (int v = 0; v < kIn; ++v) after[v] = V{};
    emit(out_leftover_);
  }

  const Index in_pitch_, whole_, in_leftover_, out_leftover_;
  const T a_, b_;
  const T* taps_[5];
};

// As mix_rows followed by mix_columns. Only doubling can add a base.
template <bool Halve, bool Add, class T>
void stream_rows(const Block& block, Rows<T> in, Index in_top, Rows<T> base, Rows<T> out) {
  const bool full = block.columns->taps[0] + block.columns->taps[1] == 5;
  const auto run = block.channels == 1
                       ? (full ? Stream<Halve, true, 1, Add, T>::run : Stream<Halve, false, 1, Add, T>::run)
                       : (full ? Stream<Halve, true, 3, Add, T>::run : Stream<Halve, false, 3, Add, T>::run);
  run(block, in, in_top, base, out);
}

}  // namespace lf::LF_ISA
