// Kernels that run a mask function alone: one builds a BlockMask, and one finds the keys that some
// query sees. The function's Variant goes before this source.

#include <vortex/barrier.cuh>
#include <vortex/launch.cuh>

#ifndef VORTEX_JIT  // The loader supplies these. The values here are for editors.
constexpr int BLOCK_QUERIES = 128;
constexpr int BLOCK_KEYS = 128;
#endif

namespace attention {

using vortex::ceil_div;
using vortex::kWholeWarp;
using vortex::lane_index;
using Kinds = vortex::View<uint8_t, 4>;

constexpr int kWarps = 4;

__device__ inline vortex::Digits warp_number() {
  return {uint64_t{blockIdx.x} * kWarps + threadIdx.x / 32};
}

template <auto Kernel, typename... Arguments>
cudaError_t launch_warps(int64_t warps, cudaStream_t stream, const Arguments&... arguments) {
  const int64_t blocks = ceil_div<int64_t>(warps, kWarps);
  if (blocks > INT32_MAX) return cudaErrorInvalidValue;
  return vortex::launch<Kernel>({dim3(blocks), 32 * kWarps}, stream, arguments...);
}

// A warp takes each block. A lane keeps its keys while it goes down the rows, so that what depends
// on a key alone is worked out once.
static __global__ void __launch_bounds__(32 * kWarps)
    classify_kernel(Kinds kinds, const __grid_constant__ Variant variant, int queries, int keys) {
  constexpr int kKeysInLane = BLOCK_KEYS > 64 ? 4 : 2, kRowsAtOnce = 8;
  vortex::Digits digits = warp_number();
  const int column = digits.take(kinds.size[3]), row = digits.take(kinds.size[2]);
  const int head = digits.take(kinds.size[1]), batch = digits.rest;
  if (batch >= kinds.size[0]) return;
  const int first_query = row * BLOCK_QUERIES, first_key = column * BLOCK_KEYS;
  const int rows = min(BLOCK_QUERIES, queries - first_query);
  const int columns = min(BLOCK_KEYS, keys - first_key);
  // As in torch, a block that the end of a sequence cuts is never full.
  bool visible = false, hidden = rows < BLOCK_QUERIES || columns < BLOCK_KEYS;
  for (int left = 0; left < columns; left += 32 * kKeysInLane) {
    for (int top = 0; top < rows && !(visible && hidden); top += kRowsAtOnce) {
#pragma unroll
      for (int i = 0; i < kRowsAtOnce * kKeysInLane; ++i) {
        const int down = min(top + i / kKeysInLane, rows - 1);
        const int across = min(left + i % kKeysInLane * 32 + lane_index(), columns - 1);
        const Place place = {batch, head, first_query + down, first_key + across};
        // Where the function fails, the block is partial, so that attention meets the failure.
        const bool shown = variant.shows(place), fails = variant.mask_fails(place);
        visible |= shown | fails;
        hidden |= !shown | fails;
      }
      visible = __any_sync(kWholeWarp, visible);
      hidden = __any_sync(kWholeWarp, hidden);
    }
  }
  if (lane_index() == 0) kinds(batch, head, row, column) = block_kind(visible, hidden);
}

VORTEX_ENTRY cudaError_t classify(Kinds kinds, int queries, int keys,
                                  VARIANT_PARAMETERS cudaStream_t stream) {
  const int64_t blocks = kinds.size[0] * kinds.size[1] * kinds.size[2] * kinds.size[3];
  return launch_warps<classify_kernel>(blocks, stream, kinds, VARIANT, queries, keys);
}

// A warp takes each row. As in torch, the columns of this kind come first, and then the others.
static __global__ void __launch_bounds__(32 * kWarps)
    list_kernel(vortex::View<int32_t, 3> counts, vortex::View<int32_t, 4> lists, Kinds kinds,
                int kind) {
  vortex::Digits digits = warp_number();
  const int row = digits.take(kinds.size[2]), head = digits.take(kinds.size[1]);
  const int batch = digits.rest, columns = kinds.size[3];
  if (batch >= kinds.size[0]) return;
  int count = 0;
  for (const bool others : {false, true}) {
    if (others && lane_index() == 0) counts(batch, head, row) = count;
    for (int column = lane_index(); column - lane_index() < columns; column += 32) {
      const bool taken = column < columns && (kinds(batch, head, row, column) != kind) == others;
      const unsigned lanes = __ballot_sync(kWholeWarp, taken);
      if (taken) lists(batch, head, row, count + __popc(lanes & ~(~0u << lane_index()))) = column;
      count += __popc(lanes);
    }
  }
}

VORTEX_ENTRY cudaError_t list(vortex::View<int32_t, 3> counts, vortex::View<int32_t, 4> lists,
                              Kinds kinds, bool full, cudaStream_t stream) {
  const int64_t rows = kinds.size[0] * kinds.size[1] * kinds.size[2];
  return launch_warps<list_kernel>(rows, stream, counts, lists, kinds, block_kind(true, !full));
}

// A warp takes 32 keys, and looks at 32 rows of blocks at a time until all of them are found.
static __global__ void __launch_bounds__(32 * kWarps)
    find_live_kernel(vortex::View<bool, 3> live, const __grid_constant__ Variant variant, int group,
                     int queries) {
  constexpr int kRun = BLOCK_KEYS % 32 ? 1 : 32;  // So many keys share their blocks.
  vortex::Digits digits = warp_number();
  const int keys = live.size[2], first_key = digits.take(ceil_div(keys, kRun)) * kRun;
  const int kv_head = digits.take(live.size[1]), batch = digits.rest;
  if (batch >= live.size[0]) return;
  const int key = min(first_key + lane_index() % kRun, keys - 1);
  const int blocks = ceil_div(queries, BLOCK_QUERIES);
  bool found = false;
  const auto searching = [&] { return !__all_sync(kWholeWarp, found); };
  for (int head = kv_head * group; head < (kv_head + 1) * group && searching(); ++head) {
    for (int first = 0; first < blocks && searching(); first += 32) {
      const int own = min(first + lane_index(), blocks - 1);
      const int kind = variant.kind_at({batch, head, own * BLOCK_QUERIES, key});
      found |= __any_sync(kWholeWarp, kind == kHasVisible);
      unsigned partial = __ballot_sync(kWholeWarp, kind != kHidden && own == first + lane_index());
      for (; partial && searching(); partial &= partial - 1) {
        const int top = (first + __ffs(partial) - 1) * BLOCK_QUERIES;
#pragma unroll 8
        for (int query = top; query < min(top + BLOCK_QUERIES, queries); ++query) {
          found |= variant.shows({batch, head, query, key});
        }
      }
    }
  }
  live(batch, kv_head, key) = found;
}

// `live` is [batch, kv heads, keys].
VORTEX_ENTRY cudaError_t find_live_keys(vortex::View<bool, 3> live, int group, int queries,
                                        VARIANT_PARAMETERS cudaStream_t stream) {
  const int64_t runs = ceil_div<int64_t>(live.size[2], BLOCK_KEYS % 32 ? 1 : 32);
  return launch_warps<find_live_kernel>(live.size[0] * live.size[1] * runs, stream, live, VARIANT,
                                        group, queries);
}

}  // namespace attention
