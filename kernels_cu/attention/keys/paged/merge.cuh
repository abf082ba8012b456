// Joins each query's partial results: those of its own keys, and those of a shared prefix.
#pragma once

#include "../../steps/merge.cuh"
#include "problem.cuh"

namespace attention {

constexpr int kMergeThreads = 128, kMergedColumns = 4;

// Writes some columns of a query's output, and its LSE. All `threads` of the run call this alike.
__device__ inline void merge_run(const PagedProblem& problem, const Division& own, int query,
                                 int head, int column, int threads) {
  const int token = own.query_start + query;
  int first = own.row_of(token), parts = own.splits, first_shared = 0, shared = 0;
  if constexpr (BATCH_INVARIANT) {
    const BaseTile tile = problem.band_tile(own);
    const Range of_tile = problem.parts_of(tile, query - query % kTileQueries, kTileQueries);
    if (of_tile.end - of_tile.begin == 1) return;  // Its tile has written the output.
    const Range of_query = problem.parts_of(tile, query, 1);
    first += of_query.begin - own.first_block / kPartBlocks;
    parts = of_query.end - of_query.begin;
  } else if (own.prefix) {
    first_shared = problem.divisions[own.prefix].row_of(token);
    shared = problem.divisions[own.prefix].splits;
  }
  const auto part_at = [&](int n) -> Part<float> {
    const int row = n < shared ? first_shared + n : first + n - shared;
    return {&problem.partial(0, head, row, column), &problem.partial_lse(0, head, row)};
  };
  T* out = &problem.out(0, head, token, column);
  float lse;
  if (BATCH_INVARIANT && parts == 1) {  // In another tile it would have had no merge to round it.
    const Part<float> only = part_at(0);
    for (int i = 0; i < kMergedColumns; ++i) out[i] = T(within_range<T>(only.values[i]));
    lse = *only.lse;
  } else {
    lse = merge_parts<kMergedColumns, true, float>(out, shared + parts, threads, part_at);
  }
  if (problem.lse.data && column == 0) problem.lse(0, head, token) = lse;
}

static __global__ void __launch_bounds__(kMergeThreads)
    merge_pages(const __grid_constant__ PagedProblem problem) {
  vortex::wait_for_previous_kernel();
  const Division* divisions = problem.divisions;
  const Totals totals = *problem.totals;
  const int runs = totals.merged * problem.heads * (VALUE_DIM / kMergedColumns);
  const int threads = BATCH_INVARIANT ? 1 : threads_for_each_run(runs, totals.most_splits);
  for (int i = blockIdx.x * kMergeThreads + threadIdx.x; i < runs * threads;
       i += gridDim.x * kMergeThreads) {
    vortex::Digits index = {unsigned(i / threads)};
    const int column = index.take(VALUE_DIM / kMergedColumns) * kMergedColumns;
    const int head = index.take(problem.heads);
    const Division own = divisions[owner_of(index.rest, problem.batch,
                                            [&](int s) { return divisions[s].first_merged; })];
    merge_run(problem, own, index.rest - own.first_merged, head, column, threads);
  }
}

}  // namespace attention
