// What a mask does to one block of keys, for all the rows of one tile.
#pragma once

#include <cstdint>

namespace attention {

enum BlockKind : uint8_t {
  kHidden = 0,      // no score counts
  kHasVisible = 1,  // alone: the mask changes nothing here
  kNeedsMask = 2,   // some score is hidden or biased
};

// Returns the kind of a block in which some score counts, or is hidden or biased, or both.
__host__ __device__ inline uint8_t block_kind(bool visible, bool changed) {
  return !visible ? kHidden : changed ? kHasVisible | kNeedsMask : kHasVisible;
}

// A row tile, and the range of blocks that holds all that it sees; see schedule/tile_order.cu.
struct alignas(16) RowSpan {
  int row, first_block, end_block, cost;
};

}  // namespace attention
