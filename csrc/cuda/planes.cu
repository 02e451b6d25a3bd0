#include <cuda_runtime.h>

#define LF_ISA device
#include "cuda/planes.h"

namespace lf {
namespace {

template <class T>
__global__ void __launch_bounds__(kPlaneThreads) planes(const __grid_constant__ PlaneProgram program) {
  extern __shared__ double shared[];
  device::Plane<T>(program, blockIdx.x, threadIdx.x, kPlaneThreads, reinterpret_cast<T*>(shared)).run([] {
    __syncthreads();
  });
}

// Reading the last error also clears it.
const char* message(cudaError_t first) {
  const cudaError_t last = cudaGetLastError(), error = first == cudaSuccess ? last : first;
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

}  // namespace

const char* launch_planes(const PlaneProgram& program, int device, void* stream) {
  int before = device;
  cudaGetDevice(&before);
  const cudaError_t error = cudaSetDevice(device);
  const auto kernel = program.wide ? planes<double> : planes<float>;
  if (error == cudaSuccess)
    kernel<<<static_cast<unsigned>(program.blocks), kPlaneThreads, program.shared_bytes,
             static_cast<cudaStream_t>(stream)>>>(program);
  if (before != device) cudaSetDevice(before);
  return message(error);
}

const char* probe_planes(int device) {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaSetDevice(device);
  return message(error == cudaSuccess ? cudaFuncGetAttributes(&attributes, planes<float>) : error);
}

}  // namespace lf
