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

// Where the CPU has no bfloat16 products, float32 ones are the faster as well as the more exact.
const ConvolutionKernels& convolutions([[maybe_unused]] bool bfloat16) {
#ifdef LF_WITH_AVX512_BF16
  if (bfloat16 && kConvolutions[current_level()] == &avx512::kConvolution && __builtin_cpu_supports("avx512bf16"))
    return avx512_bf16::kConvolution;
#endif
  return *kConvolutions[current_level()];
}

Index whole_lines(Index floats) { return (floats + 15) / 16 * 16; }

// Two sets of maps that the stages write in turn.
class Alternating {
 public:
  explicit Alternating(Index values) : values_(whole_lines(values)) {
    thread_local Memory kept;
    const Index bytes = 2 * values_ * sizeof(float);
    data_ = reinterpret_cast<float*>((bytes <= kKeptBytes ? kept : passing_).reserve(bytes));
  }
  float* other_than(const float* in_use) const { return in_use == data_ ? data_ + values_ : data_; }

 private:
  Index values_;
  Memory passing_;
  float* data_;
};

}  // namespace

Chain::Chain(std::vector<Stage> stages, Index groups) : stages_(std::move(stages)), groups_(groups) {
  Index end = 0;
  for (const Stage& stage : stages_) {
    const Index convolved = end,
                statistics = convolved + whole_lines(stage.values()) * (stage.convolves && stage.trains_norm());
    const Index result = statistics + whole_lines(2 * groups * stage.channels) * stage.trains_norm();
    end = result + whole_lines(stage.values()) * (&stage != &stages_.back());
    places_.push_back({convolved, statistics, result, end});
    most_values_ = std::max(most_values_, stage.values());
    most_channels_ = std::max(most_channels_, stage.channels);
  }
}

Norm Chain::norm_of(const Stage& stage, const StageTensors& tensors, const float* x, float* statistics,
                    Index group) const {
  return {stage.rows / groups_, stage.channels,    x + group * stage.values() / groups_,
          tensors.norm_weight,  tensors.norm_bias, statistics + 2 * group * stage.channels,
          stage.slope};
}

void Chain::forward(const float* in, const StageTensors* all_tensors, float* tape, float* out,
                    LayerOptions options) const {
  const ConvolutionKernels& convolution = convolutions(options.bfloat16);
  const PointwiseKernels& pointwise = *kPointwise[current_level()];
  const Alternating spare(tape ? 0 : most_values_);
  std::vector<float> per_channel(2 * groups_ * most_channels_);
  for (std::size_t s = 0; s < stages_.size(); ++s) {
    const Stage& stage = stages_[s];
    const StageTensors& tensors = all_tensors[s];
    const auto destination = [&] {
      return s + 1 == stages_.size() ? out : tape ? tape + places_[s].result : spare.other_than(in);
    };
    if (stage.trains_norm()) {
      if (stage.convolves) {
        float* const convolved = tape ? tape + places_[s].convolved : spare.other_than(in);
        convolution.convolve(stage.geometry, stage.transposed, in, tensors.weight, {nullptr, nullptr, 1}, convolved,
                             options.threads);
        in = convolved;
      }
      float *const result = destination(), *const statistics = tape ? tape + places_[s].statistics : per_channel.data();
      for (Index group = 0; group < groups_; ++group)
        pointwise.normalise(norm_of(stage, tensors, in, statistics, group), stage.epsilon, stage.momentum,
                            tensors.running_mean, tensors.running_variance, result + group * stage.values() / groups_,
                            options.threads);
      *tensors.batches_tracked += groups_;
      in = result;
      continue;
    }
    Epilogue epilogue{nullptr, tensors.bias, stage.slope};
    if (stage.normalises) {  // Stored statistics are only a scale and a shift.
      float *const scale = per_channel.data(), *const shift = scale + stage.channels;
      for (Index c = 0; c < stage.channels; ++c) {
        scale[c] = tensors.norm_weight[c] / std::sqrt(tensors.running_variance[c] + stage.epsilon);
        shift[c] = tensors.norm_bias[c] - scale[c] * tensors.running_mean[c];
      }
      epilogue = {scale, shift, stage.slope};
    }
    float* const result = destination();
    stage.convolves
        ? convolution.convolve(stage.geometry, stage.transposed, in, tensors.weight, epilogue, result, options.threads)
        : pointwise.activate(stage.rows, stage.channels, in, epilogue, result, options.threads);
    in = result;
  }
}

void Chain::backward(const float* in, const StageTensors* all_tensors, float* tape, const float* out,
                     const float* gradient, float* grad_in, const StageGradients* all_gradients,
                     LayerOptions options) const {
  const ConvolutionKernels& convolution = convolutions(options.bfloat16);
  const PointwiseKernels& pointwise = *kPointwise[current_level()];
  const Alternating spare(most_values_);
  std::vector<float> sums(2 * most_channels_);
  for (std::size_t s = stages_.size(); s--;) {
    const Stage& stage = stages_[s];
    const StageGradients& wanted = all_gradients[s];
    const float* const input = s ? tape + places_[s - 1].result : in;
    // The gradient before the norm and the activation.
    float* const inner = s == 0 && !stage.convolves && grad_in ? grad_in : spare.other_than(gradient);
    const auto keep = [&](const float* from, float* to, bool adds) {
      for (Index c = 0; to && c < stage.channels; ++c) to[c] = adds ? to[c] + from[c] : from[c];
    };
    if (stage.trains_norm()) {
      const float* const x = stage.convolves ? tape + places_[s].convolved : input;
      for (Index group = 0; group < groups_; ++group) {
        const Index start = group * stage.values() / groups_;
        pointwise.normalise_backward(norm_of(stage, all_tensors[s], x, tape + places_[s].statistics, group),
                                     gradient + start, inner + start, sums.data(), sums.data() + stage.channels,
                                     options.threads);
        keep(sums.data(), wanted.norm_weight, group > 0);
        keep(sums.data() + stage.channels, wanted.norm_bias, group > 0);
      }
      gradient = inner;
    } else if (stage.slope != 1 || wanted.bias) {
      // At a slope of one any values will do for the result, which may have been changed since.
      const float* const result = stage.slope == 1          ? gradient
                                  : s + 1 == stages_.size() ? out
                                                            : tape + places_[s].result;
      pointwise.activation_backward(stage.rows, stage.channels, result, stage.slope, gradient, inner, sums.data(),
                                    options.threads);
      keep(sums.data(), wanted.bias, false);
      gradient = inner;
    }
    if (!stage.convolves) continue;
    if (wanted.weight)
      convolution.weight_gradient(stage.geometry, stage.transposed ? gradient : input,
                                  stage.transposed ? input : gradient, wanted.weight, options.threads);
    if (float* const result = s ? spare.other_than(gradient) : grad_in) {
      convolution.convolve(stage.geometry, !stage.transposed, gradient, all_tensors[s].weight, {nullptr, nullptr, 1},
                           result, options.threads);
      gradient = result;
    }
  }
}

}  // namespace lf
