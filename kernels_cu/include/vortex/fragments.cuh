// Reads the operands of mma.sync from a SwizzledTile with ldmatrix, 16 x 16 elements at a time.
#pragma once

#include <vortex/tile.cuh>

namespace vortex {

// Which operand a tile is. As b, a block holds two fragments, each for 8 columns of the result.
enum class Side {
  kA,
  kB,            // d = a * tile^T
  kBTransposed,  // d = a * tile, for 16-bit elements only
};

template <Side Which, typename Tile>
class FragmentReader {
 public:
  __device__ explicit FragmentReader(const Tile& tile, int first_row = 0) {
    const int lane = lane_index();
    const int row = Which == Side::kB ? lane % 8 + lane / 16 * 8 : lane % 16;
    const int column = Which == Side::kB ? lane & 8 : lane / 16 * 8;
    address_ = tile.address() + first_row * Tile::kRowBytes + Tile::swizzled_offset(row, column);
  }

  // `row` and `column` are multiples of 16.
  __device__ void read(uint32_t (&block)[4], int row, int column) const {
    const int within = column % Tile::kPanelColumns;
    const uint32_t from = (address_ ^ 2 * within) + Tile::offset(row, column - within);
    if constexpr (Which == Side::kBTransposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(block[0]), "=r"(block[1]), "=r"(block[2]), "=r"(block[3])
                   : "r"(from)
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(block[0]), "=r"(block[1]), "=r"(block[2]), "=r"(block[3])
                   : "r"(from)
                   : "memory");
    }
  }

 private:
  uint32_t address_;
};

template <Side Which, typename Tile>
__device__ FragmentReader<Which, Tile> fragments_of(const Tile& tile, int first_row = 0) {
  return FragmentReader<Which, Tile>(tile, first_row);
}

}  // namespace vortex
