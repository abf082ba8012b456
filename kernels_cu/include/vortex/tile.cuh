// A matrix of 16-bit elements in shared memory, laid out as TMA writes it and wgmma reads it.
#pragma once

#include <vortex/barrier.cuh>
#include <vortex/launch.cuh>

namespace vortex {

// The columns are cut into panels, each stored row by row with its 16-byte chunks swizzled. Panels
// are 64 columns wide, or 32 where that fits exactly: TMA is slow on rows that are narrow and also
// misaligned. The last panel may be partly used; its rows are as far apart as any others.
template <int Rows, int Columns>
struct alignas(1024) SwizzledTile {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kPanelColumns = Columns <= 32 || Columns % 64 == 32 ? 32 : 64;
  static constexpr int kPanels = ceil_div(Columns, kPanelColumns);
  static constexpr int kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanelBytes = Rows * kRowBytes;
  static_assert(Rows % 16 == 0 && Columns % 8 == 0);

  unsigned char bytes[kPanels * kPanelBytes];

  __device__ uint32_t address() const { return shared_address(bytes); }

  // Byte offset of an element before swizzling, which is what TMA and wgmma are given.
  __host__ __device__ static constexpr int offset(int row, int column) {
    return column / kPanelColumns * kPanelBytes + row * kRowBytes + column % kPanelColumns * 2;
  }

  // Writes the 16 x 16 block at (row, column) from a warp, which holds it as wgmma leaves it.
  __device__ void store_fragment(const uint32_t (&fragment)[4], int row, int column) {
    const int within = column % kPanelColumns;
    const uint32_t to = swizzled_address(row + lane_index() % 16, within + lane_index() / 16 * 8) +
                        offset(0, column - within);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                 "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
                 : "memory");
  }

  // Zeroes the 8 elements from (row, column).
  __device__ void clear_chunk(int row, int column) {
    asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(swizzled_address(row, column))
                 : "memory");
  }

 private:
  __device__ uint32_t swizzled_address(int row, int column) const {
    const int pattern = kRowBytes == 128 ? row % 8 : row / 2 % 4;
    return address() + (offset(row, column) ^ (pattern * 16));
  }
};

}  // namespace vortex
