// Finds a block of K or V in a cache of pages, and copies it to shared memory with cp.async.
//
// A cache is [pages, heads, slots, width]. Key n of a sequence lies in slot n % PAGE_SIZE of the
// page that its row of the table gives at n / PAGE_SIZE. Keys past its length, and those that its
// window has left behind, may hold anything: they arrive as zeros, and their entries are not read.
//
// FP8 arrives as it is stored, in the first half of each row, for keys/fp8.cuh.
#pragma once

#include <vortex/async_copy.cuh>

#include "../fp8.cuh"
#include "../rows.cuh"
#include "problem.cuh"

namespace attention {

// The pages of one block of keys. A whole warp makes it, and each lane holds a few.
class PagedBlock {
 public:
  __device__ PagedBlock(const PagedTile& tile, int block)
      : first_(block * TILE_KEYS), held_{tile.first_key, tile.key_len} {
#pragma unroll
    for (int row = 0; row < TILE_KEYS; row += 32) {
      const unsigned key = nearest_key(row + vortex::lane_index());
      pages_[row / 32] = PAGE_SIZE ? __ldg(tile.table + key / kPageSize) : tile.sequence;
    }
  }

  __device__ bool is_whole() const { return first_ >= begin() && first_ + TILE_KEYS <= held_.end; }

  // For each run of a whole block, one lane calls `visit(row, slot, page)`.
  template <typename Visit>
  __device__ void for_each_run(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < ceil_div(TILE_KEYS, 32); ++i) {
      const int row = 32 * i + vortex::lane_index();
      if (row % kRunKeys == 0 && row < TILE_KEYS) visit(row, (first_ + row) % kPageSize, pages_[i]);
    }
  }

  // Fills the columns of `to` from First, the start of a panel, to End. They come from `column` of
  // the cache, and are zero after `columns`. `thread` is one of Threads, in whole warps.
  template <int Threads, int First, int End, typename To>
  __device__ void copy(To& to, const Input& from, int head, int column, int columns,
                       int thread) const {
    if constexpr (ROW_BYTES == 0) {
      copy_plain<Threads, First, End>(to, from, head, column, columns, thread);
    } else {
      copy_latent<Threads>(to, Panels<First, End>(), from, column, thread);
    }
  }

  // The same for whole panels of a latent cache, with the nearest key in place of zeros.
  template <int Threads, typename To, typename Parts>
  __device__ void copy_latent(To& to, const Parts& panels, const Input& from, int column,
                              int thread) const {
    copy_stored_rows<ROW_BYTES, Threads>(to, panels, column, thread, [&](int first, int own) {
      const int page = __shfl_sync(vortex::kWholeWarp, pages_[first / 32], first + own);
      return row(from, first + own, page);
    });
  }

  // A warpgroup calls this for 64 rows.
  __device__ void prefetch(const Input& from, int warp) const {
    const int page = warp % 2 ? pages_[TILE_KEYS > 32] : pages_[0];
    prefetch_row<ROW_BYTES>(row(from, warp % 2 * 32 + vortex::lane_index(), page), warp / 2);
  }

 private:
  static constexpr int kRunKeys = PagedProblem::kRunKeys;

  __device__ int begin() const { return LEFT_BOUND ? held_.begin : 0; }
  __device__ unsigned nearest_key(int row) const {
    return min(max(first_ + row, begin()), held_.end - 1);
  }
  __device__ StoredRow row(const Input& from, int row, int page) const {
    return stored_row<ROW_BYTES>(from, page, nearest_key(row) % kPageSize);
  }

  template <int Threads, int First, int End, typename To>
  __device__ void copy_plain(To& to, const Input& from, int head, int column, int columns,
                             int thread) const {
    constexpr int kFilled = stored(ceil_div(End - First, 16) * 16);
    constexpr int kAcross = kFilled <= 32 && Threads <= 128 ? 4 : 8, kStep = Threads / kAcross;
    const int own_row = thread / kAcross, own_column = thread % kAcross * 8;
    const Operand* source;
#pragma unroll
    for (int row = 0; row < TILE_KEYS; row += kStep) {
      if (row + kStep > TILE_KEYS && own_row + row >= TILE_KEYS) break;
      const int key = first_ + own_row + row;
      if (kRunKeys % kStep == 0 && row % kRunKeys != 0) {
        source += kStep * from.stride[2];
      } else {
        const int page = __shfl_sync(vortex::kWholeWarp, pages_[row / 32], own_row + row);
        source = &from(page, head, key % kPageSize, 0) + stored(column) + own_column;
      }
      const bool present = key < held_.end && (!LEFT_BOUND || key >= held_.begin);
      const uint32_t place = to.address() + To::swizzled_offset(own_row + row % 8, own_column);
#pragma unroll
      for (int at = 0; at < kFilled; at += 8 * kAcross) {
        if (at + 8 * kAcross > kFilled && at + own_column >= kFilled) break;
        const bool inside =
            at + 8 * kAcross <= stored(columns) || at + own_column < stored(columns);
        vortex::copy_piece(place + To::offset(row - row % 8, First + at), source + at,
                           present && inside);
      }
    }
  }

  int first_;
  Range held_;
  int pages_[ceil_div(TILE_KEYS, 32)];
};

__device__ inline PagedBlock PagedProblem::block_of(const Tile& tile, int block) const {
  return {tile, block};
}

}  // namespace attention
