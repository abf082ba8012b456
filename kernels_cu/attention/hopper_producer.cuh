// The three loading warps of the Hopper kernel. Each waits only for its own buffers.
#pragma once

#include "hopper_shared.cuh"
#include "mask.cuh"
#include "scheduler.cuh"

namespace attention {

// The next tile is claimed this many key blocks before the current one is loaded. Earlier would
// spoil the balance between SMs; later would expose the latency of the claim and of Q.
constexpr int kClaimAhead = 3;

template <vortex::Reuse Expected, int Cluster, typename Buffer>
__device__ void load_panels(Buffer& buffer, int first_row, const CUtensorMap& map, int head,
                            int token, int batch, vortex::Barrier& full) {
#pragma unroll
  for (int panel = 0; panel < Buffer::kPanels; ++panel) {
    const int column = panel * Buffer::kPanelColumns;
    vortex::tma_load<Expected, Cluster>(buffer.address() + Buffer::offset(first_row, column), map,
                                        {column, head, token, batch}, full);
  }
}

__device__ inline void schedule_and_load_queries(const Parameters& parameters, Shared& shared) {
  constexpr int kBytes = QueryTile::kPanels * QueryTile::kRowBytes * kTileQueries * PACKED_HEADS;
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
      vortex::Barrier& full = shared.query_ring.full[query_at.stage];
      full.arrive_expecting(kBytes);
      load_panels<vortex::Reuse::kOnce, 1>(shared.queries[query_at.stage], 0, parameters.query_map,
                                           tile.head, tile.query_start + tile.first_query,
                                           tile.batch, full);
    }
    query_at.advance();
    shared.tile_nearly_loaded.wait(parity);
  }
}

template <bool IsKeys, typename Buffer>
__device__ void load_blocks(Buffer (&buffers)[STAGES], vortex::Ring<STAGES>& ring,
                            const CUtensorMap& map, const Problem& problem, Shared& shared) {
  constexpr auto kReuse = STREAMED_KEYS ? vortex::Reuse::kOnce : vortex::Reuse::kNormal;
  // Each block of a cluster loads its share of the rows for all.
  const int first_row = blockIdx.x % CLUSTER * (TILE_KEYS / CLUSTER);
  vortex::RingPosition<STAGES> at;
  for_each_tile(shared, [&](const Tile& tile) {
    bool announced = !IsKeys;
    for (BlockWalk walk(problem, tile);; walk.advance(problem, tile), at.advance()) {
      if (!announced && walk.block() + kClaimAhead >= walk.end()) {
        if (vortex::elect_one()) shared.tile_nearly_loaded.arrive();
        announced = true;
      }
      if (walk.done()) return;
      int token = walk.block() * TILE_KEYS + first_row, batch = tile.batch;
      if constexpr (VARLEN) {  // See packed_blocks_shape.
        const int present = min(TILE_KEYS, tile.key_len - token);
        batch = tile.key_start + token + present;
        token = TILE_KEYS - present;
      }
      const int head = tile.kv_head;
      ring.wait_empty(at);
      if (vortex::elect_one()) {
        ring.full[at.stage].arrive_expecting(sizeof(Buffer));
        load_panels<kReuse, CLUSTER>(buffers[at.stage], first_row, map, head, token, batch,
                                     ring.full[at.stage]);
      }
    }
  });
}

// A block that runs past the end of a packed sequence must not read the next one: a zero weight
// would not cancel a NaN there. TMA only fills with zeros past the end of an axis, so the token axis
// is made one block long, and the batch axis slides that window until it ends where the keys do.
inline vortex::TensorMapShape packed_blocks_shape(vortex::TensorMapShape shape) {
  const int64_t token_stride = shape.size[2] == 1 ? 8 : shape.outer_stride[1];
  shape.data = static_cast<const T*>(shape.data) - TILE_KEYS * token_stride;
  shape.size[3] = shape.size[2] + 1;
  shape.size[2] = TILE_KEYS;
  shape.outer_stride[1] = shape.outer_stride[2] = token_stride;
  return shape;
}

}  // namespace attention
