// One block of one step, in chunks that stay in the nearest cache: gather the source, mix its rows and its columns,
// and finish into the target.
#include "pyramid/step.h"

#include "convert.h"
#include "pyramid/columns.h"
#include "pyramid/epilogue.h"

namespace lf::LF_ISA {
namespace {

// The size of the buffer between the two passes. It should leave half of a 32 KiB cache to the operands.
constexpr Index kChunkElements = 4096;
// A chunk has at least this many rows if it starts by expanding or by converting source rows. It repeats that work for
// a few rows of the chunk before, which would outweigh fewer rows of its own.
constexpr Index kFewestRowsGrown = 16, kFewestRowsGathered = 8;
// Longer rows, in elements, are cut, so that even the fewest rows of a chunk stay in a near cache.
constexpr Index kLongestChunkRow = 4096;

// Some rows and columns of one layer of a block's target. T is the type of the arithmetic.
template <class T>
class Chunk {
 public:
  Chunk(const Block& block, Index layer, Span rows, Span columns)
      : block_(block), layer_(layer), rows_(rows), columns_(columns) {}

  // Whether the target's rows are longer than the source's.
  static bool grows(const Block& block) { return block.axes[kColumns].outputs > block.axes[kColumns].inputs; }
  // Whether the source must first be converted to T or mixed over its layers.
  static bool gathers(const Block& block) {
    return block.source.dtype != kDType<T> || block.axes[kLayers].stencil != Stencil::identity;
  }

  // Computes the chunk. Returns its sum of penalties, or zero if the step has no norm.
  double run() const {
    const bool masks = block_.mask.data;
    const bool rounds = block_.layout->rounds;
    // A result that needs no further work is written straight to the target.
    const bool direct = block_.target.dtype == kDType<T> && !masks && !is_norm(block_.finish);
    const Rows<T> out = direct ? view<T>(block_.target) : buffer(block_.buffers->result, rows_.size(), extent_.width);
    // An integer step rounds the bare product, and so adds its base later.
    const T product_scale = rounds ? 1 : T(block_.product_scale);
    const auto terms = WeightedSum<T>::scaled(block_.base_scale, product_scale, direct && block_.bypass_cache);
    multiply(terms, rounds ? Rows<T>{} : fetch(block_.base), out);
    if (direct) return 0;
    if (rounds) {
      store_rounded(out);
      return 0;
    }
    if (is_norm(block_.finish)) return score(out);
    store_masked(out);
    return 0;
  }

 private:
  // Writes the scaled sum of the product and the base to `out`, in one pass over the rows and one over the columns.
  // The columns cost more, so they are mixed while there are fewer rows: first when expanding, and last when reducing.
  void multiply(const WeightedSum<T>& terms, const Rows<T>& base, const Rows<T>& out) const {
    const Axis &down = block_.axes[kRows], &across = block_.axes[kColumns];
    if (across.stencil == Stencil::identity)
      return mix_along(down, rows_, terms, source(/*needs_margin=*/false), in_rows_.begin, base, out, images_,
                       extent_.width);
    if (grows(block_)) {
      const Rows<T> between = buffer(block_.buffers->between, in_rows_.size(), whole_pairs(columns_));
      mix_columns(across, channels_, columns_, source(/*needs_margin=*/true), in_columns_.begin, between,
                  images_ * in_rows_.size());
      return mix_along(down, rows_, terms, between, in_rows_.begin, base, out, images_, extent_.width);
    }
    const Rows<T> between = buffer(block_.buffers->between, rows_.size(), whole_pairs(in_columns_));
    const auto scaled = WeightedSum<T>::scaled(1, terms.product_scale);
    mix_along(down, rows_, scaled, source(/*needs_margin=*/false), in_rows_.begin, {}, between, images_, in_width_);
    // mix_columns can neither add a base nor store past the cache, so those take one more pass.
    const bool finished = is_one_run(out, rows_.size()) && !base.data && !terms.bypass_cache;
    const Rows<T> product = finished ? out : buffer(block_.buffers->gathered, rows_.size(), extent_.width);
    mix_columns(across, channels_, columns_, between, in_columns_.begin, product, images_ * rows_.size());
    if (!finished) mix<T>({&kOne, 1, 0, terms.base_scale, 1, terms.bypass_cache}, product, base, out, extent_);
  }

  // The source's rows for this chunk's layer, in the type of the arithmetic. They are read in place if they need
  // no conversion, no mixing of layers and no margin that they lack. Otherwise they are copied to a buffer.
  Rows<T> source(bool needs_margin) const {
    const Operand& source = block_.source;
    const TableRow layers = block_.axes[kLayers].row(layer_);
    const Extent extent{images_, in_rows_.size(), in_width_};
    const Index start = offset(source, layers.first, in_rows_.begin, in_columns_.begin);
    Rows<T> in{static_cast<T*>(source.data) + (source.dtype == kDType<T> ? start : 0), source.image_stride,
               source.row_stride};
    if (!gathers(block_) && (!needs_margin || (source.has_margins && is_one_run(in, extent.height)))) return in;
    Index layer_stride = source.layer_stride;
    if (source.dtype != kDType<T>) {
      in = buffer(block_.buffers->widened, extent.height, extent.width, layers.length);
      layer_stride = images_ * in.image;
      for (Index k = 0; k < layers.length; ++k)
        widen_rows(source, start + k * source.layer_stride, {in.data + k * layer_stride, in.image, in.row}, extent);
      if (block_.axes[kLayers].stencil == Stencil::identity) return in;
    }
    const Rows<T> gathered = buffer(block_.buffers->gathered, extent.height, extent.width);
    const T* weights = static_cast<const T*>(block_.axes[kLayers].weights) + layers.weights;
    mix<T>({weights, layers.length, layer_stride, 1, 1, false}, in, {}, gathered, extent);
    return gathered;
  }

  // This chunk of the base or the mask, in place if it has the type T and else converted. Both share one buffer, so
  // a second call may overwrite what the first returned.
  Rows<T> fetch(const Operand& operand) const {
    if (!operand.data) return {};
    if (operand.one_channel) return spread(operand);
    if (operand.dtype == kDType<T>) return view<T>(operand);
    const Rows<T> rows = buffer(block_.buffers->base_or_mask, rows_.size(), extent_.width);
    widen_rows(operand, offset(operand, layer_, rows_.begin, columns_.begin), rows, extent_);
    return rows;
  }

  // Repeats a mask of one channel, which always has the type T, for each channel of the target.
  Rows<T> spread(const Operand& mask) const {
    const Index start = offset(mask, layer_, rows_.begin, 0) + columns_.begin;
    const Rows<T> from{static_cast<T*>(mask.data) + start, mask.image_stride, mask.row_stride};
    const Rows<T> to = buffer(block_.buffers->base_or_mask, rows_.size(), extent_.width);
    for (Index i = 0; i < images_; ++i)
      for (Index r = 0; r < rows_.size(); ++r) repeat_each(from.at(i, r), columns_.size(), channels_, to.at(i, r));
    return to;
  }

  static void widen_rows(const Operand& from, Index start, const Rows<T>& to, Extent extent) {
    with_type(from.dtype, [&](auto* tag) LF_LAMBDA {
      using Stored = std::remove_pointer_t<decltype(tag)>;
      const Rows<Stored> rows{static_cast<Stored*>(from.data) + start, from.image_stride, from.row_stride};
      for_runs(
          extent, [](const Stored* in, T* out, Index n) LF_LAMBDA { convert(in, out, n); }, rows, to);
    });
  }

  // Calls f(pointers..., length) on the longest contiguous runs that these rows have in common.
  template <class F, class... Each>
  static LF_INLINE void for_runs(Extent extent, const F& f, const Each&... rows) {
    if (extent.height == 1 || ((rows.row == extent.width) && ...)) {
      extent = {extent.images, 1, extent.height * extent.width};
      if (((rows.image == extent.width) && ...)) extent = {1, 1, extent.images * extent.width};
    }
    for (Index i = 0; i < extent.images; ++i)
      for (Index r = 0; r < extent.height; ++r) f(rows.at(i, r)..., extent.width);
  }

  // Applies the mask, if there is one, and converts the values to the target's floating-point type.
  void store_masked(const Rows<T>& values) const {
    const bool direct = block_.target.dtype == kDType<T>;
    const auto apply = [&](auto finish) LF_LAMBDA {
      const auto run = [&](const T* value, const T* mask, T* to, Index n) LF_LAMBDA {
        for (Index x = 0; x < n; ++x) to[x] = masked<T>(finish, value[x], mask[x]);
      };
      for_runs(extent_, run, values, fetch(block_.mask), direct ? view<T>(block_.target) : values);
    };
    if (block_.mask.data)
      block_.finish == Finish::holes ? apply(Known<Finish::holes>{}) : apply(Known<Finish::weighted>{});
    if (direct) return;
    with_type(block_.target.dtype, [&](auto* tag) LF_LAMBDA {
      using Stored = std::remove_pointer_t<decltype(tag)>;
      const auto run = [](const T* from, Stored* to, Index n) LF_LAMBDA { convert(from, to, n); };
      if constexpr (!std::is_integral_v<Stored>) for_runs(extent_, run, values, view<Stored>(block_.target));
    });
  }

  // Rounds n products, adds the base, and stores the saturated sums.
  template <class Stored>
  static LF_INLINE void round_run(const T* product, const T* base, Stored* __restrict to, Index n, T base_scale,
                                  T product_scale) {
    const auto finish = [&](auto lanes, Index x) LF_LAMBDA {
      constexpr int L = lanes;
      store_saturated(to + x, base_scale * load<L>(base + x) + product_scale * round_half_up(load<L>(product + x)));
    };
    Index x = 0;
#ifdef __AVX2__
    if constexpr (std::is_same_v<T, float>)
      for (; x + 8 <= n; x += 8) finish(Constant<8>{}, x);
#endif
    for (; x < n; ++x) finish(Constant<1>{}, x);
  }

  void store_rounded(const Rows<T>& products) const {
    // A step without a base adds zero times its own products, so that one loop serves both cases.
    const bool has_base = block_.base.data;
    const T base_scale = has_base ? block_.base_scale : 0;
    const T product_scale = block_.product_scale;
    const Rows<T> base = has_base ? fetch(block_.base) : products;
    with_type(block_.target.dtype, [&](auto* tag) LF_LAMBDA {
      using Stored = std::remove_pointer_t<decltype(tag)>;
      if constexpr (std::is_integral_v<Stored>) {
        const auto run = [&](const T* from, const T* added, Stored* to, Index n)
                             LF_LAMBDA { round_run(from, added, to, n, base_scale, product_scale); };
        for_runs(extent_, run, products, base, view<Stored>(block_.target));
      }
    });
  }

  // Returns the sum of the values' penalties, and stores their slopes if the step has a target.
  double score(const Rows<T>& values) const {
    const auto with_norm = [&](auto norm) LF_LAMBDA {
      block_.mask.data ? penalise<norm, true>(values) : penalise<norm, false>(values);
    };
    if (block_.finish == Finish::l1) with_norm(Known<Finish::l1>{});
    if (block_.finish == Finish::l2) with_norm(Known<Finish::l2>{});
    if (block_.finish == Finish::charbonnier) with_norm(Known<Finish::charbonnier>{});
    return sum(values.data, images_ * values.image);
  }

  // Replaces each value with its penalty, and gives its slope to the target if there is one.
  template <Finish Norm, bool Masked>
  void penalise(const Rows<T>& values) const {
    using Slope = std::conditional_t<Norm == Finish::l1 && !Masked, std::int8_t, T>;
    const T epsilon = block_.layout->epsilon;
    const auto weigh = [](T value, const T* mask) LF_LAMBDA { return Masked ? masked(Norm, value, *mask) : value; };
    const auto penalties = [&](T* __restrict value, const T* mask, Index n) LF_LAMBDA {
      for (Index x = 0; x < n; ++x) value[x] = weigh(penalty(Norm, value[x], epsilon), mask + x);
    };
    const auto both = [&](T* __restrict value, const T* mask, Slope* __restrict slopes, Index n) LF_LAMBDA {
      for (Index x = 0; x < n; ++x) {
        slopes[x] = weigh(slope(Norm, value[x], epsilon), mask + x);
        value[x] = weigh(penalty(Norm, value[x], epsilon), mask + x);
      }
    };
    const Rows<T> mask = Masked ? fetch(block_.mask) : values;
    if (!block_.target.data) return for_runs(extent_, penalties, values, mask);
    for_runs(extent_, both, values, mask, view<Slope>(block_.target));
  }

  // Sums in T for speed, but moves each short partial sum into a double, so that rounding errors do not grow with n.
  static double sum(const T* values, Index n) {
    constexpr int L = kLanes<T>, kChains = 4, kTermsInChain = 16;
    double total = 0;
    Index x = 0;
    while (x + kChains * L <= n) {
      Vec<T> sums[kChains] = {};
      for (const Index end = min<Index>(n, x + kTermsInChain * kChains * L); x + kChains * L <= end; x += kChains * L) {
        LF_UNROLL for (int s = 0; s < kChains; ++s) sums[s] += load<L>(values + x + s * L);
      }
      total += sum_lanes<L, T>(sums[0] + sums[1] + (sums[2] + sums[3]));
    }
    for (; x < n; ++x) total += values[x];
    return total;
  }

  template <Finish Value>
  using Known = std::integral_constant<Finish, Value>;

  Index offset(const Operand& operand, Index layer, Index row, Index column) const {
    return operand.start + layer * operand.layer_stride + row * operand.row_stride + column * channels_;
  }

  // This chunk of an operand of the target's size.
  template <class Stored>
  Rows<Stored> view(const Operand& operand) const {
    return {static_cast<Stored*>(operand.data) + offset(operand, layer_, rows_.begin, columns_.begin),
            operand.image_stride, operand.row_stride};
  }

  // Room for `copies` times `height` rows of each image, `pitch` elements apart, with a margin at both ends.
  Rows<T> buffer(Memory& memory, Index height, Index pitch, Index copies = 1) const {
    const Index elements = copies * images_ * height * pitch + 2 * kMargin;
    return {reinterpret_cast<T*>(memory.reserve(elements * sizeof(T))) + kMargin, height * pitch, pitch};
  }

  // Whether one stride leads through the rows of all the images.
  bool is_one_run(const Rows<T>& rows, Index height) const { return images_ == 1 || rows.image == height * rows.row; }

  // The elements of these columns, once their number is rounded up to an even one.
  Index whole_pairs(Span columns) const { return (columns.size() + columns.size() % 2) * channels_; }

  static constexpr T kOne = 1;

  const Block& block_;
  const Index layer_;
  const Span rows_, columns_;
  const Span in_rows_ = block_.axes[kRows].inputs_of(rows_);
  const Span in_columns_ = block_.axes[kColumns].inputs_of(columns_);
  const Index images_ = block_.images;
  const Index channels_ = block_.layout->channels;
  const Index in_width_ = in_columns_.size() * channels_;
  const Extent extent_{images_, rows_.size(), columns_.size() * channels_};
};

// The size of the parts when `total` is cut into equal parts of about `most` at most. It is rounded up to an even
// number, so that each part starts on a pair of outputs, and for long parts to 16, which is whole vectors.
Index part_size(Index total, Index most) {
  if (total <= most) return total;
  const Index parts = (total + most - 1) / most;
  return round_up((total + parts - 1) / parts, most >= 64 ? 16 : 2);
}

// How many rows a chunk of this many columns should have. Images that come in groups are small, and stay whole.
template <class T>
Index chunk_height(const Block& block, Index width) {
  const Index height = block.box.along[kRows].size();
  if (block.images > 1 || height <= 1) return height;
  const bool grows = Chunk<T>::grows(block);
  Index fewest = 2;
  if (Chunk<T>::gathers(block)) fewest = kFewestRowsGathered;
  if (grows) fewest = kFewestRowsGrown;
  if (block.axes[kRows].stencil == Stencil::identity) fewest = 1;
  // The buffer between the passes has the longer of the two row lengths. When growing, it has half the chunk's rows.
  const Axis& across = block.axes[kColumns];
  const Index between_row = max(width, width * across.inputs / across.outputs) * block.layout->channels;
  const Index fitting = (grows ? 2 : 1) * kChunkElements / between_row;
  return part_size(height, max(fewest, fitting));
}

template <class T>
double run_chunks(const Block& block) {
  const Span layers = block.box.along[kLayers];
  const Span rows = block.box.along[kRows];
  const Span columns = block.box.along[kColumns];
  const Index width = part_size(columns.size(), kLongestChunkRow / block.layout->channels + 2);
  const Index height = chunk_height<T>(block, width);
  double score = 0;
  for (Index layer = layers.begin; layer < layers.end; ++layer)
    for (Index top = rows.begin; top < rows.end; top += height)
      for (Index left = columns.begin; left < columns.end; left += width)
        score +=
            Chunk<T>(block, layer, {top, min(top + height, rows.end)}, {left, min(left + width, columns.end)}).run();
  if (block.bypass_cache) finish_stores_past_cache();
  return score;
}

}  // namespace

double run_block(const Block& block) {
  return block.layout->in_float64 ? run_chunks<double>(block) : run_chunks<float>(block);
}

}  // namespace lf::LF_ISA
