// Portable vectors, for the files that are compiled once per instruction set.
//
// Those files call no inline function from outside the LF_ISA namespace, the standard library included: the
// linker keeps one copy of each, and it could be the AVX-512 one.
#pragma once

#include <type_traits>
#include <utility>

#include "scalars.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define LF_UNROLL _Pragma("GCC unroll 16")

namespace lf::LF_ISA {

// How many elements of T fit in this instruction set's widest vector.
template <class T>
constexpr int kLanes = LF_VECTOR_BYTES / sizeof(T);

// Passes a number to a generic lambda as a compile-time constant.
template <int N>
using Constant = std::integral_constant<int, N>;

// A vector of L lanes. One lane is a plain T, so that the same code serves the ends of rows.
template <class T, int L>
struct VectorOf {
  typedef T type __attribute__((vector_size(L * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(L * sizeof(T)), aligned(1), may_alias));
};
template <class T>
struct VectorOf<T, 1> {
  using type = T;
  using unaligned = T;
};
template <class T, int L = kLanes<T>>
using Vec = typename VectorOf<T, L>::type;

// The signed integer as wide as T, which is also the lane of a comparison.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

template <int L, class T>
LF_INLINE Vec<T, L> load(const T* p) {
  return *reinterpret_cast<const typename VectorOf<T, L>::unaligned*>(p);
}
template <int L, class T>
LF_INLINE void store(T* p, Vec<T, L> v) {
  *reinterpret_cast<typename VectorOf<T, L>::unaligned*>(p) = v;
}
// A non-temporal store, which writes to memory without first reading the cache line. The address must be aligned.
// Other threads see the values only after finish_stores_past_cache.
template <class T>
LF_INLINE void store_past_cache(T* p, Vec<T> v) {
#if defined(__AVX512F__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(p), bit_cast<__m512i>(v));
#elif defined(__AVX2__) && LF_VECTOR_BYTES == 32
  _mm256_stream_si256(reinterpret_cast<__m256i*>(p), bit_cast<__m256i>(v));
#elif defined(__SSE2__) && LF_VECTOR_BYTES == 16
  _mm_stream_si128(reinterpret_cast<__m128i*>(p), bit_cast<__m128i>(v));
#else
  store<kLanes<T>>(p, v);
#endif
}
LF_INLINE void finish_stores_past_cache() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// A vector with `value` in every lane. Subtracting zero keeps the sign of -0, which adding it would lose.
template <int L, class T>
LF_INLINE Vec<T, L> splat(T value) {
  return value - Vec<T, L>{};
}

// sum + a * b, rounded once wherever the CPU can. Vectors always are, but the compiler may turn a loop over scalars
// into vector products and separate additions, and a narrow image would then round differently from a wide one.
template <class V, class Factor>
LF_INLINE V add_product(V sum, Factor a, V b) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  if constexpr (std::is_same_v<V, float>) return __builtin_fmaf(a, b, sum);
  if constexpr (std::is_same_v<V, double>) return __builtin_fma(a, b, sum);
#endif
  return sum + a * b;
}

template <class Pattern, class V, std::size_t... I>
LF_INLINE V shuffle_lanes(V a, V b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::source(I)...});
#endif
}

// Lane i of the result is lane Pattern::source(i) of a followed by b.
template <class Pattern, class V>
LF_INLINE V shuffle(V a, V b) {
  return shuffle_lanes<Pattern>(a, b, std::make_index_sequence<sizeof a / sizeof a[0]>{});
}

template <int L, class T>
LF_INLINE T sum_lanes(Vec<T, L> v) {
  if constexpr (L == 1) {
    return v;
  } else {
    struct Halves {
      Vec<T, L / 2> low, high;
    } halves;
    __builtin_memcpy(&halves, &v, sizeof v);
    return sum_lanes<L / 2, T>(halves.low + halves.high);
  }
}

// Calls f with n as a constant if it is one of the Values, and else with a constant zero.
template <int... Values, class F>
LF_INLINE void with_constant(Index n, const F& f) {
  if (!((n == Values && (f(Constant<Values>{}), true)) || ...)) f(Constant<0>{});
}

// Calls f with the widest lane count that fits in n.
template <class T, class F>
LF_INLINE void with_lanes(Index n, const F& f) {
  if (n >= kLanes<T>) return f(Constant<kLanes<T>>{});
  if constexpr ((kLanes<T>) > 8)
    if (n >= 8) return f(Constant<8>{});
  if constexpr ((kLanes<T>) > 4)
    if (n >= 4) return f(Constant<4>{});
  f(Constant<1>{});
}

// Covers [0, n) with vectors, for n >= L. The last one overlaps its neighbour, so it must be
// harmless for f to visit an element twice.
template <int L, class F>
LF_INLINE void for_vectors(Index n, const F& f) {
  for (Index i = 0; i < n - L; i += L) f(i);
  f(n - L);
}

}  // namespace lf::LF_ISA
