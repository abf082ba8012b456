// The three loading warps of the Hopper kernel. Each waits only for its own buffers.
#pragma once

#include "hopper_shared.cuh"
#include "mask.cuh"
#include "scheduler.cuh"

namespace attention {

// The next tile is claimed this many key blocks before the current one is loaded. Earlier would
// spoil the balance between SMs; later would expose the latency of the claim and of Q.
constexpr int kClaimAhead = 3;

__device__ inline void schedule_and_load_queries(const Parameters& parameters, Shared& shared) {
  Scheduler scheduler;
  vortex::RingPosition<kTileStages> tile_at;
  vortex::RingPosition<QUERY_STAGES> query_at;
  for (int parity = 0;; parity ^= 1) {
    shared.tile_ring.wait_empty(tile_at);
    const Tile& tile = shared.tiles[tile_at.stage];
    if (vortex::elect_one()) {
      scheduler.next(parameters.problem, shared.tiles[tile_at.stage]);
      shared.tile_ring.full[tile_at.stage].arrive();
    }
    __syncwarp();
    if (tile.batch < 0) return;
    tile_at.advance();

    shared.query_ring.wait_empty(query_at);
    if (vortex::elect_one()) {
      parameters.queries.load<vortex::Reuse::kOnce>(
          shared.queries[query_at.stage], kTileQueries * PACKED_HEADS,
          {tile.head, tile.query_start + tile.first_query, tile.batch},
          shared.query_ring.full[query_at.stage]);
    }
    query_at.advance();
    shared.tile_nearly_loaded.wait(parity);
  }
}

template <bool IsKeys, typename Buffer>
__device__ void load_blocks(Buffer (&buffers)[STAGES], vortex::Ring<STAGES>& ring,
                            const vortex::TileMap<Buffer>& map, const Problem& problem,
                            Shared& shared) {
  constexpr auto kReuse = STREAMED_KEYS ? vortex::Reuse::kOnce : vortex::Reuse::kNormal;
  vortex::RingPosition<STAGES> at;
  for_each_tile(shared, [&](const Tile& tile) {
    bool announced = !IsKeys;
    for (BlockWalk walk(problem, tile);; walk.advance(problem, tile), at.advance()) {
      if (!announced && walk.block() + kClaimAhead >= walk.end()) {
        if (vortex::elect_one()) shared.tile_nearly_loaded.arrive();
        announced = true;
      }
      if (walk.done()) return;
      int token = walk.block() * TILE_KEYS, batch = tile.batch;
      if constexpr (VARLEN) {  // See sliding_window.
        const int present = min(TILE_KEYS, tile.key_len - token);
        batch = tile.key_start + token + present;
        token = TILE_KEYS - present;
      }
      const int head = tile.kv_head;
      ring.wait_empty(at);
      if (vortex::elect_one()) {
        map.template load<kReuse>(buffers[at.stage], TILE_KEYS, {head, token, batch},
                                  ring.full[at.stage]);
      }
    }
  });
}

// A block that runs past the end of a packed sequence must not read the next one: a zero weight
// would not cancel a NaN there. TMA only fills with zeros past the end of an axis, so the token
// axis is made one block long, and the batch axis slides that window until it ends where the keys
// do.
inline vortex::RowLayout sliding_window(const vortex::RowLayout& rows) {
  const int64_t tokens = rows.size[1], stride = tokens == 1 ? 8 : rows.stride[1];
  return {static_cast<const T*>(rows.data) - TILE_KEYS * stride,
          {rows.size[0], TILE_KEYS, tokens + 1},
          {rows.stride[0], stride, stride},
          {1, TILE_KEYS, 1}};
}

}  // namespace attention
