// The source of keys for a cache of pages. The device divides its work, as plan.cuh describes.
#pragma once

#include <numeric>

#include "../../common/mask.cuh"
#include "../owner.cuh"

namespace attention {

constexpr unsigned kPageSize = PAGE_SIZE ? PAGE_SIZE : 1u << 31;
// With BATCH_INVARIANT, keys are split at the multiples of this many blocks. pages.py has it too.
constexpr int kPartBlocks = ceil_div(4096, TILE_KEYS), kPartKeys = kPartBlocks * TILE_KEYS;

// Some neighbouring queries, their keys, and how those are split. Division i is of sequence i, and
// division batch + i is of the prefix that a group shares, if sequence i is its first.
struct alignas(16) Division {
  int query_start, query_len, key_len, diagonal;
  int first_new;    // The key of the sequence's first new token.
  int first_block;  // It leaves out the blocks before this.
  int prefix;       // The division that has those blocks, or 0.
  int splits;
  // These count all the divisions before it.
  int first_unit;
  int first_partial;  // Its first row of the partial results, of which each query has `splits`.
  int first_merged;   // Its first among the queries that have partial results.
  bool is_partial;

  __device__ int row_of(int token) const { return first_partial + (token - query_start) * splits; }
};

struct alignas(16) Totals {
  int divisions, units, merged, most_splits;
};

// What a sequence shares with its neighbours; see prefixes.cuh.
struct alignas(16) Share {
  int with_previous;  // The leading blocks that it has in common with the sequence before it.
  int first, end;     // The sequences of its group.
  int blocks;         // Those that all of them have in common, or 0 if it is alone.
};

struct PagedTile : BaseTile {
  int first_key;         // No query of the division sees a key before this one.
  int least_block;       // The division's first.
  const int32_t* table;  // The row of its sequence.
  int splits, first_partial;
  float scale, value_scale;  // The scale of the scores has that of K in it.
  bool is_partial, is_prefix;

  __device__ int output_query(int row) const {
    return is_partial ? first_partial + query_of(row) * splits + split
                      : query_start + query_of(row);
  }
  __device__ int part() const { return least_block / kPartBlocks + split; }
};

class PagedBlock;

// `key_len` is the most keys that a sequence has room for, and `partial` has Division's rows.
struct PagedProblem : BaseProblem {
  vortex::OptionalView<const int32_t, 2> table;  // Its rows are contiguous.
  const int32_t* lengths;
  // Each K/V head may have its own scales, which are multiplied by the two numbers.
  vortex::OptionalView<const float, 1> key_scales, value_scales;
  float key_scale, value_scale;
  vortex::View<float, 3> partial_lse;
  int pages;
  int workers;  // So many thread blocks run at once.
  Totals* totals;
  Share* shares;
  Division* divisions;

  using Tile = PagedTile;
  static constexpr bool kScattered = true;
  static constexpr int kRunKeys = std::gcd(PAGE_SIZE, TILE_KEYS);

  __device__ bool is_partial(const Tile& tile) const { return tile.is_partial; }
  __device__ bool has_sink(const Tile& tile, int row) const {
    if (BATCH_INVARIANT) return tile.part() == parts_of(tile, tile.query_of(row), 1).begin;
    return tile.split == 0 && !tile.is_prefix;
  }
  __device__ const float& scale_of(const Tile& tile) const { return tile.scale; }
  __device__ float value_scale_of(const Tile& tile) const { return tile.value_scale; }
  __device__ const vortex::View<float, 3>& lse_of(const Tile& tile) const {
    return tile.is_partial ? partial_lse : lse;
  }
  __device__ int output_batch(const Tile&) const { return 0; }
  __device__ PagedBlock block_of(const Tile& tile, int block) const;

  __host__ __device__ int partial_rows() const { return partial.size[2]; }
  __host__ __device__ int most_parts() const { return max(1, ceil_div(key_len, kPartKeys)); }
  // Returns how many tiles of one head splits and prefixes may add.
  __host__ __device__ int most_added_tiles() const {
    const int short_ones =
        BATCH_INVARIANT ? min(int64_t{batch} * most_parts(), partial.size[2]) : 0;
    return partial_rows() / kTileQueries + short_ones;
  }
  __host__ __device__ int units() const {
#ifdef __CUDA_ARCH__
    return totals->units;
#else
    return heads / PACKED_HEADS * (first_slot<kTileQueries>(batch, query_len) + most_added_tiles());
#endif
  }

  // Without offsets, the sequences have equal shares of the queries.
  __device__ int query_start(int sequence) const {
    return query_starts ? query_starts[sequence] : query_len / batch * sequence;
  }
  // Returns all of a sequence, unsplit.
  __device__ Division whole(int sequence) const {
    const int start = query_start(sequence), queries = query_start(sequence + 1) - start;
    const int keys = lengths[sequence];
    return {start, queries, keys, top_left ? 0 : keys - queries, keys - queries, 0, 0, 1};
  }
  // Returns a division's first tile, as far as its band depends on it.
  __device__ static BaseTile band_tile(const Division& division) {
    BaseTile tile = {.query_start = division.query_start,
                     .query_len = division.query_len,
                     .key_len = division.key_len,
                     .diagonal = division.diagonal};
    if constexpr (NEW_MASK) tile.first_new[0] = division.first_new;
    return tile;
  }
  // Returns the fixed parts of the keys that so many queries see. Each query has at least one.
  __device__ Range parts_of(const BaseTile& tile, int query, int count) const {
    const Range top = band_of(*this, tile, query);
    const Range bottom = band_of(*this, tile, max(query, min(query + count, tile.query_len) - 1));
    return {max(0, min(top.begin, top.end - 1)) / kPartKeys,
            max(0, bottom.end - 1) / kPartKeys + 1};
  }

  // Finds this thread's run, as (head, slot, page), among the first `keys` that its thread block
  // gets if nothing is split. Returns whether it has one. It needs neither the plan nor its checks.
  __device__ bool guess_first_run(int keys, int3& run) const {
    const int kv_heads = heads / heads_per_kv_head, sequence = batch - 1 - blockIdx.x / kv_heads;
    const int key = threadIdx.x * kRunKeys;
    if (LEFT_BOUND || sequence < 0 || key >= min(keys, key_len)) return false;
    const int page = PAGE_SIZE ? table(sequence, key / kPageSize) : sequence;
    run = {int(blockIdx.x % kv_heads), int(key % kPageSize), page};
    return key < lengths[sequence] && unsigned(page) < pages;
  }

  __device__ Grid enter(unsigned index, Tile& tile) const {
    const int at =
        owner_of(index, totals->divisions, [&](int i) { return divisions[i].first_unit; });
    const Division division = divisions[at];
    static_cast<BaseTile&>(tile) = band_tile(division);
    tile.is_prefix = at >= batch;
    tile.sequence = tile.is_prefix ? at - batch : at;
    tile.table = &table(tile.sequence, 0);
    tile.first_key = band_of(*this, tile, 0).begin;
    tile.least_block = division.first_block;
    tile.splits = division.splits;
    tile.first_partial = division.first_partial;
    tile.is_partial = division.is_partial;
    return {take_split(index - division.first_unit, division.splits, tile),
            ceil_div<unsigned>(tile.query_len, kTileQueries), unsigned(heads / PACKED_HEADS)};
  }
  __device__ void settle(int, Tile& tile) const {
    const auto own = [&](const auto& scales) { return scales.data ? scales(tile.kv_head) : 1.f; };
    tile.scale = scale * key_scale * own(key_scales);
    tile.value_scale = value_scale * own(value_scales);
  }
  __device__ bool keep_split(Range& blocks, Tile& tile) const {
    if constexpr (BATCH_INVARIANT) {
      const Range parts = parts_of(tile, tile.first_query, kTileQueries);
      const int first = tile.part() * kPartBlocks;
      blocks = {max(blocks.begin, first), min(blocks.end, first + kPartBlocks)};
      tile.is_partial = parts.end - parts.begin > 1;
      return parts.begin <= tile.part() && tile.part() < parts.end;
    }
    blocks = share_of({max(blocks.begin, tile.least_block), blocks.end}, tile.split, tile.splits);
    return true;
  }
};

}  // namespace attention
