// The Python bindings of the CPU's pyramid programs. lapgan_fast/pyramid/cpu.py calls them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>

#include "pyramid/plan.h"

namespace py = pybind11;

namespace lf {
namespace {

// Getting the interpreter's lock back from another Python thread can take far longer than a job of this size.
constexpr Index kElementsUnderLock = 8192;

}  // namespace

void bind_pyramid(py::module_& module) {
  py::class_<Table, std::shared_ptr<Table>>(module, "Table")
      .def(py::init([](Index inputs, Index outputs, Index width, Address first, Address length, Address weights) {
        return std::make_shared<Table>(inputs, outputs, width, Pointer{first}, Pointer{length}, Pointer{weights});
      }));
  py::class_<StretchedTable>(module, "StretchedTable")
      .def(py::init<std::shared_ptr<Table>, Index, Index, Index, Index>());
  py::class_<Slot>(module, "Slot")
      .def(py::init([](int dtype, std::array<Index, 3> size, std::array<Index, 4> strides, bool one_channel) {
        const auto [outer, inner, layer, row] = strides;
        return Slot{static_cast<DType>(dtype), size[0], size[1], size[2], outer, inner, layer, row, one_channel};
      }));
  py::class_<Layout>(module, "Layout")
      .def(py::init<std::vector<Slot>, int, int, Index, Index, Index, bool, bool, bool, double>());
  py::class_<Step>(module, "Step")
      .def(py::init([](std::array<StretchedTable, kAxes> tables, int source, int base, int mask, int target,
                       double base_scale, double product_scale, int finish, double weight, int stage) {
        return Step{tables, source, base, mask, target, base_scale, product_scale, static_cast<Finish>(finish),
                    weight, stage};
      }));
  py::class_<Plan>(module, "Plan")
      .def(py::init<Layout, std::vector<Step>>())
      .def("run",
           [](const Plan& plan, const std::vector<Address>& addresses, Address grad_loss, Address losses, int threads) {
             std::optional<py::gil_scoped_release> unlocked;
             if (plan.elements() > kElementsUnderLock) unlocked.emplace();
             plan.run(addresses, grad_loss, losses, threads);
           });
}

}  // namespace lf
