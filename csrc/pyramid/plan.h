// A program of pyramid steps, bound to one shape and layout, and its division among threads.
#pragma once

#include <memory>
#include <vector>

#include "pyramid/step.h"

namespace lf {

// Owns the arrays that an Axis points to.
class Table {
 public:
  Table(Index inputs, std::vector<std::int32_t> first, std::vector<std::int32_t> length, std::vector<double> weights);
  Table(const Table&) = delete;
  const Axis& axis(bool wide) const { return axes_[wide]; }

 private:
  bool fit_stencil(Axis& axis, int phases);

  std::vector<std::int32_t> first_, length_;
  std::vector<double> weights_, lanes_;
  std::vector<float> narrow_weights_, narrow_lanes_;
  Axis axes_[2];
};

// Planes are counted by two indices, so that a mask can repeat over channels. Strides count elements.
struct Slot {
  DType dtype;
  Index height, width, outer_stride, inner_stride, row_stride;
};

struct Step {
  std::shared_ptr<Table> rows, columns;
  int source, base, mask, target;  // slots, or -1
  double a, b;
  bool score;
  double weight;  // of the score
};

class Plan {
 public:
  // Callers pass the addresses of the first `external` slots, of which the first `inputs` are only read. The
  // rest are scratch, which never leaves the cache where a plane fits.
  Plan(std::vector<Slot> slots, std::vector<Step> steps, int inputs, int external, Index outer, Index inner,
       Index channels, bool wide, bool round);

  // Returns the weighted sum of the scores. The gain scales the last step.
  double run(const std::vector<std::uintptr_t>& addresses, double gain, int threads) const;
  Index elements() const { return elements_; }

 private:
  struct Call;
  void run_block(const Call& call, Index group, std::size_t step, Index block, char* scratch, char* buffers) const;

  std::vector<Slot> slots_;
  std::vector<Step> steps_;
  int inputs_, external_;
  Index outer_, inner_, channels_;
  bool wide_, round_, scores_ = false;
  Index elements_, group_planes_, inner_groups_, scratch_bytes_ = 0, buffer_bytes_ = 0;
  std::vector<Index> scratch_offsets_, block_rows_, first_block_;
};

}  // namespace lf
