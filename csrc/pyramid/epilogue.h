// What becomes of one value of a step's result, for the SIMD code and for CUDA alike.
#pragma once

#include <math.h>

#include <type_traits>

#include "pyramid/layout.h"
#include "scalars.h"

#if defined(__AVX2__) && defined(LF_VECTOR_BYTES)
#include <immintrin.h>
#endif

namespace lf::LF_ISA {

LF_INLINE bool is_norm(Finish finish) { return finish >= Finish::l1; }

// Applies a mask. Where it is zero the result is zero, even for a NaN, which a plain product would keep.
template <class T>
LF_INLINE T masked(Finish finish, T value, T mask) {
  const T kept = finish == Finish::holes ? value : mask * value;
  return mask != 0 ? kept : 0;
}

LF_INLINE float square_root(float value) { return sqrtf(value); }
LF_INLINE double square_root(double value) { return sqrt(value); }

template <class T>
LF_INLINE T penalty(Finish norm, T value, T epsilon) {
  if (norm == Finish::l1) return max(value, -value);
  return norm == Finish::l2 ? value * value : square_root(value * value + epsilon * epsilon);
}

// The penalty's derivative.
template <class T>
LF_INLINE T slope(Finish norm, T value, T epsilon) {
  if (norm == Finish::l1) return value > 0 ? 1 : value < 0 ? -1 : 0;
  return norm == Finish::l2 ? 2 * value : value / penalty(norm, value, epsilon);
}

// The rules for integer results follow. V is a float, a double or, with AVX2, a vector of eight floats.

// The nearest value that the integer type Stored holds.
template <class Stored, class T>
LF_INLINE T saturated(T value) {
  constexpr bool is_signed = Stored(-1) < 0;
  // A float cannot hold the largest int32, so that type stops at 2^30, which no pyramid of 16-bit images nears.
  constexpr int bits = sizeof(Stored) == 4 ? 30 : 8 * sizeof(Stored) - is_signed;
  const T lowest = T(is_signed ? -(1 << bits) : 0);
  const T highest = T((1 << bits) - 1);
  return min(max(value, lowest), highest);
}

// Only these two primitives differ between one value and eight. What is stored must be a whole number already.
template <class Stored, class T>
LF_INLINE void store_saturated(Stored* to, T value) {
  *to = static_cast<int>(saturated<Stored>(value));
}
LF_INLINE float round_down(float value) { return __builtin_floorf(value); }

#if defined(__AVX2__) && defined(LF_VECTOR_BYTES)
// The packing instructions saturate as they narrow, at no cost, which the compiler does not see. An int32 needs no
// saturation here, since integers are computed in float only where they fit in 24 bits.
template <class Stored>
LF_INLINE void store_saturated(Stored* to, __m256 values) {
  const __m256i integers = _mm256_cvtps_epi32(values);
  const __m128i low = _mm256_castsi256_si128(integers);
  const __m128i high = _mm256_extracti128_si256(integers, 1);
  const __m128i words =
      std::is_same_v<Stored, std::uint16_t> ? _mm_packus_epi32(low, high) : _mm_packs_epi32(low, high);
  if constexpr (sizeof(Stored) == 1) _mm_storeu_si64(to, _mm_packus_epi16(words, words));
  if constexpr (sizeof(Stored) == 2) _mm_storeu_si128(reinterpret_cast<__m128i*>(to), words);
  if constexpr (sizeof(Stored) == 4) _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), integers);
}
LF_INLINE __m256 round_down(__m256 values) { return _mm256_floor_ps(values); }
#endif

template <class V>
LF_INLINE V round_half_up(V value) {
  return round_down(value + 0.5f);
}
// Weights such as 1/3, which always get float64, can leave an exact tie a little below one half. Adding 2^-30 makes
// every back end round it up.
LF_INLINE double round_half_up(double value) { return __builtin_floor(value + (0.5 + 0x1p-30)); }

}  // namespace lf::LF_ISA
