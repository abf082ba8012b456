// The products of sparse/backward.cu, on tiles in shared memory: by a warpgroup's wgmma, or by each
// warp's mma.sync. A result may be read after finish().
#pragma once

#include <vortex/fragments.cuh>
#include <vortex/mma.cuh>

#include "../common/problem.cuh"
#include "../hopper/products.cuh"

namespace attention {

using vortex::fragments_of;
using vortex::Side;

constexpr int kGroupWarps = TILE_ROWS / 16;

__device__ inline int first_warp_row() { return threadIdx.x / 32 % kGroupWarps * 16; }

// A warp's 16 keys of P or dS, transposed to be a left operand.
struct Transposed {
  template <typename Tile>
  __device__ Transposed(const Tile& tile, int first_key) {
#pragma unroll
    for (int step = 0; step < kGroupWarps; ++step) {
      uint32_t four[4];
      fragments_of<Side::kBTransposed>(tile).read(four, 16 * step, first_key);
#pragma unroll
      for (int i = 0; i < 4; ++i) fragments[step][i] = four[i % 2 * 2 + i / 2];
    }
  }

  uint32_t fragments[kGroupWarps][4];
};

// Writes 16 columns of a warp's rows.
template <typename Tile>
__device__ void store_fragment(Tile& to, const uint32_t (&fragment)[4], int column) {
  if constexpr (WARPGROUPS) {
    to.store_fragment(fragment, first_warp_row(), column);
  } else {
    const int row = first_warp_row() + vortex::lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      to.template at<uint32_t>(row + i % 2 * 8, column + first_column() + i / 2 * 8) = fragment[i];
    }
  }
}

#if WARPGROUPS

__device__ inline void publish() { vortex::publish_shared_writes(); }
__device__ inline void begin() { vortex::wgmma_begin(); }
__device__ inline void commit() { vortex::wgmma_commit(); }

template <typename... Sums>
__device__ void finish(Sums&... sums) {
  vortex::wgmma_wait<0>();
  (vortex::pin(sums), ...);
}

// product = left * right^T, over the columns of `left`. It needs no begin() or commit().
template <int Count, typename Left, typename Right>
__device__ void multiply(float (&product)[Count], const Left& left, const Right& right) {
  start_product<0, Left::kColumns>(product, vortex::SharedOperand(left),
                                   vortex::SharedOperand(right));
}

// sums += left * right, from a `column` of right's that is a multiple of 32.
template <int Count, typename Left, typename Right>
__device__ void add(float (&sums)[Count], const Left& left, const Right& right, unsigned column) {
  const vortex::SharedOperand first(left);
  const vortex::SharedOperand second(right, 0, column);
#pragma unroll
  for (int at = 0; at < Left::kColumns; at += 16) {
    vortex::wgmma<T, true>(sums, first.descriptor(0, at), second.descriptor(at, column % 64), true);
  }
}

// Without `keep`, this one replaces the sums.
template <int Count, typename Right>
__device__ void add(float (&sums)[Count], const Transposed& left, const Right& right,
                    unsigned column, bool keep) {
  const vortex::SharedOperand second(right, 0, column);
#pragma unroll
  for (int step = 0; step < kGroupWarps; ++step) {
    vortex::wgmma<T, true>(sums, left.fragments[step], second.descriptor(16 * step, column % 64),
                           keep || step > 0);
  }
}

#else

static_assert(TILE_KEYS == 16);

__device__ inline void publish() {}
__device__ inline void begin() {}
__device__ inline void commit() {}

template <typename... Sums>
__device__ void finish(Sums&...) {}

template <typename Left, typename Right>
__device__ void multiply(float (&product)[8], const Left& left, const Right& right) {
  const auto first = fragments_of<Side::kA>(left, first_warp_row());
  const auto second = fragments_of<Side::kB>(right);
  float chains[2][8] = {};
#pragma unroll
  for (int column = 0; column < Left::kColumns; column += 16) {
    uint32_t a[4], b[4];
    first.read(a, 0, column);
    second.read(b, 0, column);
    vortex::mma_pair<T>(chains[column / 16 % 2], 0, a, b);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) product[i] = chains[0][i] + chains[1][i];
}

template <int Count, typename Right>
__device__ void add_fragment(float (&sums)[Count], const uint32_t (&a)[4], const Right& right,
                             int row, unsigned column) {
  const auto second = fragments_of<Side::kBTransposed>(right, row + column / 64 * Right::kRows);
#pragma unroll
  for (int at = 0; at < 2 * Count; at += 16) {
    uint32_t b[4];
    second.read(b, 0, column % 64 + at);
    vortex::mma_pair<T>(sums, at, a, b);
  }
}

template <int Count, typename Left, typename Right>
__device__ void add(float (&sums)[Count], const Left& left, const Right& right, unsigned column) {
  uint32_t a[4];
  fragments_of<Side::kA>(left, first_warp_row()).read(a, 0, 0);
  add_fragment(sums, a, right, 0, column);
}

template <int Count, typename Right>
__device__ void add(float (&sums)[Count], const Transposed& left, const Right& right,
                    unsigned column, bool keep) {
#pragma unroll
  for (float& sum : sums) sum = keep ? sum : 0;
#pragma unroll
  for (int step = 0; step < kGroupWarps; ++step) {
    add_fragment(sums, left.fragments[step], right, 16 * step, column);
  }
}

#endif

}  // namespace attention
