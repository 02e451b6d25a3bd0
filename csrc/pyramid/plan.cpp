#include "pyramid/plan.h"

#include <algorithm>
#include <numeric>

namespace lf {
namespace {

// Elements of the finer side that one block covers, so that its buffers stay in the nearest caches.
constexpr Index kBlockElements = 8192;
// Below this many elements, waking another thread costs more than it saves.
constexpr Index kThreadElements = 32768;
constexpr Index kSharedElements = 1 << 20;
// Working memory up to this size is kept between calls.
constexpr Index kKeptBytes = 16 << 20;

Index ceil_div(Index n, Index d) { return (n + d - 1) / d; }
Index whole_lines(Index bytes) { return ceil_div(bytes, 64) * 64; }

#define LF_BLOCK_RUNNER(isa) isa::run_block,
constexpr double (*kBlockRunners[])(const Block&) = {LF_EACH_ISA(LF_BLOCK_RUNNER)};

}  // namespace

Table::Table(Index inputs, std::vector<std::int32_t> first, std::vector<std::int32_t> length,
             std::vector<double> weights)
    : first_(std::move(first)), length_(std::move(length)), weights_(std::move(weights)) {
  Axis axis{};
  axis.inputs = inputs;
  axis.outputs = first_.size();
  axis.width = weights_.size() / first_.size();
  axis.first = first_.data();
  axis.length = length_.data();
  bool identity = inputs == axis.outputs;
  for (Index i = 0; identity && i < inputs; ++i)
    identity = first_[i] == i && length_[i] == 1 && weights_[i * axis.width] == 1;
  if (identity) {
    axis.stencil = Stencil::identity;
  } else if (fit_stencil(axis, axis.outputs > inputs ? 2 : 1)) {
    axis.stencil = axis.outputs > inputs ? Stencil::twice : Stencil::halve;
  }
  narrow_weights_.assign(weights_.begin(), weights_.end());
  narrow_lanes_.assign(lanes_.begin(), lanes_.end());
  axes_[0] = axes_[1] = axis;
  axes_[0].weights = narrow_weights_.data(), axes_[0].lanes = narrow_lanes_.data();
  axes_[1].weights = weights_.data(), axes_[1].lanes = lanes_.data();
}

// A stencil fits if it reads exactly the inputs that the table does. One more, though of zero weight, would
// spread a NaN.
bool Table::fit_stencil(Axis& axis, int phases) {
  const auto origin = [&](Index i) { return phases == 2 ? i / 2 : 2 * i; };
  for (int phase = 0; phase < phases; ++phase) {
    Index low = INT32_MAX, high = INT32_MIN;
    for (Index i = phase; i < axis.outputs; i += phases) {
      low = std::min(low, first_[i] - origin(i));
      high = std::max(high, first_[i] + length_[i] - origin(i));
    }
    for (Index i = phase; i < axis.outputs; i += phases) {
      const Index start = origin(i) + low, end = origin(i) + high;
      if (start < -kPad || end > axis.inputs + kPad) return false;
      if (std::max<Index>(start, 0) != first_[i] || std::min(end, axis.inputs) != first_[i] + length_[i]) return false;
    }
    axis.offset[phase] = low, axis.taps[phase] = high - low;
  }
  axis.lane_pitch = ceil_div(ceil_div(axis.outputs, phases), kPad) * kPad + kOverrun / 2;
  lanes_.assign((axis.taps[0] + axis.taps[1]) * axis.lane_pitch, 0);
  for (Index i = 0; i < axis.outputs; ++i) {
    const int phase = i % phases;
    const Index first_tap = phase * axis.taps[0] + first_[i] - origin(i) - axis.offset[phase];
    for (int k = 0; k < length_[i]; ++k)
      lanes_[(first_tap + k) * axis.lane_pitch + i / phases] = weights_[i * axis.width + k];
  }
  return true;
}

Plan::Plan(Layout layout, std::vector<Step> steps) : layout_(std::move(layout)), steps_(std::move(steps)) {
  const Index outer = layout_.outer, inner = layout_.inner, channels = layout_.channels;
  const int external = layout_.external;
  const bool wide = layout_.wide;
  Index largest = 1;
  for (const Slot& slot : layout_.slots) largest = std::max(largest, slot.height * slot.width * channels);
  elements_ = largest * outer * inner;
  // Small planes travel in groups, which spreads the fixed cost of a step.
  group_planes_ = std::clamp<Index>(kBlockElements / largest, 1, inner);
  inner_groups_ = ceil_div(inner, group_planes_);

  for (std::size_t s = 0; s < layout_.slots.size(); ++s) {
    scratch_offsets_.push_back(scratch_bytes_);
    if (static_cast<int>(s) >= external)
      scratch_bytes_ += whole_lines(group_planes_ * layout_.slots[s].inner_stride * size_of(layout_.slots[s].dtype));
  }
  first_block_.push_back(0);
  for (const Step& step : steps_) {
    const Axis &rows = step.rows->axis(wide), &columns = step.columns->axis(wide);
    const Index width = std::max(columns.inputs, columns.outputs) * channels;
    // An expansion computes a few rows of each block again in the next, so its blocks are taller.
    const Index fewest = rows.outputs > rows.inputs ? 20 : 4;
    const Index wanted = kBlockElements / width * rows.outputs / std::max(rows.inputs, rows.outputs) / 4 * 4;
    const Index height = group_planes_ > 1 ? rows.outputs : std::min(rows.outputs, std::max(wanted, fewest));
    block_rows_.push_back(height);
    first_block_.push_back(first_block_.back() + ceil_div(rows.outputs, height));
    scores_ |= step.score;
    for (Index top = 0; top < rows.outputs; top += height) {
      Index low = rows.inputs, high = 0;
      for (Index r = top; r < std::min(top + height, rows.outputs); ++r) {
        low = std::min<Index>(low, rows.first[r]);
        high = std::max<Index>(high, rows.first[r] + rows.length[r]);
      }
      const Index elements = group_planes_ * std::max(height, high - low) * (width + kPad + kOverrun) + 2 * kOverrun;
      buffer_bytes_ = std::max(buffer_bytes_, whole_lines(elements * (wide ? 8 : 4)));
    }
  }
}

struct Plan::Call {
  const std::uintptr_t* addresses;
  double gain;
  double* scores;
  double (*run_block)(const Block&);
};

void Plan::run_block(const Call& call, Index group, std::size_t s, Index b, char* scratch, char* buffers) const {
  const Index outer = group / inner_groups_, inner = group % inner_groups_ * group_planes_;
  const auto planes = [&](int index) -> Planes {
    if (index < 0) return {};
    const Slot& slot = layout_.slots[index];
    char* data = index >= layout_.external
                     ? scratch + scratch_offsets_[index]
                     : reinterpret_cast<char*>(call.addresses[index]) +
                           (outer * slot.outer_stride + inner * slot.inner_stride) * size_of(slot.dtype);
    return {data, slot.dtype, slot.inner_stride, slot.row_stride};
  };
  const Step& step = steps_[s];
  const Axis& rows = step.rows->axis(layout_.wide);
  const double gain = s + 1 == steps_.size() ? call.gain : 1;
  const double score =
      call.run_block({&rows, &step.columns->axis(layout_.wide), planes(step.source), planes(step.base),
                      planes(step.mask), planes(step.target), step.a * gain, step.b * gain, step.score, layout_.round,
                      layout_.wide, std::min(group_planes_, layout_.inner - inner), layout_.channels,
                      b * block_rows_[s], std::min((b + 1) * block_rows_[s], rows.outputs), buffers, buffer_bytes_});
  if (step.score) call.scores[group * first_block_.back() + first_block_[s] + b] = step.weight * score;
}

double Plan::run(const std::vector<std::uintptr_t>& addresses, double gain, int threads) const {
  for (int s = layout_.inputs; s < layout_.external; ++s)
    prefer_huge_pages(reinterpret_cast<void*>(addresses[s]),
                      layout_.outer * layout_.inner * layout_.slots[s].inner_stride * size_of(layout_.slots[s].dtype));
  if (elements_ < kThreadElements) threads = 1;
  const Index groups = layout_.outer * inner_groups_;
  // Blocks do not depend on the threads, and their scores are added in order.
  std::vector<double> scores(scores_ ? groups * first_block_.back() : 0);
  const Call call{addresses.data(), gain, scores.data(), kBlockRunners[current_level()]};

  // A thread takes a group through all the steps alone. Large planes are shared where they would leave threads
  // idle, or where one for each thread would crowd the others out of the cache.
  const Index size = elements_ / groups;
  const Index shared = size >= kSharedElements ? groups : size >= kThreadElements ? groups % threads : 0;
  const Index scratches = groups > shared ? threads : 1, all_buffers = kBuffers * buffer_bytes_;
  const Index bytes = scratches * scratch_bytes_ + threads * all_buffers;
  thread_local Memory kept;
  Memory passing;
  char* const scratch = (bytes <= kKeptBytes ? kept : passing).reserve(bytes);
  char* const buffers = scratch + scratches * scratch_bytes_;
  const auto blocks = [&](std::size_t s) { return first_block_[s + 1] - first_block_[s]; };

  parallel_for(groups - shared, threads, [&](Index group, int worker) {
    for (std::size_t s = 0; s < steps_.size(); ++s)
      for (Index b = 0; b < blocks(s); ++b)
        run_block(call, group, s, b, scratch + worker * scratch_bytes_, buffers + worker * all_buffers);
  });
  for (Index group = groups - shared; group < groups; ++group)
    for (std::size_t s = 0; s < steps_.size(); ++s)
      parallel_for(blocks(s), threads,
                   [&](Index b, int worker) { run_block(call, group, s, b, scratch, buffers + worker * all_buffers); });
  return std::accumulate(scores.begin(), scores.end(), 0.0);
}

}  // namespace lf
