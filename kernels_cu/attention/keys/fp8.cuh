// Turns a block of FP8 e4m3 in shared memory into bf16 or fp16, in place. Nothing is rounded.
// It arrives as whole rows, which is 40% faster than copying it to spaced places.
#pragma once

#include <vortex/numeric.cuh>
#include <vortex/tile.cuh>

#include "../common/problem.cuh"
#include "e4m3.cuh"

namespace attention {

// Returns the 16-bit elements that hold this many columns of a cache.
__host__ __device__ constexpr int stored(int columns) { return FP8_CACHE ? columns / 2 : columns; }

// The first half of each of `block`'s rows holds its FP8. `thread` is one of Threads, in whole
// warps.
template <int Threads, bool Native, typename To>
__device__ void widen(To& block, unsigned thread) {
  constexpr int kStep = Threads / 8, kInRow = ceil_div(To::kColumns, 64);
  constexpr int kRowsAtOnce = ceil_div(Native ? 8 : 4, kInRow);
  // Eight lanes share a row. Half a warp reads two rows that are four apart, which fill the banks.
  const int own_row = thread / 64 * 8 + thread / 16 % 4 + thread / 8 % 2 * 4;
  const int own_column = thread % 8 * 8;
  const auto for_each_piece = [&](int first, const auto& visit) {
#pragma unroll
    for (int i = 0; i < kRowsAtOnce * kInRow; ++i) {
      const int row = first + i / kInRow * kStep, column = own_column + i % kInRow * 64;
      if (row < To::kRows && (To::kRows % kStep == 0 || own_row + row < To::kRows) &&
          (To::kColumns % 64 == 0 || column < To::kColumns)) {
        visit(i, block.bytes + To::offset(row, 0), column);
      }
    }
  };
#pragma unroll
  for (int first = 0; first < To::kRows; first += kRowsAtOnce * kStep) {
    uint2 eights[kRowsAtOnce * kInRow] = {};
    for_each_piece(first, [&](int i, unsigned char* rows, int column) {
      eights[i] = *reinterpret_cast<uint2*>(rows + To::swizzled_offset(own_row, column / 2));
    });
    __syncwarp();
    for_each_piece(first, [&](int i, unsigned char* rows, int column) {
      *reinterpret_cast<uint4*>(rows + To::swizzled_offset(own_row, column)) = {
          widen_pair<T, Native>(eights[i].x, false), widen_pair<T, Native>(eights[i].x, true),
          widen_pair<T, Native>(eights[i].y, false), widen_pair<T, Native>(eights[i].y, true)};
    });
  }
}

}  // namespace attention
