// A program of pyramid steps, bound to one shape and layout, and its division into tiles for the cache and the threads.
//
// Steps come in stages. A large image goes through a stage one tile at a time. Whatever a later step of the stage reads
// is computed, with the rim of extra pixels that it needs, into a window that stays in the cache. So neighbouring tiles
// repeat a little work, and none waits for another.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "address.h"
#include "pyramid/step.h"

namespace lf {

// Table in lapgan_fast/pyramid/tables.py explains the fields.
struct StretchedTable {
  std::shared_ptr<Table> table;
  Index seam, period, advance, repeats;
};

// Step in lapgan_fast/pyramid/programs.py explains the fields.
struct Step {
  std::array<StretchedTable, kAxes> tables;
  int source, base, mask, target;  // slots, or -1
  double base_scale, product_scale;
  Finish finish;
  double weight;  // of the score
  int stage;      // Consecutive steps with the same number form a stage.
};

class Plan {
 public:
  Plan(Layout layout, std::vector<Step> steps);

  // `grad_loss` scales the last step, and `losses` gets the weighted sum of the penalties. Either may be null. They
  // have the type of the arithmetic, and one value or one for each item.
  void run(const std::vector<Address>& addresses, Address grad_loss, Address losses, int threads) const;
  Index elements() const { return elements_; }

 private:
  struct TiledStage {
    int begin, end;      // its steps
    Index parts[kAxes];  // how many tiles lie along each axis
    Index tiles;         // their product
    Index first_tile;    // the number of tiles in the stages before
  };
  // Whether a step's target is read later in its own stage, and whether it is read or returned after that stage.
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
  Index elements_;           // of the largest slot, over all images
  Index group_images_;       // how many images go through the steps together
  Index inner_groups_;       // how many such groups each outer index has
  Index tiles_ = 0;          // of one image, over all stages
  Index scratch_bytes_ = 0;  // that one group needs
  std::vector<Index> scratch_offsets_;
  bool bypass_cache_;
};

}  // namespace lf
