// One pyramid step, target = finish(a * base + b * (source times a table along each axis)), as the SIMD code sees it.
#pragma once

#include "pyramid/layout.h"
#include "pyramid/table.h"

namespace lf {

// Up to this many interleaved channels, a stencil takes whole vectors of pixels. It then reads past both ends of its
// rows, by fewer elements than the margin.
constexpr int kMostChannels = 4;
constexpr Index kMargin = 4 * kMostTaps * kMostChannels;

enum AxisName { kLayers, kRows, kColumns, kAxes };

struct Box {
  Span along[kAxes];
};

// Element (image, layer, row, x) is at data[start + image * image_stride + layer * layer_stride + row * row_stride +
// x].
struct Operand {
  void* data;  // null for an operand that the step does not have
  DType dtype;
  Index start, image_stride, layer_stride, row_stride;
  bool has_margins, one_channel;
};

// One thread's working memory for a block.
struct Buffers {
  Memory widened, gathered, between, result, other;
};

// One box of the targets of some images. Its first column is even.
struct Block {
  const Layout* layout;
  const Axis* axes;
  Operand source, base, mask, target;
  double a, b;
  Finish finish;
  bool bypass_cache;  // The target is too large to stay in the cache until it is read.
  Index images;
  Box box;
  Buffers* buffers;
};

// With a norm, it returns the sum of the masked penalties, and the target gets their slopes.
#define LF_DECLARE_STEP(isa)            \
  namespace isa {                       \
  double run_block(const Block& block); \
  }
LF_EACH_ISA(LF_DECLARE_STEP)

}  // namespace lf
