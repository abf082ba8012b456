// The source of keys for sequences that are packed end to end, and the pass that checks them.
#pragma once

#include <cassert>

#include "../common/problem.cuh"
#include "owner.cuh"

namespace attention {

struct PackedProblem : BaseProblem {
  __host__ __device__ int units() const {
    return heads / PACKED_HEADS * first_slot<kTileQueries>(batch, query_len) * (SPLIT ? splits : 1);
  }

  __device__ void locate(int sequence, Tile& tile) const {
    const int32_t *queries = query_starts + sequence, *keys = key_starts + sequence;
    place(tile, sequence, {queries[0], queries[1]}, {keys[0], keys[1]});
  }
  __device__ Grid enter(unsigned index, Tile& tile) const {
    const unsigned head_units = heads / PACKED_HEADS;
    index = take_split(index, splits, tile);
    const int sequence = owner_of_slot<kTileQueries>(index / head_units, query_starts, batch);
    locate(sequence, tile);
    const int slot = first_slot<kTileQueries>(sequence, tile.query_start);
    const int end = first_slot<kTileQueries>(sequence + 1, tile.query_start + tile.query_len);
    return {index - slot * head_units, unsigned(end - slot), head_units};
  }
  __device__ void settle(int, Tile&) const {}
};

// Stops the device on offsets that would send a tile out of bounds; checking them on the host would
// need a synchronisation. Also gives the rows outside all sequences the result of an empty row.
// All the threads of a grid call this.
__device__ inline void check_packing(const BaseProblem& problem) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  const int32_t* queries = problem.query_starts;
  const int32_t* keys = problem.key_starts;
  for (int64_t s = thread; s <= problem.batch; s += threads) {
    assert(queries[s] >= (s ? queries[s - 1] : 0) && queries[s] <= problem.query_len &&
           "cu_seqlens_q must rise, between 0 and the number of query tokens");
    if (!keys) continue;  // Another source has them.
    assert(keys[s] >= (s ? keys[s - 1] : 0) && keys[s] <= problem.key_len &&
           "cu_seqlens_k must rise, between 0 and the number of key tokens");
    assert((!MASK || s == 0 ||
            (queries[s] - queries[s - 1] <= problem.mask.size[2] &&
             keys[s] - keys[s - 1] <= problem.mask.size[3])) &&
           "with a mask, no sequence may be longer than max_seqlen_q or max_seqlen_k");
  }
  const SpareTokens spare(queries, problem.batch, problem.query_len);
  const int64_t rows_per_query = int64_t{problem.splits} * problem.heads;
  for (int64_t row = thread / 32; row < spare.count * rows_per_query; row += threads / 32) {
    const int query = spare[row / rows_per_query];
    const int split = row % rows_per_query / problem.heads, head = row % problem.heads;
    for (int column = thread % 32; column < VALUE_DIM; column += 32) {
      if (problem.is_split()) problem.partial(split, head, query, column) = 0;
      if (!problem.is_split()) problem.out(0, head, query, column) = T(0.f);
    }
    if (problem.lse.data) problem.lse(split, head, query) = -__builtin_huge_valf();
  }
}

template <typename Problem>  // So it is only compiled where it is launched.
static __global__ void check_offsets(const __grid_constant__ Problem problem) {
  check_packing(problem);
}

template <typename Launch>
cudaError_t launch_on_source(const PackedProblem& problem, cudaStream_t stream,
                             const Launch& launch) {
  VORTEX_TRY(vortex::launch<check_offsets<PackedProblem>>({dim3(problem.multiprocessors), 256},
                                                          stream, problem));
  return launch();
}

}  // namespace attention
