// The Python bindings of the CUDA kernels, and their emulation on host threads. cuda_stage.py calls them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <thread>

#define LF_ISA host
#include "address.h"
#include "cuda/planes.h"

namespace py = pybind11;

namespace lf {
namespace {

// Where an operand lies among the tensors of a call: the index of one, or -1 for none, and an offset in bytes.
using Place = std::pair<int, Index>;

// A program, and where its addresses come from at each call.
struct PlaneStage {
  PlaneProgram program;
  std::vector<Place> places;  // of each slot
  Place grad_loss, scores;

  PlaneProgram at(const std::vector<Address>& addresses) const {
    const auto address = [&](Place place) {
      return reinterpret_cast<void*>(place.first < 0 ? 0 : addresses.at(place.first) + place.second);
    };
    PlaneProgram bound = program;
    for (size_t s = 0; s < places.size(); ++s) bound.slots[s].data = address(places[s]);
    bound.grad_loss = address(grad_loss);
    bound.scores = address(scores);
    return bound;
  }
};

struct StageSlot {
  Slot slot;
  Place place;
  int shared, writer;
};

// The address of an axis's extents, and its number of tiles.
using Tiles = std::pair<Address, int>;

PlaneStage plane_stage(const Layout& layout, const std::vector<StageSlot>& slots, const std::vector<PlaneStep>& steps,
                       Tiles down, Tiles across, int between, int shared_bytes, Place grad_loss, Place scores,
                       Index scores_stride) {
  const Index blocks = layout.outer * layout.inner * layout.channels * down.second * across.second;
  if (steps.size() > PlaneProgram::kMostSteps || slots.size() > PlaneProgram::kMostSlots || blocks > INT32_MAX ||
      shared_bytes > kSharedBytes)
    throw std::invalid_argument("this stage does not fit the CUDA pyramid kernel");
  PlaneStage stage{{}, {}, grad_loss, scores};
  PlaneProgram& program = stage.program;
  std::copy(steps.begin(), steps.end(), program.steps);
  for (const auto& [slot, place, shared, writer] : slots) {
    program.slots[stage.places.size()] = {
        nullptr, slot.outer_stride, slot.inner_stride, slot.row_stride, slot.dtype, slot.one_channel, shared, writer};
    stage.places.push_back(place);
  }
  program.step_count = steps.size();
  program.down = {Pointer{down.first}, down.second};
  program.across = {Pointer{across.first}, across.second};
  program.blocks = blocks;
  program.inner = layout.inner;
  program.channels = layout.channels;
  program.between = between;
  // After the last step, the same memory adds up the threads' scores.
  program.shared_bytes = std::max<int>(shared_bytes, kPlaneThreads * sizeof(double));
  program.in_float64 = layout.in_float64;
  program.rounds = layout.rounds;
  program.per_item = layout.per_item;
  program.epsilon = layout.epsilon;
  program.scores_stride = scores_stride;
  return stage;
}

// Runs a kernel's body on `threads` (a power of two) real threads, so that it can be checked without a GPU.
template <class Body>
void run_on_host(int blocks, int threads, int shared_bytes, const Body& body) {
  // A GPU's shared memory starts as rubbish, so a read of what no step wrote must show here too.
  std::vector<unsigned char> shared(shared_bytes, 0xff);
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
      for (int block = 0; block < blocks; ++block, barrier()) body(block, thread, shared.data(), barrier);
    });
  for (auto& member : team) member.join();
}

template <class T>
void run_planes_on_host(const PlaneProgram& program, int threads) {
  run_on_host(program.blocks, threads, program.shared_bytes, [&](int block, int thread, void* shared, auto& barrier) {
    host::Plane<T>(program, block, thread, threads, static_cast<T*>(shared)).run(barrier);
  });
}

template <class T>
void run_sums_on_host(const ScoreSums& sums, int threads) {
  run_on_host(sums.items, threads, threads * sizeof(double), [&](int block, int thread, void* shared, auto& barrier) {
    host::sum_scores<T>(sums, block, thread, threads, static_cast<double*>(shared), barrier);
  });
}

[[maybe_unused]] void require_launched(const char* error) {
  if (*error) throw std::runtime_error(std::string("a CUDA pyramid kernel failed to launch: ") + error);
}

}  // namespace

void bind_planes(py::module_& module) {
  py::class_<PlaneAxis>(module, "PlaneAxis")
      .def(py::init([](Address spans, Address weights, int taps, int inputs, int outputs) {
        return PlaneAxis{Pointer{spans}, Pointer{weights}, taps, inputs, outputs};
      }));
  py::class_<PlaneStep>(module, "PlaneStep")
      .def(py::init([](PlaneAxis rows, PlaneAxis columns, int source, int base, int mask, int target, double base_scale,
                       double product_scale, double weight, bool identity, int finish) {
        return PlaneStep{rows,
                         columns,
                         source,
                         base,
                         mask,
                         target,
                         base_scale,
                         product_scale,
                         weight,
                         identity,
                         static_cast<Finish>(finish)};
      }));
  py::class_<StageSlot>(module, "StageSlot").def(py::init<Slot, Place, int, int>());
  py::class_<PlaneStage>(module, "PlaneStage")
      .def(py::init(&plane_stage), py::arg("layout"), py::arg("slots"), py::arg("steps"), py::arg("down"),
           py::arg("across"), py::arg("between"), py::arg("shared_bytes"), py::arg("grad_loss"), py::arg("scores"),
           py::arg("scores_stride"));
  module.attr("MOST_SHARED_BYTES") = kSharedBytes;
  module.attr("MOST_STAGE_STEPS") = PlaneProgram::kMostSteps;
  module.attr("MOST_STAGE_SLOTS") = PlaneProgram::kMostSlots;
  module.def("run_planes_on_host", [](const PlaneStage& stage, const std::vector<Address>& addresses, int threads) {
    (stage.program.in_float64 ? run_planes_on_host<double> : run_planes_on_host<float>)(stage.at(addresses), threads);
  });
  module.def(
      "run_sums_on_host", [](Address scores, Address losses, int items, int count, bool in_float64, int threads) {
        (in_float64 ? run_sums_on_host<double>
                    : run_sums_on_host<float>)({Pointer{scores}, Pointer{losses}, items, count, in_float64}, threads);
      });
#ifdef LF_WITH_CUDA
  py::module_ cuda = module.def_submodule("cuda");
  cuda.def("trouble", &probe_planes);
  cuda.def("launch", [](const PlaneStage& stage, const std::vector<Address>& addresses, int device, Address stream) {
    require_launched(launch_planes(stage.at(addresses), device, Pointer{stream}));
  });
  cuda.def("launch_sums",
           [](Address scores, Address losses, int items, int count, bool in_float64, int device, Address stream) {
             require_launched(
                 launch_sums({Pointer{scores}, Pointer{losses}, items, count, in_float64}, device, Pointer{stream}));
           });
#endif
}

}  // namespace lf
