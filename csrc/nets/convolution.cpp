// Convolutions of small maps with few channels, for which a general library spends more on layouts than on products.
//
// Maps are copied once into zero-padded units. In channels-last order, a row of a kernel's window is then one
// contiguous run, so each convolution is a matrix product whose rows start at listed offsets.
#include "nets/layers.h"
#include "nets/units.h"

namespace lf::LF_ISA {
namespace {

// A tile of sums must fit in the registers beside its factors, and be large enough to hide an addition's latency.
constexpr bool kManyRegisters = LF_VECTOR_BYTES == 64;
constexpr int kMostVectors = kManyRegisters ? 4 : 2;
constexpr int tile_pixels(int vectors) { return vectors == 1 ? 12 : vectors == kMostVectors ? 6 : 8; }
// Small images travel in groups of about this many pixels, which share each pass over the weights.
constexpr Index kGroupPixels = 192;
// The weights' gradient takes as many images at a time as fit in this part of the second cache.
constexpr Index kChunkBytes = 256 << 10;

// Working memory of the calling thread, in parts that each start on a cache line. It is kept between calls.
class Scratch {
 public:
  // Returns the part's number.
  int ask(Index four_byte_values) {
    starts_[count_ + 1] = starts_[count_] + round_up(4 * four_byte_values, 64);
    return count_++;
  }
  template <class T>
  T* part(int number) const {
    return reinterpret_cast<T*>(memory().reserve(starts_[count_]) + starts_[number]);
  }

 private:
  static Memory& memory() {
    thread_local Memory kept;
    return kept;
  }

  Index starts_[8] = {};
  int count_ = 0;
};

// From fine to coarse maps there is one window. From coarse to fine ones, each of the stride x stride phases of the
// output has its own smaller window, which slides over the input a pixel at a time.
class Convolver {
 public:
  Convolver(const Geometry& geometry, bool transposed)
      : g_(geometry),
        transposed_(transposed),
        in_scale_(transposed ? 1 : g_.stride),
        out_scale_(transposed ? g_.stride : 1),
        in_channels_(transposed ? g_.coarse_channels : g_.fine_channels),
        out_channels_(transposed ? g_.fine_channels : g_.coarse_channels),
        taps_(g_.side / out_scale_),
        padding_(ceil_div((g_.side - g_.stride) / 2, out_scale_)) {}

  void run(const float* in, const float* weights, const Epilogue& epilogue, float* out, int threads) {
    const Index group = min(g_.images, ceil_div(kGroupPixels, pixels_)), groups = ceil_div(g_.images, group);
    const Index padded_units = round_up(group * image_units_, L), parts = out_scale_ * out_scale_ * panels_;
    Scratch scratch;
    const int packed = scratch.ask(parts * panel_units_), padded = scratch.ask(threads * padded_units);
    const int offsets = scratch.ask(4 * group * pixels_), ends = scratch.ask(2 * panels_ * width_);
    const int columns = scratch.ask(transposed_ ? 0 : threads * L * depth_),
              by_channel = scratch.ask(thin_ ? panel_units_ : 0);
    Unit *const all_packed = scratch.part<Unit>(packed), *const all_padded = scratch.part<Unit>(padded);
    Unit* const all_columns = scratch.part<Unit>(columns);
    list_pixels(group, scratch.part<Index>(offsets));
    spell_out(epilogue, scratch.part<float>(ends));
    __builtin_memset(all_padded, 0, threads * padded_units * sizeof(Unit));  // The borders then stay zero.

    parallel_for(parts, threads, [&](Index part, int worker) {
      Unit* const panel = all_packed + part * panel_units_;
      transposed_ ? pack_phase(weights, part / panels_, part % panels_, panel)
                  : pack_window(weights, part, all_columns + worker * L * depth_, panel);
    });
    if (thin_) order_by_channel(all_packed, scratch.part<Unit>(by_channel));
    // With too few groups for the threads, a group's phases and panels become tasks of their own.
    const Index splits = threads > 1 && groups < 4 * threads ? parts : 1;
    parallel_for(groups * splits, threads, [&](Index task, int worker) {
      const Index first = task / splits * group, images = min(group, g_.images - first);
      Unit* const own = all_padded + worker * padded_units;
      pad(in + first * pixels_ * in_scale_ * in_scale_ * in_channels_, images, own);
      float* const to = out + first * pixels_ * out_scale_ * out_scale_ * out_channels_;
      for (Index part = task % splits; part < parts; part += splits)
        multiply(own, images * pixels_, all_packed + part * panel_units_, part / panels_, part % panels_, to);
    });
  }

 private:
  // Where each output pixel's window starts in the padded images, and where its result goes.
  void list_pixels(Index images, Index* offsets) {
    offsets_ = offsets;
    for (Index image = 0; image < images; ++image)
      for (Index y = 0; y < g_.height; ++y)
        for (Index x = 0; x < g_.width; ++x) {
          *offsets++ = image * image_units_ + (y * pitch_ + x * pixel_units_) * in_scale_;
          *offsets++ = ((image * g_.height + y) * out_scale_ * g_.width + x) * out_scale_ * out_channels_;
        }
  }

  void spell_out(const Epilogue& epilogue, float* values) {
    const Index count = panels_ * width_;
    scales_ = values, shifts_ = values + count, slope_ = epilogue.slope;
    for (Index c = 0; c < count; ++c) {
      values[c] = epilogue.scale && c < out_channels_ ? epilogue.scale[c] : 1;
      values[count + c] = epilogue.shift && c < out_channels_ ? epilogue.shift[c] : 0;
    }
  }

  // `pixels` adjacent pixels. An odd number of channels leaves half a unit empty in each.
  static LF_INLINE void pack_pixels(const float* from, Index pixels, Index channels, Unit* to) {
    if (channels % kValuesPerUnit == 0) return pack_along(from, pixels * channels, to);
    for (Index p = 0; p < pixels; ++p)
      pack_along(from + p * channels, channels, to + p * ceil_div(channels, kValuesPerUnit));
  }

  void pad(const float* in, Index images, Unit* to) const {
    const Index height = g_.height * in_scale_, width = g_.width * in_scale_;
    for (Index image = 0; image < images; ++image)
      for (Index y = 0; y < height; ++y, in += width * in_channels_)
        pack_pixels(in, width, in_channels_,
                    to + image * image_units_ + (y + padding_) * pitch_ + padding_ * pixel_units_);
  }

  // A panel is [depth, width]: the weights of some output channels, in the order in which a window is read. Here
  // that is a transposition, done for a vector of channels at a time so that it stays in the first cache.
  void pack_window(const float* weights, Index panel, Unit* columns, Unit* to) const {
    for (Index start = 0; start < width_; start += L) {
      const Index first = panel * width_ + start, count = max<Index>(0, min<Index>(L, out_channels_ - first));
      for (Index c = 0; c < count; ++c)
        pack_pixels(weights + (first + c) * taps_ * taps_ * in_channels_, taps_ * taps_, in_channels_,
                    columns + c * depth_);
      __builtin_memset(columns + count * depth_, 0, (L - count) * depth_ * sizeof(Unit));
      for (Index k = 0; k < depth_; ++k) {
        LF_UNROLL for (int c = 0; c < L; ++c) to[k * width_ + start + c] = columns[c * depth_ + k];
      }
    }
  }

  // Output row stride * y + phase meets input rows from y + first_input(phase) on, through falling rows of the kernel.
  Index kernel_row(Index phase, Index tap) const {
    return (phase + (g_.side - g_.stride) / 2) % g_.stride + g_.stride * (taps_ - 1 - tap);
  }
  Index first_input(Index phase) const {
    return transposed_ ? (phase + (g_.side - g_.stride) / 2) / g_.stride - (taps_ - 1) + padding_ : 0;
  }

  void pack_phase(const float* weights, Index phase, Index panel, Unit* to) const {
    const Index pitch = g_.side * g_.side * out_channels_, count = min(width_, out_channels_ - panel * width_);
    if (count < width_) __builtin_memset(to, 0, panel_units_ * sizeof(Unit));
    for (Index tap = 0; tap < taps_ * taps_; ++tap) {
      const Index row = kernel_row(phase / g_.stride, tap / taps_), column = kernel_row(phase % g_.stride, tap % taps_);
      const float* from = weights + (row * g_.side + column) * out_channels_ + panel * width_;
      for (Index c = 0; c < in_channels_; c += kValuesPerUnit, to += width_)
        pack_across(from + c * pitch, pitch, c + 1 == in_channels_, count, to);
    }
  }

  // From a panel to [channels, depth].
  void order_by_channel(const Unit* panel, Unit* to) {
    by_channel_ = to;
    for (Index c = 0; c < out_channels_; ++c)
      for (Index k = 0; k < depth_; ++k) to[c * depth_ + k] = panel[k * width_ + c];
  }

  void multiply(const Unit* in, Index pixels, const Unit* weights, Index phase, Index panel, float* out) const {
    const Index down = phase / out_scale_, across = phase % out_scale_;
    in += first_input(down) * pitch_ + first_input(across) * pixel_units_;
    out += (down * out_scale_ * g_.width + across) * out_channels_;
    if (thin_) return out_channels_ == 1 ? multiply_thin<1>(in, pixels, out) : multiply_thin<3>(in, pixels, out);
    if (width_ == L) return multiply<1>(in, pixels, weights, panel * width_, out);
    if (width_ == 2 * L) return multiply<2>(in, pixels, weights, panel * width_, out);
    if constexpr (kMostVectors > 2)
      width_ == 3 * L ? multiply<3>(in, pixels, weights, panel * width_, out)
                      : multiply<4>(in, pixels, weights, panel * width_, out);
  }

  template <int Vectors>
  __attribute__((noinline)) void multiply(const Unit* in, Index pixels, const Unit* weights, Index first_channel,
                                          float* out) const {
    constexpr int kPixels = tile_pixels(Vectors);
    const Index run = taps_ * pixel_units_, pitch = pitch_, end = taps_ * pitch;
    const Index channels = out_channels_ - first_channel;
    const float *scales = scales_ + first_channel, *shifts = shifts_ + first_channel, slope = slope_;
    const Index* const offsets = offsets_;
    for (Index first = 0; first < pixels; first += kPixels) {
      // A short last tile repeats its last pixel, and stores the same result again.
      const auto pixel = [&](int p) LF_LAMBDA { return offsets + 2 * min(first + p, pixels - 1); };
      const Unit *windows[kPixels], *row = weights;
      LF_UNROLL for (int p = 0; p < kPixels; ++p) windows[p] = in + pixel(p)[0];
      Sums sums[kPixels][Vectors] = {};
      for (Index start = 0; start < end; start += pitch)
        for (Index k = start; k < start + run; ++k, row += Vectors * L) {
          Vec<Unit> factors[Vectors];
          LF_UNROLL for (int v = 0; v < Vectors; ++v) factors[v] = load<L>(row + v * L);
          LF_UNROLL for (int p = 0; p < kPixels; ++p) {
            LF_UNROLL for (int v = 0; v < Vectors; ++v) sums[p][v] =
                add_products(sums[p][v], windows[p][k], factors[v]);
          }
        }
      LF_UNROLL for (int v = 0; v < Vectors; ++v) {
        if (v * L >= channels) break;
        const Sums scale = load<L>(scales + v * L), shift = load<L>(shifts + v * L);
        LF_UNROLL for (int p = 0; p < kPixels; ++p) {
          const Sums value = sums[p][v] * scale + shift;
          store_first(out + pixel(p)[1] + first_channel + v * L, max(value, slope * value), channels - v * L);
        }
      }
    }
  }

  // An image's one or three channels would leave most lanes empty, so here the lanes run along the window instead.
  template <int Channels>
  __attribute__((noinline)) void multiply_thin(const Unit* in, Index pixels, float* out) const {
    constexpr int kPixels = 4;
    const Index run = taps_ * pixel_units_, depth = depth_;
    for (Index first = 0; first < pixels; first += kPixels) {
      const auto pixel = [&](int p) LF_LAMBDA { return offsets_ + 2 * min(first + p, pixels - 1); };
      Sums sums[kPixels][Channels] = {};
      const auto add = [&](Index in_window, Index in_weights, const auto& read) LF_LAMBDA {
        Vec<Unit> factors[Channels];
        LF_UNROLL for (int c = 0; c < Channels; ++c) factors[c] = read(by_channel_ + c * depth + in_weights);
        LF_UNROLL for (int p = 0; p < kPixels; ++p) {
          const Vec<Unit> values = read(in + pixel(p)[0] + in_window);
          LF_UNROLL for (int c = 0; c < Channels; ++c) sums[p][c] = add_products(sums[p][c], values, factors[c]);
        }
      };
      for (Index row = 0; row < taps_; ++row) {
        Index k = 0;
        for (; k + L <= run; k += L)
          add(row * pitch_ + k, row * run + k, [](const Unit* from) LF_LAMBDA { return load<L>(from); });
        if (kManyRegisters && k < run)
          add(row * pitch_ + k, row * run + k, [&](const Unit* from) LF_LAMBDA { return load_first(from, run - k); });
      }
      LF_UNROLL for (int p = 0; p < kPixels; ++p) {
        LF_UNROLL for (int c = 0; c < Channels; ++c) {
          const float value = add_product(shifts_[c], scales_[c], sum_lanes<L, float>(sums[p][c]));
          out[pixel(p)[1] + c] = max(value, slope_ * value);
        }
      }
    }
  }

  const Geometry g_;
  const bool transposed_;
  const Index in_scale_, out_scale_;  // each side's size over that of the coarse maps
  const Index in_channels_, out_channels_, taps_, padding_;
  const Index pixels_ = g_.height * g_.width;
  // Of the padded input.
  const Index pixel_units_ = ceil_div(in_channels_, kValuesPerUnit);
  const Index pitch_ = (g_.width * in_scale_ + 2 * padding_) * pixel_units_;
  const Index image_units_ = (g_.height * in_scale_ + 2 * padding_) * pitch_;
  // Of the packed weights.
  const Index panels_ = ceil_div(out_channels_, kMostVectors*L), width_ = round_up(ceil_div(out_channels_, panels_), L);
  const Index depth_ = taps_ * taps_ * pixel_units_, panel_units_ = depth_ * width_;
  // Only the widest vectors can load the end of a run that does not fill one, at no extra cost.
  const bool thin_ = (out_channels_ == 1 || out_channels_ == 3) && out_scale_ == 1 && taps_ * pixel_units_ >= L &&
                     (kManyRegisters || taps_ * pixel_units_ % L == 0);

  const Unit* by_channel_ = nullptr;
  const Index* offsets_ = nullptr;
  const float *scales_ = nullptr, *shifts_ = nullptr;
  float slope_ = 1;
};

// Here the sums run over pixels and images, so the two values of a unit come from two images. A tile has a few coarse
// channels against kSlots vectors of the window.
class WeightGradient {
 public:
  explicit WeightGradient(const Geometry& geometry) : g_(geometry) {}

  void run(const float* fine, const float* coarse, float* out, int threads) {
    const Index stacks = ceil_div(g_.images, kValuesPerUnit);
    const Index chunk = max<Index>(1, min(stacks, kChunkBytes / 4 / (fine_units_ + coarse_units_)));
    Scratch scratch;  // A tile reads up to a vector past the end of either operand, and drops those sums.
    const int padded = scratch.ask(chunk * fine_units_ + L), plain = scratch.ask(chunk * coarse_units_ + L);
    const int listed = scratch.ask(2 * chunk * pixels_);
    Unit *const fine_units = scratch.part<Unit>(padded), *const coarse_units = scratch.part<Unit>(plain);
    Index* const windows = scratch.part<Index>(listed);
    __builtin_memset(fine_units, 0, (chunk * fine_units_ + L) * sizeof(Unit));
    __builtin_memset(coarse_units + chunk * coarse_units_, 0, L * sizeof(Unit));
    for (Index stack = 0, p = 0; stack < chunk; ++stack)
      for (Index y = 0; y < g_.height; ++y)
        for (Index x = 0; x < g_.width; ++x)
          windows[p++] = stack * fine_units_ + (y * pitch_ + x * g_.fine_channels) * g_.stride;

    const Index height = kManyRegisters && g_.coarse_channels > 4 ? 8 : 4;
    const Index tiles_down = ceil_div(g_.coarse_channels, height), tiles_across = ceil_div(slots_, kSlots);
    for (Index first = 0; first < stacks; first += chunk) {
      const Index count = min(chunk, stacks - first);
      parallel_for(count, threads, [&](Index stack, int) {
        pack(fine, coarse, (first + stack) * kValuesPerUnit, fine_units + stack * fine_units_,
             coarse_units + stack * coarse_units_);
      });
      parallel_for(tiles_down * tiles_across, threads, [&](Index tile, int) {
        const Tile where{tile % tiles_down * height, tile / tiles_down * kSlots, count * pixels_, first > 0};
        if constexpr (kManyRegisters)
          if (height == 8) return multiply<8>(where, fine_units, windows, coarse_units, out);
        multiply<4>(where, fine_units, windows, coarse_units, out);
      });
    }
  }

 private:
  static constexpr int kSlots = 3;

  struct Tile {
    Index channel, slot, pixels;
    bool adds;  // to the sums of earlier chunks
  };

  void pack(const float* fine, const float* coarse, Index image, Unit* fine_to, Unit* coarse_to) const {
    const bool alone = image + 1 == g_.images;
    const Index height = g_.height * g_.stride, row = g_.width * g_.stride * g_.fine_channels;
    for (Index y = 0; y < height; ++y)
      pack_across(fine + (image * height + y) * row, height * row, alone, row,
                  fine_to + (y + padding_) * pitch_ + padding_ * g_.fine_channels);
    pack_across(coarse + image * coarse_units_, coarse_units_, alone, coarse_units_, coarse_to);
  }

  template <int Channels>
  __attribute__((noinline)) void multiply(const Tile& tile, const Unit* fine, const Index* windows, const Unit* coarse,
                                          float* out) const {
    const Unit* starts[kSlots];
    LF_UNROLL for (int s = 0; s < kSlots; ++s) {
      const Index slot = min(tile.slot + s, slots_ - 1);
      starts[s] = fine + slot / slots_in_run_ * pitch_ + slot % slots_in_run_ * L;
    }
    Sums sums[Channels][kSlots] = {};
    const Index step = g_.coarse_channels, pixels = tile.pixels;
    coarse += tile.channel;
    for (Index p = 0; p < pixels; ++p, coarse += step) {
      Vec<Unit> factors[kSlots];
      LF_UNROLL for (int s = 0; s < kSlots; ++s) factors[s] = load<L>(starts[s] + windows[p]);
      LF_UNROLL for (int c = 0; c < Channels; ++c) {
        LF_UNROLL for (int s = 0; s < kSlots; ++s) sums[c][s] = add_products(sums[c][s], coarse[c], factors[s]);
      }
    }
    LF_UNROLL for (int s = 0; s < kSlots; ++s) {
      const Index slot = tile.slot + s, along = slot % slots_in_run_ * L, count = run_ - along;
      if (slot >= slots_) break;
      float* const first = out + (tile.channel * g_.side + slot / slots_in_run_) * run_ + along;
      LF_UNROLL for (int c = 0; c < Channels; ++c) {
        float* const to = first + c * g_.side * run_;
        if (tile.channel + c < step)
          store_first(to, tile.adds ? sums[c][s] + load_first(to, count) : sums[c][s], count);
      }
    }
  }

  const Geometry g_;
  const Index pixels_ = g_.height * g_.width, padding_ = (g_.side - g_.stride) / 2;
  // Of one stack of images that share their units.
  const Index pitch_ = (g_.width * g_.stride + 2 * padding_) * g_.fine_channels;
  const Index fine_units_ = (g_.height * g_.stride + 2 * padding_) * pitch_,
              coarse_units_ = pixels_ * g_.coarse_channels;
  // A run is one row of the window, and a slot is one vector of a run.
  const Index run_ = g_.side * g_.fine_channels, slots_in_run_ = ceil_div(run_, L), slots_ = g_.side * slots_in_run_;
};

void convolve(const Geometry& geometry, bool transposed, const float* in, const float* weights,
              const Epilogue& epilogue, float* out, int threads) {
  Convolver(geometry, transposed).run(in, weights, epilogue, out, threads);
}

void weight_gradient(const Geometry& geometry, const float* fine, const float* coarse, float* out, int threads) {
  WeightGradient(geometry).run(fine, coarse, out, threads);
}

}  // namespace

extern const ConvolutionKernels kConvolution{convolve, weight_gradient};

}  // namespace lf::LF_ISA
