// One pyramid step, as the SIMD code sees it: target = finish(base_scale * base + product_scale * product), where the
// product is the source times a table along each axis. lapgan_fast/pyramid/programs.py defines the terms.
#pragma once

#include "pyramid/layout.h"
#include "pyramid/table.h"

namespace lf {

// Up to this many interleaved channels, a stencil takes whole vectors of pixels. It then reads past both ends of its
// rows, by fewer elements than the margin.
constexpr int kMostChannels = 4;
constexpr Index kMargin = 4 * kMostTaps * kMostChannels;

enum AxisName { kLayers, kRows, kColumns, kAxes };

// A range of layers, of rows and of columns.
struct Box {
  Span along[kAxes];
};

// Where a step finds a slot. Element x of a row is at
// data[start + image * image_stride + layer * layer_stride + row * row_stride + x].
struct Operand {
  void* data;  // null for an operand that the step does not have
  DType dtype;
  Index start, image_stride, layer_stride, row_stride;
  bool has_margins;  // Whether kMargin elements before and after the data may be read.
  bool one_channel;  // as in Slot
};

// One thread's working memory for a block.
struct Buffers {
  Memory widened;       // the source, converted to the type of the arithmetic
  Memory gathered;      // the source, mixed over its layers; later, a product that still lacks its base
  Memory between;       // the result of the first of the two passes, over rows and over columns
  Memory result;        // the result, before it is masked, scored or rounded
  Memory base_or_mask;  // either of these, converted to the type of the arithmetic
};

// The work of one call of run_block: one step, on the same box of the target in each of several images. The box's
// first column is even, so that a doubling stencil starts on a whole pair of outputs.
struct Block {
  const Layout* layout;
  const Axis* axes;
  Operand source, base, mask, target;
  double base_scale, product_scale;
  Finish finish;
  bool bypass_cache;  // The target is too large to stay in the cache until it is read.
  Index images;
  Box box;
  Buffers* buffers;
};

// Computes a block. With a norm, it returns the sum of the masked penalties and stores their slopes in the target.
#define LF_DECLARE_STEP(isa)            \
  namespace isa {                       \
  double run_block(const Block& block); \
  }
LF_EACH_ISA(LF_DECLARE_STEP)

}  // namespace lf
