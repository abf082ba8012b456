// The 16-bit products of a warpgroup, for the forward and the backward pass. Each is one group
// of wgmmas, for which the caller waits.
#pragma once

#include <vortex/tma.cuh>
#include <vortex/wgmma.cuh>

namespace attention {

// A product takes 16 columns at a time, so it may read 8 that no load writes. All threads call
// this.
template <typename Operand>
__device__ void clear_spare_columns(Operand* tiles, int count) {
  if constexpr (Operand::kColumns % 16 != 0) {
    for (int row = threadIdx.x; row < count * Operand::kRows; row += blockDim.x) {
      tiles[row / Operand::kRows].template at<uint4>(row % Operand::kRows, Operand::kColumns) = {};
    }
    vortex::publish_shared_writes();
  }
}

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

// sums += left * block, from `row` and from the start of the panel at `column`. Each
// instruction takes one of so many Parts of the columns.
template <int Parts = 1, int Count, int Steps, typename Tile>
__device__ void start_sum(float (&sums)[Count], uint32_t (&left)[Steps][4], const Tile& block,
                          int column = 0, int row = 0, bool add = true) {
  const vortex::SharedOperand right(block, row, column);
  if (add) vortex::pin(sums);
  vortex::pin(left);
  vortex::wgmma_begin();
#pragma unroll
  for (int i = 0; i < Steps * Parts; ++i) {
    const int step = i / Parts, first = i % Parts * Count / Parts;
    vortex::wgmma<T, true>(reinterpret_cast<float (&)[Count / Parts]>(sums[first]), left[step],
                           right.descriptor(16 * step, 2 * first), add || step > 0);
  }
  vortex::wgmma_commit();
}

// sums = left^T * right, from the start of right's panel at `column`.
template <int Count, typename Left, typename Right>
__device__ void start_sum_over_rows(float (&sums)[Count], const Left& left, const Right& right,
                                    int column = 0) {
  const vortex::SharedOperand first(left);
  const vortex::SharedOperand second(right, 0, column);
  vortex::wgmma_begin();
#pragma unroll
  for (int row = 0; row < Left::kRows; row += 16) {
    vortex::wgmma_over_rows<T>(sums, first.descriptor(row, 0), second.descriptor(row, 0), row > 0);
  }
  vortex::wgmma_commit();
}

}  // namespace attention
