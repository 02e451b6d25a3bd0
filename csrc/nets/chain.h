// Layers one after another, forward and backward, in one call. lapgan_fast/nets/native.py plans the stages.
#pragma once

#include <vector>

#include "nets/layers.h"

namespace lf {

// A convolution, a norm and a leaky ReLU, of which any may be missing.
struct Stage {
  bool convolves, transposed;
  Geometry geometry;
  bool normalises, stored_statistics;  // With stored statistics there is no backward.
  double epsilon, momentum;
  float slope;
  Index rows, channels;  // of the result

  bool trains_norm() const { return normalises && !stored_statistics; }
  Index values() const { return rows * channels; }
};

// Null where a stage lacks them. A convolution before a norm has no bias.
struct StageTensors {
  const float *weight, *bias, *norm_weight, *norm_bias;
  float *running_mean, *running_variance;
  std::int64_t* batches_tracked;
};

// Null where they are not wanted.
struct StageGradients {
  float *weight, *bias, *norm_weight, *norm_bias;
};

struct LayerOptions {
  bool bfloat16;
  int threads;
};

class Chain {
 public:
  // The images form `groups` equal groups in a row, each of which a norm treats as a batch of its own.
  Chain(std::vector<Stage> stages, Index groups);

  // The floats that forward leaves for backward.
  Index tape_size() const { return places_.back().end; }
  // Without a tape, nothing is kept.
  void forward(const float* in, const StageTensors*, float* tape, float* out, LayerOptions) const;
  // grad_in may be null. `out` is read only if the last stage has an activation and no norm.
  void backward(const float* in, const StageTensors*, float* tape, const float* out, const float* grad_out,
                float* grad_in, const StageGradients*, LayerOptions) const;

 private:
  // On the tape.
  struct Places {
    Index convolved, statistics, result, end;
  };

  Norm norm_of(const Stage&, const StageTensors&, const float* x, float* statistics, Index group) const;

  std::vector<Stage> stages_;
  std::vector<Places> places_;
  Index groups_, most_values_ = 0, most_channels_ = 0;
};

}  // namespace lf
