// lapgan_fast._core.parzen. Each array comes with its type and shape, which are checked here and never again.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "address.h"
#include "parzen/scan.h"

namespace py = pybind11;

namespace lf {
namespace {

#define LF_PARZEN_KERNELS(isa) &isa::kParzen,
constexpr const ParzenKernels* kKernels[] = {LF_EACH_ISA(LF_PARZEN_KERNELS)};
const ParzenKernels& kernels() { return *kKernels[current_instruction_set()]; }

// Replaces a positive definite [n, n] matrix by the inverse of its Cholesky factor. LAPACK's result would
// depend on the number of threads.
void invert_cholesky(double* matrix, Index n) {
  std::vector<double> gram(matrix, matrix + n * n);
  std::fill(matrix, matrix + n * n, 0.0);
  // Gaussian elimination turns `gram` into the factor's transpose. The same row operations turn the identity into the
  // factor's inverse.
  for (Index k = 0; k < n; ++k) {
    const double scale = 1 / std::sqrt(gram[k * n + k]);
    matrix[k * n + k] = 1;
    for (Index c = 0; c <= k; ++c) matrix[k * n + c] *= scale;
    for (Index r = k + 1; r < n; ++r) {
      const double factor = gram[k * n + r] * scale;
      for (Index c = 0; c <= k; ++c) matrix[r * n + c] -= factor * matrix[k * n + c];
      for (Index c = r; c < n; ++c) gram[r * n + c] -= factor * scale * gram[k * n + c];
    }
  }
}

// A Matrix, or a vector as one row. Index has no DType, since no kernel computes with it.
struct Array : Matrix {
  bool holds_indices;
};
using OptionalArray = std::optional<Array>;

[[noreturn]] void refuse(const char* name) {
  throw std::invalid_argument(std::string(name) + " has the wrong type, shape or strides");
}

// Returns the array's address, once it is known to be contiguous, of the right type, and to hold `count` values.
void* dense_values(const Array& array, bool right_type, Index count, const char* name) {
  const bool dense_rows = array.columns <= 1 || array.column_stride == 1;
  const bool adjacent_rows = array.rows <= 1 || array.row_stride == array.columns;
  if (!right_type || array.rows * array.columns != count || (count && !(dense_rows && adjacent_rows))) refuse(name);
  return array.data;
}

void* values_as(DType dtype, const Array& array, Index count, const char* name) {
  return dense_values(array, !array.holds_indices && array.dtype == dtype, count, name);
}
float* floats(const Array& array, Index count, const char* name) {
  return static_cast<float*>(values_as(DType::f32, array, count, name));
}
double* doubles(const Array& array, Index count, const char* name) {
  return static_cast<double*>(values_as(DType::f64, array, count, name));
}
Index* indices(const Array& array, Index count, const char* name) {
  return static_cast<Index*>(dense_values(array, array.holds_indices, count, name));
}

// Returns the array as a matrix of any stored type, once each row is known to be `columns` contiguous values.
Matrix rows_of(const Array& array, Index columns, const char* name) {
  if (array.holds_indices || array.columns != columns || (columns > 1 && array.rows && array.column_stride != 1))
    refuse(name);
  return array;
}
Matrix byte_rows(const Array& array, Index rows, Index columns, const char* name) {
  if (array.dtype != DType::u8 || array.rows != rows || columns > kMostByteDimensions) refuse(name);
  return rows_of(array, columns, name);
}
// Returns the type of an array that sets the arithmetic, which must be float32 or float64.
DType arithmetic_of(const Array& array, const char* name) {
  if (array.holds_indices || (array.dtype != DType::f32 && array.dtype != DType::f64)) refuse(name);
  return array.dtype;
}

// Codes that remember their shape, so that it can be checked against a scan's.
template <class Codes>
struct Shaped : Codes {
  Index rows, columns;

  const Codes& checked(Index wanted_rows, Index wanted_columns, const char* name) const {
    if (rows != wanted_rows || columns != wanted_columns) refuse(name);
    return *this;
  }
};

Shaped<ProjectedCodes> projected_codes(const Array& head, const Array& tail, const Array& norm) {
  const Index rows = head.rows;
  const Index tail_width = tail.columns;
  if (tail_width == 0 || tail_width % kHead) refuse("tail");
  const ProjectedCodes codes{floats(head, rows * kHead, "head"), floats(tail, rows * tail_width, "tail"),
                             floats(norm, rows, "norm"), tail_width};
  return {codes, rows, tail_width};
}

Shaped<QuantisedCodes> quantised_codes(const Array& bytes, const Array& scale, const Array& norm) {
  const QuantisedCodes codes{byte_rows(bytes, bytes.rows, bytes.columns, "bytes"), floats(scale, bytes.rows, "scale"),
                             floats(norm, bytes.rows, "norm")};
  return {codes, bytes.rows, bytes.columns};
}

// Returns a scan that refines every pair, until it is told to use another method.
Scan new_scan(const Array& x, const Array& y, const Array& query_precision, const OptionalArray& sample_precision,
              const OptionalArray& log_weight, const OptionalArray& left_out, const Array& floor, double window,
              Index block, Index segments) {
  arithmetic_of(x, "x");
  if (sample_precision.has_value() != log_weight.has_value())
    throw std::invalid_argument("sample_precision and log_weight must be given together");
  if (block < 1 || segments < 1) throw std::invalid_argument("block and segments must be positive");
  Scan scan{};
  scan.x = rows_of(x, x.columns, "x");
  scan.y = rows_of(y, x.columns, "y");
  scan.sigmas = query_precision.rows;
  scan.query_precision = doubles(query_precision, scan.sigmas * x.rows, "query_precision");
  if (sample_precision) scan.sample_precision = doubles(*sample_precision, y.rows, "sample_precision");
  if (log_weight) scan.log_weight = doubles(*log_weight, y.rows, "log_weight");
  if (left_out) scan.left_out = indices(*left_out, x.rows, "left_out");
  scan.floor = doubles(floor, scan.sigmas * x.rows, "floor");
  scan.window = window;
  scan.block = block;
  scan.segments = segments;
  scan.method = Method::stream;
  return scan;
}

void use_direct(Scan& scan, const Trust& trust) {
  scan.method = Method::direct;
  scan.trust = trust;
}

void use_dense(Scan& scan, const Trust& trust, const Array& centre) {
  scan.centre = values_as(scan.x.dtype, centre, scan.x.columns, "centre");
  scan.method = Method::dense;
  scan.trust = trust;
}

void use_bytes(Scan& scan, const Trust& trust, const Array& x_bytes) {
  if (scan.y.dtype != DType::u8) refuse("y");
  scan.x_bytes = byte_rows(x_bytes, scan.x.rows, scan.x.columns, "x_bytes");
  scan.method = Method::bytes;
  scan.trust = trust;
}

void use_projected(Scan& scan, const Shaped<ProjectedCodes>& x, const Shaped<ProjectedCodes>& y) {
  scan.x_projected = x.checked(scan.x.rows, x.tail_width, "x_codes");
  scan.y_projected = y.checked(scan.y.rows, x.tail_width, "y_codes");
  scan.method = Method::projected;
}

void use_quantised(Scan& scan, const Shaped<QuantisedCodes>& x, const Shaped<QuantisedCodes>& y) {
  scan.x_quantised = x.checked(scan.x.rows, scan.x.columns, "x_codes");
  scan.y_quantised = y.checked(scan.y.rows, scan.y.columns, "y_codes");
  scan.method = Method::quantised;
}

struct NotFinite : std::exception {};

void run(Scan scan, int threads) {
  bool not_finite = false;
  scan.not_finite = &not_finite;
  kernels().scan(scan, threads);
  if (not_finite) throw NotFinite{};
}

// Returns how many refined pairs there were. Those that fit are in pair_index and pair_distance.
Index run_listing(Scan scan, const Array& pair_index, const Array& pair_distance, int threads) {
  Index count = 0;
  const Index capacity = pair_index.columns;
  scan.pairs = {&count, capacity, indices(pair_index, capacity, "pair_index"),
                doubles(pair_distance, capacity, "pair_distance")};
  run(scan, threads);
  return count;
}

Scan with_sums(Scan scan, const Array& peak, const Array& total) {
  const Index count = scan.segments * scan.sigmas * scan.x.rows;
  scan.peak = doubles(peak, count, "peak");
  scan.total = doubles(total, count, "total");
  return scan;
}

void find_neighbours(Scan scan, const Array& distance, const Array& index, int threads) {
  scan.neighbours = distance.columns;
  if (scan.neighbours < 1) refuse("distance");
  scan.distance = doubles(distance, scan.segments * scan.x.rows * scan.neighbours, "distance");
  scan.index = indices(index, scan.segments * scan.x.rows * scan.neighbours, "index");
  run(scan, threads);
}

Index find_pairs(Scan scan, const Array& pair_index, const Array& pair_distance, const OptionalArray& tile,
                 int threads) {
  const bool tiled = scan.method == Method::direct || scan.method == Method::dense || scan.method == Method::bytes;
  if (tiled != tile.has_value()) refuse("tile");
  if (tile) scan.tile = values_as(scan.x.dtype, *tile, scan.x.rows * scan.y.rows, "tile");
  return run_listing(scan, pair_index, pair_distance, threads);
}

void product(const Array& left, const OptionalArray& centre, const Array& right, const Array& out, const Array& norms,
             int threads) {
  const DType dtype = arithmetic_of(right, "right");
  kernels().product(rows_of(left, right.columns, "left"),
                    centre ? values_as(dtype, *centre, right.columns, "centre") : nullptr, right,
                    values_as(dtype, out, left.rows * right.rows, "out"), doubles(norms, left.rows, "norms"), threads);
}

void byte_product(const Array& left, const Array& right, const Array& out, int threads) {
  kernels().byte_product(byte_rows(left, left.rows, left.columns, "left"),
                         byte_rows(right, right.rows, left.columns, "right"),
                         floats(out, left.rows * right.rows, "out"), threads);
}

void quantise(const Array& rows, const Array& centre, const Array& bytes, const Array& scale, const Array& norm,
              const Array& error, int threads) {
  values_as(arithmetic_of(centre, "centre"), centre, rows.columns, "centre");
  const RoundedRows out{byte_rows(bytes, rows.rows, rows.columns, "bytes"), doubles(scale, rows.rows, "scale"),
                        doubles(norm, rows.rows, "norm"), doubles(error, rows.rows, "error")};
  kernels().quantise(rows_of(rows, rows.columns, "rows"), centre, out, threads);
}

// Returns the largest magnitude in the mean, which is NaN if any value is, and each row's distance from the mean.
std::pair<double, std::vector<double>> mean_and_radii(const Array& rows, const Array& mean) {
  double* means = doubles(mean, rows.columns, "mean");
  std::vector<double> radii(rows.rows);
  kernels().mean_and_radii(rows_of(rows, rows.columns, "rows"), means, radii.data());
  double largest = 0;
  for (Index k = 0; k < rows.columns && !std::isnan(largest); ++k)
    if (!(std::abs(means[k]) <= largest)) largest = std::abs(means[k]);
  return {largest, std::move(radii)};
}

void grouped_distances(const Array& x, const Array& y, const Array& out, int threads) {
  arithmetic_of(x, "x");
  if (x.rows < 1 || y.rows % x.rows) refuse("y");
  kernels().grouped_distances(rows_of(x, x.columns, "x"), rows_of(y, x.columns, "y"), doubles(out, y.rows, "out"),
                              threads);
}

void weighted_displacement(const Array& x, const Array& y, const Array& i, const Array& starts, const Array& j,
                           const Array& weight, const Array& out, int threads) {
  const Index runs = i.columns, pairs = j.columns;
  kernels().weighted_displacement(rows_of(x, x.columns, "x"), rows_of(y, x.columns, "y"), runs, indices(i, runs, "i"),
                                  indices(starts, runs + 1, "starts"), indices(j, pairs, "j"),
                                  doubles(weight, pairs, "weight"), doubles(out, runs * x.columns, "out"), threads);
}

void checksums(const Array& y, const Array& keys, const Array& out, int threads) {
  if (4 * keys.columns < y.columns * size_of(y.dtype)) refuse("keys");
  kernels().checksums(rows_of(y, y.columns, "y"),
                      static_cast<std::uint32_t*>(values_as(DType::i32, keys, keys.columns, "keys")),
                      reinterpret_cast<std::uint64_t*>(indices(out, y.rows, "out")), threads);
}

void bind_constants(py::module_& module) {
  module.attr("BYTE_ZERO") = kByteZero;
  module.attr("FLOAT_MARGIN") = kFloatMargin;
  module.attr("FLOAT_UNDERFLOW") = kFloatUnderflow;
  module.attr("HEAD") = kHead;
  module.attr("MOST_BYTE_DIMENSIONS") = kMostByteDimensions;
  module.attr("NO_NEIGHBOUR") = kNoNeighbour;
  module.attr("SLICE") = kSlice;
}

}  // namespace

void bind_parzen(py::module_& core) {
  using namespace py::literals;
  const py::call_guard<py::gil_scoped_release> unlocked;
  py::module_ module = core.def_submodule("parzen");
  bind_constants(module);
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const NotFinite&) {
      PyErr_SetString(PyExc_FloatingPointError, "a squared distance is not finite");
    }
  });

  // The dtype is a position in DType, or None for int64.
  py::class_<Array>(module, "Array")
      .def(py::init(
          [](Address data, std::optional<int> dtype, Index rows, Index columns, Index row_stride, Index column_stride) {
            const Matrix matrix{Pointer{data}, static_cast<DType>(dtype.value_or(0)), rows, columns, row_stride,
                                column_stride};
            return Array{matrix, /*holds_indices=*/!dtype};
          }));
  py::class_<Trust>(module, "Trust")
      .def(py::init<double, double, double, double>(), "worst"_a, "likely"_a, "relative"_a, "budget"_a);
  py::class_<Shaped<ProjectedCodes>>(module, "ProjectedCodes")
      .def(py::init(&projected_codes), "head"_a, "tail"_a, "norm"_a);
  py::class_<Shaped<QuantisedCodes>>(module, "QuantisedCodes")
      .def(py::init(&quantised_codes), "bytes"_a, "scale"_a, "norm"_a);

  py::class_<Scan>(module, "Scan")
      .def(py::init(&new_scan), "x"_a, "y"_a, "query_precision"_a, "sample_precision"_a, "log_weight"_a, "left_out"_a,
           "floor"_a, "window"_a, "block"_a, "segments"_a)
      .def("use_direct", &use_direct)
      .def("use_dense", &use_dense)
      .def("use_bytes", &use_bytes)
      .def("use_projected", &use_projected)
      .def("use_quantised", &use_quantised)
      .def(
          "sums",
          [](const Scan& scan, const Array& peak, const Array& total, int threads) {
            run(with_sums(scan, peak, total), threads);
          },
          unlocked)
      .def(
          "sums_and_pairs",
          [](const Scan& scan, const Array& peak, const Array& total, const Array& index, const Array& distance,
             int threads) { return run_listing(with_sums(scan, peak, total), index, distance, threads); },
          unlocked)
      .def("neighbours", &find_neighbours, unlocked)
      .def("pairs", &find_pairs, unlocked);

  module.def(
      "invert_cholesky",
      [](const Array& matrix) { invert_cholesky(doubles(matrix, matrix.rows * matrix.rows, "matrix"), matrix.rows); },
      unlocked);
  module.def("integer_speedup", [] { return kernels().integer_speedup(); });
  module.def("product", &product, unlocked);
  module.def("byte_product", &byte_product, unlocked);
  module.def("quantise", &quantise, unlocked);
  module.def("mean_and_radii", &mean_and_radii, unlocked);
  module.def("grouped_distances", &grouped_distances, unlocked);
  module.def("weighted_displacement", &weighted_displacement, unlocked);
  module.def("checksums", &checksums, unlocked);
}

}  // namespace lf
