// A table applied across rows, so that each output row is a weighted sum of input rows.
//
// Layers, and columns with their channels, can be seen as rows too, so this serves any table along any axis. All
// passes add a sum's terms in the same order, from zero, so that neither the layout nor the tiles change a bit.
#pragma once

#include "pyramid/table.h"
#include "simd.h"

namespace lf::LF_ISA {

// Rows of several images. Strides count elements.
template <class T>
struct Rows {
  T* data;  // null for an operand that is left out
  Index image, row;
  LF_INLINE T* at(Index i, Index r) const { return data + i * image + r * row; }
  // Rows first, first + step, and so on.
  LF_INLINE Rows every(Index step, Index first) const { return {data ? at(0, first) : nullptr, image, step * row}; }
};

struct Extent {
  Index images, height, width;
};

// out = a * base + the sum over k of b * weights[k] * in[k * tap_stride].
template <class T>
struct Mixture {
  const T* weights;
  Index length, tap_stride;
  T a, b;
  bool bypass_cache;
};

constexpr Index kCacheLine = 64;
// Shorter rows have too few whole cache lines to gain from stores that bypass the cache.
constexpr Index kShortestBypass = 8 * kCacheLine;

// A Length of zero stands for any length. Other lengths keep their weights in registers.
template <int Length, bool Add, class T>
class Mixer {
 public:
  LF_INLINE Mixer(const Mixture<T>& terms) : terms_(terms) {
    LF_UNROLL for (int k = 0; k < Length; ++k) weights_[k] = terms.b * terms.weights[k];
  }

  // N vectors from x on. Their sums advance together, which hides the latency of each.
  template <int L, int N, bool Bypass = false>
  LF_INLINE void run(const T* in, const T* base, T* out, Index x) const {
    Vec<T, L> sums[N] = {};
    for (Index k = 0; k < (Length ? Length : terms_.length); ++k) {
      const T weight = Length ? weights_[k] : terms_.b * terms_.weights[k];
      const T* const from = in + k * terms_.tap_stride + x;
      LF_UNROLL for (int v = 0; v < N; ++v) sums[v] = add_product(sums[v], weight, load<L>(from + v * L));
    }
    if constexpr (Add) {
      LF_UNROLL for (int v = 0; v < N; ++v) sums[v] = add_product(sums[v], terms_.a, load<L>(base + x + v * L));
    }
    LF_UNROLL for (int v = 0; v < N; ++v) {
      if constexpr (Bypass) store_past_cache(out + x + v * L, sums[v]);
      if constexpr (!Bypass) store<L>(out + x + v * L, sums[v]);
    }
  }

  // Whole cache lines go straight to memory, which spares reading them first.
  LF_INLINE void bypass(const T* in, const T* base, T* out, Index width) const {
    constexpr int L = kLanes<T>, kLine = kCacheLine / sizeof(T);
    Index x = 0;
    for (; reinterpret_cast<std::uintptr_t>(out + x) % kCacheLine; ++x) run<1, 1>(in, base, out, x);
    for (; x + 2 * kLine <= width; x += 2 * kLine) run<L, 2 * kLine / L, true>(in, base, out, x);
    if (x + kLine <= width) run<L, kLine / L, true>(in, base, out, x), x += kLine;
    for (; x < width; ++x) run<1, 1>(in, base, out, x);
  }

 private:
  const Mixture<T> terms_;
  T weights_[Length + 1];
};

template <int Length, bool Add, class T>
void mix_known(const Mixture<T>& terms, const Rows<T>& in, const Rows<T>& base, const Rows<T>& out, Extent extent) {
  const Mixer<Length, Add, T> mixer(terms);
  const Index width = extent.width;
  // The longer of the two outer loops goes inside.
  const bool swap = extent.images > extent.height;
  const auto ordered = [&](const Rows<T>& rows) LF_LAMBDA {
    return swap ? Rows<T>{rows.data, rows.row, rows.image} : rows;
  };
  const Rows<T> from = ordered(in), added = ordered(base), to = ordered(out);
  const Index outer = swap ? extent.height : extent.images, inner = swap ? extent.images : extent.height;
  const auto each_row = [&](const auto& f) LF_LAMBDA {
    for (Index i = 0; i < outer; ++i)
      for (Index r = 0; r < inner; ++r) f(from.at(i, r), Add ? added.at(i, r) : nullptr, to.at(i, r));
  };
  if (terms.bypass_cache && width * Index{sizeof(T)} >= kShortestBypass)
    return each_row([&](const T* from, const T* added, T* to) LF_LAMBDA { mixer.bypass(from, added, to, width); });
  with_lanes<T>(width, [&](auto lanes) LF_LAMBDA {
    constexpr int L = lanes;
    // On narrow rows, a loop along the row would cost more than the arithmetic.
    const auto exactly = [&](auto count) LF_LAMBDA {
      each_row([&](const T* from, const T* added, T* to)
                   LF_LAMBDA { mixer.template run<L, count>(from, added, to, 0); });
    };
    if (width == L) return exactly(Constant<1>{});
    if (width == 2 * L) return exactly(Constant<2>{});
    each_row([&](const T* from, const T* added, T* to) LF_LAMBDA {
      Index x = 0;
      for (; x + 4 * L <= width; x += 4 * L) mixer.template run<L, 4>(from, added, to, x);
      for (; x + L < width; x += L) mixer.template run<L, 1>(from, added, to, x);
      if (x < width) mixer.template run<L, 1>(from, added, to, width - L);
    });
  });
}

// The same terms for every row. `out` must not overlap the others.
template <class T>
void mix(const Mixture<T>& terms, const Rows<T>& in, const Rows<T>& base, const Rows<T>& out, Extent extent) {
  const auto gapless = [&](Index Rows<T>::*stride) LF_LAMBDA {
    return in.*stride == extent.width && out.*stride == extent.width && (!base.data || base.*stride == extent.width);
  };
  if (extent.height == 1 || gapless(&Rows<T>::row)) {
    extent = {extent.images, 1, extent.height * extent.width};
    if (gapless(&Rows<T>::image)) extent = {1, 1, extent.images * extent.width};
  }
  with_constant<1, 2, 3, 4, 5>(terms.length, [&](auto length) LF_LAMBDA {
    (base.data ? mix_known<length, true, T> : mix_known<length, false, T>)(terms, in, base, out, extent);
  });
}

// Rows this long go one at a time, in order. Shorter ones go all of a phase at once, which spreads the cost of a call.
constexpr Index kLongRow = 512;

// The outputs in `span`, which is row 0 on of `base` and `out`. Row 0 of `in` is input `first_input`.
template <class T>
void mix_along(const Axis& axis, Span span, Mixture<T> terms, const Rows<T>& in, Index first_input, const Rows<T>& base,
               const Rows<T>& out, Index images, Index width) {
  const Index period = axis.stencil == Stencil::twice ? 2 : 1, advance = axis.stencil == Stencil::halve ? 2 : 1;
  const bool repeats = axis.stencil != Stencil::none && !axis.varying && (period == 1 || width < kLongRow);
  terms.tap_stride = in.row;
  for (Index i = span.begin, end; i < span.end; i = end) {
    const bool regular = repeats && i >= axis.regular.begin && i < axis.regular.end;
    end = regular ? min(span.end, axis.regular.end) : i + 1;
    for (Index start = i; start < min(i + period, end); ++start) {
      const TableRow row = axis.row(start);
      terms.weights = static_cast<const T*>(axis.weights) + row.weights;
      terms.length = row.length;
      mix(terms, in.every(advance, row.first - first_input), base.every(period, start - span.begin),
          out.every(period, start - span.begin), {images, (end - start + period - 1) >> (period - 1), width});
    }
  }
}

}  // namespace lf::LF_ISA
