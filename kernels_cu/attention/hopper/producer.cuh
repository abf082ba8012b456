// The three loading warps of a Hopper kernel. Each waits only for its own buffers.
#pragma once

#include "../common/mask.cuh"
#include "../schedule/scheduler.cuh"
#include "roles.cuh"

namespace attention {

// The next tile is claimed this many key blocks before the current one is loaded. Earlier would
// spoil the balance between SMs; later would expose the latency of the claim and of Q.
constexpr int kClaimAhead = 3;

// Publishes the tiles, and calls `load(tile)` on each. `Memory` has `tiles` and
// `tile_nearly_loaded`.
template <typename Order, typename Memory, typename Load>
__device__ void schedule(Order order, const Problem& problem, Memory& shared, const Load& load) {
  TileQueue::Position at;
  for (int parity = 0;; parity ^= 1) {
    const Tile& tile = shared.tiles.publish(order, problem, at);
    if (tile.batch < 0) return;
    at.advance();
    load(tile);
    shared.tile_nearly_loaded.wait(parity);
  }
}

// A whole warp calls `visit(tile, walk, at)` for each block, with its place in the rings. One of
// the warps that do so `Leads`.
template <bool Leads, int Stages, typename Memory, typename Visit>
__device__ void walk_tile(const Problem& problem, Memory& shared, const Tile& tile,
                          vortex::RingPosition<Stages>& at, const Visit& visit) {
  bool announced = !Leads;
  for (BlockWalk walk(problem, tile);; walk.advance(problem, tile), at.advance()) {
    if (!announced && walk.block() + kClaimAhead >= walk.end()) {
      if (vortex::elect_one()) shared.tile_nearly_loaded.arrive();
      announced = true;
    }
    if (walk.done()) return;
    visit(tile, walk, at);
  }
}

// The same for every tile.
template <bool Leads, int Stages, typename Memory, typename Visit>
__device__ void walk_blocks(const Problem& problem, Memory& shared, const Visit& visit) {
  vortex::RingPosition<Stages> at;
  shared.tiles.for_each(
      [&](const Tile& tile) { walk_tile<Leads>(problem, shared, tile, at, visit); });
}

// One thread calls `load(tile, walk, stage)` for each block, once that stage is free.
template <bool Leads, int Stages, typename Memory, typename Load>
__device__ void load_blocks(const Problem& problem, Memory& shared, vortex::Ring<Stages>& ring,
                            const Load& load) {
  walk_blocks<Leads, Stages>(problem, shared,
                             [&](const Tile& tile, const BlockWalk& walk, auto at) {
                               ring.wait_empty(at);
                               if (vortex::elect_one()) load(tile, walk, at.stage);
                             });
}

}  // namespace attention
