// Runs of stored elements to and from the type that the arithmetic uses. The compiler vectorises these loops.
#pragma once

#include "simd.h"

namespace lf::LF_ISA {

template <class S, class T>
LF_INLINE void convert(const S* __restrict from, T* __restrict to, Index n) {
  Index i = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<S, Half> && std::is_same_v<T, float>)
    for (; i + 8 <= n; i += 8)
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  if constexpr (std::is_same_v<S, float> && std::is_same_v<T, Half>)
    for (; i + 8 <= n; i += 8)
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0));
#endif
#ifdef __AVX2__
  // Left alone, the compiler widens 32 bytes at a time through three rounds of shuffles.
  if constexpr (std::is_same_v<S, std::uint8_t> && std::is_same_v<T, float>)
    for (; i + 8 <= n; i += 8)
      _mm256_storeu_ps(to + i, _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from + i))));
#endif
  for (; i < n; ++i) assign(to[i], value_of(from[i]));
}

// Elements [offset, offset + n) of an array of dtype.
template <class T>
void widen(const void* from, DType dtype, Index offset, T* to, Index n) {
  with_type(dtype, [&](auto* tag)
                       LF_LAMBDA { convert(static_cast<const std::decay_t<decltype(*tag)>*>(from) + offset, to, n); });
}

template <class T>
void narrow(const T* from, void* to, DType dtype, Index offset, Index n) {
  with_type(dtype, [&](auto* tag) LF_LAMBDA { convert(from, static_cast<decltype(tag)>(to) + offset, n); });
}

}  // namespace lf::LF_ISA
