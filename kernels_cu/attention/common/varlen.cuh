// The pass that precedes attention on packed sequences.
#pragma once

#include <cassert>

#include "problem.cuh"

namespace attention {

// Stops the device on offsets that would send a tile out of bounds; checking them on the host would
// need a synchronisation. Also gives the rows outside all sequences the result of an empty row.
// All the threads of a grid call this.
__device__ inline void check_packing(const Problem& problem) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  const int32_t* queries = problem.query_starts;
  const int32_t* keys = problem.key_starts;
  for (int64_t s = thread; s <= problem.batch; s += threads) {
    assert(queries[s] >= (s ? queries[s - 1] : 0) && queries[s] <= problem.query_len &&
           "cu_seqlens_q must rise, between 0 and the number of query tokens");
    if (PAGED) continue;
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

static __global__ void check_offsets(const __grid_constant__ Problem problem) {
  if (VARLEN && !PAGED) check_packing(problem);  // Other specialisations leave the body out.
}

inline cudaError_t launch_offset_check(const Problem& problem, cudaStream_t stream) {
  if (!VARLEN) return cudaSuccess;
  return vortex::launch<check_offsets>({dim3(problem.multiprocessors), 256}, stream, problem);
}

}  // namespace attention
