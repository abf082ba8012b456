// With STAGED_BIAS, each block of a bias comes to shared memory by TMA, together with its K. Read
// from global memory, in the order in which the tensor cores leave scores, it takes twice as long
// as the products.
#pragma once

#include "../common/mask.cuh"
#include "boxes.cuh"

namespace attention {

// It is one panel, so each 16 of its rows are a BiasSlab.
using BiasTile = vortex::SwizzledTile<STAGED_BIAS ? TILE_ROWS : 64, 64>;
static_assert(!STAGED_BIAS || (TILE_KEYS == 64 && sizeof(MASK_T) == 2 && PACKED_HEADS == 1));

class BiasMap {
 public:
  cudaError_t init(const Problem& problem) {
    vortex::View<const MASK_T, 4> bias = problem.mask;
    for (int axis : {0, 1}) bias.size[axis] = bias.stride[axis] ? bias.size[axis] : 1;
    return map_.init(rows_of(bias, 1, TILE_ROWS), bias.size[3]);
  }

  // Called by one thread, before the load that gives `full` its arrival.
  __device__ void load(BiasTile& to, const Problem& problem, const Tile& tile, int block,
                       vortex::Barrier& full) const {
    const int64_t* stride = problem.mask.stride;
    full.expect(sizeof(BiasTile));
    map_.load(to, block * TILE_KEYS,
              {stride[1] ? tile.head : 0, tile.first_query, stride[0] ? tile.batch : 0}, full);
  }

 private:
  vortex::PanelMap<BiasTile> map_;
};

}  // namespace attention
