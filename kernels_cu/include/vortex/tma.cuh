// Hopper's tensor copy engine, for four-axis tensors of 16-bit elements.
#pragma once

#include <cuda.h>

#include <vortex/barrier.cuh>
#include <vortex/launch.cuh>

namespace vortex {

// Axes run from the innermost, which is contiguous, outwards. Strides count elements.
struct TensorMapShape {
  const void* data;
  int64_t size[4];
  int64_t outer_stride[3];
  int box[4];
};

// The box's innermost extent is the swizzle width: 32 or 64 elements. Reads past an edge give zero,
// and writes past one are dropped.
inline cudaError_t make_tensor_map(CUtensorMap& map, const TensorMapShape& shape) {
  // Looked up through the runtime, so that nothing links against the driver.
  static const auto driver_encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!driver_encode) return cudaErrorInsufficientDriver;

  cuuint64_t size[4], stride_bytes[3];
  cuuint32_t box[4], step[4];
  for (int axis = 0; axis < 4; ++axis) {
    size[axis] = shape.size[axis];
    box[axis] = shape.box[axis];
    step[axis] = 1;
    // torch leaves any stride on an axis of size 1, and the driver wants a multiple of 16.
    if (axis > 0) stride_bytes[axis - 1] = size[axis] == 1 ? 16 : 2 * shape.outer_stride[axis - 1];
  }
  const auto encode = [&] {
    return driver_encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(shape.data),
                         size, stride_bytes, box, step, CU_TENSOR_MAP_INTERLEAVE_NONE,
                         box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  if (encode() == CUDA_SUCCESS) return cudaSuccess;
  // A new thread has no context until the runtime gives it one.
  int device;
  VORTEX_TRY(cudaGetDevice(&device));
  VORTEX_TRY(cudaSetDevice(device));
  return encode() == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// How long L2 should keep what a copy reads.
enum class Reuse { kNormal, kOnce };

template <Reuse Expected>
__device__ uint64_t cache_policy() {
  uint64_t policy;
  if constexpr (Expected == Reuse::kOnce) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// Copies the box at `at` to shared memory, in every block of a cluster of Cluster.
template <Reuse Expected, int Cluster = 1>
__device__ void tma_load(uint32_t to, const CUtensorMap& map, int4 at, Barrier& done) {
  if constexpr (Cluster == 1) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address()),
        "l"(cache_policy<Expected>())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address()),
        "h"(static_cast<uint16_t>((1 << Cluster) - 1)), "l"(cache_policy<Expected>())
        : "memory");
  }
}

// Each thread that wrote shared memory calls this before the copy engine reads it.
__device__ inline void fence_before_tma_store() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void tma_store(const CUtensorMap& map, int4 at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
      : "memory");
}

__device__ inline void commit_tma_stores() { asm volatile("cp.async.bulk.commit_group;"); }

// Returns when this thread's stores have finished reading shared memory.
__device__ inline void wait_tma_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace vortex
