// Sorts the row tiles of each sequence by how many blocks their mask leaves, most first, and finds
// the range of those blocks. A long tile that started last would keep the whole GPU waiting.
//
// All heads count together. Tiles of nearly the same cost stay in their order, so that neighbours
// still share their keys in L2.

#include <vortex/barrier.cuh>
#include <vortex/launch.cuh>
#include <vortex/view.cuh>

#include "../common/block_kind.cuh"

namespace attention {

using Spans = vortex::View<int32_t, 3>;  // [batch, row tiles], and then a RowSpan
using vortex::kWholeWarp;

constexpr int kWarps = 4;

__device__ inline RowSpan& span_of(const Spans& spans, int batch, int row) {
  return reinterpret_cast<RowSpan&>(spans(batch, row, 0));
}

// Finds a warp's row, as each takes one in both kernels. Returns false for a warp that has none.
__device__ inline bool begin(const Spans& spans, int& batch, int& row) {
  vortex::allow_next_kernel();
  vortex::wait_for_previous_kernel();
  vortex::Digits digits = {uint64_t{blockIdx.x} * kWarps + threadIdx.x / 32};
  row = digits.take(spans.size[1]);
  batch = digits.rest;
  return batch < spans.size[0];
}

static __global__ void __launch_bounds__(32 * kWarps)
    measure_kernel(Spans spans, vortex::View<const uint8_t, 4> summary) {
  int batch, row;
  if (!begin(spans, batch, row)) return;
  const int columns = summary.size[3];
  unsigned count = 0, first = columns, end = 0;
  for (int column = vortex::lane_index(); column < columns; column += 32) {
    const unsigned before = count;
#pragma unroll 8
    for (int head = 0; head < summary.size[1]; ++head) {
      count += summary(batch, head, row, column) & kHasVisible;
    }
    if (count != before) first = min(first, column), end = column + 1;
  }
  constexpr int kDroppedBits = 21;  // A float has 23, so this leaves four classes to a doubling.
  const int cost = __float_as_int(__reduce_add_sync(kWholeWarp, count)) >> kDroppedBits;
  const RowSpan span = {row, int(__reduce_min_sync(kWholeWarp, first)),
                        int(__reduce_max_sync(kWholeWarp, end)), cost};
  if (vortex::lane_index() == 0) span_of(spans, batch, row) = span;
}

static __global__ void __launch_bounds__(32 * kWarps) rank_kernel(Spans sorted, Spans spans) {
  int batch, row;
  if (!begin(spans, batch, row)) return;
  const RowSpan own = span_of(spans, batch, row);
  int ahead = 0;
#pragma unroll 4
  for (int other = vortex::lane_index(); other < spans.size[1]; other += 32) {
    ahead += span_of(spans, batch, other).cost + (other < row) > own.cost;
  }
  ahead = __reduce_add_sync(kWholeWarp, ahead);
  if (vortex::lane_index() == 0) span_of(sorted, batch, ahead) = own;
}

// `spans` is scratch of the same shape as `sorted`.
VORTEX_ENTRY cudaError_t sort_tiles(Spans sorted, Spans spans,
                                    vortex::View<const uint8_t, 4> summary, cudaStream_t stream) {
  const dim3 grid(vortex::ceil_div<int64_t>(spans.size[0] * spans.size[1], kWarps));
  const vortex::LaunchShape shape = {grid, 32 * kWarps, 0, /*overlap_previous=*/true};
  VORTEX_TRY(vortex::launch<measure_kernel>(shape, stream, spans, summary));
  return vortex::launch<rank_kernel>(shape, stream, sorted, spans);
}

}  // namespace attention
