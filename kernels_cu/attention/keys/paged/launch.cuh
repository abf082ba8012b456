// The small kernels around attention on a cache of pages. One checks the lengths and the table and
// divides the work, and the other merges the results of the sequences that were split.
#pragma once

#include "../../steps/merge.cuh"
#include "../packed.cuh"
#include "block.cuh"
#include "plan.cuh"

namespace attention {

// `partial_lse` goes with `partial`, and `divisions` has four words for each sequence and one more.
#define SOURCE_PARAMETERS                                                                    \
  vortex::OptionalView<const int32_t, 2> page_table, vortex::View<const int32_t, 1> lengths, \
      vortex::OptionalView<const float, 1> key_scales,                                       \
      vortex::OptionalView<const float, 1> value_scales, float key_scale, float value_scale, \
      vortex::View<int32_t, 1> divisions, vortex::View<float, 3> partial_lse, int workers,

#define SOURCE_PROBLEM(base)                                                                     \
  with_counts(lengths.size[0],                                                                   \
              {base, page_table, lengths.data, key_scales, value_scales, key_scale, value_scale, \
               reinterpret_cast<Division*>(divisions.data), partial_lse, int(k.size[0]), workers})

inline PagedProblem with_counts(int sequences, PagedProblem problem) {
  problem.batch = sequences;
  if (PAGE_SIZE) problem.key_len *= problem.table.size[1];  // A lone page may have fewer slots.
  return problem;
}

// Stops the device before anything outside the cache can be read. A thread block calls this.
__device__ inline void check_pages(const PagedProblem& problem, int sequence) {
  PagedTile tile;
  problem.locate(sequence, tile);
  assert(tile.key_len >= 0 && tile.key_len <= problem.key_len &&
         "key_lengths must be from 0 to the number of slots that a sequence can have");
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
    plan_pages(const __grid_constant__ PagedProblem problem) {
  vortex::wait_for_previous_kernel();
  vortex::allow_next_kernel();
  if (blockIdx.x == 0) {
    if (problem.tile_counter && threadIdx.x == 0) *problem.tile_counter = 0;
    divide_work(problem);
  } else {
    if (blockIdx.x == 1) check_scales(problem);
    for (int s = blockIdx.x - 1; s < problem.batch; s += gridDim.x - 1) check_pages(problem, s);
  }
  if (problem.query_starts) check_packing(problem);
}

constexpr int kMergeThreads = 128;

static __global__ void __launch_bounds__(kMergeThreads)
    merge_pages(const __grid_constant__ PagedProblem problem) {
  constexpr int kRun = 4;
  vortex::wait_for_previous_kernel();
  const Division* divisions = problem.divisions;
  const vortex::View<float, 3>& lses = problem.partial_lse;
  const Division totals = divisions[problem.batch];
  const int runs = totals.first_merged * problem.heads * (VALUE_DIM / kRun);
  const int threads = threads_for_each_run(runs, totals.splits);
  for (int i = blockIdx.x * kMergeThreads + threadIdx.x; i < runs * threads;
       i += gridDim.x * kMergeThreads) {
    vortex::Digits index = {unsigned(i / threads)};
    const int column = index.take(VALUE_DIM / kRun) * kRun, head = index.take(problem.heads);
    const int sequence =
        owner_of(index.rest, problem.batch, [&](int s) { return divisions[s].first_merged; });
    const Division own = divisions[sequence];
    const int query = index.rest - own.first_merged, token = problem.query_start(sequence) + query;
    const auto part = [&](int split) -> Part<float> {
      const int row = own.first_partial + query * own.splits + split;
      return {&problem.partial(0, head, row, column), &lses(0, head, row)};
    };
    const float lse = merge_parts<kRun, true, float>(&problem.out(0, head, token, column),
                                                     own.splits, threads, part);
    if (problem.lse.data && column == 0) problem.lse(0, head, token) = lse;
  }
}

template <typename Launch>
cudaError_t launch_on_source(const PagedProblem& problem, cudaStream_t stream,
                             const Launch& launch) {
  const dim3 planning(min(1 + problem.batch, problem.multiprocessors + 1));
  VORTEX_TRY(vortex::launch<plan_pages>({planning, kPlanThreads, 0, /*overlap_previous=*/true},
                                        stream, problem));
  VORTEX_TRY(launch());
  const dim3 merging(4 * problem.multiprocessors);
  return vortex::launch<merge_pages>({merging, kMergeThreads, 0, /*overlap_previous=*/true}, stream,
                                     problem);
}

}  // namespace attention
