// The Parzen loops, as lapgan_fast/parzen/cpu.py calls them.
//
// Query i and sample j give, for each bandwidth s, the term c[j] - a[s, i] * b[j] * |x[i] - y[j]|^2.
#pragma once

#include "runtime.h"

namespace lf {

// Strides count elements. Only the right factor of a product may have a column stride other than one.
struct Matrix {
  const void* data;
  DType dtype;
  Index rows, columns, row_stride, column_stride;
};

// In the order of Method in lapgan_fast/parzen/plan.py.
enum class Method : int { stream, direct, dense, screen };

// Codes for the screen: see lapgan_fast/parzen/bound.py.
constexpr int kHead = 32;
struct Codes {
  const float *head, *tail, *norm;
};

// The type of x, float32 or float64, is that of the arithmetic, the centre and the tile.
struct Scan {
  Method method;
  Matrix x, y;
  Index sigmas;
  const double *a, *floor;  // [sigmas, queries]; floor is a lower bound of the largest term
  const double *b, *c;      // [samples], with b <= 1 and c <= 0; both or neither
  const Index* skip;        // [queries] or null: a sample to leave out
  double window;            // Terms this far below a query's largest are dropped.

  // With n = |x - centre|^2 + |y - centre|^2, a product's distance d is surely within worst * n of the truth,
  // and is trusted where a * b * (likely * n - relative * d) <= budget.
  const void* centre;
  double worst, likely, relative, budget;
  Codes x_codes, y_codes;
  Index tail;

  // A task is one block of queries against one of the equal segments of the samples.
  Index block, segments;

  // One kind of result. Sums: peak and sum [segments, sigmas, queries], filled with -inf and 0.
  double *peak, *sum;
  // Neighbours: heaps [segments, queries, neighbours] of distance and index, filled with their largest values.
  Index neighbours;
  double* distance;
  Index* index;
  // Pairs, where floor is the largest term itself. Refined ones are appended, in any order, to distance and to
  // index (as query * samples + sample). Trusted ones go in the tile [samples, queries], the rest of it infinite.
  Index* pairs;
  void* tile;

  bool* not_finite;  // Set when a distance is.
};

struct ParzenKernels {
  void (*scan)(const Scan& scan, int threads);
  // out = (left - centre) @ right^T, in the type of `right`. norms gets |left - centre|^2. Both may be null.
  void (*product)(const Matrix& left, const void* centre, const Matrix& right, void* out, double* norms, int threads);
  // out[i, j] = |x[i] - y[i * group + j]|^2 for j < group.
  void (*grouped_distances)(const Matrix& x, const Matrix& y, double* out, int threads);
  // out[r] = sum of weight[p] * (y[j[p]] - x[i[r]]) over starts[r] <= p < starts[r + 1], in float64.
  void (*pull)(const Matrix& x, const Matrix& y, Index runs, const Index* i, const Index* starts, const Index* j,
               const double* weight, double* out, int threads);
  // out[j] = sum over k of keys[k] * (the k-th 32-bit word of y[j]), wrapping around. A last word is padded with zeros.
  void (*checksums)(const Matrix& y, const std::uint32_t* keys, std::uint64_t* out, int threads);
};

#define LF_DECLARE_PARZEN(isa)        \
  namespace isa {                     \
  extern const ParzenKernels kParzen; \
  }
LF_EACH_ISA(LF_DECLARE_PARZEN)

}  // namespace lf
