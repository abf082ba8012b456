// The boxes in which TMA reads and writes attention's tensors. The axes are (head, token, batch).
#pragma once

#include <vortex/tma.cuh>

#include "../keys/source.cuh"

namespace vortex {

// Leaves a line's priority in L2 unchanged. It stands here, as the names of what users have stored
// depend on the text of the public headers.
constexpr Reuse kAnyReuse{2};

template <>
__device__ inline uint64_t cache_policy<kAnyReuse>() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy));
  return policy;
}

}  // namespace vortex

namespace attention {

// Decoding on an H200 is 10% faster with this than with kNormal. On an H100, kOnce loses 4%.
constexpr vortex::Reuse kKeyReuse = DECODING || (Problem::kScattered && TILE_ROWS == 64)
                                        ? vortex::kAnyReuse
                                        : vortex::Reuse::kNormal;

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
