// One pyramid step, target = a * base + b * (rows x source x columns^T), as the SIMD code sees it.
#pragma once

#include "runtime.h"

namespace lf {

// Zeros on both sides of a buffered row, and so the farthest that a stencil may reach past a border.
constexpr int kPad = 8;
// Room for a pair of the widest vectors to run past the end of a buffer or of a stencil's weights.
constexpr int kOverrun = 32;

enum class Stencil { none, identity, halve, twice };

// A banded matrix: output i is the sum over k < length[i] of weights[i * width + k] * input[first[i] + k].
//
// Where it has a stride of two, it is also given as a stencil with a weight per output. Borders then need no
// code of their own: their taps fall on the padding, or have other weights.
//   halve: output i      = sum over k < taps[0] of lanes[k][i]               * input[2 i + offset[0] + k]
//   twice: output 2j + p = sum over k < taps[p] of lanes[p * taps[0] + k][j] * input[j + offset[p] + k]
struct Axis {
  Index inputs, outputs, width;
  const std::int32_t *first, *length;
  const void* weights;  // in the type of the arithmetic, as are the lanes
  Stencil stencil;
  int offset[2], taps[2];
  const void* lanes;
  Index lane_pitch;
};

// Planes whose rows are contiguous, with their channels interleaved. Strides count elements.
struct Planes {
  void* data;  // null for an operand that the step does not have
  DType dtype;
  Index plane, row;
};

// Rows [top, bottom) of the targets of some planes.
struct Block {
  const Axis *rows, *columns;
  Planes source, base, mask, target;  // the target is dense
  double a, b;
  bool score;  // Return the sum of mask * |result|, and give the target mask * sign(result). In a step that does not
               // score, a mask only sets the result to zero where it is zero itself.
  bool round;  // Round the product, half up, and saturate the target.
  bool wide;   // The arithmetic is float64, not float32.
  Index planes, channels, top, bottom;
  char* buffers;
  Index buffer_bytes;
};

constexpr int kBuffers = 4;

#define LF_DECLARE_STEP(isa)            \
  namespace isa {                       \
  double run_block(const Block& block); \
  }
LF_EACH_ISA(LF_DECLARE_STEP)

}  // namespace lf
