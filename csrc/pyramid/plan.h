// A program of pyramid steps, bound to one shape and layout, and its division among threads.
#pragma once

#include <memory>
#include <vector>

#include "pyramid/layout.h"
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

struct Step {
  std::shared_ptr<Table> rows, columns;
  int source, base, mask, target;  // slots, or -1
  double a, b;
  bool score;
  double weight;  // of the score
};

class Plan {
 public:
  Plan(Layout layout, std::vector<Step> steps);

  // Returns the weighted sum of the scores. The gain scales the last step.
  double run(const std::vector<std::uintptr_t>& addresses, double gain, int threads) const;
  Index elements() const { return elements_; }

 private:
  struct Call;
  void run_block(const Call& call, Index group, std::size_t step, Index block, char* scratch, char* buffers) const;

  Layout layout_;
  std::vector<Step> steps_;
  bool scores_ = false;
  Index elements_, group_planes_, inner_groups_, scratch_bytes_ = 0, buffer_bytes_ = 0;
  std::vector<Index> scratch_offsets_, block_rows_, first_block_;
};

}  // namespace lf
