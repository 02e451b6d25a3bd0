#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "pyramid/plan.h"

namespace py = pybind11;

namespace lf {

void bind_pyramid(py::module_& module) {
  py::class_<Table, std::shared_ptr<Table>>(module, "Table")
      .def(py::init<Index, std::vector<std::int32_t>, std::vector<std::int32_t>, std::vector<double>>());
  py::class_<Slot>(module, "Slot")
      .def(py::init([](int dtype, Index height, Index width, Index outer, Index inner, Index row) {
        return Slot{static_cast<DType>(dtype), height, width, outer, inner, row};
      }));
  py::class_<Layout>(module, "Layout").def(py::init<std::vector<Slot>, int, int, Index, Index, Index, bool, bool>());
  py::class_<Step>(module, "Step")
      .def(
          py::init<std::shared_ptr<Table>, std::shared_ptr<Table>, int, int, int, int, double, double, bool, double>());
  py::class_<Plan>(module, "Plan")
      .def(py::init<Layout, std::vector<Step>>())
      .def("run", [](const Plan& plan, const std::vector<std::uintptr_t>& addresses, double gain, int threads) {
        // Getting the lock back from another Python thread can take far longer than a tiny job.
        std::optional<py::gil_scoped_release> unlocked;
        if (plan.elements() > 8192) unlocked.emplace();
        return plan.run(addresses, gain, threads);
      });
}

}  // namespace lf
