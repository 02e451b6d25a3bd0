// The Parzen loops, as bind.cpp calls them once it has checked their arguments.
//
// lapgan_fast/parzen/__init__.py defines the words: term, peak, floor, window, screen, refine, tile and trusted. In
// these files i indexes all queries, q indexes the queries of one block, j indexes samples and s indexes bandwidths.
#pragma once

#include "parzen/soundness.h"
#include "parzen/tuning.h"

namespace lf {

// Strides count elements. Only the right factor of a float product may have a column stride other than one.
struct Matrix {
  void* data;
  DType dtype;
  Index rows, columns, row_stride, column_stride;
};

// Method in lapgan_fast/parzen/jobs.py says what each does.
enum class Method { stream, direct, dense, bytes, projected, quantised };

// See ProjectionBound in lapgan_fast/parzen/bounds.py.
struct ProjectedCodes {
  const float *head, *tail, *norm;  // [n, kHead], [n, tail_width] and [n]
  Index tail_width;
};

// See QuantisationBound there.
struct QuantisedCodes {
  Matrix bytes;               // [n, D]
  const float *scale, *norm;  // each [n]
};

// A centred row is within `error` of scale * (bytes - kByteZero), whose squared norm is `norm`.
constexpr int kByteZero = 128;
struct RoundedRows {
  Matrix bytes;                  // [n, D]
  double *scale, *norm, *error;  // each [n]
};

// When a distance d from a product may be used without refining it. Let n be the sum of the two rows' centred squared
// norms. Then d is surely within worst * n of the truth, and it is trusted where
// precision * (likely * n - relative * d) <= budget.
struct Trust {
  double worst, likely, relative, budget;
};

// The index of a neighbour that has not been found. It is larger than every real index.
constexpr Index kNoNeighbour = Index{1} << 62;

// Refined pairs, in any order. The count goes on past the capacity, but those pairs are not stored.
struct PairList {
  Index *count, capacity;
  Index* index;  // query * samples + sample
  double* distance;
};

// One pass of some queries over some samples. Query i and sample j give, for each bandwidth s, the term
//   log_weight[j] - query_precision[s, i] * sample_precision[j] * |x[i] - y[j]|^2.
// The type of x, float32 or float64, is that of the arithmetic, the centre and the tile.
struct Scan {
  Matrix x, y;
  Index sigmas;
  const double* query_precision;                // [sigmas, queries]
  const double *sample_precision, *log_weight;  // [samples], at most 1 and at most 0; both or neither
  const Index* left_out;                        // [queries] or null: a sample that each query ignores
  const double* floor;                          // [sigmas, queries]: a lower bound of the largest term
  double window;                                // Terms this far below a query's largest are dropped.
  Index block, segments;  // A task is one block of queries against one of the equal segments of the samples.

  // Each method reads only its own fields.
  Method method;
  Trust trust;
  const void* centre;
  Matrix x_bytes;
  ProjectedCodes x_projected, y_projected;
  QuantisedCodes x_quantised, y_quantised;

  // A scan has one of three purposes. If `peak` is set, it fills peak and total [segments, sigmas, queries].
  double *peak, *total;
  // If `neighbours` is not zero, it fills heaps [segments, queries, neighbours] of distance and index.
  Index neighbours;
  double* distance;
  Index* index;
  // Otherwise it finds the pairs that matter, and the floor must be the peak itself. A method with tiles puts trusted
  // distances in this matrix [samples, queries], and infinity in the rest of it.
  void* tile;
  // This gets the refined pairs that may matter, unless its count is null.
  PairList pairs;

  bool* not_finite;  // This is set when a distance is NaN or infinite.
};

struct ParzenKernels {
  void (*scan)(const Scan& scan, int threads);
  // out = (left - centre) @ right^T, in the type of `right`. norms gets |left - centre|^2. The centre may be null.
  void (*product)(const Matrix& left, const void* centre, const Matrix& right, void* out, double* norms, int threads);
  // out = (left - kByteZero) @ (right - kByteZero)^T for bytes, exact until it is rounded to float32.
  void (*byte_product)(const Matrix& left, const Matrix& right, float* out, int threads);
  // How many times faster than float32's the integer products are, or zero if the CPU has no instruction for them.
  int (*integer_speedup)();
  // Subtracts the centre from each row and rounds it to bytes. The centre is one row, of float32 or float64.
  void (*quantise)(const Matrix& rows, const Matrix& centre, const RoundedRows& out, int threads);
  // Fills the mean [columns] of a few rows, and the Euclidean distance [rows] from that mean to each row.
  void (*mean_and_radii)(const Matrix& rows, double* mean, double* radii);
  // out[i, j] = |x[i] - y[i * group + j]|^2 for j < group.
  void (*grouped_distances)(const Matrix& x, const Matrix& y, double* out, int threads);
  // out[r] = sum of weight[p] * (y[j[p]] - x[i[r]]) over starts[r] <= p < starts[r + 1], in float64.
  void (*weighted_displacement)(const Matrix& x, const Matrix& y, Index runs, const Index* i, const Index* starts,
                                const Index* j, const double* weight, double* out, int threads);
  // out[j] = sum over k of keys[k] * (the k-th 32-bit word of y[j]), wrapping around. A last word is padded with zeros.
  void (*checksums)(const Matrix& y, const std::uint32_t* keys, std::uint64_t* out, int threads);
};

#define LF_DECLARE_PARZEN(isa)        \
  namespace isa {                     \
  extern const ParzenKernels kParzen; \
  }
LF_EACH_ISA(LF_DECLARE_PARZEN)

}  // namespace lf
