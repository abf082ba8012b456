// What the roles of the Hopper kernel share: its parameters, and its shared memory.
#pragma once

#include <vortex/barrier.cuh>
#include <vortex/tile.cuh>
#include <vortex/tma.cuh>

#include "problem.cuh"

namespace attention {

constexpr int kConsumerGroups = TILE_ROWS / 64;
constexpr int kConsumerWarps = 4 * kConsumerGroups;
constexpr int kThreads = 128 * (1 + kConsumerGroups);
constexpr int kTileStages = 4;

static_assert(TILE_ROWS % 64 == 0 && TILE_KEYS % 16 == 0 && STAGES >= 2);
static_assert(!STAGED_OUTPUT || !(SPLIT || PACKED_HEADS > 1), "a staged store writes 16 queries");

using QueryTile = vortex::SwizzledTile<TILE_ROWS, HEAD_DIM>;
using KeyTile = vortex::SwizzledTile<TILE_KEYS, HEAD_DIM>;
using ValueTile = vortex::SwizzledTile<TILE_KEYS, VALUE_DIM>;
using OutputTile = vortex::SwizzledTile<16, VALUE_DIM>;  // one for each warp

// The maps' axes are (head, token, batch).
struct Parameters {
  vortex::TileMap<QueryTile> queries;
  vortex::TileMap<KeyTile> keys;
  vortex::TileMap<ValueTile> values;
  vortex::TileMap<OutputTile> output;
  Problem problem;
};

struct Shared {
  QueryTile queries[QUERY_STAGES];
  KeyTile keys[STAGES];
  ValueTile values[STAGES];

  Tile tiles[kTileStages];
  vortex::Ring<kTileStages> tile_ring;
  vortex::Ring<QUERY_STAGES> query_ring;
  vortex::Ring<STAGES> key_ring;
  vortex::Ring<STAGES> value_ring;
  vortex::Barrier tile_nearly_loaded;

  __device__ void init_barriers() {
    tile_ring.init(kConsumerWarps + 2);  // the loaders of K and V read it too
    query_ring.init(kConsumerWarps);
    key_ring.init(kConsumerWarps);
    value_ring.init(kConsumerWarps);
    tile_nearly_loaded.init(1);
    vortex::publish_barriers();
  }

  // A product takes 16 columns at a time, so it may read 8 that no load writes.
  __device__ void clear_spare_columns() {
    if constexpr (HEAD_DIM % 16 != 0) {
      for (int row = threadIdx.x; row < QUERY_STAGES * TILE_ROWS; row += kThreads) {
        queries[row / TILE_ROWS].clear_chunk(row % TILE_ROWS, HEAD_DIM);
      }
      for (int row = threadIdx.x; row < STAGES * TILE_KEYS; row += kThreads) {
        keys[row / TILE_KEYS].clear_chunk(row % TILE_KEYS, HEAD_DIM);
      }
      vortex::publish_shared_writes();
    }
  }

  __device__ OutputTile& output_tile(int warp) {
    return reinterpret_cast<OutputTile*>(this + 1)[warp];
  }
};

constexpr int kSharedBytes = sizeof(Shared) + STAGED_OUTPUT * kConsumerWarps * sizeof(OutputTile);
static_assert(kSharedBytes <= 227 * 1024, "these tiles do not fit in shared memory");

// Calls `work` on each tile that the scheduler publishes. A whole warp does so together.
template <typename Work>
__device__ void for_each_tile(Shared& shared, const Work& work) {
  for (vortex::RingPosition<kTileStages> at;;) {
    shared.tile_ring.wait_full(at);
    const Tile& tile = shared.tiles[at.stage];
    if (vortex::warp_uniform(tile.batch) < 0) return;
    work(tile);
    __syncwarp();
    shared.tile_ring.release(at);
  }
}

}  // namespace attention
