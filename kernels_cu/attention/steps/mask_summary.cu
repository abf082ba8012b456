// Classifies each (row tile, key block) of a mask, so that attention can skip the hidden ones and
// leave the mask unread on those that it does not change. One thread block takes each. The mask is
// read once, and an axis along which it is broadcast has size 1 in both tensors.

#include <type_traits>

#include <vortex/launch.cuh>
#include <vortex/numeric.cuh>
#include <vortex/view.cuh>

#include "../common/block_kind.cuh"
#include "../common/elements.cuh"
#include "../common/run.cuh"

#ifndef VORTEX_JIT  // The loader supplies this. The value here is for editors.
using MASK_T = bool;
#endif

namespace attention {

constexpr int kWarps = 4;

struct TileShape {
  int heads;
  int queries;
  int keys;
};

template <typename Value>
__device__ int kind_of(Value value) {
  if constexpr (std::is_same_v<Value, bool>) {
    return value ? kHasVisible : kNeedsMask;
  } else {
    const float bias = static_cast<float>(value);
    return (bias == -vortex::kInfinity ? 0 : kHasVisible) | (bias == 0 ? 0 : kNeedsMask);
  }
}

// This thread's share of them, read Count values at a time.
template <int Count>
__device__ int kind_of_rows(const MASK_T* first, int64_t stride, int rows, int keys) {
  constexpr int kInFlight = 4;
  const unsigned runs = keys / Count, count = rows * runs;
  int kind = 0;
  // Once a warp has seen both, nothing further can change the answer.
  for (unsigned done = 0; done < count && !__any_sync(~0u, kind == block_kind(true, true));
       done += kInFlight * 32 * kWarps) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned own = min(done + i * 32 * kWarps + threadIdx.x, count - 1);
      const auto run =
          reinterpret_cast<const Run<MASK_T, Count>*>(first + own / runs * stride)[own % runs];
#pragma unroll
      for (const MASK_T value : run.values) kind |= kind_of(value);
    }
  }
  return kind;
}

static __global__ void __launch_bounds__(32 * kWarps)
    summarise_kernel(vortex::View<uint8_t, 4> summary, vortex::View<const MASK_T, 4> mask,
                     TileShape tile) {
  vortex::allow_next_kernel();
  unsigned at[4], rest = blockIdx.x;
#pragma unroll
  for (int axis = 3; axis >= 0; --axis) {
    at[axis] = rest % static_cast<unsigned>(summary.size[axis]);
    rest /= static_cast<unsigned>(summary.size[axis]);
  }
  const int64_t head = at[1] * tile.heads, query = at[2] * tile.queries, key = at[3] * tile.keys;
  const int heads = min(int64_t{tile.heads}, mask.size[1] - head);
  const int queries = min(int64_t{tile.queries}, mask.size[2] - query);
  const int keys = min(int64_t{tile.keys}, mask.size[3] - key);

  const MASK_T* const first = &mask(at[0], head, query, key);
  constexpr int kRun = 16 / sizeof(MASK_T);
  const bool aligned = reinterpret_cast<uintptr_t>(first) % 16 == 0 && keys % kRun == 0 &&
                       (heads == 1 || mask.stride[1] % kRun == 0) && mask.stride[2] % kRun == 0;
  int kind = 0;
  for (int i = 0; i < heads; ++i) {
    const MASK_T* const rows = first + i * mask.stride[1];
    kind |= aligned ? kind_of_rows<kRun>(rows, mask.stride[2], queries, keys)
                    : kind_of_rows<1>(rows, mask.stride[2], queries, keys);
  }
  const bool visible = __syncthreads_or(kind & kHasVisible);
  const bool changed = __syncthreads_or(kind & kNeedsMask);
  if (threadIdx.x == 0) summary(at[0], at[1], at[2], at[3]) = block_kind(visible, changed);
}

// The mask's last axis is contiguous.
VORTEX_ENTRY cudaError_t summarise(vortex::View<uint8_t, 4> summary,
                                   vortex::View<const MASK_T, 4> mask, int tile_heads,
                                   int tile_queries, int tile_keys, cudaStream_t stream) {
  const int64_t blocks = summary.size[0] * summary.size[1] * summary.size[2] * summary.size[3];
  if (blocks > INT32_MAX) return cudaErrorInvalidValue;
  return vortex::launch<summarise_kernel>({dim3(blocks), 32 * kWarps}, stream, summary, mask,
                                          TileShape{tile_heads, tile_queries, tile_keys});
}

constexpr int kSearchWarps = 32;

// A thread block takes 32 keys, and its warps share out the rows until all are found.
static __global__ void __launch_bounds__(32 * kSearchWarps)
    find_live_kernel(vortex::View<bool, 3> live, vortex::View<const MASK_T, 4> mask) {
  const unsigned chunks = vortex::ceil_div<int64_t>(live.size[2], 32), kv_heads = live.size[1];
  const int key = blockIdx.x % chunks * 32 + threadIdx.x % 32;
  const int kv_head = blockIdx.x / chunks % kv_heads, batch = blockIdx.x / chunks / kv_heads;
  const int group = mask.size[1] / kv_heads, warps = blockDim.x / 32;
  bool found = key >= live.size[2];
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    // Under a causal mask, the last rows see the most.
    for (int row = mask.size[2] - 1 - threadIdx.x / 32; row >= 0 && !found; row -= 4 * warps) {
      int kind = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) kind |= kind_of(mask(batch, head, max(0, row - i * warps), key));
      found = kind & kHasVisible;
    }
  }
  __shared__ bool found_by_any[32];
  if (threadIdx.x < 32) found_by_any[threadIdx.x] = false;
  __syncthreads();
  if (found) found_by_any[threadIdx.x % 32] = true;
  __syncthreads();
  if (threadIdx.x < 32 && key < live.size[2]) live(batch, kv_head, key) = found_by_any[threadIdx.x];
}

// Marks the keys that the mask shows to some query of their K/V head. `live` is [batch, kv heads,
// keys], with size 1 where the mask has.
VORTEX_ENTRY cudaError_t find_live_keys(vortex::View<bool, 3> live,
                                        vortex::View<const MASK_T, 4> mask, cudaStream_t stream) {
  const int64_t blocks = live.size[0] * live.size[1] * vortex::ceil_div<int64_t>(live.size[2], 32);
  if (blocks > INT32_MAX) return cudaErrorInvalidValue;
  const int warps = min(int64_t{kSearchWarps}, mask.size[2]);
  return vortex::launch<find_live_kernel>({dim3(blocks), dim3(32 * warps)}, stream, live, mask);
}

}  // namespace attention
