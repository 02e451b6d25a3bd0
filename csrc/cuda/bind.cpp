#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#define LF_ISA host
#include "address.h"
#include "cuda/planes.h"

namespace py = pybind11;

namespace lf {
namespace {

// Gives a place in shared memory to each slot that one step writes and another reads.
std::optional<PlaneProgram> plane_program(const Layout& layout, const std::vector<PlaneStep>& steps) {
  PlaneProgram program{};
  program.blocks = layout.outer * layout.inner * layout.channels;
  if (steps.size() > PlaneProgram::kMostSteps || layout.slots.size() > PlaneProgram::kMostSlots ||
      program.blocks > INT32_MAX)
    return {};
  std::copy(steps.begin(), steps.end(), program.steps);
  Index kept = 0, between = 0;
  for (int s = 0; s < static_cast<int>(layout.slots.size()); ++s) {
    const Slot& slot = layout.slots[s];
    if (slot.depth > 1 || slot.height * slot.width > kSharedBytes || slot.width * layout.channels > INT32_MAX)
      return {};
    const bool read = std::any_of(steps.begin(), steps.end(),
                                  [&](const PlaneStep& step) { return step.source == s || step.base == s; });
    const bool shared = read && s >= layout.inputs;
    program.slots[s] = {nullptr,           slot.outer_stride,
                        slot.inner_stride, slot.row_stride,
                        slot.dtype,        static_cast<int>(slot.width),
                        slot.one_channel,  shared ? static_cast<int>(kept) : -1};
    if (shared) kept += slot.height * slot.width;
  }
  for (const PlaneStep& step : steps)
    if (!step.identity) between = std::max(between, step.rows.outputs * layout.slots[step.source].width);
  const Index bytes = std::max<Index>((kept + between) * (layout.wide ? 8 : 4), kPlaneThreads * sizeof(double));
  if (bytes > kSharedBytes) return {};
  program.step_count = steps.size(), program.external = layout.external, program.between = kept,
  program.shared_bytes = bytes;
  program.inner = layout.inner, program.channels = layout.channels, program.wide = layout.wide,
  program.round = layout.round;
  program.per_item = layout.per_item, program.epsilon = layout.epsilon;
  return program;
}

PlaneProgram with_addresses(PlaneProgram program, const std::vector<Address>& addresses, Address gain, Address scores) {
  for (int s = 0; s < program.external; ++s) program.slots[s].data = reinterpret_cast<void*>(addresses.at(s));
  program.gains = reinterpret_cast<const void*>(gain), program.scores = reinterpret_cast<void*>(scores);
  return program;
}

// The kernel's body on `threads` (a power of two) real threads, so that it can be checked without a GPU.
template <class T>
void run_on_host(const PlaneProgram& program, int threads) {
  std::vector<double> shared((program.shared_bytes + 7) / 8);
  std::mutex mutex;
  std::condition_variable all_arrived;
  Index arrivals = 0;
  const auto barrier = [&] {
    std::unique_lock lock(mutex);
    const Index awaited = (arrivals++ / threads + 1) * threads;
    if (arrivals == awaited) all_arrived.notify_all();
    all_arrived.wait(lock, [&] { return arrivals >= awaited; });
  };
  std::vector<std::thread> team;
  for (int thread = 0; thread < threads; ++thread)
    team.emplace_back([&, thread] {
      for (Index block = 0; block < program.blocks; ++block, barrier())
        host::Plane<T>(program, block, thread, threads, reinterpret_cast<T*>(shared.data())).run(barrier);
    });
  for (auto& member : team) member.join();
}

}  // namespace

void bind_planes(py::module_& module) {
  using Table = std::array<Address, 4>;
  py::class_<PlaneStep>(module, "PlaneStep")
      .def(py::init([](Table rows, Table columns, int source, int base, int mask, int target, double a, double b,
                       double weight, bool identity, int finish) {
        const auto axis = [](Table table) {
          return PlaneAxis{reinterpret_cast<const std::int32_t*>(table[0]), reinterpret_cast<const void*>(table[1]),
                           static_cast<int>(table[2]), static_cast<int>(table[3])};
        };
        return PlaneStep{
            axis(rows), axis(columns), source, base, mask, target, a, b, weight, identity, static_cast<Finish>(finish)};
      }));
  py::class_<PlaneProgram>(module, "PlaneProgram");
  module.attr("MOST_PLANE_BYTES") = kSharedBytes;
  module.def("plane_program", &plane_program);
  module.def("run_planes_on_host", [](const PlaneProgram& program, const std::vector<Address>& addresses, Address gain,
                                      Address scores, int threads) {
    (program.wide ? run_on_host<double> : run_on_host<float>)(with_addresses(program, addresses, gain, scores),
                                                              threads);
  });
#ifdef LF_WITH_CUDA
  py::module_ cuda = module.def_submodule("cuda");
  cuda.def("trouble", &probe_planes);
  cuda.def("launch", [](const PlaneProgram& program, const std::vector<Address>& addresses, Address gain,
                        Address scores, int device, Address stream) {
    const char* error =
        launch_planes(with_addresses(program, addresses, gain, scores), device, reinterpret_cast<void*>(stream));
    if (*error) throw std::runtime_error(std::string("the CUDA pyramid kernel failed to launch: ") + error);
  });
#endif
}

}  // namespace lf
