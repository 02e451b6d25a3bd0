#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "address.h"
#include "nets/chain.h"

namespace py = pybind11;

namespace lf {
namespace {

// Each of these lists has the fields of its struct, in order, for one stage after another.
std::vector<StageTensors> tensors_at(const std::vector<Address>& addresses) {
  std::vector<StageTensors> tensors;
  for (auto a = addresses.begin(); a != addresses.end(); a += 7)
    tensors.push_back(
        {Pointer{a[0]}, Pointer{a[1]}, Pointer{a[2]}, Pointer{a[3]}, Pointer{a[4]}, Pointer{a[5]}, Pointer{a[6]}});
  return tensors;
}

std::vector<StageGradients> gradients_at(const std::vector<Address>& addresses) {
  std::vector<StageGradients> gradients;
  for (auto a = addresses.begin(); a != addresses.end(); a += 4)
    gradients.push_back({Pointer{a[0]}, Pointer{a[1]}, Pointer{a[2]}, Pointer{a[3]}});
  return gradients;
}

}  // namespace

void bind_layers(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  py::class_<Stage>(module, "Stage")
      .def(py::init([](bool convolves, bool transposed, const std::array<Index, 7>& g, bool normalises,
                       bool stored_statistics, double epsilon, double momentum, float slope, Index rows,
                       Index channels) {
        const Geometry geometry{g[0], g[1], g[2], g[3], g[4], g[5], g[6]};
        return Stage{convolves, transposed, geometry, normalises, stored_statistics,
                     epsilon,   momentum,   slope,    rows,       channels};
      }));
  py::class_<Chain>(module, "Chain")
      .def(py::init<std::vector<Stage>, Index>())
      .def_property_readonly("tape_size", &Chain::tape_size)
      .def(
          "forward",
          [](const Chain& chain, Address in, const std::vector<Address>& tensors, Address tape, Address out,
             bool bfloat16, int threads) {
            chain.forward(Pointer{in}, tensors_at(tensors).data(), Pointer{tape}, Pointer{out}, {bfloat16, threads});
          },
          unlocked)
      .def(
          "backward",
          [](const Chain& chain, Address in, const std::vector<Address>& tensors, Address tape, Address out,
             Address grad_out, Address grad_in, const std::vector<Address>& gradients, bool bfloat16, int threads) {
            chain.backward(Pointer{in}, tensors_at(tensors).data(), Pointer{tape}, Pointer{out}, Pointer{grad_out},
                           Pointer{grad_in}, gradients_at(gradients).data(), {bfloat16, threads});
          },
          unlocked);
}

}  // namespace lf
