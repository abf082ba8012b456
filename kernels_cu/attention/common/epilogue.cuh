// Normalises a thread's two rows of output, and writes them and their LSE to global memory.
#pragma once

#include <vortex/numeric.cuh>

#include "problem.cuh"
#include "softmax.cuh"

namespace attention {

using Accumulator = float[VALUE_DIM / 2];

__device__ inline uint32_t pack_output(float low, float high) {
  return vortex::pack_pair<T>(within_range<T>(low), within_range<T>(high));
}

// Writes the LSE, and sets what each row of the output is to be multiplied by.
template <typename RunningSoftmax, typename Problem, typename Tile>
__device__ void finish_rows(float (&factor)[2], const RunningSoftmax& softmax,
                            const Problem& problem, const Tile& tile, int first_row) {
  const bool split = problem.is_partial(tile);
  const vortex::View<float, 3>& lse = problem.lse_of(tile);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + 8 * half;
    float sink = -vortex::kInfinity;
    if (SINKS && problem.has_sink(tile, row)) sink = float(problem.sinks(tile.head_of(row)));
    const RowTotal total = softmax.finish(half, sink);
    factor[half] = DROPOUT ? total.factor * problem.dropout_scale : total.factor;
    if (Problem::kScattered) factor[half] *= problem.value_scale_of(tile);
    if constexpr (STATISTICS) {
      const float of_keys = softmax.finish(half, -vortex::kInfinity).lse;
      const float largest = softmax.largest(half);
      if (first_column() == 0 && tile.has_row(row)) {
        problem.keep_statistics(tile, row, of_keys, largest);
      }
    }
    if (lse.data && first_column() == 0 && tile.has_row(row)) {
      float* to = &lse(problem.output_batch(tile), tile.head_of(row), tile.output_query(row));
      to[0] = total.lse;
      if (split) to[1] = total.lse_remainder;
    }
  }
}

template <typename RunningSoftmax, typename Problem, typename Tile>
__device__ void normalise(Accumulator& output, const RunningSoftmax& softmax,
                          const Problem& problem, const Tile& tile, int first_row) {
  float factor[2];
  finish_rows(factor, softmax, problem, tile, first_row);
#pragma unroll
  for (int i = 0; i < VALUE_DIM / 2; ++i) output[i] *= factor[half_of(i)];
}

// Transposes a 4 x 4 matrix of words, of which each of four neighbouring lanes holds a row.
__device__ inline void transpose_among_four_lanes(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      uint32_t &low = words[i], &high = words[i + distance];
      const uint32_t received = __shfl_xor_sync(vortex::kWholeWarp, upper ? low : high, distance);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
}

// Writes one of a thread's two rows from `to`, in runs of eight columns, where `exists(column)`.
// `pack` rounds two values, unless the row is of floats.
template <typename Output, int Count, typename Exists, typename Pack>
__device__ void store_row(Output* to, const float (&values)[Count], int half, const Exists& exists,
                          const Pack& pack) {
  constexpr int kColumns = 2 * Count;
  constexpr bool kFloats = std::is_same_v<Output, float>;
  // Lanes trade pairs, so that each stores 16 bytes. What is left over goes as it lies.
  constexpr int kTraded = kFloats ? 0 : kColumns / 32 * 32;
#pragma unroll
  for (int column = 0; column < kTraded; column += 32) {
    uint32_t words[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int i = column / 2 + 4 * j + 2 * half;
      words[j] = pack(values[i], values[i + 1]);
    }
    transpose_among_four_lanes(words);
    if (const int own = column + 4 * first_column(); exists(own)) {
      *reinterpret_cast<uint4*>(to + own) = {words[0], words[1], words[2], words[3]};
    }
  }
#pragma unroll
  for (int column = kTraded; column < kColumns; column += 8) {
    const float low = values[column / 2 + 2 * half], high = values[column / 2 + 2 * half + 1];
    Output* pair = to + column + first_column();
    if (!exists(column)) continue;
    if (kFloats) *reinterpret_cast<float2*>(pair) = {low, high};
    if (!kFloats) *reinterpret_cast<uint32_t*>(pair) = pack(low, high);
  }
}

template <typename Output, int Count, typename Problem, typename Tile>
__device__ void store_rows(const vortex::View<Output, 4>& out, const float (&output)[Count],
                           const Problem& problem, const Tile& tile, int first_row, int first) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + 8 * half;
    const bool has_row = tile.has_row(row);
    const auto exists = [&](int column) {
      return has_row && (VALUE_DIM % (2 * Count) == 0 || first + column < VALUE_DIM);
    };
    Output* to =
        &out(problem.output_batch(tile), tile.head_of(row), tile.output_query(row), 0) + first;
    store_row(to, output, half, exists, [](float a, float b) { return pack_output(a, b); });
  }
}

// `output` holds the columns from `first`, a multiple of their number. It may run past the last.
template <int Count, typename Problem, typename Tile>
__device__ void store_from_registers(const float (&output)[Count], const Problem& problem,
                                     const Tile& tile, int first_row, int first = 0) {
  if (problem.is_partial(tile))
    return store_rows<float>(problem.partial, output, problem, tile, first_row, first);
  store_rows<T>(problem.out, output, problem, tile, first_row, first);
}

}  // namespace attention
