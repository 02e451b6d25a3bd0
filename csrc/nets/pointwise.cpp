// Batch normalisation and leaky ReLUs, each in one or two passes over maps [rows, channels].
#include "nets/layers.h"
#include "nets/units.h"

namespace lf::LF_ISA {
namespace {

// Keeps the first `count` lanes, and sets the others to zero.
LF_INLINE Sums zeroed_from(Sums values, Index count) {
  float stored[L];
  store<L>(stored, values);
  return load_first(stored, count);
}

// One vector's position.
struct Lanes {
  Index in_maps, in_span;  // its offset from the start of each
  Index count;             // the values that are left in its chunk, which are fewer than L only at the end of the maps
  LF_INLINE Sums read(const float* maps) const { return load_first(maps + in_maps, count); }
  LF_INLINE void write(float* maps, Sums values) const { store_first(maps + in_maps, values, count); }
  LF_INLINE Sums of_channels(const float* repeated) const { return load<L>(repeated + in_span); }
};

// Goes over the maps a span of whole rows at a time. Per-channel values are repeated to a span's length, so that the
// loops fill their vectors whatever the number of channels.
class Spans {
 public:
  static constexpr int kSlots = 5;  // for per-channel values. normalise_backward needs the most.

  Spans(Index rows, Index channels, int threads) : channels_(channels), total_(rows * channels), threads_(threads) {
    // A span is a whole number of rows and a whole number of vectors.
    span_ = channels;
    while (span_ % kLanes<float> || span_ < kShortestSpan) span_ += channels;
    chunks_ = (total_ + span_ * kChunkSpans - 1) / (span_ * kChunkSpans);
    thread_local Memory memory;
    values_ = reinterpret_cast<float*>(memory.reserve((kSlots + 2 * chunks_) * span_ * sizeof(float)));
    sums_ = values_ + kSlots * span_;
  }

  // Fills a slot with value(channel), repeated to the length of a span, and returns its address.
  template <class F>
  const float* repeated(int slot, const F& value) const {
    float* const to = values_ + slot * span_;
    for (Index i = 0; i < span_; ++i) to[i] = i < channels_ ? value(i) : to[i - channels_];
    return to;
  }

  // Calls f(lanes, first, second) on each vector of the maps. Whatever f stores in the last two arguments is
  // added up for each channel, and `total` then gives those sums.
  template <class F>
  void for_each_vector(const F& given) const {
    parallel_for(chunks_, threads_, [&](Index chunk, int) {
      const F f = given;  // A local copy stays in registers, where our stores cannot reach it.
      const Index span = span_, end = min(total_, (chunk + 1) * kChunkSpans * span);
      float* const sums = sums_ + 2 * chunk * span;
      __builtin_memset(sums, 0, 2 * span * sizeof(float));
      for (Index start = chunk * kChunkSpans * span; start < end; start += span)
        for (Index i = 0; i < min(span, end - start); i += L) {
          const Lanes lanes{start + i, i, end - start - i};
          Sums first{}, second{};
          f(lanes, first, second);
          if (lanes.count < L) {
            first = zeroed_from(first, lanes.count);
            second = zeroed_from(second, lanes.count);
          }
          store<L>(sums + i, load<L>(sums + i) + first);
          store<L>(sums + span + i, load<L>(sums + span + i) + second);
        }
    });
  }

  // A channel's first (0) or second (1) sum from the latest call of for_each_vector.
  double total(int which, Index channel) const {
    double sum = 0;
    for (Index chunk = 0; chunk < chunks_; ++chunk)
      for (Index i = channel; i < span_; i += channels_) sum += sums_[(2 * chunk + which) * span_ + i];
    return sum;
  }

 private:
  // A span has at least this many values, which spreads the cost of starting the loop over it.
  static constexpr Index kShortestSpan = 128;
  // A chunk is one thread's task. Its spans are added in float32 and the chunks in float64, so shorter chunks would
  // round less and take longer to add up.
  static constexpr Index kChunkSpans = 128;

  const Index channels_, total_;
  const int threads_;
  Index span_, chunks_;
  float *values_, *sums_;
};

void normalise(const Norm& norm, double epsilon, double momentum, float* running_mean, float* running_variance,
               float* out, int threads) {
  const Spans spans(norm.rows, norm.channels, threads);
  const float* const x = norm.x;
  const float slope = norm.slope;
  float* const means = norm.statistics;
  float* const inverse_deviations = means + norm.channels;
  // Squares are taken about the first row, or a mean far from zero would cancel the variance's digits.
  const float* const origin = spans.repeated(0, [&](Index c) { return x[c]; });
  spans.for_each_vector([=](Lanes lanes, Sums& sum, Sums& squares) LF_LAMBDA {
    sum = lanes.read(x) - lanes.of_channels(origin);
    squares = sum * sum;
  });
  for (Index c = 0; c < norm.channels; ++c) {
    const double offset = spans.total(0, c) / norm.rows;
    const double variance = max(0.0, spans.total(1, c) / norm.rows - offset * offset);
    means[c] = x[c] + offset;
    inverse_deviations[c] = 1 / __builtin_sqrt(variance + epsilon);
    running_mean[c] += momentum * (means[c] - running_mean[c]);
    running_variance[c] += momentum * (variance * norm.rows / (norm.rows - 1) - running_variance[c]);
  }
  const float* const mean = spans.repeated(0, [&](Index c) { return means[c]; });
  const float* const scale = spans.repeated(1, [&](Index c) { return norm.weight[c] * inverse_deviations[c]; });
  const float* const bias = spans.repeated(2, [&](Index c) { return norm.bias[c]; });
  spans.for_each_vector([=](Lanes lanes, Sums&, Sums&) LF_LAMBDA {
    const Sums value = (lanes.read(x) - lanes.of_channels(mean)) * lanes.of_channels(scale) + lanes.of_channels(bias);
    lanes.write(out, max(value, slope * value));
  });
}

void normalise_backward(const Norm& norm, const float* grad_out, float* grad_x, float* grad_weight, float* grad_bias,
                        int threads) {
  const Spans spans(norm.rows, norm.channels, threads);
  const float* const x = norm.x;
  const float* const inverse_deviations = norm.statistics + norm.channels;
  const float slope = norm.slope;
  const float* const mean = spans.repeated(0, [&](Index c) { return norm.statistics[c]; });
  const float* const scale = spans.repeated(1, [&](Index c) { return norm.weight[c] * inverse_deviations[c]; });
  const float* const bias = spans.repeated(2, [&](Index c) { return norm.bias[c]; });
  const auto centred = [=](Lanes lanes) LF_LAMBDA { return lanes.read(x) - lanes.of_channels(mean); };
  // The gradient of the norm's result, before the activation. Computing that result's sign again is quicker than
  // reading it from memory.
  const auto grad_normalised = [=](Lanes lanes) LF_LAMBDA {
    const Sums gradient = lanes.read(grad_out);
    return centred(lanes) * lanes.of_channels(scale) + lanes.of_channels(bias) > 0 ? gradient : slope * gradient;
  };
  spans.for_each_vector([=](Lanes lanes, Sums& sum, Sums& products) LF_LAMBDA {
    sum = grad_normalised(lanes);
    products = sum * centred(lanes);
  });
  for (Index c = 0; c < norm.channels; ++c) {
    grad_bias[c] = spans.total(0, c);
    grad_weight[c] = spans.total(1, c) * inverse_deviations[c];
  }
  // Each x also reaches the result through the batch's mean and through its variance.
  const float* const through_mean = spans.repeated(3, [&](Index c) { return grad_bias[c] / norm.rows; });
  const float* const through_variance =
      spans.repeated(4, [&](Index c) { return grad_weight[c] * inverse_deviations[c] / norm.rows; });
  spans.for_each_vector([=](Lanes lanes, Sums&, Sums&) LF_LAMBDA {
    const Sums shared = lanes.of_channels(through_mean) + centred(lanes) * lanes.of_channels(through_variance);
    lanes.write(grad_x, lanes.of_channels(scale) * (grad_normalised(lanes) - shared));
  });
}

void activate(Index rows, Index channels, const float* x, const Epilogue& epilogue, float* out, int threads) {
  const Spans spans(rows, channels, threads);
  const float* const scale = spans.repeated(0, [&](Index c) { return epilogue.scale ? epilogue.scale[c] : 1; });
  const float* const shift = spans.repeated(1, [&](Index c) { return epilogue.shift ? epilogue.shift[c] : 0; });
  spans.for_each_vector([=, slope = epilogue.slope](Lanes lanes, Sums&, Sums&) LF_LAMBDA {
    const Sums value = lanes.read(x) * lanes.of_channels(scale) + lanes.of_channels(shift);
    lanes.write(out, max(value, slope * value));
  });
}

void activation_backward(Index rows, Index channels, const float* out, float slope, const float* grad_out,
                         float* grad_x, float* grad_bias, int threads) {
  const Spans spans(rows, channels, threads);
  spans.for_each_vector([=](Lanes lanes, Sums& sum, Sums&) LF_LAMBDA {
    const Sums gradient = lanes.read(grad_out);
    sum = lanes.read(out) > 0 ? gradient : slope * gradient;
    lanes.write(grad_x, sum);
  });
  for (Index c = 0; c < channels; ++c) grad_bias[c] = spans.total(0, c);
}

}  // namespace

extern const PointwiseKernels kPointwise{normalise, normalise_backward, activate, activation_backward};

}  // namespace lf::LF_ISA
