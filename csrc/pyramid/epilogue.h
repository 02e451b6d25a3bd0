// What becomes of one value of a step's result, for the SIMD code and for CUDA alike.
#pragma once

#include <math.h>

#include "pyramid/layout.h"
#include "scalars.h"

namespace lf::LF_ISA {

LF_INLINE bool is_norm(Finish finish) { return finish >= Finish::l1; }

// Under a zero even a NaN counts for nothing.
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

// Weights such as 1/3 make an exact tie inexact; the nudge settles it the same way on every back end.
LF_INLINE double round_half_up(double value) { return __builtin_floor(value + (0.5 + 0x1p-30)); }
LF_INLINE float round_half_up(float value) { return __builtin_floorf(value + 0.5f); }

// The nearest value that an integer type holds.
template <class Stored, class T>
LF_INLINE T saturated(T value) {
  constexpr bool is_signed = Stored(-1) < 0;
  // A float cannot hold the largest int32, so that type stops at 2^30, which no pyramid of 16-bit images nears.
  constexpr int bits = sizeof(Stored) == 4 ? 30 : 8 * sizeof(Stored) - is_signed;
  return min(max(value, T(is_signed ? -(1 << bits) : 0)), T((1 << bits) - 1));
}

}  // namespace lf::LF_ISA
