// lapgan_fast._core. It takes addresses and sizes, never tensors, so one build serves every torch version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "runtime.h"

namespace lf {
void bind_pyramid(pybind11::module_& module);
void bind_planes(pybind11::module_& module);
void bind_parzen(pybind11::module_& module);
void bind_layers(pybind11::module_& module);
void bind_histograms(pybind11::module_& module);
}  // namespace lf

PYBIND11_MODULE(_core, module) {
  module.def("instruction_sets", [] {
#define LF_NAME(isa) #isa,
    std::vector<std::string> names{LF_EACH_ISA(LF_NAME)};
    names.resize(lf::supported_instruction_sets());
    return names;
  });
  module.def("current_instruction_set", &lf::current_instruction_set);
  module.def("set_instruction_set", &lf::set_instruction_set);
  module.def("prefer_huge_pages",
             [](std::uintptr_t data, lf::Index bytes) { lf::prefer_huge_pages(reinterpret_cast<void*>(data), bytes); });
  lf::bind_pyramid(module);
  lf::bind_planes(module);
  lf::bind_parzen(module);
  lf::bind_layers(module);
  lf::bind_histograms(module);
}
