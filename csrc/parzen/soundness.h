// Constants that the error contract rests on. docs/parzen-errors.md derives them, and Python reads those that it
// needs from _core. Constants that only affect speed are in tuning.h.
#pragma once

#include "runtime.h"

namespace lf {

// A float product adds this many terms before their sum joins the total. Its rounding bounds grow with it.
constexpr Index kSlice = 256;
// In a direct difference, a lane adds this many squares before its sum moves to float64.
constexpr Index kSquaresPerLane = 16;
// The relative error of a float32 squared distance by direct differences is under this.
constexpr double kDifferenceError = 2e-6;
// A limit grows by this share when it is rounded to float32, or compared with a float32 sum of a few terms.
constexpr double kFloatMargin = 1e-6;
// The same for float64.
constexpr double kDoubleMargin = 1e-14;
// More than all that underflow can take from a squared distance, in float32 and in float64.
constexpr double kFloatUnderflow = 1e-30, kDoubleUnderflow = 1e-300;
// A float32 squared distance outside this range may have lost squares to underflow or overflow.
constexpr double kLeastFloatDistance = 1e-25, kMostFloatDistance = 1e37;
// Up to this many dimensions, a squared distance between bytes fits in 32 bits.
constexpr Index kMostByteDimensions = 65536;

}  // namespace lf
