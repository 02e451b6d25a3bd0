// The Python bindings of Stage and Chain. Tensors arrive as addresses, which lapgan_fast/nets/native.py has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "address.h"
#include "nets/chain.h"

namespace py = pybind11;

namespace lf {
namespace {

constexpr int kTensorsPerStage = 7;    // the fields of StageTensors
constexpr int kGradientsPerStage = 4;  // the fields of StageGradients

// Both lists of addresses hold the fields of their struct, in order, for one stage after another.
std::vector<StageTensors> tensors_at(const std::vector<Address>& addresses) {
  std::vector<StageTensors> tensors;
  for (auto field = addresses.begin(); field != addresses.end(); field += kTensorsPerStage)
    tensors.push_back({Pointer{field[0]}, Pointer{field[1]}, Pointer{field[2]}, Pointer{field[3]}, Pointer{field[4]},
                       Pointer{field[5]}, Pointer{field[6]}});
  return tensors;
}

std::vector<StageGradients> gradients_at(const std::vector<Address>& addresses) {
  std::vector<StageGradients> gradients;
  for (auto field = addresses.begin(); field != addresses.end(); field += kGradientsPerStage)
    gradients.push_back({Pointer{field[0]}, Pointer{field[1]}, Pointer{field[2]}, Pointer{field[3]}});
  return gradients;
}

}  // namespace

void bind_layers(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Stage>(module, "Stage")
      .def(py::init([](bool convolves, bool transposed, const std::array<Index, 7>& sizes, bool normalises,
                       bool stored_statistics, double epsilon, double momentum, float slope, Index rows,
                       Index channels) {
        const auto [images, height, width, fine_channels, coarse_channels, side, stride] = sizes;
        const Geometry geometry{images, height, width, fine_channels, coarse_channels, side, stride};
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
          without_gil)
      .def(
          "backward",
          [](const Chain& chain, Address in, const std::vector<Address>& tensors, Address tape, Address out,
             Address grad_out, Address grad_in, const std::vector<Address>& gradients, bool bfloat16, int threads) {
            chain.backward(Pointer{in}, tensors_at(tensors).data(), Pointer{tape}, Pointer{out}, Pointer{grad_out},
                           Pointer{grad_in}, gradients_at(gradients).data(), {bfloat16, threads});
          },
          without_gil);
}

}  // namespace lf
