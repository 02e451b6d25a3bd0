// The layers of the default nets, which a Chain strings together. Maps are float32 [images, H, W, channels].
//
// No result depends on the number of threads, and no image's result on the other images, except through a norm.
#pragma once

#include "runtime.h"

namespace lf {

// A convolution joins fine maps to coarse ones that are `stride` times smaller, with (side - stride) / 2 zeros of
// padding. Its weights are [coarse_channels, side, side, fine_channels], and side is a multiple of stride.
struct Geometry {
  Index images, height, width;  // of the coarse maps
  Index fine_channels, coarse_channels, side, stride;
};

// Each of a convolution's sums is stored as leaky_relu(scale * sum + shift, slope). `scale` and `shift` have a value
// for each channel. If null, they stand for ones and for zeros.
struct Epilogue {
  const float *scale, *shift;
  float slope;
};

struct ConvolutionKernels {
  // Goes from fine to coarse maps, or if `transposed` from coarse to fine ones. Each gives the other's input gradient.
  void (*convolve)(const Geometry&, bool transposed, const float* in, const float* weights, const Epilogue&, float* out,
                   int threads);
  // The gradient of the weights, from the maps on one side and the gradient of those on the other.
  void (*weight_gradient)(const Geometry&, const float* fine, const float* coarse, float* out, int threads);
};

// Batch normalisation of x [rows, channels] in training, followed by a leaky ReLU.
struct Norm {
  Index rows, channels;
  const float *x, *weight, *bias;
  float* statistics;  // [2, channels]: the mean and the inverse deviation, written forward and read backward
  float slope;
};

struct PointwiseKernels {
  void (*normalise)(const Norm&, double epsilon, double momentum, float* running_mean, float* running_variance,
                    float* out, int threads);
  void (*normalise_backward)(const Norm&, const float* grad_out, float* grad_x, float* grad_weight, float* grad_bias,
                             int threads);
  // Applies an epilogue, with no convolution before it, to maps [rows, channels].
  void (*activate)(Index rows, Index channels, const float* x, const Epilogue&, float* out, int threads);
  // The gradients of x and of the bias, where out = leaky_relu(x + bias, slope) and maps are [rows, channels].
  void (*activation_backward)(Index rows, Index channels, const float* out, float slope, const float* grad_out,
                              float* grad_x, float* grad_bias, int threads);
};

#define LF_DECLARE_LAYERS(isa)                  \
  namespace isa {                               \
  extern const ConvolutionKernels kConvolution; \
  extern const PointwiseKernels kPointwise;     \
  }
LF_EACH_ISA(LF_DECLARE_LAYERS)

// The same convolutions with their factors rounded to bfloat16, for CPUs that multiply two of those in each lane.
namespace avx512_bf16 {
extern const ConvolutionKernels kConvolution;
}

}  // namespace lf
