// A portable thread block, and how its threads together copy rows of Q, K and V to shared memory.
#pragma once

#include <vortex/async_copy.cuh>

#include "../keys/source.cuh"

namespace attention {

using vortex::warp_uniform;

constexpr int kThreads = 32 * TILE_ROWS / WARP_ROWS;

extern __shared__ __align__(1024) unsigned char shared_memory[];

__device__ inline int first_warp_row() { return threadIdx.x / 32 * WARP_ROWS; }
__device__ inline int first_thread_row() { return first_warp_row() + vortex::lane_index() / 4; }

// A block of one head of scattered keys, from some column.
template <typename KeyBlock>
struct ScatteredRows {
  KeyBlock found;
  const Input& cache;
  int head, column;
};

// Fills the columns of `to` from First to End, with zeros past `columns` of each row.
template <int First, int End, typename To, typename Rows>
__device__ void load_columns(To& to, const Rows& rows, int columns) {
  vortex::copy_rows<kThreads, First, End>(to, rows, columns);
}

template <int First, int End, typename To, typename KeyBlock>
__device__ void load_columns(To& to, const ScatteredRows<KeyBlock>& rows, int columns) {
  rows.found.template copy<kThreads, First, End>(to, rows.cache, rows.head, rows.column, columns,
                                                 threadIdx.x);
}

// Fills all of `to`.
template <typename To, typename Rows>
__device__ void load_rows(To& to, const Rows& rows, int columns = To::kColumns) {
  load_columns<0, To::kColumns>(to, rows, columns);
}

// Makes keys or values that have arrived readable. The whole thread block calls this.
template <typename Block>
__device__ void widen_if_fp8(Block& block) {
  if constexpr (FP8_CACHE) {
    widen<kThreads, false>(block, threadIdx.x);
    __syncthreads();
  }
}

// A cursor over the rows of a tile in Q, from some column.
struct QueryRows {
  const Input& q;
  const Tile& tile;
  int column = 0;
  int row = 0;

  __device__ const unsigned char* data() const {
    const int token = (VARLEN ? tile.query_start : 0) + tile.query_of(row);
    const int head = TRANSPOSED ? tile.kv_head : tile.head_of(row);
    return reinterpret_cast<const unsigned char*>(&q(tile.batch, head, token, 0) + column);
  }
  __device__ bool present() const { return tile.has_row(row); }
  __device__ void advance(int rows) { row += rows; }
};

// One head of K or V, in a tile's sequence.
class KeyRows {
 public:
  __device__ KeyRows(const Input& from, const Tile& tile, int head)
      : data_(&from(warp_uniform(tile.batch), warp_uniform(head),
                    VARLEN ? warp_uniform(tile.key_start) : 0, 0)),
        stride_(from.stride[2]),
        keys_(KEY_LEN ? KEY_LEN : warp_uniform(tile.key_len)) {}
  __device__ KeyRows(const Problem&, const Input& from, const Tile& tile)
      : KeyRows(from, tile, head_of_blocks(tile)) {}

  __device__ vortex::StridedRows of(int block, int column = 0) const {
    const int first = block * TILE_KEYS;
    const Operand* data = data_ + first * stride_ + column;
    return {reinterpret_cast<const unsigned char*>(data), 2 * stride_, keys_ - first};
  }

 private:
  const Operand* data_;
  int64_t stride_;
  int keys_;
};

// One head of scattered K or V, in a tile's sequence.
template <typename Problem>
class ScatteredKeyRows {
 public:
  __device__ ScatteredKeyRows(const Problem& problem, const Input& cache, const Tile& tile)
      : problem_(problem), cache_(cache), tile_(tile), head_(warp_uniform(tile.kv_head)) {}

  __device__ auto of(int block, int column = 0) const {
    using KeyBlock = decltype(problem_.block_of(tile_, 0));
    return ScatteredRows<KeyBlock>{problem_.block_of(tile_, block), cache_, head_, column};
  }

 private:
  const Problem& problem_;
  const Input& cache_;
  const Tile& tile_;
  int head_;
};

using SourceRows = std::conditional_t<Problem::kScattered, ScatteredKeyRows<Problem>, KeyRows>;

}  // namespace attention
