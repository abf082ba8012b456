// How a warp's 16 rows of a result leave through shared memory and TMA.
#pragma once

#include <vortex/tma.cuh>

#include "../common/epilogue.cuh"
#include "../keys/source.cuh"

namespace attention {

using OutputTile = vortex::SwizzledTile<16, VALUE_DIM>;  // one for each warp

// Writes a warp's 16 rows to `staging` from `row`, and from there to the box `at`. `pack` rounds
// two values. The warp must wait_for_stores before those rows are used again, or the thread block
// ends.
template <int Count, typename Rows, typename Pack>
__device__ void store_through(Rows& staging, int row, const vortex::TileMap<Rows>& map, int3 at,
                              const float (&values)[Count], const Pack& pack) {
#pragma unroll
  for (int column = 0; column < 2 * Count; column += 16) {
    uint32_t fragment[4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int i = column / 2 + 2 * j;
      if (i < Count) fragment[j] = pack(values[i], values[i + 1]);
    }
    staging.store_fragment(fragment, row, column);
  }
  vortex::publish_shared_writes();
  __syncwarp();
  if (vortex::elect_one()) map.store(staging, at, row);
}

__device__ inline void store_through_shared(const Accumulator& output, OutputTile& staging,
                                            const vortex::TileMap<OutputTile>& map,
                                            const Tile& tile, int first_row) {
  vortex::wait_for_stores();
  __syncwarp();
  store_through(staging, 0, map, {tile.head, tile.output_query(first_row), tile.batch}, output,
                [](float low, float high) { return pack_output(low, high); });
}

}  // namespace attention
