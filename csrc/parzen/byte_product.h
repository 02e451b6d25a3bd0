// An exact product of two matrices of bytes, whose tiles are used while they are in the cache.
// It has the panels and stacks of product.h. Each 32-bit lane holds a group of two or four values of one row.
#pragma once

#include "parzen/dot.h"
#include "parzen/product.h"

namespace lf::LF_ISA {

constexpr int kBytePanel = kPanel<std::uint32_t>;

LF_INLINE const std::uint8_t* bytes_of(const Matrix& matrix, Index row) {
  return static_cast<const std::uint8_t*>(matrix.data) + row * matrix.row_stride;
}

// Returns the sum of the squares of byte - kByteZero.
LF_INLINE std::uint32_t centred_squares(const std::uint8_t* bytes, Index count) {
  std::uint32_t sum = 0;
  for (Index k = 0; k < count; ++k) {
    const std::int16_t value = bytes[k] - kByteZero;
    sum += value * value;
  }
  return sum;
}

// Rows of bytes less kByteZero, as [panel][group of values][lane], where a lane holds one group of one row.
class PackedBytes {
 public:
  PackedBytes(const Matrix& matrix, Index first, Index rows)
      : values_per_lane(with_dot([](auto dot) { return decltype(dot)::kValues; })),
        panels(ceil_div(rows, kBytePanel)),
        groups(ceil_div(matrix.columns, values_per_lane)),
        lanes_(reserve<std::uint32_t>(memory_, panels * kBytePanel * (groups + 1))),
        offsets_(lanes_ + panels * kBytePanel * groups) {
    __builtin_memset(lanes_, 0, panels * kBytePanel * (groups + 1) * sizeof *lanes_);
    for (Index row = 0; row < rows; ++row) {
      const std::uint8_t* bytes = bytes_of(matrix, first + row);
      values_per_lane == 4 ? pack<std::int8_t>(bytes, matrix.columns, row)
                           : pack<std::int16_t>(bytes, matrix.columns, row);
    }
  }

  const std::uint32_t* at(Index panel, Index group) const { return lanes_ + (panel * groups + group) * kBytePanel; }

  // The left factor stays unsigned, which adds kByteZero times a right row's sum to each product. These undo that.
  const std::uint32_t* offsets(Index panel) const { return offsets_ + panel * kBytePanel; }

  const Index values_per_lane, panels, groups;

 private:
  // Spreads one row over its lane of each group, a piece at a time so that the conversion is vectorised.
  template <class Value>
  void pack(const std::uint8_t* bytes, Index count, Index row) {
    constexpr Index kValues = sizeof(std::uint32_t) / sizeof(Value);
    constexpr Index kPiece = 256;
    const Index panel = row / kBytePanel;
    std::uint32_t* lane = lanes_ + panel * groups * kBytePanel + row % kBytePanel;
    std::int32_t sum = 0;
    for (Index start = 0; start < count; start += kPiece) {
      Value values[kPiece] = {};
      const Index n = min(kPiece, count - start);
      for (Index k = 0; k < n; ++k) {
        values[k] = bytes[start + k] - kByteZero;
        sum += values[k];
      }
      for (Index k = 0; k < n; k += kValues, lane += kBytePanel) __builtin_memcpy(lane, values + k, sizeof *lane);
    }
    offsets_[row] = -kByteZero * sum;
  }

  Memory memory_;
  std::uint32_t *const lanes_, *const offsets_;
};

// One thread's buffers for multiplying rows of bytes by a packed right factor.
class ByteMultiplier {
 public:
  static constexpr Index kHeight = kTallestTile / 2;  // the most left rows in one run

  explicit ByteMultiplier(const PackedBytes& right)
      : right_(right),
        multiply_(with_dot([](auto dot) { return &multiply<decltype(dot)>; })),
        tile_stride_(right.groups > kIntegerSlice ? kHeight * kBytePanel : 0),
        left_(reserve<std::uint32_t>(left_memory_, kHeight * kPitch)),
        tiles_(reserve<std::uint32_t>(tile_memory_, right.panels * tile_stride_ + kHeight * kBytePanel)) {}

  // Multiplies up to kHeight rows of `left`, less kByteZero, and calls use(panel, tile [rows][kBytePanel]).
  template <class Use>
  void run(const Matrix& left, Index first, Index rows, const Use& use) {
    const Index stacked = round_up(rows, kStack);
    for (Index start = 0; start < right_.groups; start += kIntegerSlice) {
      const Index groups = min(kIntegerSlice, right_.groups - start);
      for (Index r = 0; r < stacked; ++r) copy_row(left, first + min(r, rows - 1), r, start, groups);
      for (Index panel = 0; panel < right_.panels; ++panel) {
        std::uint32_t* tile = tiles_ + panel * tile_stride_;
        for (Index r = 0; r < stacked; r += kStack) {
          std::uint32_t* sums = tile + r * kBytePanel;
          const Start from = start ? Start{sums, kBytePanel} : Start{right_.offsets(panel), 0};
          multiply_(left_ + r * kPitch, right_.at(panel, start), groups, from, sums);
        }
        if (start + groups == right_.groups) use(panel, tile);
      }
    }
  }

 private:
  static constexpr Index kPitch = kIntegerSlice + 16;  // Not a power of two, to spread over the cache's sets.

  // The values that a stack of sums begins with: the offsets in the first slice, and the sums so far in the others.
  struct Start {
    const std::uint32_t* values;
    Index row_stride;
  };

  // Copies `groups` groups of a left row to row r of the buffer, widening its bytes if a lane holds only two.
  void copy_row(const Matrix& left, Index row, Index r, Index start, Index groups) {
    const Index first_value = start * right_.values_per_lane;
    const Index count = min(groups * right_.values_per_lane, left.columns - first_value);
    const std::uint8_t* __restrict from = bytes_of(left, row) + first_value;
    std::uint32_t* to = left_ + r * kPitch;
    to[groups - 1] = 0;  // The last group may be short.
    if (right_.values_per_lane == 4) {
      __builtin_memcpy(to, from, count);
    } else {
      typedef std::uint16_t Word __attribute__((may_alias));
      for (Index k = 0; k < count; ++k) reinterpret_cast<Word*>(to)[k] = from[k];
    }
  }

  // Stores in the tile one stack's products with a panel, added to `start`.
  template <class Dot>
  static void multiply(const std::uint32_t* left, const std::uint32_t* panel, Index groups, Start start,
                       std::uint32_t* tile) {
    constexpr int L = kLanes<std::uint32_t>;
    Lanes sum[kStack][2];
    LF_UNROLL for (int r = 0; r < kStack; ++r) {
      sum[r][0] = load<L>(start.values + r * start.row_stride);
      sum[r][1] = load<L>(start.values + r * start.row_stride + L);
    }
    for (Index k = 0; k < groups; ++k) {
      const Lanes right[2] = {load<L>(panel + 2 * L * k), load<L>(panel + 2 * L * k + L)};
      LF_UNROLL for (int r = 0; r < kStack; ++r) {
        const Lanes values = splat<L>(left[r * kPitch + k]);
        sum[r][0] = Dot::add(sum[r][0], values, right[0]);
        sum[r][1] = Dot::add(sum[r][1], values, right[1]);
      }
    }
    LF_UNROLL for (int v = 0; v < 2 * kStack; ++v) store<L>(tile + v * L, sum[v / 2][v % 2]);
  }

  const PackedBytes& right_;
  decltype(&multiply<PortableDot>) const multiply_;
  const Index tile_stride_;
  Memory left_memory_, tile_memory_;
  std::uint32_t *const left_, *const tiles_;
};

}  // namespace lf::LF_ISA
