#include <pybind11/pybind11.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "address.h"
#include "parzen/scan.h"

namespace py = pybind11;

namespace lf {
namespace {

#define LF_PARZEN_KERNELS(isa) &isa::kParzen,
constexpr const ParzenKernels* kKernels[] = {LF_EACH_ISA(LF_PARZEN_KERNELS)};
const ParzenKernels& kernels() { return *kKernels[current_level()]; }

// Replaces a positive definite [n, n] matrix by the inverse of its Cholesky factor. LAPACK's result would
// depend on the number of threads.
void invert_cholesky(double* matrix, Index n) {
  std::vector<double> gram(matrix, matrix + n * n);
  std::fill(matrix, matrix + n * n, 0.0);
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

// The keywords are the fields of Scan. Those left out are zero. Returns whether every distance was finite.
bool scan(const Matrix& x, const Matrix& y, int threads, const py::kwargs& fields) {
  const auto pointer = [&](const std::string& name) {
    return Pointer{fields.contains(name) ? fields[name.c_str()].cast<Address>() : 0};
  };
  const auto count = [&](const char* name) { return fields.contains(name) ? fields[name].cast<Index>() : 0; };
  const auto real = [&](const char* name) { return fields[name].cast<double>(); };
  const auto codes = [&](const std::string& side) {
    return Codes{pointer(side + "_head"), pointer(side + "_tail"), pointer(side + "_norm")};
  };
  bool not_finite = false;
  const Scan scan{static_cast<Method>(count("method")),
                  x,
                  y,
                  count("sigmas"),
                  pointer("a"),
                  pointer("floor"),
                  pointer("b"),
                  pointer("c"),
                  pointer("skip"),
                  real("window"),
                  pointer("centre"),
                  real("worst"),
                  real("likely"),
                  real("relative"),
                  real("budget"),
                  codes("x"),
                  codes("y"),
                  count("tail"),
                  count("block"),
                  count("segments"),
                  pointer("peak"),
                  pointer("sum"),
                  count("neighbours"),
                  pointer("distance"),
                  pointer("index"),
                  pointer("pairs"),
                  pointer("tile"),
                  &not_finite};
  py::gil_scoped_release unlocked;
  kernels().scan(scan, threads);
  return !not_finite;
}

}  // namespace

void bind_parzen(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  py::class_<Matrix>(module, "Matrix")
      .def(py::init([](Address data, int dtype, Index rows, Index columns, Index row, Index column) {
        return Matrix{Pointer{data}, static_cast<DType>(dtype), rows, columns, row, column};
      }));
  module.def("scan", &scan);
  module.def("invert_cholesky", [](Address matrix, Index n) { invert_cholesky(Pointer{matrix}, n); }, unlocked);
  module.def(
      "product",
      [](const Matrix& left, Address centre, const Matrix& right, Address out, Address norms, int threads) {
        kernels().product(left, Pointer{centre}, right, Pointer{out}, Pointer{norms}, threads);
      },
      unlocked);
  module.def(
      "grouped_distances",
      [](const Matrix& x, const Matrix& y, Address out, int threads) {
        kernels().grouped_distances(x, y, Pointer{out}, threads);
      },
      unlocked);
  module.def(
      "pull",
      [](const Matrix& x, const Matrix& y, Index runs, Address i, Address starts, Address j, Address weight,
         Address out, int threads) {
        kernels().pull(x, y, runs, Pointer{i}, Pointer{starts}, Pointer{j}, Pointer{weight}, Pointer{out}, threads);
      },
      unlocked);
  module.def(
      "checksums",
      [](const Matrix& y, Address keys, Address out, int threads) {
        kernels().checksums(y, Pointer{keys}, Pointer{out}, threads);
      },
      unlocked);
}

}  // namespace lf
