// The bodies of the CUDA kernels. They also compile for the host, where tests run them on real threads.
#pragma once

#include <type_traits>

#include "cuda/program.h"
#include "pyramid/epilogue.h"

namespace lf::LF_ISA {

// Thread 0 gets the sum of all threads' values. The tree is fixed, so that every run gives the same bits.
template <class Barrier>
LF_INLINE double block_sum(double value, int thread, int threads, double* shared, const Barrier& barrier) {
  shared[thread] = value;
  for (int half = threads / 2; half; half /= 2) {
    barrier();
    if (thread < half) shared[thread] += shared[thread + half];
  }
  return shared[thread];
}

template <class T, class Barrier>
LF_INLINE void sum_scores(const ScoreSums& sums, int block, int thread, int threads, double* shared,
                          const Barrier& barrier) {
  const T* scores = static_cast<const T*>(sums.scores) + static_cast<Index>(block) * sums.count;
  double own = 0;
  for (int k = thread; k < sums.count; k += threads) own += scores[k];
  const double loss = block_sum(own, thread, threads, shared, barrier);
  if (thread == 0) static_cast<T*>(sums.losses)[block] = loss;
}

// One thread's part in taking one tile of one channel of one plane through a stage. Each step first mixes rows into
// shared memory, and then mixes columns and finishes. T is the type of the arithmetic.
template <class T>
class Plane {
 public:
  LF_INLINE Plane(const PlaneProgram& program, int block, int thread, int threads, T* shared)
      : program_(program), block_(block), thread_(thread), threads_(threads), shared_(shared) {}

  template <class Barrier>
  LF_INLINE void run(const Barrier& barrier) {
    for (int s = 0; s < program_.step_count; ++s) {
      const PlaneStep& step = program_.steps[s];
      const Extent rows = rows_of(s), columns = columns_of(s);
      if (!step.identity) {
        mix_rows(step, rows, columns);
        barrier();
      }
      const bool is_scaled = program_.grad_loss && s + 1 == program_.step_count;
      const T grad = is_scaled ? static_cast<const T*>(program_.grad_loss)[program_.per_item ? outer_ : 0] : 1;
      finish(step, rows, columns, grad);
      barrier();
    }
    if (!program_.scores) return;
    const double score = block_sum(score_, thread_, threads_, reinterpret_cast<double*>(shared_), barrier);
    const int blocks_per_item = program_.inner * tiles_ * program_.channels;
    const Index place = outer_ * program_.scores_stride + block_ % blocks_per_item;
    if (thread_ == 0) static_cast<T*>(program_.scores)[place] = score;
  }

 private:
  // An operand's part of this block's plane. Rows and columns count from the plane's corner, not from the tile's.
  struct View {
    void* data;  // null if it lives only in shared memory
    Index start, row_stride;
    int channels;
    DType dtype;
    bool is_shared;
    int shared_start, shared_width;  // The start is where the plane's corner would be, so it may be negative.
  };

  // A whole axis needs no table, which spares small planes a wait for memory at every step.
  LF_INLINE Extent extent(const PlaneTiles& tiles, int tile, int step, const PlaneAxis& axis) const {
    if (!tiles.extents) return {0, axis.outputs, 0, axis.outputs, 0, axis.inputs};
    return tiles.extents[tile * program_.step_count + step];
  }

  LF_INLINE Extent rows_of(int step) const {
    return extent(program_.down, tile_down_, step, program_.steps[step].rows);
  }

  LF_INLINE Extent columns_of(int step) const {
    return extent(program_.across, tile_across_, step, program_.steps[step].columns);
  }

  // An operand that the step lacks gets the first slot, and is never used.
  LF_INLINE View view(int index) const {
    const PlaneSlot& slot = program_.slots[max(index, 0)];
    const Index start = outer_ * slot.outer_stride + inner_ * slot.inner_stride + (slot.one_channel ? 0 : channel_);
    View found{slot.data, start, slot.row_stride, slot.one_channel ? 1 : program_.channels, slot.dtype, false, 0, 0};
    if (slot.shared >= 0) {
      const Extent rows = rows_of(slot.writer), columns = columns_of(slot.writer);
      found.is_shared = true;
      found.shared_width = columns.end - columns.first;
      found.shared_start = slot.shared - rows.first * found.shared_width - columns.first;
    }
    return found;
  }

  // Calls f with a typed pointer to the view's data. T is the usual type, so it is tested before the switch.
  template <class F>
  static LF_INLINE void typed(const View& view, const F& f) {
    if (view.dtype == kDType<T>) return f(static_cast<T*>(view.data) + view.start);
    with_type(view.dtype, [&](auto* tag) { f(static_cast<decltype(tag)>(view.data) + view.start); });
  }

  LF_INLINE T read(const View& view, int row, int column) const {
    if (view.is_shared) return shared_[view.shared_start + row * view.shared_width + column];
    T value = 0;
    typed(view, [&](auto* data) { value = value_of(data[row * view.row_stride + column * view.channels]); });
    return value;
  }

  // Later steps see the value as it was stored, just as they would on the other back ends.
  LF_INLINE void write(View view, int row, int column, T value, bool is_own) const {
    if (!view.data) view.start = 0;
    typed(view, [&](auto* data) {
      using Stored = std::remove_pointer_t<decltype(data)>;
      if constexpr (std::is_integral_v<Stored>) value = saturated<Stored>(value);
      Stored stored;
      assign(stored, value);
      if (view.data && is_own) data[row * view.row_stride + column * view.channels] = stored;
      if (view.is_shared) shared_[view.shared_start + row * view.shared_width + column] = value_of(stored);
    });
  }

  // One output of a table, whose input k is at data[start + k * stride]. The first taps are all loaded before any is
  // used, so that their waits overlap.
  template <class Stored, class Offset>
  static LF_INLINE T mixed(const PlaneAxis& axis, int output, const Stored* data, Offset start, Offset stride) {
    constexpr int kAtOnce = 5;  // the taps of the binomial filter
    const T* weights = static_cast<const T*>(axis.weights) + output * axis.taps;
    const int length = axis.spans[2 * output + 1];
    const Stored* line = data + (length ? start + axis.spans[2 * output] * stride : 0);
    T tap_weights[kAtOnce], values[kAtOnce], sum = 0;
    for (int k = 0; k < kAtOnce; ++k) {
      tap_weights[k] = k < length ? weights[k] : 0;
      values[k] = k < length ? value_of(line[k * stride]) : 0;
    }
    for (int k = 0; k < kAtOnce; ++k) sum += tap_weights[k] * values[k];
    for (int k = kAtOnce; k < length; ++k) sum += weights[k] * value_of(line[k * stride]);
    return sum;
  }

  // Calls f(row, column) for this thread's share of a rectangle, with no division in the loop.
  template <class F>
  LF_INLINE void for_share(int top, int bottom, int left, int right, const F& f) const {
    const int width = right - left;
    if (width <= 0) return;
    const int down = threads_ / width, across = threads_ - down * width;
    for (int row = top + thread_ / width, column = left + thread_ % width; row < bottom;) {
      f(row, column);
      row += down;
      column += across;
      if (column >= right) {
        column -= width;
        ++row;
      }
    }
  }

  // Where the plane's first column of a row would be in the result of a step's first pass.
  LF_INLINE int between(const Extent& rows, const Extent& columns, int row) const {
    return program_.between + (row - rows.first) * (columns.input_end - columns.input_first) - columns.input_first;
  }

  LF_INLINE void mix_rows(const PlaneStep& step, const Extent& rows, const Extent& columns) const {
    const View source = view(step.source);
    const auto mix = [&](const auto* data, auto start, auto row_stride, int column_stride) {
      for_share(rows.first, rows.end, columns.input_first, columns.input_end, [&](int row, int column) {
        shared_[between(rows, columns, row) + column] =
            mixed(step.rows, row, data, start + column * column_stride, row_stride);
      });
    };
    if (source.is_shared) return mix(shared_, source.shared_start, source.shared_width, 1);
    typed(source, [&](auto* data) { mix(data, Index{0}, source.row_stride, program_.channels); });
  }

  LF_INLINE void finish(const PlaneStep& step, const Extent& rows, const Extent& columns, T grad) {
    const View source = view(step.source), base = view(step.base), mask = view(step.mask), target = view(step.target);
    const T base_scale = static_cast<T>(step.base_scale) * grad;
    const T product_scale = static_cast<T>(step.product_scale) * grad;
    const T epsilon = static_cast<T>(program_.epsilon);
    T penalties = 0;
    for_share(rows.first, rows.end, columns.first, columns.end, [&](int row, int column) {
      const bool is_own =
          rows.own_first <= row && row < rows.own_end && columns.own_first <= column && column < columns.own_end;
      const T added = step.base >= 0 ? read(base, row, column) : 0;
      T value = step.identity ? read(source, row, column)
                              : mixed(step.columns, column, shared_, between(rows, columns, row), 1);
      value = product_scale * (program_.rounds ? round_half_up(value) : value);
      if (step.base >= 0) value += base_scale * added;
      const T mask_value = step.mask >= 0 ? read(mask, row, column) : 1;
      if (is_norm(step.finish)) {
        if (is_own) penalties += masked(step.finish, penalty(step.finish, value, epsilon), mask_value);
        value = slope(step.finish, value, epsilon);
      }
      value = masked(step.finish, value, mask_value);
      if (step.target >= 0) write(target, row, column, value, is_own);
    });
    score_ += step.weight * penalties;
  }

  const PlaneProgram& program_;
  const int block_;
  const int tiles_ = program_.down.count * program_.across.count;
  const int channel_ = block_ % program_.channels;
  const int tile_ = block_ / program_.channels % tiles_, plane_ = block_ / program_.channels / tiles_;
  const int tile_down_ = tile_ / program_.across.count, tile_across_ = tile_ % program_.across.count;
  const int outer_ = plane_ / program_.inner, inner_ = plane_ % program_.inner;
  const int thread_, threads_;
  T* const shared_;
  double score_ = 0;
};

}  // namespace lf::LF_ISA
