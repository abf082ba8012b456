// The two 16-bit products of a warpgroup, for the forward and the backward pass. Each is one group
// of wgmmas, for which the caller waits.
#pragma once

#include <vortex/wgmma.cuh>

namespace attention {

// product = left * right^T, over the columns from First to End or the last. `left` stays in shared
// memory: held in registers across the loop over blocks, ptxas 13.0 can let the weights or their
// gradients overwrite it.
template <int First = 0, int End = 0, int Count, typename Left, typename Right>
__device__ void start_product(float (&product)[Count], const vortex::SharedOperand<Left>& left,
                              const vortex::SharedOperand<Right>& right, bool add = false) {
  vortex::wgmma_begin();
#pragma unroll
  for (int column = First; column < (End ? End : Right::kColumns); column += 16) {
    vortex::wgmma<T, false>(product, left.descriptor(0, column), right.descriptor(0, column),
                            add || column > First);
  }
  vortex::wgmma_commit();
}

// sums += left * block, from the start of the panel at `column`.
template <int Count, int Steps, typename Tile>
__device__ void start_sum(float (&sums)[Count], uint32_t (&left)[Steps][4], const Tile& block,
                          int column = 0) {
  const vortex::SharedOperand right(block, 0, column);
  vortex::pin(sums);
  vortex::pin(left);
  vortex::wgmma_begin();
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    vortex::wgmma<T, true>(sums, left[step], right.descriptor(16 * step, 0), true);
  }
  vortex::wgmma_commit();
}

}  // namespace attention
