// The body of the CUDA kernel. It also compiles for the host, where tests run it on real threads.
#pragma once

#include <type_traits>

#include "cuda/program.h"
#include "scalars.h"

namespace lf::LF_ISA {

template <class T>
class Plane {
 public:
  LF_INLINE Plane(const PlaneProgram& program, Index block, int thread, int threads, T* shared)
      : program_(program), block_(block), thread_(thread), threads_(threads), shared_(shared) {}

  template <class Barrier>
  LF_INLINE void run(const Barrier& barrier) {
    for (int s = 0; s < program_.step_count; ++s) {
      const PlaneStep& step = program_.steps[s];
      if (!step.identity) {
        mix_rows(step);
        barrier();
      }
      finish(step, program_.gain && s + 1 == program_.step_count ? *static_cast<const T*>(program_.gain) : 1);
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
  struct View {
    const PlaneSlot* slot;  // null for an operand that the step does not have
    Index start;
  };

  LF_INLINE View view(int index) const {
    if (index < 0) return {nullptr, 0};
    const PlaneSlot& slot = program_.slots[index];
    const Index plane = block_ / program_.channels;
    return {&slot, plane / program_.inner * slot.outer_stride + plane % program_.inner * slot.inner_stride +
                       block_ % program_.channels};
  }

  LF_INLINE Index offset(View view, int row, int column) const {
    return view.start + row * view.slot->row_stride + column * program_.channels;
  }

  LF_INLINE T read(View view, int row, int column) const {
    const PlaneSlot& slot = *view.slot;
    if (slot.shared >= 0) return shared_[slot.shared + row * slot.width + column];
    T value = 0;
    with_type(slot.dtype,
              [&](auto* tag) { value = value_of(static_cast<decltype(tag)>(slot.data)[offset(view, row, column)]); });
    return value;
  }

  // Later steps see the value as it was stored, just as they would on the other back ends.
  LF_INLINE void write(View view, int row, int column, T value) const {
    const PlaneSlot& slot = *view.slot;
    with_type(slot.dtype, [&](auto* tag) {
      std::remove_pointer_t<decltype(tag)> stored;
      assign(stored, program_.round ? static_cast<T>(saturated<decltype(stored)>(static_cast<int>(value))) : value);
      if (slot.data) static_cast<decltype(tag)>(slot.data)[offset(view, row, column)] = stored;
      if (slot.shared >= 0) shared_[slot.shared + row * slot.width + column] = value_of(stored);
    });
  }

  template <class Input>
  static LF_INLINE T mixed(const PlaneAxis& axis, int output, const Input& input) {
    const T* weights = static_cast<const T*>(axis.weights) + output * axis.width;
    const int first = axis.spans[2 * output], length = axis.spans[2 * output + 1];
    T sum = 0;
    for (int k = 0; k < length; ++k) sum += weights[k] * input(first + k);
    return sum;
  }

  LF_INLINE void mix_rows(const PlaneStep& step) const {
    const View source = view(step.source);
    const int width = source.slot->width;
    for (int at = thread_; at < step.rows.outputs * width; at += threads_)
      shared_[program_.between + at] =
          mixed(step.rows, at / width, [&](int row) { return read(source, row, at % width); });
  }

  LF_INLINE void finish(const PlaneStep& step, T gain) {
    const View source = view(step.source), base = view(step.base), mask = view(step.mask), target = view(step.target);
    const T a = static_cast<T>(step.a) * gain, b = static_cast<T>(step.b) * gain;
    T magnitudes = 0;
    for (int at = thread_; at < step.rows.outputs * step.columns.outputs; at += threads_) {
      const int row = at / step.columns.outputs, column = at % step.columns.outputs;
      const int line = program_.between + row * source.slot->width;
      T value = step.identity ? read(source, row, column)
                              : mixed(step.columns, column, [&](int x) { return shared_[line + x]; });
      value = b * (program_.round ? round_half_up(value) : value);
      if (base.slot) value += a * read(base, row, column);
      if (step.score) {
        const T share = mask.slot ? read(mask, row, column) : 1;
        if (share != 0) magnitudes += max(share * value, -share * value);
        value = value > 0 ? share : value < 0 ? -share : 0;
      }
      if (target.slot) write(target, row, column, value);
    }
    score_ += step.weight * magnitudes;
  }

  const PlaneProgram& program_;
  const Index block_;
  const int thread_, threads_;
  T* const shared_;
  double score_ = 0;
};

}  // namespace lf::LF_ISA
