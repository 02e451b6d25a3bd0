// A banded matrix applied along one axis. Any table and any number of channels can take these passes.
#pragma once

#include "pyramid/step.h"
#include "simd.h"

namespace lf::LF_ISA {

template <class T>
struct Rows {
  T* data;
  Index plane, row;
  LF_INLINE T* at(Index p, Index r) const { return data + p * plane + r * row; }
  LF_INLINE Rows from_row(Index r) const { return {at(0, r), plane, row}; }
};

// A weighted sum of rows. Length weights are held in registers; a Length of zero stands for any length.
template <int Length, int L, class T>
LF_INLINE Vec<T, L> mix(const Vec<T, L>* held, const T* weights, int length, const T* from, Index pitch) {
  Vec<T, L> sum{};
  if constexpr (Length) {
    LF_UNROLL for (int k = 0; k < Length; ++k) sum = add_product(sum, held[k], load<L>(from + k * pitch));
  } else {
    for (int k = 0; k < length; ++k) sum = add_product(sum, weights[k], load<L>(from + k * pitch));
  }
  return sum;
}

// The same output row of several planes.
template <int Length, int L, bool Add, class T>
LF_INLINE void mix_row(const T* weights, int length, Rows<T> in, Rows<T> base, Rows<T> out, Index planes, Index width,
                       T a, T b) {
  Vec<T, L> held[Length + 1];
  for (int k = 0; k < Length; ++k) held[k] = splat<L>(weights[k]);
  for (Index p = 0; p < planes; ++p) {
    const T *from = in.at(p, 0), *added = Add ? base.at(p, 0) : nullptr;
    T* to = out.at(p, 0);
    for_vectors<L>(width, [&](Index x) LF_LAMBDA {
      Vec<T, L> sum = mix<Length, L>(held, weights, length, from + x, in.row);
      if constexpr (Add) sum = a * load<L>(added + x) + b * sum;
      store<L>(to + x, sum);
    });
  }
}

// Output rows [top, bottom). Row 0 of `in` is input row in_top; row 0 of base and out is output row top.
template <bool Add, class T>
void mix_rows(const Axis& axis, Index top, Index bottom, Rows<T> in, Index in_top, Rows<T> base, Rows<T> out,
              Index planes, Index width, T a, T b) {
  with_lanes<T>(width, [&](auto lanes) LF_LAMBDA {
    for (Index r = top; r < bottom; ++r) {
      const int length = axis.length[r];
      const auto run = [&](auto known) LF_LAMBDA {
        mix_row<known, lanes, Add, T>(static_cast<const T*>(axis.weights) + r * axis.width, length,
                                      in.from_row(axis.first[r] - in_top), Add ? base.from_row(r - top) : base,
                                      out.from_row(r - top), planes, width, a, b);
      };
      switch (length) {
        case 2:
          run(Constant<2>{});
          break;
        case 3:
          run(Constant<3>{});
          break;
        case 4:
          run(Constant<4>{});
          break;
        case 5:
          run(Constant<5>{});
          break;
        default:
          run(Constant<0>{});
      }
    }
  });
}

// Shuffles that cross a 16-byte block are slow. So even and odd inputs are picked within blocks, the weights
// are scrambled to match, and only the finished sum is put back in order.
template <class T, int L>
struct Blocked {
  static constexpr int kBlock = 16 / sizeof(T), kHalf = kBlock / 2;
  static constexpr int output_in(int lane) {
    return lane % kBlock / kHalf * L / 2 + lane / kBlock * kHalf + lane % kHalf;
  }
  template <int Odd>
  struct Pick {
    static constexpr int source(int lane) { return 2 * output_in(lane) + Odd; }
  };
  struct Scramble {
    static constexpr int source(int lane) { return output_in(lane); }
  };
  struct Unscramble {
    static constexpr int source(int i) { return i % (L / 2) / kHalf * kBlock + i / (L / 2) * kHalf + i % kHalf; }
  };
};

template <int R, int L, class T>
LF_INLINE void halve_columns(const Axis& axis, const T* in, Index in_pitch, T* out, Index out_pitch) {
  using Order = Blocked<T, L>;
  const int taps = axis.taps[0];
  const Index lane_pitch = axis.lane_pitch;
  const T* lanes = static_cast<const T*>(axis.lanes);
  in += axis.offset[0];
  for_vectors<L>(axis.outputs, [&](Index i) LF_LAMBDA {
    Vec<T, L> sum[R] = {};
    const auto add_taps = [&](int k, auto count) LF_LAMBDA {
      Vec<T, L> weight[count];
      for (int t = 0; t < count; ++t) {
        const auto in_order = load<L>(lanes + (k + t) * lane_pitch + i);
        weight[t] = shuffle<typename Order::Scramble>(in_order, in_order);
      }
      LF_UNROLL for (int r = 0; r < R; ++r) {
        const T* from = in + r * in_pitch + 2 * i + k;
        const auto left = load<L>(from), right = load<L>(from + L);
        sum[r] += weight[0] * shuffle<typename Order::template Pick<0>>(left, right);
        if constexpr (count == 2) sum[r] += weight[1] * shuffle<typename Order::template Pick<1>>(left, right);
      }
    };
    int k = 0;
    for (; k + 1 < taps; k += 2) add_taps(k, Constant<2>{});
    if (k < taps) add_taps(k, Constant<1>{});
    LF_UNROLL for (int r = 0; r < R; ++r)
        store<L>(out + r * out_pitch + i, shuffle<typename Order::Unscramble>(sum[r], sum[r]));
  });
}

template <int L, int Start>
struct Zip {
  static constexpr int source(int lane) { return Start + lane / 2 + lane % 2 * L; }
};

// Writes up to 2 L elements past the end of each row.
template <int R, int L, class T>
LF_INLINE void double_columns(const Axis& axis, const T* in, Index in_pitch, T* out, Index out_pitch) {
  const Axis local = axis;  // Our stores could alias the original.
  for (Index j = 0; 2 * j < local.outputs; j += L) {
    Vec<T, L> sum[2][R] = {};
    const T* lanes = static_cast<const T*>(local.lanes) + j;
    LF_UNROLL for (int phase = 0; phase < 2; ++phase) for (int k = 0; k < local.taps[phase];
                                                           ++k, lanes += local.lane_pitch) {
      const auto weight = load<L>(lanes);
      LF_UNROLL for (int r = 0; r < R; ++r) sum[phase][r] +=
          weight * load<L>(in + r * in_pitch + j + local.offset[phase] + k);
    }
    LF_UNROLL for (int r = 0; r < R; ++r) {
      store<L>(out + r * out_pitch + 2 * j, shuffle<Zip<L, 0>>(sum[0][r], sum[1][r]));
      store<L>(out + r * out_pitch + 2 * j + L, shuffle<Zip<L, L / 2>>(sum[0][r], sum[1][r]));
    }
  }
}

// Any table, with a pixel's channels as the lanes. With fewer channels than lanes, it runs past each row's end.
template <int R, int L, class T>
LF_INLINE void table_columns(const Axis& axis, Index channels, const T* in, Index in_pitch, T* out, Index out_pitch) {
  const Axis local = axis;
  for_vectors<L>(max<Index>(channels, L), [&](Index c) LF_LAMBDA {
    const T* weights = static_cast<const T*>(local.weights);
    for (Index i = 0; i < local.outputs; ++i, weights += local.width) {
      Vec<T, L> sum[R] = {};
      const T* from = in + local.first[i] * channels + c;
      for (int k = 0, length = local.length[i]; k < length; ++k, from += channels) {
        LF_UNROLL for (int r = 0; r < R; ++r) sum[r] = add_product(sum[r], weights[k], load<L>(from + r * in_pitch));
      }
      LF_UNROLL for (int r = 0; r < R; ++r) store<L>(out + r * out_pitch + i * channels + c, sum[r]);
    }
  });
}

// The rows of `in` must be padded. Those of `out` need kOverrun spare elements, unless it halves one channel.
template <class T>
void mix_columns(const Axis& axis, Index channels, const T* in, Index in_pitch, T* out, Index out_pitch, Index rows) {
  // Several rows at once share the weights and hide the latency of the sums.
  const auto in_groups = [&](auto size, const auto& pass) LF_LAMBDA {
    Index r = 0;
    for (; r + size <= rows; r += size) pass(size, in + r * in_pitch, out + r * out_pitch);
    for (; r < rows; ++r) pass(Constant<1>{}, in + r * in_pitch, out + r * out_pitch);
  };
  const Stencil stencil = channels == 1 ? axis.stencil : Stencil::none;
  const Index parallel = stencil == Stencil::halve   ? axis.outputs
                         : stencil == Stencil::twice ? max<Index>(axis.inputs, 4)
                         : channels > 1              ? max<Index>(channels, 4)
                                                     : 1;
  with_lanes<T>(parallel, [&](auto lanes) LF_LAMBDA {
    constexpr int L = lanes;
    if constexpr (L > 1) {
      if (stencil == Stencil::halve)
        return in_groups(Constant<4>{}, [&](auto size, const T* from, T* to)
                                            LF_LAMBDA { halve_columns<size, L>(axis, from, in_pitch, to, out_pitch); });
      if (stencil == Stencil::twice)
        return in_groups(Constant<4>{}, [&](auto size, const T* from, T* to) LF_LAMBDA {
          double_columns<size, L>(axis, from, in_pitch, to, out_pitch);
        });
    }
    in_groups(Constant<4>{}, [&](auto size, const T* from, T* to)
                                 LF_LAMBDA { table_columns<size, L>(axis, channels, from, in_pitch, to, out_pitch); });
  });
}

}  // namespace lf::LF_ISA
