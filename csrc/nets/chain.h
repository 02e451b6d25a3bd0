// Runs a sequence of layers, forward or backward, in one call. lapgan_fast/nets/stages.py plans its stages.
#pragma once

#include <vector>

#include "nets/layers.h"

namespace lf {

// A convolution, a norm and a leaky ReLU, of which any may be missing.
struct Stage {
  bool convolves;
  bool transposed;
  Geometry geometry;
  bool normalises;
  bool stored_statistics;    // The norm is in eval mode. Such a stage has no backward pass.
  double epsilon, momentum;  // of the norm
  float slope;               // of the leaky ReLU, where 1 means that there is none
  Index rows, channels;      // The result is [rows, channels], with a row for each pixel of each image.

  bool trains_norm() const { return normalises && !stored_statistics; }
  Index values() const { return rows * channels; }
};

// A pointer is null if the stage has no such tensor. A convolution before a norm has no bias.
struct StageTensors {
  const float *weight, *bias, *norm_weight, *norm_bias;
  float *running_mean, *running_variance;
  std::int64_t* batches_tracked;
};

// A pointer is null if that gradient is not wanted.
struct StageGradients {
  float *weight, *bias, *norm_weight, *norm_bias;
};

struct LayerOptions {
  bool bfloat16;
  int threads;
};

class Chain {
 public:
  // The images are `batches` equal batches, one after another. A norm takes its statistics over each one separately.
  Chain(std::vector<Stage> stages, Index batches);

  // The number of floats in the tape, which is where forward leaves the activations that backward reads.
  Index tape_size() const { return tape_offsets_.back().end; }
  // The tape may be null if no backward pass will follow.
  void forward(const float* in, const StageTensors*, float* tape, float* out, LayerOptions) const;
  // grad_in may be null. `out` is read only if the last stage has an activation and no norm.
  void backward(const float* in, const StageTensors*, float* tape, const float* out, const float* grad_out,
                float* grad_in, const StageGradients*, LayerOptions) const;

 private:
  // Where a stage's parts start on the tape, in floats. A part that backward does not need takes no room.
  struct TapeOffsets {
    Index convolved;   // the convolution's result, before the norm
    Index statistics;  // the norm's mean and inverse deviation, for each batch
    Index result;      // the stage's result, which is the next stage's input
    Index end;
  };

  // The norm's arguments for one of the batches. `x` and `statistics` are those of all the batches.
  Norm norm_of(const Stage&, const StageTensors&, const float* x, float* statistics, Index batch) const;

  std::vector<Stage> stages_;
  std::vector<TapeOffsets> tape_offsets_;
  Index batches_;
  Index most_values_ = 0, most_channels_ = 0;  // in any stage's result
};

}  // namespace lf
