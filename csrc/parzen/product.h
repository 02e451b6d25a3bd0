// A matrix product whose tiles are used while in cache, and whose sums have one order for any number of threads.
//
// The right factor is packed once, in panels. The rows of both factors are cut into slices of kSlice values. The inner
// loop multiplies a stack of left rows by one panel, over one slice, with all its sums in registers.
#pragma once

#include "parzen/distance.h"

namespace lf::LF_ISA {

// The right factor is packed in panels of this many rows, which become the lanes of two vectors.
template <class T>
constexpr int kPanel = 2 * kLanes<T>;
// A stack is this many left rows, each of which takes two registers of sums. AVX-512 and NEON have 32 registers, the
// others 16.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kStack = 8;
#else
constexpr int kStack = 6;
#endif

// Adds to sum[r] the dot products of left row r with the panel's rows, or with Differences their squared distances.
// The left rows are `pitch` values apart.
template <bool Differences, class T>
LF_INLINE void accumulate(Vec<T> (&sum)[kStack][2], const T* left, Index pitch, const T* panel, Index depth) {
  constexpr int L = kLanes<T>;
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k) {
    const Vec<T> right[2] = {load<L>(panel + 2 * L * k), load<L>(panel + 2 * L * k + L)};
    LF_UNROLL for (int r = 0; r < kStack; ++r) {
      const Vec<T> value = splat<L>(left[r * pitch + k]);
      LF_UNROLL for (int half = 0; half < 2; ++half) {
        if constexpr (Differences) {
          const Vec<T> difference = right[half] - value;
          sum[r][half] += difference * difference;
        } else {
          sum[r][half] += right[half] * value;
        }
      }
    }
  }
}

template <class T>
T* reserve(Memory& memory, Index count) {
  return reinterpret_cast<T*>(memory.reserve(count * sizeof(T)));
}

// Rows of a matrix, less a centre, as [slice][panel][k][lane], which is the order in which they are read.
template <class T>
class Packed {
 public:
  Packed(Index rows, Index depth)
      : panels(ceil_div(rows, kPanel<T>)), depth(depth), data_(reserve<T>(memory_, panels * kPanel<T> * depth)) {}

  // Fills a panel with `rows` rows of the matrix from `first` on, and its other lanes with zeros.
  void fill(Index panel, const Matrix& matrix, Index first, Index rows, const T* centre) {
    for (Index start = 0; start < depth; start += kSlice) {
      const T* from = static_cast<const T*>(matrix.data) + first * matrix.row_stride;
      T* to = at(start, panel);
      for (Index k = start; k < min(start + kSlice, depth); ++k, to += kPanel<T>) {
        const T offset = centre ? centre[k] : 0;
        for (Index lane = 0; lane < rows; ++lane)
          to[lane] = from[lane * matrix.row_stride + k * matrix.column_stride] - offset;
        for (Index lane = rows; lane < kPanel<T>; ++lane) to[lane] = 0;
      }
    }
  }

  // Returns a panel's values for the slice that begins at column `start`.
  T* at(Index start, Index panel) const {
    return data_ + (start * panels + panel * min(kSlice, depth - start)) * kPanel<T>;
  }

  const Index panels, depth;

 private:
  Memory memory_;
  T* const data_;
};

// One thread's buffers for multiplying rows of a left factor by a packed right factor.
template <class T>
class Multiplier {
 public:
  explicit Multiplier(const Packed<T>& right)
      : height(right.depth > kLongRow ? kTallestTile / 2 : kTallestTile),
        right_(right),
        tile_stride_(right.depth > kSlice ? height * kPanel<T> : 0),
        left_(reserve<T>(left_memory_, height * kPitch)),
        tiles_(reserve<T>(tile_memory_, right.panels * tile_stride_ + height * kPanel<T>)) {}

  // Multiplies up to `height` rows of `left`, less the centre, and calls use(panel, tile [rows][kPanel]).
  template <bool Differences, class Use>
  void run(const Matrix& left, Index first, Index rows, const T* centre, const Use& use) {
    const Index value_bytes = size_of(left.dtype);
    const Index stacked = round_up(rows, kStack);  // The last stack is filled up with copies of the last row.
    for (Index start = 0; start < right_.depth; start += kSlice) {
      const Index depth = min(kSlice, right_.depth - start);
      const Index next = start + depth;
      for (Index r = 0; r < stacked; ++r) copy_row(left, first + min(r, rows - 1), r, start, depth, centre);
      // A slice of a row is too short for the hardware's prefetcher. So the left values that come next, which are the
      // next slice of these rows or the first of the next rows, are prefetched a few rows before each multiplication.
      const bool last = next == right_.depth;
      const Index ahead_first = last ? first + rows : first;
      const Index ahead_start = last ? 0 : next;
      const Index ahead_rows = min(rows, left.rows - ahead_first);
      const Index ahead_depth = min(kSlice, right_.depth - ahead_start);
      Index prefetched = 0;
      Index credit = 0;  // Each multiplication earns kStack, and a row costs `panels`, which spreads the rows evenly.
      for (Index panel = 0; panel < right_.panels; ++panel) {
        T* tile = tiles_ + panel * tile_stride_;
        for (Index r = 0; r < stacked; r += kStack) {
          for (credit += kStack; credit >= right_.panels && prefetched < ahead_rows; credit -= right_.panels)
            prefetch(left, ahead_first + prefetched++, ahead_start, ahead_depth, value_bytes);
          multiply<Differences>(left_ + r * kPitch, right_.at(start, panel), depth, tile + r * kPanel<T>,
                                /*add=*/start > 0);
        }
        if (last) use(panel, tile);
      }
    }
  }

  const Index height;          // the most left rows in one run
  double norms[kTallestTile];  // |left - centre|^2 of the rows of this run

 private:
  static constexpr Index kPitch = kSlice + 64 / sizeof(T);  // Not a power of two, to spread over the cache's sets.

  // Copies one slice of a left row, less the centre, to row r of the buffer, and adds its squares to norms[r].
  void copy_row(const Matrix& left, Index row, Index r, Index start, Index depth, const T* centre) {
    static constexpr T kZeros[kSlice] = {};
    T* to = left_ + r * kPitch;
    const T* from = stretch_of(left, row, start, depth, to);
    const T* offset = centre ? centre + start : kZeros;
    const double squares = sum_squares<T>(depth, [&](auto lanes, Index k) LF_LAMBDA {
      const auto value = load<lanes>(from + k) - load<lanes>(offset + k);
      store<lanes>(to + k, value);
      return value;
    });
    norms[r] = (start ? norms[r] : 0) + squares;
  }

  // Stores one stack's products with a panel in the tile, or with `add` adds them to those of earlier slices.
  template <bool Differences>
  __attribute__((noinline)) static void multiply(const T* left, const T* panel, Index depth, T* tile, bool add) {
    constexpr int L = kLanes<T>;
    Vec<T> sum[kStack][2] = {};
    accumulate<Differences>(sum, left, kPitch, panel, depth);
    LF_UNROLL for (int v = 0; v < 2 * kStack; ++v) {
      const Vec<T> products = sum[v / 2][v % 2];
      store<L>(tile + v * L, add ? load<L>(tile + v * L) + products : products);
    }
  }

  const Packed<T>& right_;
  const Index tile_stride_;  // Zero for rows of one slice, since each panel's tile is then used at once.
  Memory left_memory_, tile_memory_;
  T *const left_, *const tiles_;
};

}  // namespace lf::LF_ISA
