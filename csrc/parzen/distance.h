// Squared distances by direct differences, which do not cancel.
#pragma once

#include "convert.h"
#include "parzen/scan.h"

namespace lf::LF_ISA {

// A row is summed in stretches of this many values. Four vectors of sums take one stretch, and then move to float64.
// That keeps the rounding small, and keeps the sums for uint8 exact in float32.
template <class T>
constexpr Index kStretch = 4 * kSquaresPerLane* kLanes<T>;

// Returns n values of a row from `start` on: in place if the matrix has type T, and else converted into `spare`.
template <class T>
LF_INLINE const T* stretch_of(const Matrix& matrix, Index row, Index start, Index n, T* spare) {
  const Index offset = row * matrix.row_stride + start;
  if (matrix.dtype == kDType<T>) return static_cast<const T*>(matrix.data) + offset;
  widen(matrix.data, matrix.dtype, offset, spare, n);
  return spare;
}

// Starts loading n values of a row into the L2 cache.
LF_INLINE void prefetch(const Matrix& matrix, Index row, Index start, Index n, Index element_bytes) {
  const char* first = static_cast<const char*>(matrix.data) + (row * matrix.row_stride + start) * element_bytes;
  for (Index offset = 0; offset < n * element_bytes; offset += 64) __builtin_prefetch(first + offset, 0, 2);
}

// Returns the sum of the squares of n <= kStretch values. term(lanes, k) gives `lanes` of them, from the k-th on.
template <class T, class Term>
LF_INLINE double sum_squares(Index n, const Term& term) {
  constexpr int L = kLanes<T>;
  Vec<T> sum[4] = {};
  Index k = 0;
  for (; k + 4 * L <= n; k += 4 * L) {
    LF_UNROLL for (int s = 0; s < 4; ++s) {
      const auto value = term(Constant<L>{}, k + s * L);
      sum[s] += value * value;
    }
  }
  for (; k + L <= n; k += L) {
    const auto value = term(Constant<L>{}, k);
    sum[0] += value * value;
  }
  double total = sum_lanes<L, double>(__builtin_convertvector(sum[0] + sum[1] + (sum[2] + sum[3]), Vec<double, L>));
  for (; k < n; ++k) {
    const double value = term(Constant<1>{}, k);
    total += value * value;
  }
  return total;
}

// Returns |x[i] - y[j]|^2. With T = float, a result that may have overflowed or underflowed is redone in float64.
template <class T>
double squared_distance(const Matrix& x, Index i, const Matrix& y, Index j) {
  double total = 0;
  for (Index start = 0; start < x.columns; start += kStretch<T>) {
    alignas(64) T spare[2][kStretch<T>];
    const Index n = min(kStretch<T>, x.columns - start);
    const T* from = stretch_of(x, i, start, n, spare[0]);
    const T* to = stretch_of(y, j, start, n, spare[1]);
    total +=
        sum_squares<T>(n, [&](auto lanes, Index k) LF_LAMBDA { return load<lanes>(from + k) - load<lanes>(to + k); });
  }
  if constexpr (sizeof(T) == 4)
    if (!(total > kLeastFloatDistance && total < kMostFloatDistance)) return squared_distance<double>(x, i, y, j);
  return total;
}

}  // namespace lf::LF_ISA
