// The boxes in which TMA reads and writes attention's tensors. The axes are (head, token, batch).
#pragma once

#include <vortex/tma.cuh>

#include "../common/problem.cuh"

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
  return {tile.head, tile.query_start + tile.first_query, tile.batch};
}

// A block that runs past the end of a packed sequence must not read the next one: a zero weight
// would not cancel a NaN there. TMA only fills with zeros past the end of an axis, so the token
// axis is made one block long, and the batch axis slides it until it ends where the keys do.
inline vortex::RowLayout key_rows(const Input& view) {
  if (!VARLEN) return rows_of(view, 1, TILE_KEYS);
  const int64_t tokens = view.size[2], stride = tokens == 1 ? 8 : view.stride[2];
  return {view.data - TILE_KEYS * stride,
          {view.size[1], TILE_KEYS, tokens + 1},
          {view.stride[1], stride, stride},
          {1, TILE_KEYS, 1}};
}

__device__ inline int3 key_box(const Tile& tile, int block) {
  const int first = block * TILE_KEYS;
  if (!VARLEN) return {tile.kv_head, first, tile.batch};
  const int present = min(TILE_KEYS, tile.key_len - first);
  return {tile.kv_head, TILE_KEYS - present, tile.key_start + first + present};
}

}  // namespace attention
