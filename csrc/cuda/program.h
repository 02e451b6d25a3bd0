// A whole pyramid program as one kernel argument. A block takes one channel of one plane through every step.
#pragma once

#include "pyramid/layout.h"

namespace lf {

constexpr int kPlaneThreads = 256;
// What every GPU grants a block without being asked.
constexpr Index kSharedBytes = 48 << 10;

struct PlaneAxis {
  const std::int32_t* spans;  // [outputs, 2]: the first input and the number of them
  const void* weights;        // [outputs, width], in the type of the arithmetic
  int width, outputs;
};

struct PlaneStep {
  PlaneAxis rows, columns;
  int source, base, mask, target;  // slots, or -1
  double a, b, weight;
  bool identity;
  Finish finish;
};

struct PlaneSlot {
  void* data;  // null for scratch
  Index outer_stride, inner_stride, row_stride;
  DType dtype;
  int width;
  bool one_channel;
  int shared;  // Where later steps find it in shared memory, in elements, or -1.
};

struct PlaneProgram {
  static constexpr int kMostSteps = 18, kMostSlots = 28;
  PlaneStep steps[kMostSteps];
  PlaneSlot slots[kMostSlots];
  int step_count, external;
  Index blocks;
  int inner, channels;
  int between;  // where the result of a step's first pass goes
  int shared_bytes;
  bool wide, round, per_item;
  double epsilon;
  const void* gains;  // one, or one for each item, or null
  void* scores;       // one for each block, in the type of the arithmetic, or null
};
static_assert(sizeof(PlaneProgram) <= 4096, "the limit of a kernel's arguments");

// Both return CUDA's error message, or an empty one.
const char* launch_planes(const PlaneProgram& program, int device, void* stream);
const char* probe_planes(int device);

}  // namespace lf
