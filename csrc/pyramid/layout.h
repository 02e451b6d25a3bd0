// A pyramid program's operands and epilogues, as lapgan_fast/pyramid describes them to the CPU and to CUDA.
#pragma once

#include <vector>

#include "runtime.h"

namespace lf {

// What a step does with its result. In the order of Finish in lapgan_fast/pyramid/programs.py.
enum class Finish : int { holes, weighted, l1, l2, charbonnier };

// One operand of a program: an input, an output or an intermediate result.
// It holds images [outer, inner, depth, height, width * channels] with contiguous rows. There are two indices of
// images, so that a mask can repeat over channels. Strides count elements.
struct Slot {
  DType dtype;
  Index depth, height, width;
  Index outer_stride, inner_stride, layer_stride, row_stride;
  bool one_channel;  // True for a mask with one value for all the channels of a pixel.
};

// Callers pass the addresses of the first `external` slots, of which the first `inputs` are only read. The rest
// are scratch, which stays in the cache or in shared memory wherever it can.
struct Layout {
  std::vector<Slot> slots;
  int inputs, external;
  Index outer, inner, channels;
  bool in_float64;  // The arithmetic is float64, not float32.
  bool rounds;      // Each product is rounded, half up, and each target saturates.
  bool per_item;    // There is a loss, and a gradient of it, for each outer index, not one for all.
  double epsilon;   // of Charbonnier's penalty
};

}  // namespace lf
