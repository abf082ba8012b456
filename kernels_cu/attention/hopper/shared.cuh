// What the roles of a Hopper kernel share: its parameters, and its shared memory.
//
// `Keys` says how K and V reach shared memory. It has a `Buffers` type, `prefetch()`, a `prepare()`
// that all threads call at the start, and a `load<IsKeys>()` that one thread calls for each block.
// For a cache of pages it has a `copy<IsKeys>()` in place of that, which a whole warp calls.
// Unless the cache is latent, it also has `prefetch_first_keys()`.
#pragma once

#include <vortex/barrier.cuh>
#include <vortex/tile.cuh>
#include <vortex/tma.cuh>

#include "bias.cuh"
#include "output.cuh"
#include "roles.cuh"

namespace attention {

static_assert(TILE_ROWS % 64 == 0 && TILE_KEYS % 16 == 0 && STAGES >= 2);
static_assert(!STAGED_OUTPUT || !(SPLIT || PACKED_HEADS > 1), "a staged store writes 16 queries");

using QueryTile = vortex::SwizzledTile<TILE_ROWS, HEAD_DIM>;

template <typename Keys>
struct Parameters {
  vortex::TileMap<QueryTile> queries;
  vortex::TileMap<OutputTile> output;
  BiasMap bias[STAGED_BIAS];
  Keys keys;
  Problem problem;
};

template <typename Keys>
struct Shared {
  QueryTile queries[QUERY_STAGES];
  typename Keys::Buffers blocks;
  BiasTile bias[STAGED_BIAS ? STAGES : 0];

  TileQueue tiles;
  vortex::Ring<QUERY_STAGES> query_ring;
  vortex::Ring<STAGES> key_ring;
  vortex::Ring<STAGES> value_ring;
  vortex::Barrier tile_nearly_loaded;
  vortex::Barrier stored[FP8_CACHE ? 2 * STAGES : 0];  // K, then V, has arrived and is still FP8
  // Arrives with each block of K, where that is quantised.
  alignas(16) float4 block_scales[STAGES];

  __device__ void init_barriers() {
    // Those who bring K and V read the tiles too.
    tiles.ring.init(kConsumerWarps + (kGroupCopies ? 4 : 2 + 4 * kWideningGroups));
    query_ring.init(kConsumerWarps);
    key_ring.init(kConsumerWarps, kProducerGroups > 1 ? 4 : 1);
    value_ring.init(kConsumerWarps, kProducerGroups > 1 ? 4 : 1);
    for (int i = 0; i < 2 * STAGES * FP8_CACHE; ++i) stored[i].init(1);
    tile_nearly_loaded.init(kGroupCopies ? 4 : 1);
    vortex::publish_barriers();
  }

  __device__ OutputTile& output_tile(int warp) {
    return reinterpret_cast<OutputTile*>(this + 1)[warp];
  }
};

}  // namespace attention
