// Convolutions of small maps with few channels, for which a general library spends more on layouts than on products.
//
// Maps are copied once into zero-padded units. In channels-last order, a row of a kernel's window is then one
// contiguous run, so each convolution is a matrix product whose rows start at listed offsets. units.h defines a unit.
//
// A panel is the weights of a few vectors of output channels, packed in the order in which a window is read. A tile is
// the sums of a few pixels for one panel, which stay in registers while the whole window is added up.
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
// The weights' gradient takes as many images at a time as fit in this part of the L2 cache.
constexpr Index kChunkBytes = 256 << 10;
// With fewer tasks than this for each thread, one late task would leave the other threads idle for long.
constexpr Index kFewestTasksPerThread = 4;
constexpr Index kCacheLineBytes = 64;

// Working memory of the calling thread, in parts that each start on a cache line. It is kept between calls.
class Scratch {
 public:
  // Adds a part of `count` values of type T, and returns its number. Add all parts before taking any address.
  template <class T>
  int add(Index count) {
    starts_[count_ + 1] = starts_[count_] + round_up(count * Index{sizeof(T)}, kCacheLineBytes);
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

  static constexpr int kMostParts = 7;
  Index starts_[kMostParts + 1] = {};  // in bytes
  int count_ = 0;
};

// From fine to coarse maps there is one window. From coarse to fine ones, each of the stride x stride phases of the
// output has its own smaller window, which slides over the input a pixel at a time.
class Convolver {
 public:
  Convolver(const Geometry& geometry, bool transposed)
      : geometry_(geometry),
        transposed_(transposed),
        in_scale_(transposed ? 1 : geometry_.stride),
        out_scale_(transposed ? geometry_.stride : 1),
        in_channels_(transposed ? geometry_.coarse_channels : geometry_.fine_channels),
        out_channels_(transposed ? geometry_.fine_channels : geometry_.coarse_channels),
        taps_(geometry_.side / out_scale_),
        padding_(ceil_div((geometry_.side - geometry_.stride) / 2, out_scale_)) {}

  void run(const float* in, const float* weights, const Epilogue& epilogue, float* out, int threads) {
    const Index group = min(geometry_.images, ceil_div(kGroupPixels, pixels_));  // the images of one group
    const Index groups = ceil_div(geometry_.images, group);
    const Index padded_units = round_up(group * image_units_, L);
    const Index parts = out_scale_ * out_scale_ * panels_;  // A part is one panel of one phase.

    Scratch scratch;
    const int packed = scratch.add<Unit>(parts * panel_units_);
    const int padded = scratch.add<Unit>(threads * padded_units);
    const int offsets = scratch.add<Index>(2 * group * pixels_);
    const int scales_and_shifts = scratch.add<float>(2 * panels_ * panel_width_);
    const int columns = scratch.add<Unit>(transposed_ ? 0 : threads * L * depth_);
    const int by_channel = scratch.add<Unit>(thin_ ? panel_units_ : 0);
    Unit* const all_packed = scratch.part<Unit>(packed);
    Unit* const all_padded = scratch.part<Unit>(padded);
    Unit* const all_columns = scratch.part<Unit>(columns);
    list_pixels(group, scratch.part<Index>(offsets));
    pack_epilogue(epilogue, scratch.part<float>(scales_and_shifts));
    __builtin_memset(all_padded, 0, threads * padded_units * sizeof(Unit));  // The borders then stay zero.

    parallel_for(parts, threads, [&](Index part, int worker) {
      Unit* const panel = all_packed + part * panel_units_;
      if (transposed_)
        pack_phase(weights, part / panels_, part % panels_, panel);
      else
        pack_window(weights, part, all_columns + worker * L * depth_, panel);
    });
    if (thin_) order_by_channel(all_packed, scratch.part<Unit>(by_channel));

    // With too few groups for the threads, each part of a group becomes a task of its own.
    const bool too_few_groups = threads > 1 && groups < kFewestTasksPerThread * threads;
    const Index tasks_per_group = too_few_groups ? parts : 1;
    parallel_for(groups * tasks_per_group, threads, [&](Index task, int worker) {
      const Index first_image = task / tasks_per_group * group;
      const Index images = min(group, geometry_.images - first_image);
      Unit* const padded_in = all_padded + worker * padded_units;
      pad(in + first_image * pixels_ * in_scale_ * in_scale_ * in_channels_, images, padded_in);
      float* const group_out = out + first_image * pixels_ * out_scale_ * out_scale_ * out_channels_;
      for (Index part = task % tasks_per_group; part < parts; part += tasks_per_group) {
        const Index phase = part / panels_, panel = part % panels_;
        multiply(padded_in, images * pixels_, all_packed + part * panel_units_, phase, panel, group_out);
      }
    });
  }

 private:
  // Lists two offsets for each output pixel: where its window starts in the padded images, and where its result goes.
  void list_pixels(Index images, Index* offsets) {
    offsets_ = offsets;
    for (Index image = 0; image < images; ++image)
      for (Index y = 0; y < geometry_.height; ++y)
        for (Index x = 0; x < geometry_.width; ++x) {
          *offsets++ = image * image_units_ + (y * pitch_ + x * pixel_units_) * in_scale_;
          *offsets++ = ((image * geometry_.height + y) * out_scale_ * geometry_.width + x) * out_scale_ * out_channels_;
        }
  }

  // Gives every lane of every panel a scale and a shift, so that a tile can load whole vectors of them.
  void pack_epilogue(const Epilogue& epilogue, float* values) {
    const Index count = panels_ * panel_width_;
    scales_ = values;
    shifts_ = values + count;
    slope_ = epilogue.slope;
    for (Index c = 0; c < count; ++c) {
      values[c] = epilogue.scale && c < out_channels_ ? epilogue.scale[c] : 1;
      values[count + c] = epilogue.shift && c < out_channels_ ? epilogue.shift[c] : 0;
    }
  }

  // Packs adjacent pixels into units. An odd number of channels leaves half a unit empty in each pixel.
  static LF_INLINE void pack_pixels(const float* from, Index pixels, Index channels, Unit* to) {
    if (channels % kValuesPerUnit == 0) return pack_along(from, pixels * channels, to);
    for (Index p = 0; p < pixels; ++p)
      pack_along(from + p * channels, channels, to + p * ceil_div(channels, kValuesPerUnit));
  }

  // Packs images into the interior of `to`, whose borders are already zero.
  void pad(const float* in, Index images, Unit* to) const {
    const Index height = geometry_.height * in_scale_, width = geometry_.width * in_scale_;
    for (Index image = 0; image < images; ++image)
      for (Index y = 0; y < height; ++y, in += width * in_channels_)
        pack_pixels(in, width, in_channels_,
                    to + image * image_units_ + (y + padding_) * pitch_ + padding_ * pixel_units_);
  }

  // Packs a panel [depth, width] of an ordinary convolution. That transposes the weights, so it is done for one vector
  // of channels at a time, through `columns`, which stays in the L1 cache.
  void pack_window(const float* weights, Index panel, Unit* columns, Unit* to) const {
    for (Index start = 0; start < panel_width_; start += L) {
      const Index first = panel * panel_width_ + start;
      const Index count = max<Index>(0, min<Index>(L, out_channels_ - first));
      for (Index c = 0; c < count; ++c)
        pack_pixels(weights + (first + c) * taps_ * taps_ * in_channels_, taps_ * taps_, in_channels_,
                    columns + c * depth_);
      __builtin_memset(columns + count * depth_, 0, (L - count) * depth_ * sizeof(Unit));
      for (Index k = 0; k < depth_; ++k) {
        LF_UNROLL for (int c = 0; c < L; ++c) to[k * panel_width_ + start + c] = columns[c * depth_ + k];
      }
    }
  }

  // In a transposed convolution, output row stride * y + phase is a sum over `taps_` padded input rows, which start at
  // y + first_input(phase). Input row number `tap` of those meets kernel_row(phase, tap). Columns work the same way.
  Index kernel_row(Index phase, Index tap) const {
    return (phase + (geometry_.side - geometry_.stride) / 2) % geometry_.stride + geometry_.stride * (taps_ - 1 - tap);
  }
  Index first_input(Index phase) const {
    return transposed_ ? (phase + (geometry_.side - geometry_.stride) / 2) / geometry_.stride - (taps_ - 1) + padding_
                       : 0;
  }

  // Packs a panel [depth, width] for one phase of a transposed convolution.
  void pack_phase(const float* weights, Index phase, Index panel, Unit* to) const {
    const Index pitch = geometry_.side * geometry_.side * out_channels_;
    const Index count = min(panel_width_, out_channels_ - panel * panel_width_);
    if (count < panel_width_) __builtin_memset(to, 0, panel_units_ * sizeof(Unit));
    for (Index tap = 0; tap < taps_ * taps_; ++tap) {
      const Index row = kernel_row(phase / geometry_.stride, tap / taps_);
      const Index column = kernel_row(phase % geometry_.stride, tap % taps_);
      const float* from = weights + (row * geometry_.side + column) * out_channels_ + panel * panel_width_;
      for (Index c = 0; c < in_channels_; c += kValuesPerUnit, to += panel_width_)
        pack_across(from + c * pitch, pitch, c + 1 == in_channels_, count, to);
    }
  }

  // Transposes a panel to [channels, depth], which is how multiply_thin reads it.
  void order_by_channel(const Unit* panel, Unit* to) {
    by_channel_ = to;
    for (Index c = 0; c < out_channels_; ++c)
      for (Index k = 0; k < depth_; ++k) to[c * depth_ + k] = panel[k * panel_width_ + c];
  }

  // Computes one panel of one phase, with the kernel that suits the panel's width.
  void multiply(const Unit* in, Index pixels, const Unit* weights, Index phase, Index panel, float* out) const {
    const Index down = phase / out_scale_, across = phase % out_scale_;
    in += first_input(down) * pitch_ + first_input(across) * pixel_units_;
    out += (down * out_scale_ * geometry_.width + across) * out_channels_;
    if (thin_) return out_channels_ == 1 ? multiply_thin<1>(in, pixels, out) : multiply_thin<3>(in, pixels, out);
    if (panel_width_ == L) return multiply<1>(in, pixels, weights, panel * panel_width_, out);
    if (panel_width_ == 2 * L) return multiply<2>(in, pixels, weights, panel * panel_width_, out);
    if constexpr (kMostVectors > 2)
      panel_width_ == 3 * L ? multiply<3>(in, pixels, weights, panel * panel_width_, out)
                            : multiply<4>(in, pixels, weights, panel * panel_width_, out);
  }

  template <int Vectors>
  __attribute__((noinline)) void multiply(const Unit* in, Index pixels, const Unit* weights, Index first_channel,
                                          float* out) const {
    constexpr int kPixels = tile_pixels(Vectors);
    // Members are copied to locals, which the compiler can keep in registers across our stores.
    const Index run = taps_ * pixel_units_;  // the units in one row of a window
    const Index pitch = pitch_;
    const Index end = taps_ * pitch;
    const Index channels = out_channels_ - first_channel;
    const float* const scales = scales_ + first_channel;
    const float* const shifts = shifts_ + first_channel;
    const float slope = slope_;
    const Index* const offsets = offsets_;
    for (Index first = 0; first < pixels; first += kPixels) {
      // A short last tile repeats its last pixel, and stores the same result again.
      const auto pixel = [&](int p) LF_LAMBDA { return offsets + 2 * min(first + p, pixels - 1); };
      const Unit* row = weights;
      const Unit* windows[kPixels];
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

  const Geometry geometry_;
  const bool transposed_;
  const Index in_scale_, out_scale_;  // the side of the input and of the output, over that of the coarse maps
  const Index in_channels_, out_channels_;
  const Index taps_;                                         // the side of a window, in input pixels
  const Index padding_;                                      // the zero pixels on each side of the input
  const Index pixels_ = geometry_.height * geometry_.width;  // the results of one phase, in one image
  // The units in a pixel, in a row and in an image of the padded input.
  const Index pixel_units_ = ceil_div(in_channels_, kValuesPerUnit);
  const Index pitch_ = (geometry_.width * in_scale_ + 2 * padding_) * pixel_units_;
  const Index image_units_ = (geometry_.height * in_scale_ + 2 * padding_) * pitch_;
  // Each phase has `panels_` panels. One has `panel_width_` output channels, and a row for each of a window's `depth_`
  // units.
  const Index panels_ = ceil_div(out_channels_, kMostVectors* L);
  const Index panel_width_ = round_up(ceil_div(out_channels_, panels_), L);
  const Index depth_ = taps_ * taps_ * pixel_units_;
  const Index panel_units_ = depth_ * panel_width_;
  // Whether multiply_thin applies. A row of the window must fill whole vectors, except with AVX-512, whose masked loads
  // cost nothing extra.
  const bool thin_ = (out_channels_ == 1 || out_channels_ == 3) && out_scale_ == 1 && taps_ * pixel_units_ >= L &&
                     (kManyRegisters || taps_ * pixel_units_ % L == 0);

  const Unit* by_channel_ = nullptr;
  const Index* offsets_ = nullptr;
  const float *scales_ = nullptr, *shifts_ = nullptr;
  float slope_ = 1;
};

// The gradient of the weights. Its sums run over pixels and images, so the two values of a unit come from two images.
//
// A stack is the one or two images that share their units. A run is one row of a window, and a slot is one vector of a
// run. A tile is the sums of a few coarse channels for kSlots slots.
class WeightGradient {
 public:
  explicit WeightGradient(const Geometry& geometry) : geometry_(geometry) {}

  void run(const float* fine, const float* coarse, float* out, int threads) {
    const Index stacks = ceil_div(geometry_.images, kValuesPerUnit);
    const Index stacks_in_cache = kChunkBytes / Index{sizeof(Unit)} / (fine_units_ + coarse_units_);
    const Index chunk = max<Index>(1, min(stacks, stacks_in_cache));
    Scratch scratch;  // A tile reads up to a vector past the end of either operand, and drops those sums.
    const int padded = scratch.add<Unit>(chunk * fine_units_ + L);
    const int unpadded = scratch.add<Unit>(chunk * coarse_units_ + L);
    const int listed = scratch.add<Index>(chunk * pixels_);
    Unit* const fine_units = scratch.part<Unit>(padded);
    Unit* const coarse_units = scratch.part<Unit>(unpadded);
    Index* const windows = scratch.part<Index>(listed);
    __builtin_memset(fine_units, 0, (chunk * fine_units_ + L) * sizeof(Unit));
    __builtin_memset(coarse_units + chunk * coarse_units_, 0, L * sizeof(Unit));
    for (Index stack = 0, p = 0; stack < chunk; ++stack)
      for (Index y = 0; y < geometry_.height; ++y)
        for (Index x = 0; x < geometry_.width; ++x)
          windows[p++] = stack * fine_units_ + (y * pitch_ + x * geometry_.fine_channels) * geometry_.stride;

    const Index tile_channels = kManyRegisters && geometry_.coarse_channels > kShortTile ? kTallTile : kShortTile;
    const Index tiles_down = ceil_div(geometry_.coarse_channels, tile_channels);
    const Index tiles_across = ceil_div(slots_, kSlots);
    for (Index first = 0; first < stacks; first += chunk) {
      const Index count = min(chunk, stacks - first);
      parallel_for(count, threads, [&](Index stack, int) {
        pack(fine, coarse, (first + stack) * kValuesPerUnit, fine_units + stack * fine_units_,
             coarse_units + stack * coarse_units_);
      });
      parallel_for(tiles_down * tiles_across, threads, [&](Index tile, int) {
        const Index first_channel = tile % tiles_down * tile_channels;
        const Index first_slot = tile / tiles_down * kSlots;
        const Tile where{first_channel, first_slot, count * pixels_, first > 0};
        if constexpr (kManyRegisters)
          if (tile_channels == kTallTile) return multiply<kTallTile>(where, fine_units, windows, coarse_units, out);
        multiply<kShortTile>(where, fine_units, windows, coarse_units, out);
      });
    }
  }

 private:
  // A tile's sums take 12 of 16 vector registers, or with AVX-512 24 of 32. The others hold its factors.
  static constexpr int kSlots = 3;
  static constexpr int kShortTile = 4, kTallTile = 8;  // coarse channels

  struct Tile {
    Index channel, slot, pixels;
    bool adds;  // to the sums of earlier chunks
  };

  // Packs the stack that starts at `image`, with its fine maps inside borders of zeros.
  void pack(const float* fine, const float* coarse, Index image, Unit* fine_to, Unit* coarse_to) const {
    const bool alone = image + 1 == geometry_.images;
    const Index height = geometry_.height * geometry_.stride,
                row = geometry_.width * geometry_.stride * geometry_.fine_channels;
    for (Index y = 0; y < height; ++y)
      pack_across(fine + (image * height + y) * row, height * row, alone, row,
                  fine_to + (y + padding_) * pitch_ + padding_ * geometry_.fine_channels);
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
    const Index step = geometry_.coarse_channels, pixels = tile.pixels;
    coarse += tile.channel;
    for (Index p = 0; p < pixels; ++p, coarse += step) {
      Vec<Unit> factors[kSlots];
      LF_UNROLL for (int s = 0; s < kSlots; ++s) factors[s] = load<L>(starts[s] + windows[p]);
      LF_UNROLL for (int c = 0; c < Channels; ++c) {
        LF_UNROLL for (int s = 0; s < kSlots; ++s) sums[c][s] = add_products(sums[c][s], coarse[c], factors[s]);
      }
    }
    LF_UNROLL for (int s = 0; s < kSlots; ++s) {
      const Index slot = tile.slot + s;
      const Index along = slot % slots_in_run_ * L;
      const Index count = run_ - along;
      if (slot >= slots_) break;
      float* const first = out + (tile.channel * geometry_.side + slot / slots_in_run_) * run_ + along;
      LF_UNROLL for (int c = 0; c < Channels; ++c) {
        float* const to = first + c * geometry_.side * run_;
        if (tile.channel + c < step)
          store_first(to, tile.adds ? sums[c][s] + load_first(to, count) : sums[c][s], count);
      }
    }
  }

  const Geometry geometry_;
  const Index pixels_ = geometry_.height * geometry_.width;
  const Index padding_ = (geometry_.side - geometry_.stride) / 2;
  // The units in a row of a stack's padded fine maps, in all of those maps, and in its coarse maps.
  const Index pitch_ = (geometry_.width * geometry_.stride + 2 * padding_) * geometry_.fine_channels;
  const Index fine_units_ = (geometry_.height * geometry_.stride + 2 * padding_) * pitch_;
  const Index coarse_units_ = pixels_ * geometry_.coarse_channels;
  const Index run_ = geometry_.side * geometry_.fine_channels;  // in units
  const Index slots_in_run_ = ceil_div(run_, L);
  const Index slots_ = geometry_.side * slots_in_run_;  // in a whole window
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
