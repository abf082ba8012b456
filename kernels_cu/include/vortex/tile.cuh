// A matrix of 16-bit elements in shared memory, laid out as TMA writes it and wgmma reads it. Pairs
// of 8-bit elements count as one.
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
  static_assert(kPanelBytes % 1024 == 0 && Columns % 8 == 0);

  unsigned char bytes[kPanels * kPanelBytes];

  __device__ uint32_t address() const { return shared_address(bytes); }

  // Byte offset of an element before swizzling, which is what TMA and wgmma are given.
  __host__ __device__ static constexpr int offset(int row, int column) {
    return column / kPanelColumns * kPanelBytes + row * kRowBytes + column % kPanelColumns * 2;
  }

  // Writes the 16 x 16 block at (row, column) from a warp, which holds it as wgmma leaves it.
  __device__ void store_fragment(const uint32_t (&fragment)[4], int row, int column) {
    const int within = column % kPanelColumns;
    const uint32_t to = address() +
                        swizzled_offset(row + lane_index() % 16, within + lane_index() / 16 * 8) +
                        offset(0, column - within);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                 "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
                 : "memory");
  }

  // Where the element really is.
  __device__ static int swizzled_offset(int row, int column) {
    const int pattern = kRowBytes == 128 ? row % 8 : row / 2 % 4;
    return offset(row, column) ^ (pattern * 16);
  }

  template <typename Word>
  __device__ Word& at(int row, int column) {
    return *reinterpret_cast<Word*>(bytes + swizzled_offset(row, column));
  }
};

}  // namespace vortex
