#include <cuda_runtime.h>

#define LF_ISA device
#include "cuda/planes.h"

namespace lf {
namespace {

// Left alone, the compiler takes so many registers that only three blocks fit on a multiprocessor. Four need no spills.
constexpr int kBlocksAtOnce = 4;

template <class T>
__global__ void __launch_bounds__(kPlaneThreads, kBlocksAtOnce) planes(const __grid_constant__ PlaneProgram program) {
  extern __shared__ double shared[];
  device::Plane<T>(program, blockIdx.x, threadIdx.x, kPlaneThreads, reinterpret_cast<T*>(shared)).run([] {
    __syncthreads();
  });
}

template <class T>
__global__ void __launch_bounds__(kPlaneThreads) score_sums(const ScoreSums sums) {
  __shared__ double partial[kPlaneThreads];
  device::sum_scores<T>(sums, blockIdx.x, threadIdx.x, kPlaneThreads, partial, [] { __syncthreads(); });
}

// Reading the last error also clears it.
const char* message(cudaError_t first) {
  const cudaError_t last = cudaGetLastError(), error = first == cudaSuccess ? last : first;
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

template <class Argument>
const char* launch(void (*kernel)(Argument), const Argument& argument, int blocks, int shared_bytes, int device,
                   void* stream) {
  int before = device;
  cudaGetDevice(&before);
  const cudaError_t error = cudaSetDevice(device);
  if (error == cudaSuccess)
    kernel<<<blocks, kPlaneThreads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(argument);
  if (before != device) cudaSetDevice(before);
  return message(error);
}

}  // namespace

const char* launch_planes(const PlaneProgram& program, int device, void* stream) {
  const auto kernel = program.in_float64 ? planes<double> : planes<float>;
  return launch(kernel, program, program.blocks, program.shared_bytes, device, stream);
}

const char* launch_sums(const ScoreSums& sums, int device, void* stream) {
  return launch(sums.in_float64 ? score_sums<double> : score_sums<float>, sums, sums.items, 0, device, stream);
}

const char* probe_planes(int device) {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaSetDevice(device);
  return message(error == cudaSuccess ? cudaFuncGetAttributes(&attributes, planes<float>) : error);
}

}  // namespace lf
