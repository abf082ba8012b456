// The source of keys that each query has chosen. A query is a sequence of a batch, and its keys are
// the entries of its list.
#pragma once

#include "../dense.cuh"
#include "list.cuh"

namespace attention {

struct GatheredProblem : DenseProblem {
  ChosenRows chosen;
  // [2, tokens, heads]: the LSE without the sinks, and the largest logit. Each split has its own.
  vortex::OptionalView<float, 3> statistics;
  vortex::OptionalView<float, 4> split_statistics;

  static constexpr bool kScattered = true;
  static constexpr int kRunKeys = 1;

  __device__ void locate(int token, Tile& tile) const {
    place(tile, token, {0, 1}, {0, chosen.length(token)});
  }
  __device__ void settle(int token, Tile& tile) const { locate(token, tile); }

  __device__ GatheredBlock block_of(const Tile& tile, int block) const {
    return {chosen, tile.batch, tile.key_len, block};
  }

  __device__ void keep_statistics(const Tile& tile, int row, float lse, float largest) const {
    split_statistics(tile.split, 0, tile.batch, tile.head_of(row)) = lse;
    split_statistics(tile.split, 1, tile.batch, tile.head_of(row)) = largest;
  }
};

#define SOURCE_PARAMETERS                                       \
  CHOSEN_PARAMETERS, vortex::OptionalView<float, 3> statistics, \
      vortex::OptionalView<float, 4> split_statistics,

#define SOURCE_PROBLEM(base) with_room({{base}, CHOSEN_ROWS, statistics, split_statistics})

inline GatheredProblem with_room(GatheredProblem problem) {
  problem.key_len = problem.chosen.lists.size[1] - 1;
  return problem;
}

static __global__ void join_attention_statistics(const __grid_constant__ GatheredProblem problem) {
  for (int token = blockIdx.x, head = threadIdx.x; head < problem.heads; head += blockDim.x) {
    const auto of = [&](int split, int i) {
      return problem.split_statistics(split, i, token, head);
    };
    float top = -vortex::kInfinity, largest = top, sum = 0;
    for (int split = 0; split < problem.splits; ++split) {
      top = fmaxf(top, of(split, 0));
      largest = vortex::max_or_nan(largest, of(split, 1));
    }
    for (int split = 0; split < problem.splits; ++split) {
      if (of(split, 0) != -vortex::kInfinity) sum += __expf(of(split, 0) - top);
    }
    problem.statistics(0, token, head) = top + __logf(sum);
    problem.statistics(1, token, head) = largest;
  }
}

template <typename Launch>
cudaError_t launch_on_source(const GatheredProblem& problem, cudaStream_t stream,
                             const Launch& launch) {
  VORTEX_TRY(list_rows(problem.chosen, /*sorted=*/false, stream));
  VORTEX_TRY(launch());
  if (!STATISTICS) return cudaSuccess;
  return vortex::launch<join_attention_statistics>({dim3(problem.batch), 128}, stream, problem);
}

}  // namespace attention
