// Runs of stored elements to and from the type that the arithmetic uses. The compiler vectorises these loops.
#pragma once

#include "simd.h"

namespace lf::LF_ISA {

struct Half {
  std::uint16_t bits;
};
struct BFloat {
  std::uint16_t bits;
};

template <class T>
constexpr DType kDType = sizeof(T) == 4 ? DType::f32 : DType::f64;

// Calls f with a null pointer to the C++ type of dtype.
template <class F>
LF_INLINE void with_type(DType dtype, const F& f) {
  switch (dtype) {
    case DType::f32: return f(static_cast<float*>(nullptr));
    case DType::f64: return f(static_cast<double*>(nullptr));
    case DType::f16: return f(static_cast<Half*>(nullptr));
    case DType::bf16: return f(static_cast<BFloat*>(nullptr));
    case DType::u8: return f(static_cast<std::uint8_t*>(nullptr));
    case DType::i16: return f(static_cast<std::int16_t*>(nullptr));
    case DType::i8: return f(static_cast<std::int8_t*>(nullptr));
  }
}

template <class S>
LF_INLINE S value_of(S stored) { return stored; }
LF_INLINE float value_of(BFloat stored) { return bit_cast<float>(std::uint32_t{stored.bits} << 16); }
LF_INLINE float value_of(Half stored) {
  const std::uint32_t magnitude = stored.bits & 0x7fffu, sign = (stored.bits & 0x8000u) << 16;
  const std::uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  const auto subnormal = bit_cast<std::uint32_t>(static_cast<int>(magnitude) * 0x1p-24f);
  return bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
}

// Floats round to the nearest, ties to even.
template <class S, class T>
LF_INLINE void assign(S& stored, T value) { stored = static_cast<S>(value); }
template <class T>
LF_INLINE void assign(BFloat& stored, T value) {
  const auto bits = bit_cast<std::uint32_t>(static_cast<float>(value));
  stored.bits = (value != value ? 0x7fc00000u : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <class T>
LF_INLINE void assign(Half& stored, T value) {
  const auto bits = bit_cast<std::uint32_t>(static_cast<float>(value)), magnitude = bits & 0x7fffffffu;
  // In a sum with 0.5, a subnormal half's last bit is the float's last bit, so the adder does the rounding.
  const std::uint32_t subnormal = bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
  const std::uint32_t normal = min((magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13, 0x7c00u);
  const std::uint32_t finite = magnitude < (113u << 23) ? subnormal : normal;
  stored.bits = (bits >> 16 & 0x8000) | (magnitude > 0x7f800000u ? 0x7e00 : finite);
}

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
  with_type(dtype, [&](auto* tag) LF_LAMBDA { convert(static_cast<const std::decay_t<decltype(*tag)>*>(from) + offset, to, n); });
}

template <class T>
void narrow(const T* from, void* to, DType dtype, Index offset, Index n) {
  with_type(dtype, [&](auto* tag) LF_LAMBDA { convert(from, static_cast<decltype(tag)>(to) + offset, n); });
}

}  // namespace lf::LF_ISA
