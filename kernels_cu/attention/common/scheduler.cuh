// The order in which thread blocks take tiles: one each, or many in a persistent grid.
//
// Heads are taken a section at a time, so that the K and V in use fit in L2. Within a section the
// last rows go first: under a causal mask they are the longest. (Transposed, the first are.) The
// last section is larger, so that it has enough short tiles to bring all SMs to the end together.
// Under a mask, the rows may come in the order of steps/tile_order.cu.
#pragma once

#include "mask.cuh"
#include "problem.cuh"

namespace attention {

__host__ __device__ inline int row_tiles(const Problem& problem) {
  if (VARLEN) return first_slot<kTileQueries>(problem.batch, problem.query_len);
  return ceil_div(QUERY_LEN ? QUERY_LEN : problem.query_len, kTileQueries);
}

// Of a paged call: the tiles of one head that there is room to split into.
__host__ __device__ inline int most_split_tiles(const Problem& problem) {
  return problem.partial.size[2] / kTileQueries;
}

// A unit of work is a tile, or an empty slot. For a paged call the host only has a bound.
__host__ __device__ inline int unit_count(const Problem& problem) {
  if constexpr (PAGED) {
#ifdef __CUDA_ARCH__
    return problem.pages->divisions[problem.batch].first_unit;
#else
    return problem.heads / PACKED_HEADS * (row_tiles(problem) + most_split_tiles(problem));
#endif
  }
  return (VARLEN ? 1 : problem.batch) * (problem.heads / PACKED_HEADS) * row_tiles(problem) *
         (SPLIT ? problem.splits : 1);
}

// Run by one thread of each block.
class Scheduler {
 public:
  // Fills in the next tile, or marks the end with a negative batch.
  __device__ void next(const Problem& problem, Tile& tile) {
    const int units = unit_count(problem);
    const int workers = gridDim.x;
    do {
      if (unit_ < 0) {
        unit_ = blockIdx.x;
      } else if (problem.tile_counter) {
        // Each unit is followed by exactly one claim, so the last one wraps the counter to zero.
        unit_ = workers + atomicInc(problem.tile_counter, units - 1);
      } else {
        unit_ += workers;
      }
      if (unit_ >= units) {
        tile.batch = -1;
        return;
      }
    } while (!describe(problem, units - 1 - unit_, tile));
  }

 private:
  // `index` counts back from the last unit. Returns false for an empty slot.
  __device__ static bool describe(const Problem& problem, unsigned index, Tile& tile) {
    tile.split = 0;
    if constexpr (PAGED) index = enter_paged_sequence(problem, index, tile);
    const int splits = splits_of(problem, tile);
    if constexpr (SPLIT) {
      tile.split = index % splits;
      index /= splits;
    }
    const unsigned head_units = problem.heads / PACKED_HEADS;
    unsigned rows, heads;
    if constexpr (PAGED) {
      rows = ceil_div<unsigned>(tile.query_len, kTileQueries);
      heads = head_units;
    } else if constexpr (VARLEN) {
      const int sequence =
          owner_of_slot<kTileQueries>(index / head_units, problem.query_starts, problem.batch);
      set_sequence(problem, sequence, tile);
      const int slot = first_slot<kTileQueries>(sequence, tile.query_start);
      index -= slot * head_units;
      rows = first_slot<kTileQueries>(sequence + 1, tile.query_start + tile.query_len) - slot;
      heads = head_units;
      if (index >= rows * heads) return false;
    } else {
      rows = row_tiles(problem);
      heads = problem.batch * head_units;
    }

    unsigned first_head = 0, in_section = min(heads, problem.heads_in_last_section);
    if (index >= in_section * rows) {
      const unsigned per_section = problem.heads_per_section;
      first_head = in_section + (index / rows - in_section) / per_section * per_section;
      in_section = min(per_section, heads - first_head);
    }
    index -= first_head * rows;
    const unsigned first_row = index / (TILE_RUN * in_section) * TILE_RUN;
    const unsigned run = TILE_RUN == 1 ? 1 : min(TILE_RUN, rows - first_row);
    index -= first_row * in_section;
    const unsigned head = heads - 1 - (first_head + index / run), row = first_row + index % run;
    tile.first_query = (TRANSPOSED ? rows - 1 - row : row) * kTileQueries;
    Range shown = {0, INT32_MAX};
    if (MASK_PER_ROW && !VARLEN && problem.tile_order.data) {
      const int32_t& entry = problem.tile_order(head / head_units, rows - 1 - row, 0);
      const RowSpan span = reinterpret_cast<const RowSpan&>(entry);
      tile.first_query = span.row * kTileQueries;
      shown = {span.first_block, span.end_block};
    }
    if (VARLEN && tile.first_query >= tile.query_len) return false;
    if (!VARLEN) set_sequence(problem, head / head_units, tile);
    tile.head = head % head_units * PACKED_HEADS;
    tile.kv_head = static_cast<unsigned>(tile.head) / problem.heads_per_kv_head;
    set_dropout_key(problem, tile);
    if constexpr (PAGED) set_scales(problem, tile);

    Range blocks = blocks_of(problem, tile, 0, kTileQueries * PACKED_HEADS).touched;
    if (MASK_PER_ROW) blocks = {max(blocks.begin, shown.begin), min(blocks.end, shown.end)};
    if constexpr (SPLIT) {
      const int share = ceil_div<unsigned>(max(0, blocks.end - blocks.begin), splits);
      blocks.begin += tile.split * share;
      blocks.end = min(blocks.end, blocks.begin + share);
    }
    tile.first_block = blocks.begin;
    tile.end_block = blocks.end;
    return true;
  }

  // Returns the unit's index within its sequence.
  __device__ static int enter_paged_sequence(const Problem& problem, int index, Tile& tile) {
    const Pages& pages = *problem.pages;
    const int sequence =
        owner_of(index, problem.batch, [&](int s) { return pages.divisions[s].first_unit; });
    const Division division = pages.divisions[sequence];
    set_sequence(problem, sequence, tile);
    *tile.paged = {&pages.table(sequence, 0), band_of(problem, tile, 0).begin, division.splits,
                   division.first_partial};
    return index - division.first_unit;
  }

  __device__ static void set_scales(const Problem& problem, Tile& tile) {
    const Pages& pages = *problem.pages;
    const auto own = [&](const auto& scales) { return scales.data ? scales(tile.kv_head) : 1.f; };
    tile.paged->scale = problem.scale * pages.key_scale * own(pages.key_scales);
    tile.paged->value_scale = pages.value_scale * own(pages.value_scales);
  }

  int unit_ = -1;
};

}  // namespace attention
