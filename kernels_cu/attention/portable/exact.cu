// Exact attention on any GPU from sm_80. portable/kernel.cuh has the roles, the layout and the
// barriers.
//
// K and V are read as they lie, or from a cache of pages. Both products are in bf16 or fp16. MLA's
// two parts of K first meet in the tile.

#include "kernel.cuh"

namespace attention {

struct Parameters {
  Problem problem;
  Input q, k, k_rope, v;
};

class ExactWarp {
 public:
  using Memory = Shared<vortex::SwizzledTile<TILE_KEYS, HEAD_DIM>, ValueTile>;
  using Scores = WarpRows::Scores;

  __device__ ExactWarp(const Parameters& parameters, Memory& shared)
      : shared_(shared),
        keys_(parameters.problem, parameters.k, shared.tile),
        values_(parameters.problem, parameters.v, shared.tile),
        rope_(parameters.k_rope, shared.tile, 0),
        rows_(parameters.problem) {}

  __device__ void load_keys(int block) {
    load_columns<0, kOwnKeyColumns>(shared_.keys, keys_.of(block), kOwnKeyColumns);
    if constexpr (ROPE_DIM > 0) {
      constexpr int kFirst = ROPE_DIM ? kOwnKeyColumns : 0;
      load_columns<kFirst, HEAD_DIM>(shared_.keys, rope_.of(block), ROPE_DIM);
    }
  }

  __device__ void load_values(const Block& block) {
    load_rows(shared_.values, values_.of(block.index));
  }

  __device__ void begin() {}

  __device__ void score(Scores& scores, const Block&) {
    fill(scores, 0.f);
    multiply_keys<T, HEAD_DIM>(scores, shared_);
  }

  __device__ void attend(Scores& scores, const Block& block, const BlockWalk& next) {
    rows_.attend(scores, shared_.values, shared_.tile, block, next);
  }

  __device__ void finish() { rows_.finish(shared_.tile); }

 private:
  Memory& shared_;
  const SourceRows keys_, values_;
  const KeyRows rope_;
  WarpRows rows_;
};

static __global__ void __launch_bounds__(kThreads, RESIDENT_BLOCKS)
    portable_attention(const __grid_constant__ Parameters parameters) {
  run_tile<ExactWarp>(parameters);
}

VORTEX_ENTRY cudaError_t attend(ATTENTION_PARAMETERS, cudaStream_t stream) {
  const Parameters parameters = {ATTENTION_PROBLEM, q, k, k_rope, v};
  return launch_on_source(parameters.problem, stream, [&] {
    return launch_tiles<portable_attention, ExactWarp>(parameters, stream);
  });
}

}  // namespace attention
