// What the indexer's two kernels share: the keys that a query may choose, and their ranks.
//
// Queries are taken a chunk at a time. One kernel writes the rank of each of their keys to scratch
// memory, and the other chooses among those. A tile is up to kTileQueries queries of one sequence.
#pragma once

#include <vortex/barrier.cuh>
#include <vortex/launch.cuh>
#include <vortex/numeric.cuh>
#include <vortex/view.cuh>

#include "../common/elements.cuh"
#include "../keys/counting.cuh"

#ifndef VORTEX_JIT        // The loader supplies these. The values here are for editors.
using T = __nv_bfloat16;  // What the products take, unless they take e4m3.
using WEIGHT_T = float;
constexpr bool FP8_QUERIES = true;
constexpr bool FP8_KEYS = true;
constexpr bool WHOLE_RUNS = true;  // A page holds whole runs of 16 keys, or a whole sequence.
constexpr int HEADS = 64;          // Rounded up to a multiple of 8.
constexpr int GROUP_QUERIES = 4;   // The queries of a warpgroup: from 1 to 4.
constexpr int GROUPS = 2;
constexpr int RESIDENT_BLOCKS = 1;
constexpr bool WARPGROUPS = true;  // Products are Hopper's.
#endif

namespace attention {

using vortex::ceil_div;

constexpr int kTileQueries = GROUPS * GROUP_QUERIES;

struct Bounds {
  int start, end;
};

struct Selection {
  vortex::View<const unsigned char, 3> q, k;  // k is [pages, slots, bytes].
  vortex::View<const WEIGHT_T, 2> weights;
  vortex::OptionalView<const unsigned char, 3> scales;  // [pages, slots, the bytes of a float]
  vortex::OptionalView<const int32_t, 2> table;
  const int32_t *starts, *ends;
  vortex::View<int32_t, 2> chosen;
  uint32_t* ranks;  // A row for each query of the chunk.
  int64_t row_ranks;
  Divisor slots;
  int room;   // The keys that a sequence has room for.
  int share;  // The queries of a sequence.
  int first_tile, tiles;

  __host__ __device__ int tiles_in_sequence() const { return ceil_div(share, kTileQueries); }
  __device__ int sequence_of(int tile) const { return (first_tile + tile) / tiles_in_sequence(); }

  // Returns the token of a query in one of the chunk's tiles, or -1.
  __device__ int token_of(int tile, int query) const {
    const int own = (first_tile + tile) % tiles_in_sequence() * kTileQueries + query;
    return own < share ? sequence_of(tile) * share + own : -1;
  }

  __device__ Bounds given_bounds(int token) const {
    return {starts ? starts[token] : 0, ends ? ends[token] : room};
  }

  // Returns the keys that need a rank: none if the query takes them all.
  __device__ Bounds ranked(int token) const {
    const Bounds given = token < 0 ? Bounds{} : given_bounds(token);
    const int start = min(max(given.start, 0), room), end = min(max(given.end, 0), room);
    return end - start > chosen.size[1] ? Bounds{start, end} : Bounds{room, 0};
  }

  __device__ uint32_t* ranks_of(int tile, int query) const {
    return ranks + (tile * kTileQueries + query) * row_ranks;
  }
};

// Returns a number that orders as the logit does, and is far above 0. NaN ranks with infinity.
__device__ inline uint32_t rank_of(float logit) {
  const int bits = __float_as_int(fminf(logit + 0.f, vortex::kInfinity));  // -0 becomes 0.
  return bits ^ (bits >> 31 | 0x80000000);
}

}  // namespace attention
