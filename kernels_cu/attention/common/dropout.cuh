// Which weights dropout keeps. It is a function of the seed and of a weight's place alone, so each
// pass works it out again, whatever its tiles. reference/dropout.py has the same in PyTorch.
//
// One Philox draw of 64 bits serves four weights: those of queries i and i + 8 on keys j and j + 8.
// The tensor cores leave these four in one thread, also where the scores are transposed.
#pragma once

#include "score_step.cuh"

namespace attention {

static_assert(!DROPOUT || PACKED_HEADS == 1, "a thread's rows must be eight queries apart");

// Calls `visit(i, is_kept)` for a thread's registers from `begin` to `end`, in runs of eight.
template <typename Visit>
__device__ void for_each_draw(const ScorePlace& at, int begin, int end, const Visit& visit) {
  const uint32_t* words = at.tile.dropout_key;
  const uint2 key = {words[0], words[1]};
  const uint32_t row = at.tile.query_of(at.row), threshold = at.problem.dropout_threshold;
  const uint32_t first = at.block.first_key();
#pragma unroll
  for (int run = begin; run < end; run += 8) {
#pragma unroll
    for (int i = run; i < run + 2; ++i) {
      const uint32_t column = first + column_of(i);
      const uint2 bits =
          vortex::philox({(TRANSPOSED ? column : row) + key.x, TRANSPOSED ? row : column}, key.y);
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const int down = corner % 2, across = corner / 2;
        const uint32_t word = (TRANSPOSED ? across : down) ? bits.y : bits.x;
        const bool low = TRANSPOSED ? down : across;
        visit(i + 2 * down + 4 * across, (low ? word << 16 : word) >= threshold);
      }
    }
  }
}

// After the softmax has summed the weights. The epilogue scales up what is kept.
template <int Count>
__device__ void drop_out(float (&weights)[Count], const ScorePlace& at, int begin = 0,
                         int end = Count) {
  if constexpr (DROPOUT) {
    for_each_draw(at, begin, end, [&](int i, bool kept) { weights[i] = kept ? weights[i] : 0; });
  }
}

}  // namespace attention
