// The factors of a convolution's products. A unit is what one lane multiplies at a time: a float32 value, or where the
// CPU has the instruction, a pair of bfloat16 values whose two products are added to a float32 sum.
#pragma once

#include "simd.h"

namespace lf::LF_ISA {

constexpr int L = kLanes<float>;  // the lanes of a vector, each of which holds one unit or one sum
using Sums = Vec<float>;

// load_first and store_first touch only the first `count` lanes, or all if count >= L. Other lanes load as zero.
#ifdef __AVX512F__
LF_INLINE __mmask16 first_lanes(Index count) { return count >= L ? 0xffff : (1u << count) - 1; }
LF_INLINE void store_first(float* to, Sums values, Index count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), values);
}
LF_INLINE Sums load_first(const float* from, Index count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
#else
LF_INLINE void store_first(float* to, Sums values, Index count) {
  if (count >= L) return store<L>(to, values);
  for (int lane = 0; lane < count; ++lane) to[lane] = values[lane];
}
LF_INLINE Sums load_first(const float* from, Index count) {
  if (count >= L) return load<L>(from);
  Sums values{};
  for (int lane = 0; lane < count; ++lane) values[lane] = from[lane];
  return values;
}
#endif

#ifdef __AVX512BF16__
using Unit = std::uint32_t;
constexpr int kValuesPerUnit = 2;

LF_INLINE Sums add_products(Sums sums, Unit factor, Vec<Unit> factors) {
  return _mm512_dpbf16_ps(sums, (__m512bh)factors, (__m512bh)_mm512_set1_epi32(factor));
}

LF_INLINE Sums add_products(Sums sums, Vec<Unit> some, Vec<Unit> others) {
  return _mm512_dpbf16_ps(sums, (__m512bh)some, (__m512bh)others);
}
LF_INLINE Vec<Unit> load_first(const Unit* from, Index count) {
  return (Vec<Unit>)_mm512_maskz_loadu_epi32(first_lanes(count), from);
}

// Packs `count` values so that neighbours share a unit. If count is odd, the last value shares its unit with a zero.
LF_INLINE void pack_along(const float* from, Index count, Unit* to) {
  for (Index i = 0; i < count; i += L) {
    const auto rounded = (__m256i)_mm512_cvtneps_pbh(load_first(from + i, count - i));
    _mm256_mask_storeu_epi32(to + i / 2, first_lanes(min<Index>(L / 2, (count - i + 1) / 2)), rounded);
  }
}

// Packs two rows of `count` values, so that unit i holds from[i] and from[pitch + i]. If the first row is `alone`,
// zeros stand for the second.
LF_INLINE void pack_across(const float* from, Index pitch, bool alone, Index count, Unit* to) {
  const auto widened = [&](const float* row, Index i) LF_LAMBDA {
    const auto rounded = (Vec<std::uint16_t, L>)_mm512_cvtneps_pbh(load_first(row + i, count - i));
    return __builtin_convertvector(rounded, Vec<Unit>);
  };
  for (Index i = 0; i < count; i += L) {
    const Vec<Unit> pairs = alone ? widened(from, i) : widened(from, i) | widened(from + pitch, i) << 16;
    _mm512_mask_storeu_epi32(to + i, first_lanes(count - i), (__m512i)pairs);
  }
}
#else
using Unit = float;
constexpr int kValuesPerUnit = 1;

LF_INLINE Sums add_products(Sums sums, Unit factor, Vec<Unit> factors) { return sums + factor * factors; }
LF_INLINE Sums add_products(Sums sums, Vec<Unit> some, Vec<Unit> others) { return sums + some * others; }

LF_INLINE void pack_along(const float* from, Index count, Unit* to) {
  for (Index i = 0; i < count; i += L) store_first(to + i, load_first(from + i, count - i), count - i);
}

LF_INLINE void pack_across(const float* from, Index, bool, Index count, Unit* to) { pack_along(from, count, to); }
#endif

}  // namespace lf::LF_ISA
