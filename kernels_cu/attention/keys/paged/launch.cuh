// The small kernels around attention on a cache of pages. One checks the lengths and the table and
// divides the work, and the other merges the results of the sequences that were split.
#pragma once

#include "../packed.cuh"
#include "block.cuh"
#include "merge.cuh"
#include "plan.cuh"

namespace attention {

// `partial_lse` goes with `partial`, and `plan` has room for the Totals, Shares and Divisions.
#define SOURCE_PARAMETERS                                                                    \
  vortex::OptionalView<const int32_t, 2> page_table, vortex::View<const int32_t, 1> lengths, \
      vortex::OptionalView<const float, 1> key_scales,                                       \
      vortex::OptionalView<const float, 1> value_scales, float key_scale, float value_scale, \
      vortex::View<int32_t, 1> plan, vortex::View<float, 3> partial_lse, int workers,

#define SOURCE_PROBLEM(base)                                                                     \
  with_counts(lengths.size[0], plan.data,                                                        \
              {base, page_table, lengths.data, key_scales, value_scales, key_scale, value_scale, \
               partial_lse, int(k.size[0]), workers})

inline PagedProblem with_counts(int sequences, int32_t* plan, PagedProblem problem) {
  static_assert(sizeof(Totals) == 4 * 4 && sizeof(Share) + 2 * sizeof(Division) == 4 * 28,
                "pages.py counts on these sizes");
  problem.batch = sequences;
  if (PAGE_SIZE) problem.key_len *= problem.table.size[1];  // A lone page may have fewer slots.
  problem.totals = reinterpret_cast<Totals*>(plan);
  problem.shares = reinterpret_cast<Share*>(problem.totals + 1);
  problem.divisions = reinterpret_cast<Division*>(problem.shares + sequences);
  return problem;
}

// Stops the device before anything outside the cache can be read. A thread block calls this.
__device__ inline void check_pages(const PagedProblem& problem, int sequence) {
  const BaseTile tile = problem.band_tile(problem.whole(sequence));
  assert(tile.key_len >= 0 && tile.key_len <= problem.key_len &&
         "key_lengths must be from 0 to the number of slots that a sequence can have");
  assert((!NEW_MASK || tile.query_len <= problem.mask.size[2]) &&
         "mask must have a row for each new token of a sequence");
  if (PAGE_SIZE == 0 || tile.query_len <= 0) return;
  constexpr int kSlots = PAGE_SIZE ? PAGE_SIZE : 1;
  const int end = ceil_div(tile.key_len, kSlots);
  bool inside = true;
#pragma unroll 4
  for (int i = band_of(problem, tile, 0).begin / kSlots + threadIdx.x; i < end; i += blockDim.x) {
    inside &= unsigned(problem.table(sequence, i)) < problem.pages;
  }
  assert(inside && "page_table must hold page numbers of the cache, as far as key_lengths reach");
}

// Stops the device on a scale that would turn a head's keys or values into zeros or NaN.
__device__ inline void check_scales(const PagedProblem& problem) {
  const auto is_valid = [](const vortex::OptionalView<const float, 1>& scales, int head) {
    return !scales.data || (fabsf(scales(head)) >= 1e-30f && fabsf(scales(head)) <= 1e30f);
  };
  for (int i = threadIdx.x; i < problem.heads / problem.heads_per_kv_head; i += blockDim.x) {
    assert(is_valid(problem.key_scales, i) && "k_scale must be from 1e-30 to 1e30 in size");
    assert(is_valid(problem.value_scales, i) && "v_scale must be from 1e-30 to 1e30 in size");
  }
}

static __global__ void __launch_bounds__(kPlanThreads, 1)
    plan_pages(const __grid_constant__ PagedProblem problem, int round) {
  vortex::wait_for_previous_kernel();
  vortex::allow_next_kernel();
  if (blockIdx.x == 0) {
    if (problem.tile_counter && threadIdx.x == 0) *problem.tile_counter = 0;
    if constexpr (!BATCH_INVARIANT) divide_for_speed(problem);
    if (BATCH_INVARIANT && threadIdx.x < 32) divide_at_fixed_places(problem, round);
  } else {
    if (blockIdx.x == 1) check_scales(problem);
    for (int s = blockIdx.x - 1; s < problem.batch; s += gridDim.x - 1) check_pages(problem, s);
  }
  if (problem.query_starts && round == 0) check_packing(problem);
}

template <typename Launch>
cudaError_t launch_on_source(const PagedProblem& problem, cudaStream_t stream,
                             const Launch& launch) {
  const dim3 merging((BATCH_INVARIANT ? 10 : 4) * problem.multiprocessors);
  for (int round = 0; round < rounds_for(problem); ++round) {
    const dim3 planning(1 + (round ? 0 : min(problem.batch, problem.multiprocessors)));
    VORTEX_TRY(vortex::launch<plan_pages>({planning, kPlanThreads, 0, /*overlap_previous=*/true},
                                          stream, problem, round));
    VORTEX_TRY(launch());
    VORTEX_TRY(vortex::launch<merge_pages>({merging, kMergeThreads, 0, /*overlap_previous=*/true},
                                           stream, problem));
  }
  return cudaSuccess;
}

}  // namespace attention
