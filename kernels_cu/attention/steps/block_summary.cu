// From a BlockMask's lists to the summary that steps/mask_summary.cu makes of a mask tensor.

#include <cassert>

#include <vortex/launch.cuh>
#include <vortex/view.cuh>

#include "../common/block_kind.cuh"

namespace attention {

using Kinds = vortex::View<uint8_t, 4>;
using Counts = vortex::OptionalView<const int32_t, 3>;
using Lists = vortex::OptionalView<const int32_t, 4>;

constexpr int kThreads = 128;

// A thread block takes each row of blocks.
static __global__ void __launch_bounds__(kThreads)
    spread_kernel(Kinds kinds, Counts counts, Lists lists, Counts full_counts, Lists full_lists,
                  bool all_full) {
  vortex::allow_next_kernel();
  vortex::Digits digits = {blockIdx.x};
  const int row = digits.take(kinds.size[2]), head = digits.take(kinds.size[1]);
  const int batch = digits.rest, columns = kinds.size[3];
  uint8_t* const own = &kinds(batch, head, row, 0);
  for (int column = threadIdx.x; column < columns; column += kThreads) own[column] = kHidden;
  const auto mark = [&](const Counts& counts, const Lists& lists, uint8_t kind) {
    const int count = counts(batch, head, row), room = lists.size[3];
    assert(count >= 0 && count <= room && "block_mask counts more blocks than its lists hold");
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const int column = lists(batch, head, row, i);
      assert(column >= 0 && column < max(columns, room) && "block_mask lists a block out of range");
      if (column < columns) own[column] = kind;
    }
  };
  mark(counts, lists, block_kind(true, !all_full));
  if (full_counts.data) mark(full_counts, full_lists, block_kind(true, false));
}

// Gives the kind of each of the BlockMask's own blocks. With `all_full`, its function hides
// nothing.
VORTEX_ENTRY cudaError_t spread(Kinds kinds, Counts counts, Lists lists, Counts full_counts,
                                Lists full_lists, bool all_full, cudaStream_t stream) {
  const int64_t rows = kinds.size[0] * kinds.size[1] * kinds.size[2];
  if (rows > INT32_MAX) return cudaErrorInvalidValue;
  return vortex::launch<spread_kernel>({dim3(rows), kThreads}, stream, kinds, counts, lists,
                                       full_counts, full_lists, all_full);
}

// The BlockMask's blocks along one axis that a tile touches.
struct Overlap {
  int first, last;

  __device__ Overlap(int64_t index, int tile, int block, int64_t blocks)
      : first(index * tile / block), last(min((index * tile + tile - 1) / block, blocks - 1)) {}
};

static __global__ void __launch_bounds__(kThreads)
    regroup_kernel(Kinds summary, Kinds kinds, int3 tile, int block_queries, int block_keys) {
  vortex::allow_next_kernel();
  vortex::wait_for_previous_kernel();
  vortex::Digits digits = {uint64_t{blockIdx.x} * kThreads + threadIdx.x};
  const int column = digits.take(summary.size[3]), row = digits.take(summary.size[2]);
  const int head = digits.take(summary.size[1]), batch = digits.rest;
  if (batch >= summary.size[0]) return;
  const Overlap heads(head, tile.x, 1, kinds.size[1]);
  const Overlap rows(row, tile.y, block_queries, kinds.size[2]);
  const Overlap columns(column, tile.z, block_keys, kinds.size[3]);
  bool visible = false, changed = false;
  for (int h = heads.first; h <= heads.last; ++h) {
    for (int r = rows.first; r <= rows.last; ++r) {
      for (int c = columns.first; c <= columns.last; ++c) {
        const int kind = kinds(batch, h, r, c);
        visible |= kind != kHidden;
        changed |= kind != kHasVisible;
      }
    }
  }
  summary(batch, head, row, column) = block_kind(visible, changed);
}

// Gives the kind of each (row tile, key block) of a kernel.
VORTEX_ENTRY cudaError_t regroup(Kinds summary, Kinds kinds, int tile_heads, int tile_queries,
                                 int tile_keys, int block_queries, int block_keys,
                                 cudaStream_t stream) {
  const int64_t count = summary.size[0] * summary.size[1] * summary.size[2] * summary.size[3];
  if (count / kThreads >= INT32_MAX) return cudaErrorInvalidValue;
  const dim3 grid(vortex::ceil_div<int64_t>(count, kThreads));
  return vortex::launch<regroup_kernel>({grid, kThreads, 0, /*overlap_previous=*/true}, stream,
                                        summary, kinds, int3{tile_heads, tile_queries, tile_keys},
                                        block_queries, block_keys);
}

}  // namespace attention
