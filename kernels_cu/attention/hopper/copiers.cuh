// The warpgroup that brings latent rows which TMA cannot: single ones, and FP8 ones.
//
// It fills the two rings of hopper/latent.cu in turn. Each of its warps gives them an arrival.
#pragma once

#include "../keys/rows.cuh"
#include "producer.cuh"
#include "shared.cuh"

namespace attention {

template <typename Keys>
__device__ void copy_as_group(const Parameters<Keys>& parameters, Shared<Keys>& shared, int warp) {
  const auto& problem = parameters.problem;
  using KeyBlock = decltype(problem.block_of({}, 0));

  struct Halves : Panels<0, Keys::kColumns, Keys::kSplit> {
    Shared<Keys>& shared;
    vortex::RingPosition<STAGES> at;
    const Input& cache;
    const KeyBlock& next;
    int warp;

    __device__ auto& ring(int part) const { return part ? shared.value_ring : shared.key_ring; }
    __device__ void before(int part) const {
      if (ROW_BYTES && part == 0) next.prefetch(cache, warp);
      ring(part).wait_empty(at);
    }
    __device__ void after(int part) const {
      ring(part).full[at.stage].expect_copies();
      __syncwarp();
      if (vortex::elect_one()) ring(part).full[at.stage].arrive();
    }
  };

  vortex::RingPosition<STAGES> at;
  shared.tiles.for_each([&](const Tile& tile) {
    if (vortex::warp_uniform(tile.first_block >= tile.end_block)) {
      return walk_tile<true>(problem, shared, tile, at, [](const auto&...) {});
    }
    KeyBlock next = problem.block_of(tile, tile.first_block);
    walk_tile<true>(problem, shared, tile, at, [&](const Tile&, const BlockWalk& walk, auto) {
      const KeyBlock found = MASK ? problem.block_of(tile, walk.block()) : next;
      next = problem.block_of(tile, walk.block() + 1);
      const Halves halves = {{}, shared, at, parameters.keys.cache, next, warp};
      found.template copy_latent<128>(shared.blocks.rows[at.stage], halves, halves.cache, 0,
                                      threadIdx.x % 128);
    });
  });
  vortex::wait_for_copies();
}

}  // namespace attention
