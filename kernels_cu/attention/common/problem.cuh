// One attention call, and the tiles that it is cut into.
//
// A tile is TILE_ROWS rows against a range of key blocks. Row r is query r / PACKED_HEADS of head
// r % PACKED_HEADS. Packed sequences arrive as a batch of one.
//
// These two structs have what all sources of keys share. keys/source.cuh gives kernels the Problem
// and the Tile that derive from them.
#pragma once

#include <type_traits>

#include <vortex/launch.cuh>
#include <vortex/random.cuh>
#include <vortex/view.cuh>

#include "constants.cuh"
#include "elements.cuh"
#include "variant.cuh"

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

struct Range {
  int begin;
  int end;
};

struct BaseTile {
  int batch;     // negative: there are no more tiles
  int sequence;  // the batch, or which packed sequence
  int head;
  int kv_head;
  int split;
  int first_query;  // counted within its sequence
  int query_start;  // where a packed sequence's tokens begin
  int key_start;
  int query_len;
  int key_len;
  int diagonal;  // the key that query 0 is aligned with
  int first_block;
  int end_block;
  uint32_t dropout_key[DROPOUT ? 2 : 0];
  int first_new[NEW_MASK];  // the key of the first new token

  __device__ int queries() const { return QUERY_LEN ? QUERY_LEN : query_len; }
  __device__ int keys() const { return KEY_LEN ? KEY_LEN : key_len; }
  __device__ int query_of(int row) const { return first_query + row / PACKED_HEADS; }
  __device__ int head_of(int row) const { return head + row % PACKED_HEADS; }
  __device__ bool has_row(int row) const {
    return row < kTileQueries * PACKED_HEADS && query_of(row) < queries();
  }
  __device__ int output_query(int row) const { return (VARLEN ? query_start : 0) + query_of(row); }
};

// The heads of the operands that a tile holds, and of those that it walks through.
__device__ inline int head_of_tile(const BaseTile& tile) {
  return TRANSPOSED ? tile.kv_head : tile.head;
}
__device__ inline int head_of_blocks(const BaseTile& tile) {
  return TRANSPOSED ? tile.head : tile.kv_head;
}

// The tiles that a unit of work lies among, with its place there. schedule/scheduler.cuh orders
// them.
struct Grid {
  unsigned index, rows, heads;
};

struct BaseProblem {
  vortex::View<T, 4> out;
  vortex::OptionalView<float, 3> lse;  // With split keys, it is that of the partial results.
  vortex::OptionalView<const SINK_T, 1> sinks;
  // A broadcast axis has a stride of 0. With NEW_MASK, its keys count from the first new token.
  vortex::OptionalView<const MASK_T, 4> mask;
  // [batch, heads / PACKED_HEADS, row tiles, key blocks]; see steps/mask_summary.cu.
  vortex::OptionalView<const uint8_t, 4> mask_summary;
  vortex::OptionalView<const int32_t, 3> tile_order;  // [batch, row tiles], and then a RowSpan
  const int32_t* query_starts;
  const int32_t* key_starts;

  int batch;  // Packed, it is the number of sequences.
  int heads;
  int heads_per_kv_head;
  int query_len;  // Packed, it counts the queries of all sequences.
  int key_len;
  int left;  // The band's bounds are inclusive distances from the diagonal.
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
  // each LSE is followed by its remainder.
  vortex::OptionalView<float, 4> partial;

  const int64_t* seed;  // Dropout's draws come from it.
  uint32_t dropout_threshold;
  float dropout_scale;  // The weights that are kept are multiplied by it.

  vortex::OptionalView<const float, 2> alibi_slopes;  // [batch, heads]

  Variant variant;

  // A source of keys may have its own version of each of these.
  using Tile = BaseTile;
  static constexpr bool kScattered = false;   // Keys come by `block_of`, and not in order.
  static constexpr int kRunKeys = TILE_KEYS;  // A block is made of runs of so many neighbours.

  __device__ bool is_split() const { return SPLIT && splits > 1; }
  __device__ bool is_partial(const Tile&) const { return is_split(); }
  __device__ bool has_sink(const Tile& tile, int /*row*/) const { return tile.split == 0; }
  __device__ const float& scale_of(const Tile&) const { return scale; }
  __device__ float value_scale_of(const Tile&) const { return 1; }
  __device__ const vortex::View<float, 3>& lse_of(const Tile&) const { return lse; }
  __device__ int output_batch(const Tile& tile) const {
    return SPLIT ? tile.split * (VARLEN ? 1 : batch) + tile.batch : tile.batch;
  }

  // Narrows a tile's blocks to those of its split. Returns whether it has a result to write.
  __device__ bool keep_split(Range& blocks, Tile& tile) const {
    if constexpr (SPLIT) blocks = share_of(blocks, tile.split, splits);
    return true;
  }

  __device__ static Range share_of(const Range& blocks, int split, int splits) {
    const int share = ceil_div<unsigned>(max(0, blocks.end - blocks.begin), splits);
    const int begin = blocks.begin + split * share;
    return {begin, min(blocks.end, begin + share)};
  }

  // Takes a tile's split from the index of its unit, and returns the rest.
  __device__ static unsigned take_split(unsigned index, int splits, BaseTile& tile) {
    tile.split = SPLIT ? index % splits : 0;
    return SPLIT ? index / splits : index;
  }

  // Fills in where a tile's sequence lies, from the ranges of its tokens.
  __device__ void place(BaseTile& tile, int sequence, Range queries, Range keys) const {
    tile.sequence = sequence;
    tile.batch = VARLEN ? 0 : sequence;
    tile.query_start = queries.begin;
    tile.query_len = queries.end - queries.begin;
    tile.key_start = keys.begin;
    tile.key_len = keys.end - keys.begin;
    tile.diagonal = top_left ? 0 : tile.keys() - tile.queries();
  }
};

// Fills in what dropout's draws have in common in a tile's sequence and head.
__device__ inline void set_dropout_key(const BaseProblem& problem, BaseTile& tile) {
  if constexpr (DROPOUT) {
    const uint64_t seed = *problem.seed;
    const uint2 key =
        vortex::philox({uint32_t(seed >> 32) ^ tile.sequence, uint32_t(tile.head)}, seed);
    tile.dropout_key[0] = key.x;
    tile.dropout_key[1] = key.y;
  }
}

// A thread holds two rows of each matrix, as the tensor cores leave them: its first, and the one 8
// below. These give the place of its register i.
__device__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
__device__ inline int first_column() { return threadIdx.x % 4 * 2; }

}  // namespace attention
