// Adds a block's share of the caches' gradient, dS^T Q + P^T dO, to fp32 sums in global memory.
//
// L2 takes additions fastest in whole lines. So with WARPGROUPS, the lanes of two keys trade halves
// of each 32 columns, and each 16 columns of the sums are in the order in which four lanes hold
// them.
#pragma once

#include "../keys/source.cuh"
#include "products.cuh"

namespace attention {

struct RowSums {
  float* sums;
  int firsts[2];  // Each cache's first row in the sums, or -1 if it needs no gradient.
  // If given, each thread block has its own row of sums for each entry, and notes here where that
  // belongs. The caller then adds them in a fixed order.
  vortex::OptionalView<int32_t, 2> owners;

  // Returns where the gradient of a list's key is summed, or null.
  __device__ float* of(const uint32_t* entries, int length, int key) const {
    if (key >= length) return nullptr;
    const uint32_t entry = __ldg(entries + key);
    const int first = firsts[EXTRA_CACHE && entry >= kInExtra];
    if (first < 0) return nullptr;
    int64_t row = first + entry % kInExtra;
    if (owners.data) {
      owners(blockIdx.x, key) = row;
      row = blockIdx.x * owners.size[1] + key;
    }
    return sums + row * HEAD_DIM;
  }
};

// One warp's 16 keys of a block.
class KeyGradients {
 public:
  __device__ KeyGradients(const RowSums& sums, const uint32_t* entries, int length, int first_key) {
    const int own = vortex::lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int key = WARPGROUPS ? own / 2 * 2 + i / 2 * 8 + i % 2 : own + 8 * i;
      rows_[i] = sums.of(entries, length, first_key + key);
      is_summed_[i] = rows_[i];
      rows_[i] += WARPGROUPS ? threadIdx.x % 8 * 4 : first_column();
    }
  }

  // With WARPGROUPS one warpgroup calls this, and otherwise all warps share out the columns.
  template <typename Queries, typename Upstream>
  __device__ void add_all(const Transposed& grad_scores, const Queries& q,
                          const Transposed& weights, const Upstream& grad_out) const {
    float piece[16];  // 32 columns
    const auto start = [&](unsigned column) {
      begin();
      add(piece, grad_scores, q, column, /*keep=*/false);
      if (column < VALUE_DIM) add(piece, weights, grad_out, column, /*keep=*/true);
      commit();
    };
#if WARPGROUPS
    start(0);
#pragma unroll
    for (int column = 0; column < HEAD_DIM; column += 32) {
      finish(piece);
      float lines[kRows][4];
      trade(lines, piece);
#pragma unroll
      for (auto& line : lines) vortex::pin(line);
      if (column + 32 < HEAD_DIM) start(column + 32);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.v4.f32 [%1], {%2, %3, %4, "
            "%5}; }" ::"r"(int(is_summed_[i])),
            "l"(rows_[i] + column), "f"(lines[i][0]), "f"(lines[i][1]), "f"(lines[i][2]),
            "f"(lines[i][3]));
      }
    }
#else
#pragma unroll 1
    for (unsigned column = threadIdx.x / 32 * 32; column < HEAD_DIM; column += blockDim.x) {
      start(column);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (is_summed_[half_of(i)]) atomicAdd(rows_[half_of(i)] + column + column_of(i), piece[i]);
      }
    }
#endif
  }

 private:
  static constexpr int kRows = WARPGROUPS ? 4 : 2;

  // Gives each of eight lanes four of the 32 columns, in each of the four keys that they hold.
  __device__ static void trade(float (&lines)[4][4], const float (&piece)[16]) {
    const bool is_odd = threadIdx.x & 4;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float low = piece[i], high = piece[i + 8];
      const float received = __shfl_xor_sync(vortex::kWholeWarp, is_odd ? low : high, 4);
      lines[2 * half_of(i)][i / 4 * 2 + i % 2] = is_odd ? received : low;
      lines[2 * half_of(i) + 1][i / 4 * 2 + i % 2] = is_odd ? high : received;
    }
  }

  float* rows_[kRows];
  bool is_summed_[kRows];
};

}  // namespace attention
