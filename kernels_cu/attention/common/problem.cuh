// One attention call, and the tiles that it is cut into.
//
// A tile is TILE_ROWS rows against a range of key blocks. Row r is query r / PACKED_HEADS of head
// r % PACKED_HEADS. Packed sequences arrive as a batch of one.
#pragma once

#include <type_traits>

#include <vortex/launch.cuh>
#include <vortex/random.cuh>
#include <vortex/view.cuh>

#include "../flex/variant.cuh"
#include "constants.cuh"
#include "elements.cuh"
#include "owner.cuh"

namespace attention {

using vortex::ceil_div;
// What the tensor cores multiply. steps/fp32_parts.cu cuts each float into two.
using Operand = std::conditional_t<std::is_same_v<T, float>, __nv_bfloat16, T>;
using Input = vortex::View<const Operand, 4>;

#ifndef VARIANT
#define VARIANT_PARAMETERS
#define VARIANT Variant()
using Variant = NoVariant;
#endif

constexpr int kOwnKeyColumns = HEAD_DIM - ROPE_DIM;
constexpr int kTileQueries = TILE_ROWS / PACKED_HEADS;

// How paged/plan.cuh divides a sequence's work. The last three count all the sequences before it.
struct alignas(16) Division {
  int splits;
  int first_unit;
  int first_partial;  // row of the partial results, of which each query has `splits`
  int first_merged;   // among the queries that have partial results
};

// What a paged call adds to a Problem.
struct Pages {
  vortex::OptionalView<const int32_t, 2> table;  // with contiguous rows
  const int32_t* lengths;
  // For each K/V head, and multiplied by the two numbers.
  vortex::OptionalView<const float, 1> key_scales, value_scales;
  float key_scale, value_scale;
  Division* divisions;  // one for each sequence, and one for the totals and the most splits
  vortex::View<float, 3> partial_lse;
  int count;
  int workers;  // the thread blocks that run at once
};

struct Problem {
  vortex::View<T, 4> out;
  vortex::OptionalView<float, 3> lse;  // of the partial results, if there are any
  vortex::OptionalView<const SINK_T, 1> sinks;
  // A broadcast axis has a stride of 0.
  vortex::OptionalView<const MASK_T, 4> mask;
  // [batch, heads / PACKED_HEADS, row tiles, key blocks]; see steps/mask_summary.cu.
  vortex::OptionalView<const uint8_t, 4> mask_summary;
  vortex::OptionalView<const int32_t, 3> tile_order;  // [batch, row tiles], and then a RowSpan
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
  // [splits * batch, heads, queries, width]. With split keys this is written in place of `out`, and
  // each LSE is followed by its remainder. Paged, it has the rows that Division counts.
  vortex::OptionalView<float, 4> partial;

  const int64_t* seed;  // of dropout
  uint32_t dropout_threshold;
  float dropout_scale;  // of the weights that are kept

  vortex::OptionalView<const float, 2> alibi_slopes;  // [batch, heads]

  Variant variant;
  Pages pages[PAGED];  // Like the other arrays that are sized so, it is empty where it is not used.

  __device__ bool is_split() const { return SPLIT && splits > 1; }
};

// The parameters that every attention entry point begins with. Python gives them by these names.
// q, k and v are [batch, heads, tokens, width] with contiguous, 16-byte-aligned rows. So is k_rope,
// with one head, and k then has only the columns before it. In fp32 they are wider, as
// steps/fp32_parts.cu leaves them. In an FP8 cache, a pair of values counts as one element.
#define ATTENTION_PARAMETERS                                                                    \
  Input q, Input k, Input v, vortex::View<T, 4> out, vortex::OptionalView<float, 3> lse,        \
      vortex::OptionalView<float, 4> partial, vortex::OptionalView<const Operand, 4> k_rope,    \
      vortex::OptionalView<const SINK_T, 1> sinks, vortex::OptionalView<const MASK_T, 4> mask,  \
      vortex::OptionalView<const uint8_t, 4> mask_summary,                                      \
      vortex::OptionalView<const int32_t, 3> tile_order,                                        \
      vortex::OptionalView<const int32_t, 1> query_starts,                                      \
      vortex::OptionalView<const int32_t, 1> key_starts,                                        \
      vortex::OptionalView<uint32_t, 1> tile_counter, int left, int right, bool top_left,       \
      float scale, float softcap, int splits, int heads_per_section, int heads_in_last_section, \
      int multiprocessors, vortex::OptionalView<const int64_t, 1> seed,                         \
      vortex::OptionalView<const float, 2> alibi_slopes,                                        \
      VARIANT_PARAMETERS uint32_t dropout_threshold, float dropout_scale

// In the order of Problem's fields.
#define ATTENTION_PROBLEM                                                                       \
  Problem {                                                                                     \
    out, lse, sinks, mask, mask_summary, tile_order, query_starts.data, key_starts.data,        \
        /*batch=*/int(VARLEN ? query_starts.size[0] - 1 : q.size[0]), /*heads=*/int(q.size[1]), \
        /*heads_per_kv_head=*/int(q.size[1] / k.size[1]), /*query_len=*/int(q.size[2]),         \
        /*key_len=*/int(k.size[2]), left, right, top_left, scale, softcap, splits,              \
        heads_per_section, heads_in_last_section, multiprocessors, tile_counter.data, partial,  \
        seed.data, dropout_threshold, dropout_scale, alibi_slopes, VARIANT                      \
  }

// What a paged call adds to a Tile. Its pointer must not pad the tiles of other calls.
#pragma pack(push, 4)
struct PagedTile {
  const int32_t* table;  // the row of its sequence
  int first_key;         // that any query of the sequence sees
  int splits;
  int first_partial;
  float scale;  // of the scores, with that of K
  float value_scale;
};
#pragma pack(pop)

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
  uint32_t dropout_key[DROPOUT ? 2 : 0];
  PagedTile paged[PAGED];

  __device__ int queries() const { return QUERY_LEN ? QUERY_LEN : query_len; }
  __device__ int keys() const { return KEY_LEN ? KEY_LEN : key_len; }
  __device__ int query_of(int row) const { return first_query + row / PACKED_HEADS; }
  __device__ int head_of(int row) const { return head + row % PACKED_HEADS; }
  __device__ bool has_row(int row) const {
    return row < kTileQueries * PACKED_HEADS && query_of(row) < queries();
  }
};

// Of a packed sequence. Paged ones may have no offsets, and then have equal shares of the queries.
__device__ inline int query_start(const Problem& problem, int sequence) {
  if (PAGED && !problem.query_starts) return problem.query_len / problem.batch * sequence;
  return problem.query_starts[sequence];
}

// Fills in where a sequence lies and how long it is.
__device__ inline void set_sequence(const Problem& problem, int sequence, Tile& tile) {
  tile.sequence = sequence;
  tile.batch = VARLEN ? 0 : sequence;
  tile.query_start = VARLEN ? query_start(problem, sequence) : 0;
  tile.query_len =
      VARLEN ? query_start(problem, sequence + 1) - tile.query_start : problem.query_len;
  if constexpr (PAGED) {
    tile.key_start = 0;
    tile.key_len = problem.pages->lengths[sequence];
  } else {
    tile.key_start = VARLEN ? problem.key_starts[sequence] : 0;
    tile.key_len = VARLEN ? problem.key_starts[sequence + 1] - tile.key_start : problem.key_len;
  }
  tile.diagonal = problem.top_left ? 0 : tile.keys() - tile.queries();
}

// Of the keys of a tile. Only a paged call splits some sequences more than others.
__device__ inline int splits_of(const Problem& problem, const Tile& tile) {
  return PAGED ? tile.paged->splits : SPLIT ? problem.splits : 1;
}

// Fills in what dropout's draws have in common in a tile's sequence and head.
__device__ inline void set_dropout_key(const Problem& problem, Tile& tile) {
  if constexpr (DROPOUT) {
    const uint64_t seed = *problem.seed;
    const uint2 key =
        vortex::philox({uint32_t(seed >> 32) ^ tile.sequence, uint32_t(tile.head)}, seed);
    tile.dropout_key[0] = key.x;
    tile.dropout_key[1] = key.y;
  }
}

// Packed sequences are cut into runs of Tokens. Each owns the slots from its first_slot to the next
// one's: never too few, at most one of them empty, and found with no prefix sum.
template <int Tokens>
__host__ __device__ int first_slot(int sequence, unsigned start) {
  return start / Tokens + sequence;
}

template <int Tokens>
__device__ int owner_of_slot(int slot, const int32_t* starts, int sequences) {
  return owner_of(slot, sequences, [&](int s) { return first_slot<Tokens>(s, starts[s]); });
}

// A thread holds two rows of each matrix, as the tensor cores leave them: its first, and the one 8
// below. These give the place of its register i.
__device__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
__device__ inline int first_column() { return threadIdx.x % 4 * 2; }

}  // namespace attention
