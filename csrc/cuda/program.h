// A stage of a pyramid program as one kernel argument. A block takes one tile of one channel of one plane through
// every step of the stage. lapgan_fast/pyramid/stages.py chooses the tiles, and where each slot lies in shared memory.
#pragma once

#include "pyramid/layout.h"

namespace lf {

// The threads of a block. block_sum needs a power of two.
constexpr int kPlaneThreads = 256;
// The shared memory that every GPU grants a block without being asked for more.
constexpr int kSharedBytes = 48 << 10;

// The half-open ranges of one step along one axis, for one tile. In the order of Extent in stages.py.
struct Extent {
  std::int32_t first, end;              // The outputs that the tile computes, which include a rim for later steps.
  std::int32_t own_first, own_end;      // Those that it stores and scores. No other tile does.
  std::int32_t input_first, input_end;  // The inputs that it reads.
};

struct PlaneAxis {
  const std::int32_t* spans;  // [outputs, 2]: the first input and the number of them
  const void* weights;        // [outputs, taps], in the type of the arithmetic
  int taps, inputs, outputs;
};

struct PlaneStep {
  PlaneAxis rows, columns;
  int source, base, mask, target;  // slots, or -1
  double base_scale, product_scale, weight;
  bool identity;
  Finish finish;
};

struct PlaneSlot {
  void* data;  // null if it lives only in shared memory
  Index outer_stride, inner_stride, row_stride;
  DType dtype;
  bool one_channel;
  int shared;  // Where later steps find the tile's part in shared memory, in elements, or -1.
  int writer;  // The step that puts it there.
};

struct PlaneTiles {
  const Extent* extents;  // [count, steps], or null if one tile spans the axis
  int count;
};

struct PlaneProgram {
  // These limits keep the whole structure within the size of a kernel's arguments.
  static constexpr int kMostSteps = 18, kMostSlots = 28;
  PlaneStep steps[kMostSteps];
  PlaneSlot slots[kMostSlots];
  int step_count;
  PlaneTiles down, across;
  int blocks, inner, channels;
  int between;  // where the result of a step's first pass goes in shared memory, in elements
  int shared_bytes;
  bool in_float64, rounds, per_item;
  double epsilon;
  const void* grad_loss;  // scales the last step: one value, one for each item, or null
  void* scores;           // one for each block, in the type of the arithmetic, or null
  Index scores_stride;    // from one outer index's scores to the next one's
};
static_assert(sizeof(PlaneProgram) <= 4096, "the limit of a kernel's arguments");

// The sums that turn scores [items, count] into losses [items]. A block takes an item.
struct ScoreSums {
  const void* scores;
  void* losses;
  int items, count;
  bool in_float64;
};

// Each returns CUDA's error message, or an empty one.
const char* launch_sums(const ScoreSums& sums, int device, void* stream);
const char* launch_planes(const PlaneProgram& program, int device, void* stream);
const char* probe_planes(int device);

}  // namespace lf
