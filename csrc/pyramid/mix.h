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

// out = base_scale * base + the sum over k < length of product_scale * weights[k] * in[k * tap_stride].
template <class T>
struct WeightedSum {
  const T* weights;
  Index length, tap_stride;
  T base_scale, product_scale;
  bool bypass_cache;

  // A sum whose weights `mix_along` will take from a table.
  static LF_INLINE WeightedSum scaled(T base_scale, T product_scale, bool bypass_cache = false) {
    return {nullptr, 0, 0, base_scale, product_scale, bypass_cache};
  }
};

constexpr Index kCacheLine = 64;
// Shorter rows have too few whole cache lines to gain from stores that bypass the cache.
constexpr Index kShortestBypass = 8 * kCacheLine;

// Computes a WeightedSum along one row. Length is its number of terms, whose weights then stay in registers, or zero
// if that is known only at run time.
template <int Length, bool HasBase, class T>
class Mixer {
 public:
  LF_INLINE Mixer(const WeightedSum<T>& terms) : terms_(terms) {
    LF_UNROLL for (int k = 0; k < Length; ++k) weights_[k] = terms.product_scale * terms.weights[k];
  }

  // Computes N vectors of L lanes, from element x on. Their sums advance together, which hides the latency of each.
  template <int L, int N, bool Bypass = false>
  LF_INLINE void run(const T* in, const T* base, T* out, Index x) const {
    Vec<T, L> sums[N] = {};
    for (Index k = 0; k < (Length ? Length : terms_.length); ++k) {
      const T weight = Length ? weights_[k] : terms_.product_scale * terms_.weights[k];
      const T* const from = in + k * terms_.tap_stride + x;
      LF_UNROLL for (int v = 0; v < N; ++v) sums[v] = add_product(sums[v], weight, load<L>(from + v * L));
    }
    if constexpr (HasBase) {
      LF_UNROLL for (int v = 0; v < N; ++v) sums[v] =
          add_product(sums[v], terms_.base_scale, load<L>(base + x + v * L));
    }
    LF_UNROLL for (int v = 0; v < N; ++v) {
      if constexpr (Bypass) store_past_cache(out + x + v * L, sums[v]);
      if constexpr (!Bypass) store<L>(out + x + v * L, sums[v]);
    }
  }

  // Computes a whole row. Its whole cache lines go straight to memory, which spares reading them first.
  LF_INLINE void bypass(const T* in, const T* base, T* out, Index width) const {
    constexpr int L = kLanes<T>;
    constexpr int kLine = kCacheLine / sizeof(T);
    Index x = -reinterpret_cast<std::uintptr_t>(out) % kCacheLine / sizeof(T);  // the start of the first whole line
    part_of_line(in, base, out, 0, x);
    for (; x + 2 * kLine <= width; x += 2 * kLine) run<L, 2 * kLine / L, true>(in, base, out, x);
    if (x + kLine <= width) {
      run<L, kLine / L, true>(in, base, out, x);
      x += kLine;
    }
    part_of_line(in, base, out, x, width);
  }

 private:
  // No store may reach past [x, end), since it would fetch a line that is being written past the cache.
  LF_INLINE void part_of_line(const T* in, const T* base, T* out, Index x, Index end) const {
    constexpr int L = 16 / sizeof(T);
    for (; x + L <= end; x += L) run<L, 1>(in, base, out, x);
    for (; x < end; ++x) run<1, 1>(in, base, out, x);
  }

  const WeightedSum<T> terms_;
  T weights_[Length + 1];
};

template <int Length, bool HasBase, class T>
void mix_with_length(const WeightedSum<T>& terms, const Rows<T>& in, const Rows<T>& base, const Rows<T>& out,
                     Extent extent) {
  const Mixer<Length, HasBase, T> mixer(terms);
  const Index width = extent.width;
  // The longer of the two outer loops goes inside.
  const bool swap = extent.images > extent.height;
  const auto ordered = [&](const Rows<T>& rows) LF_LAMBDA {
    return swap ? Rows<T>{rows.data, rows.row, rows.image} : rows;
  };
  const Rows<T> from = ordered(in);
  const Rows<T> added = ordered(base);
  const Rows<T> to = ordered(out);
  const Index outer = swap ? extent.height : extent.images;
  const Index inner = swap ? extent.images : extent.height;
  const auto each_row = [&](const auto& f) LF_LAMBDA {
    for (Index i = 0; i < outer; ++i)
      for (Index r = 0; r < inner; ++r) f(from.at(i, r), HasBase ? added.at(i, r) : nullptr, to.at(i, r));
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
      // The last vector ends with the row, and so may overlap the one before.
      if (x < width) mixer.template run<L, 1>(from, added, to, width - L);
    });
  });
}

// Computes the same weighted sum for every row of every image. `out` must not overlap `in` or `base`.
template <class T>
void mix(const WeightedSum<T>& terms, const Rows<T>& in, const Rows<T>& base, const Rows<T>& out, Extent extent) {
  const auto gapless = [&](Index Rows<T>::*stride) LF_LAMBDA {
    return in.*stride == extent.width && out.*stride == extent.width && (!base.data || base.*stride == extent.width);
  };
  // Rows, and then images, that follow each other without gaps are taken as one long row.
  if (extent.height == 1 || gapless(&Rows<T>::row)) {
    extent = {extent.images, 1, extent.height * extent.width};
    if (gapless(&Rows<T>::image)) extent = {1, 1, extent.images * extent.width};
  }
  with_constant<1, 2, 3, 4, 5>(terms.length, [&](auto length) LF_LAMBDA {
    (base.data ? mix_with_length<length, true, T> : mix_with_length<length, false, T>)(terms, in, base, out, extent);
  });
}

// Rows this long go one at a time, in order. Shorter ones go all of a phase at once, which spreads the cost of a call.
constexpr Index kLongRow = 512;

// Applies a table across rows, for the outputs in `span`. Row 0 of `base` and `out` is the output span.begin, and
// row 0 of `in` is the input `first_input`. Regular outputs of one phase share their weights, and so one call of `mix`.
template <class T>
void mix_along(const Axis& axis, Span span, WeightedSum<T> terms, const Rows<T>& in, Index first_input,
               const Rows<T>& base, const Rows<T>& out, Index images, Index width) {
  const Index period = axis.stencil == Stencil::doubling ? 2 : 1;
  const Index advance = axis.stencil == Stencil::halving ? 2 : 1;
  const bool repeats = axis.stencil != Stencil::none && !axis.varying && (period == 1 || width < kLongRow);
  terms.tap_stride = in.row;
  for (Index i = span.begin, end; i < span.end; i = end) {
    const bool regular = repeats && i >= axis.regular.begin && i < axis.regular.end;
    end = regular ? min(span.end, axis.regular.end) : i + 1;
    for (Index start = i; start < min(i + period, end); ++start) {
      const TableRow row = axis.row(start);
      terms.weights = static_cast<const T*>(axis.weights) + row.weights;
      terms.length = row.length;
      const Index rows_of_phase = (end - start + period - 1) >> (period - 1);
      mix(terms, in.every(advance, row.first - first_input), base.every(period, start - span.begin),
          out.every(period, start - span.begin), {images, rows_of_phase, width});
    }
  }
}

}  // namespace lf::LF_ISA
