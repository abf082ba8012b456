// The source of keys for a cache of pages. The device divides its work, as plan.cuh describes.
#pragma once

#include <numeric>

#include "../../common/mask.cuh"
#include "../owner.cuh"

namespace attention {

// How one sequence's work is divided. The last three count all the sequences before it.
struct alignas(16) Division {
  int splits;
  int first_unit;
  int first_partial;  // Its first row of the partial results, of which each query has `splits`.
  int first_merged;   // Its first among the queries that have partial results.
};

struct PagedTile : BaseTile {
  int first_key;         // No query of the sequence sees a key before this one.
  const int32_t* table;  // The row of its sequence.
  int splits, first_partial;
  float scale, value_scale;  // The scale of the scores has that of K in it.

  __device__ int output_query(int row) const {
    return splits > 1 ? first_partial + query_of(row) * splits + split
                      : query_start + query_of(row);
  }
};

class PagedBlock;

// `key_len` is the most keys that a sequence has room for, and `partial` has Division's rows.
struct PagedProblem : BaseProblem {
  vortex::OptionalView<const int32_t, 2> table;  // Its rows are contiguous.
  const int32_t* lengths;
  // Each K/V head may have its own scales, which are multiplied by the two numbers.
  vortex::OptionalView<const float, 1> key_scales, value_scales;
  float key_scale, value_scale;
  Division* divisions;  // Each sequence has one. The last has the totals and the most splits.
  vortex::View<float, 3> partial_lse;
  int pages;
  int workers;  // So many thread blocks run at once.

  using Tile = PagedTile;
  static constexpr bool kScattered = true;
  static constexpr int kRunKeys = std::gcd(PAGE_SIZE, TILE_KEYS);

  __device__ int splits_of(const Tile& tile) const { return tile.splits; }
  __device__ const float& scale_of(const Tile& tile) const { return tile.scale; }
  __device__ float value_scale_of(const Tile& tile) const { return tile.value_scale; }
  __device__ const vortex::View<float, 3>& lse_of(const Tile& tile) const {
    return tile.splits > 1 ? partial_lse : lse;
  }
  __device__ int output_batch(const Tile&) const { return 0; }
  __device__ PagedBlock block_of(const Tile& tile, int block) const;

  // Returns how many tiles of one head there is room to split into.
  __host__ __device__ int most_split_tiles() const { return partial.size[2] / kTileQueries; }
  __host__ __device__ int units() const {
#ifdef __CUDA_ARCH__
    return divisions[batch].first_unit;
#else
    return heads / PACKED_HEADS * (first_slot<kTileQueries>(batch, query_len) + most_split_tiles());
#endif
  }

  // Without offsets, the sequences have equal shares of the queries.
  __device__ int query_start(int sequence) const {
    return query_starts ? query_starts[sequence] : query_len / batch * sequence;
  }
  __device__ void locate(int sequence, Tile& tile) const {
    place(tile, sequence, {query_start(sequence), query_start(sequence + 1)},
          {0, lengths[sequence]});
  }
  __device__ Grid enter(unsigned index, Tile& tile) const {
    const int sequence = owner_of(index, batch, [&](int s) { return divisions[s].first_unit; });
    const Division division = divisions[sequence];
    locate(sequence, tile);
    tile.table = &table(sequence, 0);
    tile.first_key = band_of(*this, tile, 0).begin;
    tile.splits = division.splits;
    tile.first_partial = division.first_partial;
    return {take_split(index - division.first_unit, division.splits, tile),
            ceil_div<unsigned>(tile.query_len, kTileQueries), unsigned(heads / PACKED_HEADS)};
  }
  __device__ void settle(int, Tile& tile) const {
    const auto own = [&](const auto& scales) { return scales.data ? scales(tile.kv_head) : 1.f; };
    tile.scale = scale * key_scale * own(key_scales);
    tile.value_scale = value_scale * own(value_scales);
  }
};

}  // namespace attention
