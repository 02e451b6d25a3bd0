// Single elements of every stored type, for the SIMD code and for CUDA alike.
#pragma once

#include "runtime.h"

#ifdef __CUDACC__
#define LF_INLINE __device__ __forceinline__
#define LF_LAMBDA
#else
#define LF_INLINE inline __attribute__((always_inline))
#define LF_LAMBDA __attribute__((always_inline))
#endif

namespace lf::LF_ISA {

template <class V>
LF_INLINE V min(V a, V b) {
  return a < b ? a : b;
}
template <class V>
LF_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
LF_INLINE Index ceil_div(Index n, Index d) { return (n + d - 1) / d; }
LF_INLINE Index round_up(Index n, Index step) { return (n + step - 1) / step * step; }

template <class To, class From>
LF_INLINE To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// The bits of a float16 and of a bfloat16. `value_of` reads them and `assign` writes them.
struct Half {
  std::uint16_t bits;
};
struct BFloat {
  std::uint16_t bits;
};

// The DType of float or double.
template <class T>
constexpr DType kDType = sizeof(T) == 4 ? DType::f32 : DType::f64;

// Calls f with a null pointer to the C++ type of dtype.
template <class F>
LF_INLINE void with_type(DType dtype, const F& f) {
  switch (dtype) {
    case DType::f32:
      return f(static_cast<float*>(nullptr));
    case DType::f64:
      return f(static_cast<double*>(nullptr));
    case DType::f16:
      return f(static_cast<Half*>(nullptr));
    case DType::bf16:
      return f(static_cast<BFloat*>(nullptr));
    case DType::u8:
      return f(static_cast<std::uint8_t*>(nullptr));
    case DType::i16:
      return f(static_cast<std::int16_t*>(nullptr));
    case DType::i8:
      return f(static_cast<std::int8_t*>(nullptr));
    case DType::u16:
      return f(static_cast<std::uint16_t*>(nullptr));
    case DType::i32:
      return f(static_cast<std::int32_t*>(nullptr));
  }
}

// A float32 has 23 bits of mantissa and an exponent biased by 127, and a float16 has 10 bits and a bias of 15. So
// converting shifts by 13 bits and adds 112 to the exponent, or twice that to keep infinities and NaNs what they are.
// 0x7c00 is the float16 infinity, and 0x400 is its smallest normal number, whose float32 exponent is 113.

// A stored element as a number that arithmetic can take.
template <class S>
LF_INLINE S value_of(S stored) {
  return stored;
}
LF_INLINE float value_of(BFloat stored) { return bit_cast<float>(std::uint32_t{stored.bits} << 16); }
LF_INLINE float value_of(Half stored) {
  const std::uint32_t magnitude = stored.bits & 0x7fffu;
  const std::uint32_t sign = (stored.bits & 0x8000u) << 16;
  const std::uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  const auto subnormal = bit_cast<std::uint32_t>(static_cast<int>(magnitude) * 0x1p-24f);
  return bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
}

// Stores a number as an element of another type. Floats round to the nearest, ties to even.
template <class S, class T>
LF_INLINE void assign(S& stored, T value) {
  stored = static_cast<S>(value);
}
template <class T>
LF_INLINE void assign(BFloat& stored, T value) {
  const auto bits = bit_cast<std::uint32_t>(static_cast<float>(value));
  stored.bits = (value != value ? 0x7fc00000u : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <class T>
LF_INLINE void assign(Half& stored, T value) {
  const auto bits = bit_cast<std::uint32_t>(static_cast<float>(value));
  const std::uint32_t magnitude = bits & 0x7fffffffu;
  // In a sum with 0.5, a subnormal half's last bit is the float's last bit, so the adder does the rounding.
  const std::uint32_t subnormal = bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
  const std::uint32_t normal = min((magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13, 0x7c00u);
  const std::uint32_t finite = magnitude < (113u << 23) ? subnormal : normal;
  stored.bits = (bits >> 16 & 0x8000) | (magnitude > 0x7f800000u ? 0x7e00 : finite);
}

}  // namespace lf::LF_ISA
