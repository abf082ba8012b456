// The boxes in which TMA reads and writes attention's tensors. The axes are (head, token, batch).
#pragma once

#include <vortex/tma.cuh>

#include "../keys/source.cuh"

namespace attention {

template <typename Element>
vortex::RowLayout rows_of(const vortex::View<Element, 4>& view, int box_heads, int box_tokens) {
  return {view.data,
          {view.size[1], view.size[2], view.size[0]},
          {view.stride[1], view.stride[2], view.stride[0]},
          {box_heads, box_tokens, 1}};
}

inline vortex::RowLayout query_rows(const Input& q) {
  return rows_of(q, PACKED_HEADS, kTileQueries);
}

__device__ inline int3 query_box(const Tile& tile) {
  return {head_of_tile(tile), tile.query_start + tile.first_query, tile.batch};
}

// A box that runs past the end of a packed sequence must not read the next one: a zero weight
// would not cancel a NaN there. TMA only fills with zeros past the end of an axis, so the token
// axis is made one box long, and the batch axis slides it until it ends where the sequence does.
inline vortex::RowLayout sequence_rows(const Input& view, int rows) {
  if (!VARLEN) return rows_of(view, 1, rows);
  const int64_t tokens = view.size[2], stride = tokens == 1 ? 8 : view.stride[2];
  return {view.data - rows * stride,
          {view.size[1], rows, tokens + 1},
          {view.stride[1], stride, stride},
          {1, rows, 1}};
}

// From token `first` of a sequence that has `length` from `start`.
template <int Rows>
__device__ int3 sequence_box(int batch, int head, int first, int start, int length) {
  if (!VARLEN) return {head, first, batch};
  const int present = min(Rows, length - first);
  return {head, Rows - present, start + first + present};
}

inline vortex::RowLayout key_rows(const Input& view) { return sequence_rows(view, TILE_KEYS); }

__device__ inline int3 key_box(const Tile& tile, int head, int block) {
  return sequence_box<TILE_KEYS>(tile.batch, head, block * TILE_KEYS, tile.key_start, tile.key_len);
}

}  // namespace attention
