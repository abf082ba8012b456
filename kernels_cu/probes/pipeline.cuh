// The Vortex pipeline's block: loader warps, then score warps, then consumer warps.
#pragma once

#include <cstdint>

#include <vortex/launch.cuh>

#ifndef VORTEX_JIT  // The loader supplies these. The values here are for editors.
constexpr int LOADER_WARPS = 2;
constexpr int SCORE_WARPS = 4;
constexpr int CONSUMER_WARPS = 4;
#endif

constexpr int kLoaders = 32 * LOADER_WARPS;
constexpr int kScorers = 32 * SCORE_WARPS;
constexpr int kConsumers = 32 * CONSUMER_WARPS;
constexpr int kProducers = kLoaders + kScorers;
constexpr int kThreads = kProducers + kConsumers;

__device__ inline bool is_consumer() { return threadIdx.x >= kProducers; }
__device__ inline bool is_scorer() { return threadIdx.x >= kLoaders && !is_consumer(); }

// Writes the eight columns of probe_kernel_attributes to `row`, which is on the device.
template <auto Kernel>
cudaError_t describe_kernel(int64_t* row, int shared_bytes, cudaStream_t stream) {
  cudaFuncAttributes kernel;
  int blocks;
  VORTEX_TRY(cudaFuncGetAttributes(&kernel, Kernel));
  VORTEX_TRY(
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, Kernel, kThreads, shared_bytes));
  const int64_t columns[8] = {kernel.numRegs,
                              int64_t(kernel.sharedSizeBytes),
                              int64_t(kernel.localSizeBytes),
                              kernel.maxThreadsPerBlock,
                              kernel.binaryVersion,
                              kernel.ptxVersion,
                              kernel.maxDynamicSharedSizeBytes,
                              blocks};
  // A copy from pageable memory has read its source when it returns.
  return cudaMemcpyAsync(row, columns, sizeof(columns), cudaMemcpyHostToDevice, stream);
}
