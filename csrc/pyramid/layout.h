// The operands of a pyramid program, as lapgan_fast/pyramid/layout.py describes them to the CPU and to CUDA.
#pragma once

#include <vector>

#include "runtime.h"

namespace lf {

// Planes are counted by two indices, so that a mask can repeat over channels. Strides count elements.
struct Slot {
  DType dtype;
  Index height, width, outer_stride, inner_stride, row_stride;
};

// Callers pass the addresses of the first `external` slots, of which the first `inputs` are only read. The rest
// are scratch, which never leaves the cache or shared memory where a plane fits.
struct Layout {
  std::vector<Slot> slots;
  int inputs, external;
  Index outer, inner, channels;
  bool wide, round;
};

}  // namespace lf
