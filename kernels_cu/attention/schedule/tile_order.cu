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

constexpr int kWarps = 8;

__device__ inline RowSpan& span_of(const Spans& spans, int batch, int row) {
  return reinterpret_cast<RowSpan&>(spans(batch, row, 0));
}

// Returns the batch and the row that this thread block takes, in both kernels.
__device__ inline int2 begin(const Spans& spans) {
  vortex::allow_next_kernel();
  vortex::wait_for_previous_kernel();
  const unsigned rows = spans.size[1];
  return {int(blockIdx.x / rows), int(blockIdx.x % rows)};
}

// Every thread gets the result. `reduce` combines a warp's values, and 0 must not change that.
template <typename Reduce>
__device__ unsigned over_block(unsigned value, const Reduce& reduce) {
  __shared__ unsigned parts[kWarps];
  __syncthreads();
  parts[threadIdx.x / 32] = reduce(value);
  __syncthreads();
  return reduce(vortex::lane_index() < kWarps ? parts[vortex::lane_index()] : 0);
}

__device__ inline unsigned sum_over_block(unsigned value) {
  return over_block(value, [](unsigned x) { return __reduce_add_sync(kWholeWarp, x); });
}

__device__ inline unsigned max_over_block(unsigned value) {
  return over_block(value, [](unsigned x) { return __reduce_max_sync(kWholeWarp, x); });
}

static __global__ void __launch_bounds__(32 * kWarps)
    measure_kernel(Spans spans, vortex::View<const uint8_t, 4> summary) {
  const auto [batch, row] = begin(spans);
  const int columns = summary.size[3];
  unsigned count = 0, from_end = 0, end = 0;
  for (int column = threadIdx.x; column < columns; column += 32 * kWarps) {
    const unsigned before = count;
#pragma unroll 8
    for (int head = 0; head < summary.size[1]; ++head) {
      count += summary(batch, head, row, column) & kHasVisible;
    }
    if (count != before) from_end = max(from_end, columns - column), end = column + 1;
  }
  constexpr int kDroppedBits = 21;  // A float has 23, so this leaves four classes to a doubling.
  const RowSpan span = {row, columns - int(max_over_block(from_end)), int(max_over_block(end)),
                        __float_as_int(sum_over_block(count)) >> kDroppedBits};
  if (threadIdx.x == 0) span_of(spans, batch, row) = span;
}

static __global__ void __launch_bounds__(32 * kWarps) rank_kernel(Spans sorted, Spans spans) {
  const auto [batch, row] = begin(spans);
  const RowSpan own = span_of(spans, batch, row);
  int ahead = 0;
#pragma unroll 4
  for (int other = threadIdx.x; other < spans.size[1]; other += 32 * kWarps) {
    ahead += span_of(spans, batch, other).cost + (other < row) > own.cost;
  }
  ahead = sum_over_block(ahead);
  if (threadIdx.x == 0) span_of(sorted, batch, ahead) = own;
}

// `spans` is scratch of the same shape as `sorted`.
VORTEX_ENTRY cudaError_t sort_tiles(Spans sorted, Spans spans,
                                    vortex::View<const uint8_t, 4> summary, cudaStream_t stream) {
  const dim3 grid(spans.size[0] * spans.size[1]);
  const vortex::LaunchShape shape = {grid, 32 * kWarps, 0, /*overlap_previous=*/true};
  VORTEX_TRY(vortex::launch<measure_kernel>(shape, stream, spans, summary));
  return vortex::launch<rank_kernel>(shape, stream, sorted, spans);
}

}  // namespace attention
