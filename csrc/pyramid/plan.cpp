#include "pyramid/plan.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace lf {
namespace {

// Small images travel in groups of about this many elements, which spreads the fixed cost of a step.
constexpr Index kGroupElements = 12288;
// The size of a tile's finest level. It is read twice, and so should stay in the L2 or the L3 cache.
constexpr Index kTileElements = 1 << 17;
// The rim of a stage is some sixteen rows, and memory streams best along whole rows. So a tile has at least this
// many rows, and this many elements in each.
constexpr Index kFewestTileRows = 128, kShortestTileRow = 2048;
// Tiles meet on multiples of this many columns, so that two threads seldom write one cache line.
constexpr Index kColumnAlignment = 16;
// A call that moves more than this would push its first results out of the last cache before it returns.
constexpr Index kCacheBytes = 32 << 20;
// Below this many elements, waking another thread costs more than it saves.
constexpr Index kThreadElements = 32768;
// Working memory up to this size is kept between calls.
constexpr Index kKeptBytes = 16 << 20;

constexpr Index kMarginBytes = kMargin * sizeof(double);

Index ceil_div(Index n, Index d) { return (n + d - 1) / d; }
Index with_margins(Index bytes) { return ceil_div(bytes, 64) * 64 + 2 * kMarginBytes; }
Index pixels(const Slot& slot) { return slot.depth * slot.height * slot.width; }
Index pixels(const Box& box) {
  return box.along[kLayers].size() * box.along[kRows].size() * box.along[kColumns].size();
}

// Grows `box` until it holds `more`. Either may be empty.
void extend(Box& box, const Box& more) {
  const bool empty = pixels(box) == 0;
  for (int axis = 0; axis < kAxes && pixels(more); ++axis) {
    Span& span = box.along[axis];
    const Span other = more.along[axis];
    span = empty ? other : Span{std::min(span.begin, other.begin), std::max(span.end, other.end)};
  }
}

// An operand that holds just this box of each image, with no gaps. `data` must have room for the margins too.
Operand dense(char* data, DType dtype, const Box& box, Index channels) {
  const Index row = box.along[kColumns].size() * channels;
  const Index layer = box.along[kRows].size() * row;
  const Index corner =
      box.along[kLayers].begin * layer + box.along[kRows].begin * row + box.along[kColumns].begin * channels;
  return {data + kMarginBytes, dtype, -corner, box.along[kLayers].size() * layer, layer, row, true, false};
}

void copy_box(const Operand& from, const Operand& to, const Box& box, Index channels) {
  const Index size = size_of(from.dtype);
  const auto address = [&](const Operand& operand, Index layer, Index row) {
    const Index offset = layer * operand.layer_stride + row * operand.row_stride + box.along[kColumns].begin * channels;
    return static_cast<char*>(operand.data) + (operand.start + offset) * size;
  };
  for (Index layer = box.along[kLayers].begin; layer < box.along[kLayers].end; ++layer)
    for (Index row = box.along[kRows].begin; row < box.along[kRows].end; ++row)
      std::memcpy(address(to, layer, row), address(from, layer, row), box.along[kColumns].size() * channels * size);
}

#define LF_BLOCK_RUNNER(isa) isa::run_block,
constexpr double (*kBlockRunners[])(const Block&) = {LF_EACH_ISA(LF_BLOCK_RUNNER)};

}  // namespace

Plan::Plan(Layout layout, std::vector<Step> steps) : layout_(std::move(layout)), steps_(std::move(steps)) {
  const Index images = layout_.outer * layout_.inner;
  const Index channels = layout_.channels;
  Index largest = 1;
  for (const Slot& slot : layout_.slots) largest = std::max(largest, pixels(slot) * channels);
  elements_ = largest * images;
  inner_groups_ = ceil_div(layout_.inner, std::max<Index>(kGroupElements / largest, 1));
  group_images_ = ceil_div(layout_.inner, inner_groups_);

  const int count = steps_.size();
  for (const Step& step : steps_) {
    auto& axes = axes_.emplace_back();
    for (int axis = 0; axis < kAxes; ++axis) {
      const auto& [table, seam, period, advance, repeats] = step.tables[axis];
      axes[axis] = table->axis(layout_.in_float64, seam, period, advance, repeats);
    }
  }
  for (int begin = 0, end = 0; begin < count; begin = end) {
    while (end < count && steps_[end].stage == steps_[begin].stage) ++end;
    stages_.push_back(tiled(begin, end));
    tiles_ += stages_.back().tiles;
  }

  // Scratch needs a whole image's worth only if it is read outside the window of a tile.
  std::vector<bool> whole(layout_.slots.size());
  for (const TiledStage& stage : stages_)
    for (int s = stage.begin; s < stage.end; ++s) {
      const int target = steps_[s].target;
      Use use{false, target >= 0 && target < layout_.external};
      for (int later = s + 1; later < count && target >= 0; ++later)
        if (steps_[later].source == target || steps_[later].base == target)
          (later < stage.end ? use.in_stage : use.after_stage) = true;
      uses_.push_back(use);
      if (target >= 0) whole[target] = use.after_stage || stage.tiles == 1;
    }
  Index moved_bytes = 0;
  for (int s = 0; s < static_cast<int>(layout_.slots.size()); ++s) {
    const Index image_bytes = pixels(layout_.slots[s]) * channels * size_of(layout_.slots[s].dtype);
    scratch_offsets_.push_back(scratch_bytes_);
    if (s < layout_.external) moved_bytes += images * image_bytes;
    if (s >= layout_.external && whole[s]) scratch_bytes_ += with_margins(group_images_ * image_bytes);
  }
  bypass_cache_ = moved_bytes > kCacheBytes;
}

// Divides the steps [begin, end) into tiles. Layers are divided first, then rows, and columns only if that is not
// enough.
Plan::TiledStage Plan::tiled(int begin, int end) const {
  Index size[kAxes] = {};
  for (int s = begin; s < end; ++s)
    for (int axis = 0; axis < kAxes; ++axis)
      size[axis] = std::max({size[axis], axes_[s][axis].inputs, axes_[s][axis].outputs});
  const Index row = size[kColumns] * layout_.channels;
  const Index most[kAxes] = {size[kLayers], size[kRows] / kFewestTileRows,
                             std::min(row / kShortestTileRow, size[kColumns] / kColumnAlignment)};
  const Index wanted = ceil_div(size[kLayers] * size[kRows] * row, kTileElements);
  TiledStage stage{begin, end, {}, 1, tiles_};
  for (int axis = 0; axis < kAxes; ++axis) {
    stage.parts[axis] = std::max<Index>(1, std::min(most[axis], wanted / stage.tiles));
    stage.tiles *= stage.parts[axis];
  }
  return stage;
}

// The part of a step's target that this tile stores and scores. The tiles' owned boxes cover it exactly once.
Box Plan::owned_box(const TiledStage& stage, Index tile, int step) const {
  Box box;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const Index size = axes_[step][axis].outputs;
    const Index parts = stage.parts[axis];
    const Index alignment = axis == kColumns ? kColumnAlignment : 1;
    const auto edge = [&](Index part) { return part == parts ? size : size * part / parts / alignment * alignment; };
    box.along[axis] = {edge(tile % parts), edge(tile % parts + 1)};
    tile /= parts;
  }
  return box;
}

struct Plan::Call {
  const Address* addresses;
  Address grad_loss;
  double* scores;  // for each group and tile, or null
  double (*run_block)(const Block&);
};

// One thread's state during a tile.
struct Plan::Workspace {
  std::vector<Box> boxes;       // that each step computes
  std::vector<Operand> homes;   // where the whole of each slot lies
  std::vector<Operand> places;  // where the steps find each slot: at its home, or in a window
  Memory windows;
  Buffers buffers;

  void trim() {
    for (Memory* memory :
         {&windows, &buffers.widened, &buffers.gathered, &buffers.between, &buffers.result, &buffers.base_or_mask})
      memory->trim(kKeptBytes);
  }
};

// Finds the box that each step must compute, from the last step back. It is what the tile owns of the step's target,
// and what the later steps read of it.
void Plan::find_boxes(const TiledStage& stage, Index tile, Workspace& workspace) const {
  workspace.boxes.resize(steps_.size());
  for (int s = stage.end - 1; s >= stage.begin; --s) {
    Box& box = workspace.boxes[s];
    if (stage.tiles == 1) {
      for (int axis = 0; axis < kAxes; ++axis) box.along[axis] = {0, axes_[s][axis].outputs};
      continue;
    }
    box = uses_[s].in_stage && !uses_[s].after_stage ? Box{} : owned_box(stage, tile, s);
    for (int later = s + 1; later < stage.end && uses_[s].in_stage; ++later) {
      const Box& outputs = workspace.boxes[later];
      if (steps_[later].base == steps_[s].target) extend(box, outputs);
      if (steps_[later].source != steps_[s].target || !pixels(outputs)) continue;
      Box inputs;
      for (int axis = 0; axis < kAxes; ++axis) inputs.along[axis] = axes_[later][axis].inputs_of(outputs.along[axis]);
      extend(box, inputs);
    }
    box.along[kColumns].begin &= ~Index{1};  // A block starts on an even column.
  }
}

// Sets the workspace's homes and places, for this group of images and the boxes that find_boxes found.
void Plan::place_slots(const Call& call, const TiledStage& stage, Index group, char* scratch,
                       Workspace& workspace) const {
  const Index outer = group / inner_groups_;
  const Index inner = group % inner_groups_ * group_images_;
  const Index channels = layout_.channels;
  workspace.homes.resize(layout_.slots.size());
  for (int s = 0; s < static_cast<int>(layout_.slots.size()); ++s) {
    const Slot& slot = layout_.slots[s];
    if (s < layout_.external) {
      const Index start = outer * slot.outer_stride + inner * slot.inner_stride;
      workspace.homes[s] = {Pointer{call.addresses[s]}, slot.dtype,      start, slot.inner_stride,
                            slot.layer_stride,          slot.row_stride, false, slot.one_channel};
    } else {
      const Box all{{{0, slot.depth}, {0, slot.height}, {0, slot.width}}};
      workspace.homes[s] = dense(scratch + scratch_offsets_[s], slot.dtype, all, channels);
    }
  }
  workspace.places = workspace.homes;
  if (stage.tiles == 1) return;

  const auto window_bytes = [&](int s) {
    if (!uses_[s].in_stage) return Index{0};
    return with_margins(pixels(workspace.boxes[s]) * channels * size_of(layout_.slots[steps_[s].target].dtype));
  };
  Index bytes = 0;
  for (int s = stage.begin; s < stage.end; ++s) bytes += window_bytes(s);
  char* window = workspace.windows.reserve(bytes);
  for (int s = stage.begin; s < stage.end; window += window_bytes(s++))
    if (const int target = steps_[s].target; uses_[s].in_stage)
      workspace.places[target] = dense(window, layout_.slots[target].dtype, workspace.boxes[s], channels);
}

void Plan::run_tile(const Call& call, const TiledStage& stage, Index group, Index tile, char* scratch) const {
  thread_local Workspace kept;
  Workspace& workspace = kept;
  find_boxes(stage, tile, workspace);
  place_slots(call, stage, group, scratch, workspace);
  const auto place = [&](int slot) { return slot < 0 ? Operand{} : workspace.places[slot]; };
  const Index images = std::min(group_images_, layout_.inner - group % inner_groups_ * group_images_);
  double score = 0;
  for (int s = stage.begin; s < stage.end; ++s) {
    const Step& step = steps_[s];
    if (!pixels(workspace.boxes[s])) continue;
    double grad = 1;
    if (call.grad_loss && &step == &steps_.back()) {
      const Index item = layout_.per_item ? group / inner_groups_ : 0;
      grad = layout_.in_float64 ? reinterpret_cast<double*>(call.grad_loss)[item]
                                : reinterpret_cast<float*>(call.grad_loss)[item];
    }
    const bool bypass = bypass_cache_ && step.target < layout_.external && !uses_[s].in_stage;
    const Block block{&layout_,
                      axes_[s].data(),
                      place(step.source),
                      place(step.base),
                      place(step.mask),
                      place(step.target),
                      step.base_scale * grad,
                      step.product_scale * grad,
                      step.finish,
                      bypass,
                      images,
                      workspace.boxes[s],
                      &workspace.buffers};
    score += step.weight * call.run_block(block);
    // A target that was computed into a window goes home too, if it is needed after this stage.
    if (stage.tiles > 1 && uses_[s].in_stage && uses_[s].after_stage)
      copy_box(place(step.target), workspace.homes[step.target], owned_box(stage, tile, s), layout_.channels);
  }
  if (call.scores) call.scores[group * tiles_ + stage.first_tile + tile] = score;
  workspace.trim();
}

// The tiles do not depend on the number of threads and their scores are added in order, so neither does the loss.
void Plan::add_up(const std::vector<double>& scores, Address losses) const {
  const Index items = layout_.per_item ? layout_.outer : 1;
  const Index each = scores.size() / items;
  for (Index item = 0; item < items; ++item) {
    const double loss = std::accumulate(scores.begin() + item * each, scores.begin() + (item + 1) * each, 0.0);
    if (layout_.in_float64) reinterpret_cast<double*>(losses)[item] = loss;
    if (!layout_.in_float64) reinterpret_cast<float*>(losses)[item] = loss;
  }
}

void Plan::run(const std::vector<Address>& addresses, Address grad_loss, Address losses, int threads) const {
  if (elements_ < kThreadElements) threads = 1;
  const Index groups = layout_.outer * inner_groups_;
  std::vector<double> scores(losses ? groups * tiles_ : 0);
  const Call call{addresses.data(), grad_loss, losses ? scores.data() : nullptr,
                  kBlockRunners[current_instruction_set()]};

  // A thread takes a group through all the stages alone. Images of several tiles are shared where they would leave
  // threads idle, or where scratch for each thread would take much memory.
  const bool divisible = tiles_ > static_cast<Index>(stages_.size());
  Index shared = 0;  // how many groups have their tiles shared among the threads
  if (divisible) shared = threads * scratch_bytes_ > kKeptBytes ? groups : groups % threads;
  thread_local Memory kept;
  char* const scratch = kept.reserve((groups > shared ? threads : 1) * scratch_bytes_);

  parallel_for(groups - shared, threads, [&](Index group, int worker) {
    for (const TiledStage& stage : stages_)
      for (Index tile = 0; tile < stage.tiles; ++tile)
        run_tile(call, stage, group, tile, scratch + worker * scratch_bytes_);
  });
  for (Index group = groups - shared; group < groups; ++group)
    for (const TiledStage& stage : stages_)
      parallel_for(stage.tiles, threads, [&](Index tile, int) { run_tile(call, stage, group, tile, scratch); });
  kept.trim(kKeptBytes);
  if (losses) add_up(scores, losses);
}

}  // namespace lf
