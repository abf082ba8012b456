// The three loading warps of a Hopper kernel. Each waits only for its own buffers.
#pragma once

#include "../common/mask.cuh"
#include "../common/scheduler.cuh"
#include "boxes.cuh"
#include "shared.cuh"

namespace attention {

// The next tile is claimed this many key blocks before the current one is loaded. Earlier would
// spoil the balance between SMs; later would expose the latency of the claim and of Q.
constexpr int kClaimAhead = 3;

template <typename Keys>
__device__ void schedule_and_load_queries(const Parameters<Keys>& parameters,
                                          Shared<Keys>& shared) {
  Scheduler scheduler;
  TileQueue::Position tile_at;
  vortex::RingPosition<QUERY_STAGES> query_at;
  for (int parity = 0;; parity ^= 1) {
    const Tile& tile = shared.tiles.publish(scheduler, parameters.problem, tile_at);
    if (tile.batch < 0) return;
    tile_at.advance();

    shared.query_ring.wait_empty(query_at);
    if (vortex::elect_one()) {
      parameters.queries.template load<vortex::Reuse::kOnce>(
          shared.queries[query_at.stage], kTileQueries * PACKED_HEADS, query_box(tile),
          shared.query_ring.full[query_at.stage]);
    }
    query_at.advance();
    shared.tile_nearly_loaded.wait(parity);
  }
}

template <bool IsKeys, typename Keys>
__device__ void load_blocks(const Parameters<Keys>& parameters, Shared<Keys>& shared) {
  const Problem& problem = parameters.problem;
  vortex::Ring<STAGES>& ring = IsKeys ? shared.key_ring : shared.value_ring;
  vortex::RingPosition<STAGES> at;
  shared.tiles.for_each([&](const Tile& tile) {
    bool announced = !IsKeys;
    for (BlockWalk walk(problem, tile);; walk.advance(problem, tile), at.advance()) {
      if (!announced && walk.block() + kClaimAhead >= walk.end()) {
        if (vortex::elect_one()) shared.tile_nearly_loaded.arrive();
        announced = true;
      }
      if (walk.done()) return;
      ring.wait_empty(at);
      if (vortex::elect_one()) {
        parameters.keys.template load<IsKeys>(shared, at.stage, tile, walk.block(),
                                              ring.full[at.stage]);
      }
    }
  });
}

}  // namespace attention
