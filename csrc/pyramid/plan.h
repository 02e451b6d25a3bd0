// A program of pyramid steps, bound to one shape and layout, and its division into tiles for the cache and the threads.
//
// Steps come in stages. A large image goes through a stage one tile at a time. Whatever a later step of the stage reads
// is computed, with the rim that it needs, into a window that stays in the cache. So neighbouring tiles repeat a
// little work, and none waits for another.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "address.h"
#include "pyramid/step.h"

namespace lf {

struct StretchedTable {
  std::shared_ptr<Table> table;
  Index seam, period, advance, repeats;
};

struct Step {
  std::array<StretchedTable, kAxes> tables;
  int source, base, mask, target;  // slots, or -1
  double a, b;
  Finish finish;
  double weight;  // of the score
  int stage;      // Consecutive steps with the same number form one.
};

class Plan {
 public:
  Plan(Layout layout, std::vector<Step> steps);

  // `gains` scales the last step, and `losses` gets the weighted sum of the scores. Either may be null. They have the
  // type of the arithmetic, and one value or one for each item.
  void run(const std::vector<Address>& addresses, Address gains, Address losses, int threads) const;
  Index elements() const { return elements_; }

 private:
  struct TiledStage {
    int begin, end;  // its steps
    Index parts[kAxes], tiles, first_tile;
  };
  // How the steps after one use its target.
  struct Use {
    bool in_stage, after_stage;
  };
  struct Call;
  struct Workspace;

  TiledStage tiled(int begin, int end) const;
  Box owned_box(const TiledStage& stage, Index tile, int step) const;
  void find_boxes(const TiledStage& stage, Index tile, Workspace& workspace) const;
  void place_slots(const Call& call, const TiledStage& stage, Index group, char* scratch, Workspace& workspace) const;
  void run_tile(const Call& call, const TiledStage& stage, Index group, Index tile, char* scratch) const;
  void add_up(const std::vector<double>& scores, Address losses) const;

  Layout layout_;
  std::vector<Step> steps_;
  std::vector<std::array<Axis, kAxes>> axes_;
  std::vector<Use> uses_;
  std::vector<TiledStage> stages_;
  Index elements_, group_images_, inner_groups_, tiles_ = 0, scratch_bytes_ = 0;
  std::vector<Index> scratch_offsets_;
  bool bypass_cache_;
};

}  // namespace lf
