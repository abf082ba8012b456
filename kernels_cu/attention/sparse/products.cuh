// The products of sparse/backward.cu, on tiles in shared memory: by a warpgroup's wgmma, or by each
// warp's mma.sync. A result may be read after finish().
#pragma once

#include <vortex/fragments.cuh>
#include <vortex/mma.cuh>

#include "../common/problem.cuh"
#include "../hopper/products.cuh"

namespace attention {

constexpr int kGroupWarps = TILE_ROWS / 16;

__device__ inline int first_warp_row() { return threadIdx.x / 32 % kGroupWarps * 16; }

#if WARPGROUPS

constexpr int kTeamThreads = 128;  // So many share the result of add_over_rows.

__device__ inline void publish() { vortex::publish_shared_writes(); }
__device__ inline void begin() { vortex::wgmma_begin(); }

template <typename... Sums>
__device__ void finish(Sums&... sums) {
  vortex::wgmma_commit();
  vortex::wgmma_wait<0>();
  (vortex::pin(sums), ...);
}

// product = left * right^T, over the columns of `left`.
template <int Count, typename Left, typename Right>
__device__ void multiply(float (&product)[Count], const Left& left, const Right& right) {
  start_product<0, Left::kColumns>(product, vortex::SharedOperand(left),
                                   vortex::SharedOperand(right));
}

// sums += left * right, from the start of right's panel at `column`.
template <int Count, typename Left, typename Right>
__device__ void add(float (&sums)[Count], const Left& left, const Right& right, int column) {
  const vortex::SharedOperand first(left);
  const vortex::SharedOperand second(right, 0, column);
#pragma unroll
  for (int at = 0; at < Left::kColumns; at += 16) {
    vortex::wgmma<T, true>(sums, first.descriptor(0, at), second.descriptor(at, 0), true);
  }
}

// The same for left^T * right. Without `keep`, it replaces the sums.
template <int Count, typename Left, typename Right>
__device__ void add_over_rows(float (&sums)[Count], const Left& left, const Right& right,
                              int column, bool keep) {
  const vortex::SharedOperand first(left);
  const vortex::SharedOperand second(right, 0, column);
#pragma unroll
  for (int row = 0; row < Left::kRows; row += 16) {
    vortex::wgmma_over_rows<T>(sums, first.descriptor(row, 0), second.descriptor(row, 0),
                               keep || row > 0);
  }
}

#else

static_assert(TILE_KEYS == 16);
constexpr int kTeamThreads = 32;

using vortex::fragments_of;
using vortex::Side;

__device__ inline void publish() {}
__device__ inline void begin() {}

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
                             int row, int column) {
  const auto second = fragments_of<Side::kBTransposed>(right, row + column / 64 * Right::kRows);
#pragma unroll
  for (int at = 0; at < 2 * Count; at += 16) {
    uint32_t b[4];
    second.read(b, 0, at);
    vortex::mma_pair<T>(sums, at, a, b);
  }
}

template <int Count, typename Left, typename Right>
__device__ void add(float (&sums)[Count], const Left& left, const Right& right, int column) {
  uint32_t a[4];
  fragments_of<Side::kA>(left, first_warp_row()).read(a, 0, 0);
  add_fragment(sums, a, right, 0, column);
}

template <int Count, typename Left, typename Right>
__device__ void add_over_rows(float (&sums)[Count], const Left& left, const Right& right,
                              int column, bool keep) {
#pragma unroll
  for (float& sum : sums) sum = keep ? sum : 0;
#pragma unroll
  for (int row = 0; row < Left::kRows; row += 16) {
    uint32_t a[4];
    fragments_of<Side::kBTransposed>(left).read(a, row, 0);
    add_fragment(sums, {a[0], a[2], a[1], a[3]}, right, row, column);
  }
}

#endif

}  // namespace attention
