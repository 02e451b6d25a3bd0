// The body of the CUDA kernel. It also compiles for the host, where tests run it on real threads.
#pragma once

#include <type_traits>

#include "cuda/program.h"
#include "pyramid/epilogue.h"

namespace lf::LF_ISA {

template <class T>
class Plane {
 public:
  LF_INLINE Plane(const PlaneProgram& program, int block, int thread, int threads, T* shared)
      : program_(program), block_(block), thread_(thread), threads_(threads), shared_(shared) {}

  template <class Barrier>
  LF_INLINE void run(const Barrier& barrier) {
    for (int s = 0; s < program_.step_count; ++s) {
      const PlaneStep& step = program_.steps[s];
      if (!step.identity) {
        mix_rows(step);
        barrier();
      }
      const bool gained = program_.gains && s + 1 == program_.step_count;
      finish(step, gained ? static_cast<const T*>(program_.gains)[program_.per_item ? outer_ : 0] : 1);
      barrier();
    }
    if (!program_.scores) return;
    // A fixed tree, so that every run gives the same bits.
    double* scores = reinterpret_cast<double*>(shared_);
    scores[thread_] = score_;
    for (int half = threads_ / 2; half; half /= 2) {
      barrier();
      if (thread_ < half) scores[thread_] += scores[thread_ + half];
    }
    if (thread_ == 0) static_cast<T*>(program_.scores)[block_] = scores[0];
  }

 private:
  // An operand's part of this block's plane.
  struct View {
    void* data;  // null for scratch
    Index start, row_stride;
    int shared, width, channels;
    DType dtype;
  };

  // An operand that the step lacks gets the first slot, and is never used.
  LF_INLINE View view(int index) const {
    const PlaneSlot& slot = program_.slots[max(index, 0)];
    const Index start = outer_ * slot.outer_stride + inner_ * slot.inner_stride + (slot.one_channel ? 0 : channel_);
    return {slot.data, start, slot.row_stride, slot.shared, slot.width, slot.one_channel ? 1 : program_.channels,
            slot.dtype};
  }

  // The usual type is told from the others by one comparison.
  template <class F>
  static LF_INLINE void typed(const View& view, const F& f) {
    if (view.dtype == kDType<T>) return f(static_cast<T*>(view.data) + view.start);
    with_type(view.dtype, [&](auto* tag) { f(static_cast<decltype(tag)>(view.data) + view.start); });
  }

  LF_INLINE T read(const View& view, int row, int column) const {
    if (view.shared >= 0) return shared_[view.shared + row * view.width + column];
    T value = 0;
    typed(view, [&](auto* data) { value = value_of(data[row * view.row_stride + column * view.channels]); });
    return value;
  }

  // Later steps see the value as it was stored, just as they would on the other back ends.
  LF_INLINE void write(View view, int row, int column, T value) const {
    if (!view.data) view.start = 0;
    typed(view, [&](auto* data) {
      using Stored = std::remove_pointer_t<decltype(data)>;
      if constexpr (std::is_integral_v<Stored>) value = saturated<Stored>(value);
      Stored stored;
      assign(stored, value);
      if (view.data) data[row * view.row_stride + column * view.channels] = stored;
      if (view.shared >= 0) shared_[view.shared + row * view.width + column] = value_of(stored);
    });
  }

  // The first taps are all loaded before any is used, so that their waits overlap.
  template <class Stored, class Stride>
  static LF_INLINE T mixed(const PlaneAxis& axis, int output, const Stored* line, Stride stride) {
    constexpr int kAtOnce = 5;
    const T* weights = static_cast<const T*>(axis.weights) + output * axis.width;
    const int length = axis.spans[2 * output + 1];
    line += axis.spans[2 * output] * stride;
    T shares[kAtOnce], values[kAtOnce], sum = 0;
    for (int k = 0; k < kAtOnce; ++k)
      shares[k] = k < length ? weights[k] : 0, values[k] = k < length ? value_of(line[k * stride]) : 0;
    for (int k = 0; k < kAtOnce; ++k) sum += shares[k] * values[k];
    for (int k = kAtOnce; k < length; ++k) sum += weights[k] * value_of(line[k * stride]);
    return sum;
  }

  // Calls f(row, column) for this thread's share of a plane, with no division in the loop.
  template <class F>
  LF_INLINE void for_share(int height, int width, const F& f) const {
    const int down = threads_ / width, across = threads_ - down * width;
    for (int row = thread_ / width, column = thread_ - row * width; row < height;) {
      f(row, column);
      row += down, column += across;
      if (column >= width) column -= width, ++row;
    }
  }

  LF_INLINE void mix_rows(const PlaneStep& step) const {
    const View source = view(step.source);
    const auto mix = [&](const auto* data, auto row_stride, int column_stride) {
      for_share(step.rows.outputs, source.width, [&](int row, int column) {
        shared_[program_.between + row * source.width + column] =
            mixed(step.rows, row, data + column * column_stride, row_stride);
      });
    };
    if (source.shared >= 0) return mix(shared_ + source.shared, source.width, 1);
    typed(source, [&](auto* data) { mix(data, source.row_stride, program_.channels); });
  }

  LF_INLINE void finish(const PlaneStep& step, T gain) {
    const View source = view(step.source), base = view(step.base), mask = view(step.mask), target = view(step.target);
    const T a = static_cast<T>(step.a) * gain, b = static_cast<T>(step.b) * gain;
    const T epsilon = static_cast<T>(program_.epsilon);
    T penalties = 0;
    for_share(step.rows.outputs, step.columns.outputs, [&](int row, int column) {
      const T added = step.base >= 0 ? read(base, row, column) : 0;
      T value = step.identity ? read(source, row, column)
                              : mixed(step.columns, column, shared_ + program_.between + row * source.width, 1);
      value = b * (program_.round ? round_half_up(value) : value);
      if (step.base >= 0) value += a * added;
      const T share = step.mask >= 0 ? read(mask, row, column) : 1;
      if (is_norm(step.finish)) {
        penalties += masked(step.finish, penalty(step.finish, value, epsilon), share);
        value = slope(step.finish, value, epsilon);
      }
      value = masked(step.finish, value, share);
      if (step.target >= 0) write(target, row, column, value);
    });
    score_ += step.weight * penalties;
  }

  const PlaneProgram& program_;
  const int block_;
  const int channel_ = block_ % program_.channels, plane_ = block_ / program_.channels;
  const int outer_ = plane_ / program_.inner, inner_ = plane_ % program_.inner;
  const int thread_, threads_;
  T* const shared_;
  double score_ = 0;
};

}  // namespace lf::LF_ISA
