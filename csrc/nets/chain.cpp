#include "nets/chain.h"

#include <algorithm>
#include <cmath>

namespace lf {
namespace {

// Working memory up to this size is kept between calls, since fresh pages cost as much as a thin layer does.
constexpr Index kKeptBytes = 96 << 20;

#define LF_CONVOLUTION(isa) &isa::kConvolution,
#define LF_POINTWISE(isa) &isa::kPointwise,
constexpr const ConvolutionKernels* kConvolutions[] = {LF_EACH_ISA(LF_CONVOLUTION)};
constexpr const PointwiseKernels* kPointwise[] = {LF_EACH_ISA(LF_POINTWISE)};

// If the CPU has no bfloat16 products, a request for them gets float32 ones, which are then faster and more exact.
const ConvolutionKernels& convolutions([[maybe_unused]] bool bfloat16) {
#ifdef LF_WITH_AVX512_BF16
  if (bfloat16 && kConvolutions[current_instruction_set()] == &avx512::kConvolution &&
      __builtin_cpu_supports("avx512bf16"))
    return avx512_bf16::kConvolution;
#endif
  return *kConvolutions[current_instruction_set()];
}

constexpr Index kFloatsPerCacheLine = 16;

Index in_whole_cache_lines(Index floats) {
  return (floats + kFloatsPerCacheLine - 1) / kFloatsPerCacheLine * kFloatsPerCacheLine;
}

// Leaves a convolution's sums as they are.
constexpr Epilogue kNoEpilogue{nullptr, nullptr, 1};

// Two buffers of maps. Each stage reads one of them and writes the other.
class PingPongBuffers {
 public:
  explicit PingPongBuffers(Index values) : values_(in_whole_cache_lines(values)) {
    thread_local Memory kept;
    const Index bytes = 2 * values_ * sizeof(float);
    data_ = reinterpret_cast<float*>((bytes <= kKeptBytes ? kept : temporary_).reserve(bytes));
  }
  float* other_than(const float* in_use) const { return in_use == data_ ? data_ + values_ : data_; }

 private:
  Index values_;
  Memory temporary_;
  float* data_;
};

}  // namespace

Chain::Chain(std::vector<Stage> stages, Index batches) : stages_(std::move(stages)), batches_(batches) {
  Index end = 0;
  for (const Stage& stage : stages_) {
    TapeOffsets offsets;
    offsets.convolved = end;
    if (stage.convolves && stage.trains_norm()) end += in_whole_cache_lines(stage.values());
    offsets.statistics = end;
    if (stage.trains_norm()) end += in_whole_cache_lines(2 * batches * stage.channels);
    offsets.result = end;
    const bool is_last = &stage == &stages_.back();  // The last stage writes to the caller's tensor.
    if (!is_last) end += in_whole_cache_lines(stage.values());
    offsets.end = end;
    tape_offsets_.push_back(offsets);
    most_values_ = std::max(most_values_, stage.values());
    most_channels_ = std::max(most_channels_, stage.channels);
  }
}

Norm Chain::norm_of(const Stage& stage, const StageTensors& tensors, const float* x, float* statistics,
                    Index batch) const {
  const Index rows = stage.rows / batches_;
  x += batch * rows * stage.channels;
  statistics += batch * 2 * stage.channels;
  return {rows, stage.channels, x, tensors.norm_weight, tensors.norm_bias, statistics, stage.slope};
}

void Chain::forward(const float* in, const StageTensors* all_tensors, float* tape, float* out,
                    LayerOptions options) const {
  const ConvolutionKernels& convolution = convolutions(options.bfloat16);
  const PointwiseKernels& pointwise = *kPointwise[current_instruction_set()];
  const PingPongBuffers spare(tape ? 0 : most_values_);
  std::vector<float> per_channel(2 * batches_ * most_channels_);
  for (std::size_t s = 0; s < stages_.size(); ++s) {
    const Stage& stage = stages_[s];
    const StageTensors& tensors = all_tensors[s];
    const auto destination = [&] {
      if (s + 1 == stages_.size()) return out;
      return tape ? tape + tape_offsets_[s].result : spare.other_than(in);
    };
    if (stage.trains_norm()) {
      if (stage.convolves) {
        float* const convolved = tape ? tape + tape_offsets_[s].convolved : spare.other_than(in);
        convolution.convolve(stage.geometry, stage.transposed, in, tensors.weight, kNoEpilogue, convolved,
                             options.threads);
        in = convolved;
      }
      float* const result = destination();
      float* const statistics = tape ? tape + tape_offsets_[s].statistics : per_channel.data();
      for (Index batch = 0; batch < batches_; ++batch)
        pointwise.normalise(norm_of(stage, tensors, in, statistics, batch), stage.epsilon, stage.momentum,
                            tensors.running_mean, tensors.running_variance, result + batch * stage.values() / batches_,
                            options.threads);
      *tensors.batches_tracked += batches_;
      in = result;
      continue;
    }
    Epilogue epilogue{nullptr, tensors.bias, stage.slope};
    if (stage.normalises) {  // With stored statistics, a norm is only a scale and a shift.
      float* const scale = per_channel.data();
      float* const shift = scale + stage.channels;
      for (Index c = 0; c < stage.channels; ++c) {
        scale[c] = tensors.norm_weight[c] / std::sqrt(tensors.running_variance[c] + stage.epsilon);
        shift[c] = tensors.norm_bias[c] - scale[c] * tensors.running_mean[c];
      }
      epilogue = {scale, shift, stage.slope};
    }
    float* const result = destination();
    if (stage.convolves)
      convolution.convolve(stage.geometry, stage.transposed, in, tensors.weight, epilogue, result, options.threads);
    else
      pointwise.activate(stage.rows, stage.channels, in, epilogue, result, options.threads);
    in = result;
  }
}

void Chain::backward(const float* in, const StageTensors* all_tensors, float* tape, const float* out,
                     const float* gradient, float* grad_in, const StageGradients* all_gradients,
                     LayerOptions options) const {
  const ConvolutionKernels& convolution = convolutions(options.bfloat16);
  const PointwiseKernels& pointwise = *kPointwise[current_instruction_set()];
  const PingPongBuffers spare(most_values_);
  std::vector<float> sums(2 * most_channels_);
  // On entering each stage, `gradient` is that of the stage's result.
  for (std::size_t s = stages_.size(); s--;) {
    const Stage& stage = stages_[s];
    const StageGradients& wanted = all_gradients[s];
    const float* const input = s ? tape + tape_offsets_[s - 1].result : in;
    // The gradient of what enters the norm and the activation. If that is the chain's input, it goes straight there.
    const bool is_of_chain_input = s == 0 && !stage.convolves && grad_in;
    float* const grad_convolved = is_of_chain_input ? grad_in : spare.other_than(gradient);
    const auto store_gradient = [&](const float* from, float* to, bool adds) {
      if (!to) return;
      for (Index c = 0; c < stage.channels; ++c) to[c] = adds ? to[c] + from[c] : from[c];
    };
    if (stage.trains_norm()) {
      const float* const x = stage.convolves ? tape + tape_offsets_[s].convolved : input;
      for (Index batch = 0; batch < batches_; ++batch) {
        const Index start = batch * stage.values() / batches_;
        pointwise.normalise_backward(norm_of(stage, all_tensors[s], x, tape + tape_offsets_[s].statistics, batch),
                                     gradient + start, grad_convolved + start, sums.data(),
                                     sums.data() + stage.channels, options.threads);
        store_gradient(sums.data(), wanted.norm_weight, batch > 0);
        store_gradient(sums.data() + stage.channels, wanted.norm_bias, batch > 0);
      }
      gradient = grad_convolved;
    } else if (stage.slope != 1 || wanted.bias) {
      // The result's signs tell which side of the activation each value took. At a slope of one they do not matter,
      // and the caller may have changed or freed the result, so any readable values stand in for it.
      const float* result = gradient;
      if (stage.slope != 1) result = s + 1 == stages_.size() ? out : tape + tape_offsets_[s].result;
      pointwise.activation_backward(stage.rows, stage.channels, result, stage.slope, gradient, grad_convolved,
                                    sums.data(), options.threads);
      store_gradient(sums.data(), wanted.bias, false);
      gradient = grad_convolved;
    }
    if (!stage.convolves) continue;
    if (wanted.weight) {
      const float* const fine = stage.transposed ? gradient : input;
      const float* const coarse = stage.transposed ? input : gradient;
      convolution.weight_gradient(stage.geometry, fine, coarse, wanted.weight, options.threads);
    }
    // The gradient of a convolution's input is the opposite convolution, with the same weights.
    if (float* const result = s ? spare.other_than(gradient) : grad_in) {
      convolution.convolve(stage.geometry, !stage.transposed, gradient, all_tensors[s].weight, kNoEpilogue, result,
                           options.threads);
      gradient = result;
    }
  }
}

}  // namespace lf
