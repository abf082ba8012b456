// What the roles of a Hopper kernel share: its parameters, and its shared memory.
//
// `Keys` says how K and V reach shared memory. It has a `Buffers` type, `prefetch()`, a `prepare()`
// that all threads call at the start, and a `load<IsKeys>()` that one thread calls for each block.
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
using OutputTile = vortex::SwizzledTile<16, VALUE_DIM>;  // one for each warp

// The maps' axes are (head, token, batch).
template <typename Keys>
struct Parameters {
  vortex::TileMap<QueryTile> queries;
  vortex::TileMap<OutputTile> output;
  Keys keys;
  Problem problem;
};

template <typename Keys>
struct Shared {
  QueryTile queries[QUERY_STAGES];
  typename Keys::Buffers blocks;

  Tile tiles[kTileStages];
  vortex::Ring<kTileStages> tile_ring;
  vortex::Ring<QUERY_STAGES> query_ring;
  vortex::Ring<STAGES> key_ring;
  vortex::Ring<STAGES> value_ring;
  vortex::Barrier tile_nearly_loaded;
  // Arrives with each block of K, where that is quantised.
  alignas(16) float4 block_scales[STAGES];

  __device__ void init_barriers() {
    tile_ring.init(kConsumerWarps + 2);  // the loaders of K and V read it too
    query_ring.init(kConsumerWarps);
    key_ring.init(kConsumerWarps);
    value_ring.init(kConsumerWarps);
    tile_nearly_loaded.init(1);
    vortex::publish_barriers();
  }

  __device__ OutputTile& output_tile(int warp) {
    return reinterpret_cast<OutputTile*>(this + 1)[warp];
  }

  // Calls `work` on each tile that the scheduler publishes. A whole warp does so together.
  template <typename Work>
  __device__ void for_each_tile(const Work& work) {
    for (vortex::RingPosition<kTileStages> at;;) {
      tile_ring.wait_full(at);
      const Tile& tile = tiles[at.stage];
      if (vortex::warp_uniform(tile.batch) < 0) return;
      work(tile);
      __syncwarp();
      tile_ring.release(at);
    }
  }
};

}  // namespace attention
