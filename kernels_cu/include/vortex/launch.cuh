// Host-side helpers for launching kernels.
#pragma once

#include <cuda_runtime.h>

// Returns from the enclosing function if a CUDA call fails.
#define VORTEX_TRY(call)                                                            \
  do {                                                                              \
    if (const cudaError_t status_ = (call); status_ != cudaSuccess) return status_; \
  } while (false)

namespace vortex {

// The compute capability that this is compiled for, such as 860. Host code can read it too.
constexpr int kTarget = [](int lowest, auto...) { return lowest; }(__CUDA_ARCH_LIST__);

// The most shared memory that one thread block can have there.
constexpr int kMostSharedBytes = 1024 * (kTarget == 900 || kTarget == 1000 ? 227
                                         : kTarget == 800                  ? 163
                                                                           : 99);

template <typename Integer>
__host__ __device__ constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

// Lets Kernel use `bytes` of dynamic shared memory. The opt-in belongs to the current device.
template <auto Kernel>
cudaError_t allow_shared_memory(int bytes) {
  constexpr int kRemembered = 64;
  static int allowed[kRemembered] = {};
  if (bytes == 0) return cudaSuccess;
  int device;
  VORTEX_TRY(cudaGetDevice(&device));
  if (device < kRemembered && allowed[device] >= bytes) return cudaSuccess;
  VORTEX_TRY(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  if (device < kRemembered) allowed[device] = bytes;
  return cudaSuccess;
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  // The kernel may start before the one ahead of it in the stream has ended, and must itself wait
  // (vortex::wait_for_previous_kernel) before it touches memory. Ignored before sm_90.
  bool overlap_previous = false;
};

template <auto Kernel, typename... Arguments>
cudaError_t launch(const LaunchShape& shape, cudaStream_t stream, const Arguments&... arguments) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return cudaSuccess;
  VORTEX_TRY(allow_shared_memory<Kernel>(shape.shared_bytes));
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      shape.grid, shape.block, static_cast<size_t>(shape.shared_bytes),
      stream,     &overlap,    shape.overlap_previous && kTarget >= 900 ? 1u : 0u};
  return cudaLaunchKernelEx(&config, Kernel, arguments...);
}

// Returns once the previous kernel in the stream has ended and its writes are visible.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets a kernel launched with overlap_previous take up its place behind this one.
__device__ inline void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace vortex
