// A matrix of 16-bit elements in shared memory, laid out as TMA writes it and wgmma reads it.
#pragma once

#include <vortex/barrier.cuh>
#include <vortex/launch.cuh>

namespace vortex {

// The columns are cut into panels, each stored row by row with its 16-byte chunks swizzled. Panels
// are 64 columns wide, or 32 where that leaves less padding.
template <int Rows, int Columns>
struct alignas(1024) SwizzledTile {
  static constexpr int kPanelColumns = ceil_div(Columns, 32) % 2 == 0 ? 64 : 32;
  static constexpr int kPanels = ceil_div(Columns, kPanelColumns);
  static constexpr int kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanelBytes = Rows * kRowBytes;
  static_assert(Rows % 16 == 0);

  unsigned char bytes[kPanels * kPanelBytes];

  __device__ uint32_t address() const { return shared_address(bytes); }

  // Byte offset of an element before swizzling, which is what TMA and wgmma are given.
  __host__ __device__ static constexpr int offset(int row, int column) {
    return column / kPanelColumns * kPanelBytes + row * kRowBytes + column % kPanelColumns * 2;
  }

  // Where the element really is.
  __device__ uint32_t swizzled_address(int row, int column) const {
    const int pattern = kRowBytes == 128 ? row % 8 : row / 2 % 4;
    return address() + (offset(row, column) ^ (pattern * 16));
  }

  // Reads the 16 x 16 block at (row, column) into a warp, as the A operand of a matrix product.
  __device__ void load_fragment(uint32_t (&fragment)[4], int row, int column) const {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(lane_address(row, column))
                 : "memory");
  }

  __device__ void store_fragment(const uint32_t (&fragment)[4], int row, int column) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(
                     fragment[0]),
                 "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3]),
                 "r"(lane_address(row, column))
                 : "memory");
  }

 private:
  __device__ uint32_t lane_address(int row, int column) const {
    const int within = column % kPanelColumns;
    return swizzled_address(row + lane_index() % 16, within + lane_index() / 16 * 8) +
           offset(0, column - within);
  }
};

}  // namespace vortex
