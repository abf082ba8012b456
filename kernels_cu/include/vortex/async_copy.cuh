// Copies from global to shared memory with cp.async, which all threads of a block share out.
#pragma once

#include <vortex/tile.cuh>

namespace vortex {

// Sixteen aligned bytes. Those that are not present are not read, and arrive as zeros.
__device__ inline void copy_piece(uint32_t to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

// A cursor for copy_rows, over evenly spaced rows.
struct StridedRows {
  const unsigned char* row;
  int64_t stride_bytes;
  int rows_left;

  __device__ const unsigned char* data() const { return row; }
  __device__ bool present() const { return rows_left > 0; }

  // Kept from the compiler, which would derive each address anew and hold the parts in registers.
  __device__ void advance(int rows) {
    row += rows * stride_bytes;
    rows_left -= rows;
    asm volatile("" : "+l"(row), "+r"(rows_left));
  }
};

// Fills the panels of a SwizzledTile from column First to End, with zeros past `columns` of a row.
template <int Threads, int First, int End, typename Tile, typename Cursor>
__device__ void copy_rows(Tile& tile, Cursor rows, int columns) {
  constexpr int kAcross = Tile::kPanelColumns / 8, kStep = Threads / kAcross;
  static_assert(kStep % 8 == 0, "the swizzle repeats every eight rows");
  static_assert(First % Tile::kPanelColumns == 0);
  const int own_row = threadIdx.x / kAcross, own_column = threadIdx.x % kAcross * 8;
  const uint32_t to = tile.address() + Tile::swizzled_offset(own_row, own_column);
#pragma unroll
  for (int row = 0; row < Tile::kRows; row += kStep) {
    if (row + kStep > Tile::kRows && own_row + row >= Tile::kRows) break;
    rows.advance(row ? kStep : own_row);
    const unsigned char* from = rows.data() + 2 * own_column;
    const bool present = rows.present();
#pragma unroll
    for (int column = 0; First + column < End; column += Tile::kPanelColumns) {
      const bool inside = column + Tile::kPanelColumns <= columns || own_column + column < columns;
      copy_piece(to + Tile::offset(row, First + column), from + 2 * column, present && inside);
    }
  }
}

template <int Threads, int Count>
__device__ void copy_bytes(uint32_t to, const unsigned char* from) {
  const int own = 16 * threadIdx.x;
#pragma unroll
  for (int at = 0; at < Count; at += 16 * Threads) {
    if (at + 16 * Threads <= Count || at + own < Count) copy_piece(to + own + at, from + own + at);
  }
}

// Closes a group of this thread's copies. It may be empty.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when all of this thread's copies are done.
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Returns when all threads are here, and at most Pending groups of each are unfinished.
template <int Pending = 0>
__device__ void sync_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
  __syncthreads();
}

}  // namespace vortex
