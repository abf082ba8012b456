// One attention call, and the tiles that it is cut into.
//
// A tile is TILE_ROWS rows against a range of key blocks. Row r is query r / PACKED_HEADS of head
// r % PACKED_HEADS. Packed sequences arrive as a batch of one.
#pragma once

#include <cuda_bf16.h>

#include <type_traits>

#include <vortex/launch.cuh>
#include <vortex/view.cuh>

#include "constants.cuh"

namespace attention {

using vortex::ceil_div;
// What the tensor cores multiply. halves.cu cuts each float into two.
using Operand = std::conditional_t<std::is_same_v<T, float>, __nv_bfloat16, T>;
using Input = vortex::View<const Operand, 4>;
using Output = std::conditional_t<SPLIT, float, T>;

constexpr int kOwnKeyColumns = HEAD_DIM - ROPE_DIM;
constexpr int kTileQueries = TILE_ROWS / PACKED_HEADS;

struct Problem {
  // [splits * batch, heads, queries, ...]
  vortex::View<Output, 4> out;
  vortex::OptionalView<float, 3> lse;  // with SPLIT, each is followed by its remainder
  vortex::OptionalView<const SINK_T, 1> sinks;
  // A broadcast axis has a stride of 0.
  vortex::OptionalView<const MASK_T, 4> mask;
  // [batch, heads / PACKED_HEADS, row tiles, key blocks]; see mask_summary.cu.
  vortex::OptionalView<const uint8_t, 4> mask_summary;
  const int32_t* query_starts;
  const int32_t* key_starts;

  int batch;  // or the number of packed sequences
  int heads;
  int heads_per_kv_head;
  int query_len;  // of all packed sequences together
  int key_len;
  int left;  // inclusive distances from the diagonal
  int right;
  bool top_left;
  float scale;
  float softcap;

  int splits;
  int heads_per_section;
  int heads_in_last_section;
  int multiprocessors;
  // Null hands tiles out in rotation. Otherwise zero, and zero again when the kernel ends.
  unsigned* tile_counter;
};

struct Tile {
  int batch;     // negative: there are no more tiles
  int sequence;  // the batch, or which packed sequence
  int head;
  int kv_head;
  int split;
  int first_query;  // within its sequence
  int query_start;  // of a packed sequence
  int key_start;
  int query_len;
  int key_len;
  int diagonal;  // the key that query 0 is aligned with
  int first_block;
  int end_block;

  __device__ int queries() const { return QUERY_LEN ? QUERY_LEN : query_len; }
  __device__ int keys() const { return KEY_LEN ? KEY_LEN : key_len; }
  __device__ int query_of(int row) const { return first_query + row / PACKED_HEADS; }
  __device__ int head_of(int row) const { return head + row % PACKED_HEADS; }
  __device__ bool has_row(int row) const {
    return row < kTileQueries * PACKED_HEADS && query_of(row) < queries();
  }
};

// Fills in where a sequence lies and how long it is.
__device__ inline void set_sequence(const Problem& problem, int sequence, Tile& tile) {
  tile.sequence = sequence;
  tile.batch = VARLEN ? 0 : sequence;
  tile.query_start = VARLEN ? problem.query_starts[sequence] : 0;
  tile.key_start = VARLEN ? problem.key_starts[sequence] : 0;
  tile.query_len =
      VARLEN ? problem.query_starts[sequence + 1] - tile.query_start : problem.query_len;
  tile.key_len = VARLEN ? problem.key_starts[sequence + 1] - tile.key_start : problem.key_len;
  tile.diagonal = problem.top_left ? 0 : tile.keys() - tile.queries();
}

// Packed sequences are cut into runs of Tokens. Each owns the slots from its first_slot to the next
// one's: never too few, at most one of them empty, and found with no prefix sum.
template <int Tokens>
__host__ __device__ int first_slot(int sequence, unsigned start) {
  return start / Tokens + sequence;
}

template <int Tokens>
__device__ int owner_of_slot(int slot, const int32_t* starts, int sequences) {
  int low = 0;
  for (int high = sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (first_slot<Tokens>(middle, starts[middle]) <= slot ? low : high) = middle;
  }
  return low;
}

// A thread holds two rows of each matrix, as the tensor cores leave them: its first, and the one 8
// below. These give the place of its register i.
__device__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
__device__ inline int first_column() { return threadIdx.x % 4 * 2; }

}  // namespace attention
