// A matrix product whose tiles are used while in cache, and whose sums have one order for any number of threads.
#pragma once

#include "parzen/distance.h"

namespace lf::LF_ISA {

// The right factor is packed in panels of this many rows, which become the lanes of two vectors.
template <class T>
constexpr int kPanel = 2 * kLanes<T>;
// Left rows held in registers at once. AVX-512 and NEON have 32 registers, the others 16.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kStack = 8;
#else
constexpr int kStack = 6;
#endif

// sum[r] += left[r] . panel, or with Differences the squared distance between them.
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
      : panels((rows + kPanel<T> - 1) / kPanel<T>),
        depth(depth),
        data_(reserve<T>(memory_, panels * kPanel<T> * depth)) {}

  // Fills a panel from `rows` rows that begin at `first`, and zeros.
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

  T* at(Index start, Index panel) const {
    return data_ + (start * panels + panel * min(kSlice, depth - start)) * kPanel<T>;
  }

  const Index panels, depth;

 private:
  Memory memory_;
  T* const data_;
};

template <class T>
class Multiplier {
 public:
  explicit Multiplier(const Packed<T>& right)
      : height(right.depth > 64 ? kTallestTile / 2 : kTallestTile),
        right_(right),
        tile_stride_(right.depth > kSlice ? height * kPanel<T> : 0),
        left_(reserve<T>(left_memory_, height * kPitch)),
        tiles_(reserve<T>(tile_memory_, right.panels * tile_stride_ + height * kPanel<T>)) {}

  // Multiplies up to `height` rows of `left`, less the centre, and calls use(panel, tile [rows][kPanel]).
  template <bool Differences, class Use>
  void run(const Matrix& left, Index first, Index rows, const T* centre, const Use& use) {
    const Index bytes = size_of(left.dtype), stacked = round_up(rows, kStack);
    for (Index start = 0; start < right_.depth; start += kSlice) {
      const Index depth = min(kSlice, right_.depth - start), next = start + depth;
      for (Index r = 0; r < stacked; ++r) copy_row(left, first + min(r, rows - 1), r, start, depth, centre);
      // Slices of rows are too short for the hardware to see coming, so each multiplication asks for a few.
      const bool last = next == right_.depth;
      const Index ahead_first = last ? first + rows : first, ahead_start = last ? 0 : next;
      const Index ahead_rows = min(rows, left.rows - ahead_first),
                  ahead_depth = min(kSlice, right_.depth - ahead_start);
      Index asked = 0, owed = 0;
      for (Index panel = 0; panel < right_.panels; ++panel) {
        T* tile = tiles_ + panel * tile_stride_;
        for (Index r = 0; r < stacked; r += kStack) {
          for (owed += kStack; owed >= right_.panels && asked < ahead_rows; owed -= right_.panels)
            prefetch(left, ahead_first + asked++, ahead_start, ahead_depth, bytes);
          multiply<Differences>(left_ + r * kPitch, right_.at(start, panel), depth, tile + r * kPanel<T>, start > 0);
        }
        if (last) use(panel, tile);
      }
    }
  }

  const Index height;
  double norms[kTallestTile];  // |left - centre|^2 of the rows of this run

 private:
  static constexpr Index kPitch = kSlice + 64 / sizeof(T);  // Not a power of two, to spread over the cache's sets.

  void copy_row(const Matrix& left, Index row, Index r, Index start, Index depth, const T* centre) {
    static constexpr T kZeros[kSlice] = {};
    T* to = left_ + r * kPitch;
    const T *from = stretch_of(left, row, start, depth, to), *offset = centre ? centre + start : kZeros;
    norms[r] = (start ? norms[r] : 0) + sum_squares<T>(depth, [&](auto lanes, Index k) LF_LAMBDA {
                 const auto value = load<lanes>(from + k) - load<lanes>(offset + k);
                 store<lanes>(to + k, value);
                 return value;
               });
  }

  template <bool Differences>
  __attribute__((noinline)) static void multiply(const T* left, const T* panel, Index depth, T* tile, bool add) {
    constexpr int L = kLanes<T>;
    Vec<T> sum[kStack][2] = {};
    accumulate<Differences>(sum, left, kPitch, panel, depth);
    LF_UNROLL for (int v = 0; v < 2 * kStack; ++v)
        store<L>(tile + v * L, add ? load<L>(tile + v * L) + sum[v / 2][v % 2] : sum[v / 2][v % 2]);
  }

  const Packed<T>& right_;
  const Index tile_stride_;
  Memory left_memory_, tile_memory_;
  T *const left_, *const tiles_;
};

}  // namespace lf::LF_ISA
