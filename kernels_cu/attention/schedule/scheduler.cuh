// The order in which thread blocks take tiles: one each, or many in a persistent grid.
//
// Heads are taken a section at a time, so that the K and V in use fit in L2. Within a section the
// last rows go first: under a causal mask they are the longest. (Transposed, the first are.) The
// last section is larger, so that it has enough short tiles to bring all SMs to the end together.
// Under a mask, the rows may come in the order of tile_order.cu.
#pragma once

#include "../common/mask.cuh"
#include "../keys/source.cuh"

namespace attention {

// Hands a thread block its tiles. One of its threads runs it.
class Scheduler {
 public:
  // Fills in the next tile, or marks the end with a negative batch.
  __device__ void next(const Problem& problem, Tile& tile) {
    const int units = problem.units();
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
  // Fills in a unit's tile, or returns false for an empty one. `index` counts back from the last.
  __device__ static bool describe(const Problem& problem, unsigned index, Tile& tile) {
    const Grid grid = problem.enter(index, tile);
    if (VARLEN && grid.index >= grid.rows * grid.heads) return false;
    const auto [head, row] = in_sections(problem, grid);
    const unsigned head_units = problem.heads / PACKED_HEADS;
    tile.first_query = (TRANSPOSED ? grid.rows - 1 - row : row) * kTileQueries;
    Range shown = {0, INT32_MAX};
    if (MASK_PER_ROW && !VARLEN && problem.tile_order.data) {
      const int32_t& entry = problem.tile_order(head / head_units, grid.rows - 1 - row, 0);
      const RowSpan span = reinterpret_cast<const RowSpan&>(entry);
      tile.first_query = span.row * kTileQueries;
      shown = {span.first_block, span.end_block};
    }
    if (VARLEN && tile.first_query >= tile.query_len) return false;
    tile.head = head % head_units * PACKED_HEADS;
    tile.kv_head = static_cast<unsigned>(tile.head) / problem.heads_per_kv_head;
    problem.settle(head / head_units, tile);
    set_dropout_key(problem, tile);
    return set_blocks(problem, shown, tile);
  }

  // Returns the head and the row of the grid's unit.
  __device__ static uint2 in_sections(const Problem& problem, const Grid& grid) {
    auto [index, rows, heads] = grid;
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
    return {heads - 1 - (first_head + index / run), first_row + index % run};
  }

  // Gives a tile its split's share of the blocks that its band and its mask leave.
  __device__ static bool set_blocks(const Problem& problem, const Range& shown, Tile& tile) {
    Range blocks = blocks_of(problem, tile, 0, kTileQueries * PACKED_HEADS).touched;
    if (MASK_PER_ROW) blocks = {max(blocks.begin, shown.begin), min(blocks.end, shown.end)};
    if (!problem.keep_split(blocks, tile)) return false;
    tile.first_block = blocks.begin;
    tile.end_block = blocks.end;
    return true;
  }

  int unit_ = -1;
};

}  // namespace attention
