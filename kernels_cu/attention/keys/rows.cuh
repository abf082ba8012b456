// Brings rows of a latent cache to shared memory, each from its own address.
//
// Eight lanes share a row. With Bytes of 0 it holds 16-bit elements, and comes by cp.async. An FP8
// row passes through registers, where it is scaled in fp32 and rounded once.
#pragma once

#include <numeric>

#include <vortex/async_copy.cuh>
#include <vortex/numeric.cuh>

#include "../common/problem.cuh"
#include "row_format.cuh"

namespace attention {

using StoredRow = RowParts<const unsigned char>;

// `cache` is [pages, 1, slots, width], and counts two bytes of an FP8 row as one element.
template <int Bytes>
__device__ StoredRow stored_row(const Input& cache, int page, int slot) {
  const auto* start = reinterpret_cast<const unsigned char*>(cache.data + page * cache.stride[0]);
  if (Bytes == 0) return {start + 2 * slot * cache.stride[2], nullptr};
  return RowFormat<Bytes>::parts(start, slot, cache.size[2]);
}

// Asks L2 for an FP8 row, whose loads hold up their thread. Two threads each take a `half`.
template <int Bytes>
__device__ void prefetch_row(const StoredRow& row, int half) {
  if constexpr (Bytes != 0) {
    const auto prefetch = [](const void* at) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
    };
#pragma unroll
    for (int at = 0; at < 384; at += 128) {
      prefetch(row.columns + min(384 * half + at, RowFormat<Bytes>::kScalesApart ? 575 : 655));
    }
    if (RowFormat<Bytes>::kScalesApart) prefetch(row.scales);
  }
}

// Eight neighbouring columns of an FP8 row, between their load and their store.
template <int Bytes>
class RowPiece {
 public:
  __device__ void load(const StoredRow& row, int panel, int column) {
    const int offset = is_narrow(panel) ? panel + column : Format::wide_offset(panel + column);
    const auto* from = reinterpret_cast<const uint2*>(row.columns + offset);
    first_ = from[0];
    if (is_narrow(panel)) {
      second_.x = __float_as_uint(Format::scale(row.scales, panel));
    } else {
      second_ = from[1];
    }
  }

  __device__ uint4 widened(int panel) const {
    if (!is_narrow(panel)) {
      return {wide(first_.x), wide(first_.y), wide(second_.x), wide(second_.y)};
    }
    return {narrow(first_.x, false), narrow(first_.x, true), narrow(first_.y, false),
            narrow(first_.y, true)};
  }

 private:
  using Format = RowFormat<Bytes>;

  __device__ static bool is_narrow(int panel) { return panel < Format::kNarrow; }

  __device__ uint32_t narrow(uint32_t four, bool high) const {
    constexpr bool kNative = vortex::kTarget >= 890;
    const float2 pair =
        vortex::unpack_pair<__half>(vortex::widen_pair<__half, kNative>(four, high));
    const float scale = __uint_as_float(second_.x);
    return vortex::pack_pair<T>(pair.x * scale, pair.y * scale);
  }

  __device__ static uint32_t wide(uint32_t two) {
    if (std::is_same_v<T, __nv_bfloat16>) return two;
    const float2 pair = vortex::unpack_pair<__nv_bfloat16>(two);
    return vortex::pack_pair<T>(pair.x, pair.y);
  }

  uint2 first_, second_;
};

// Fills the panels of `to` from First to End, from `column` of each `row_at(first, own)`. Whole
// warps call that, for row first + own. `thread` is one of Threads. With Skips, a row with no
// address is left as it is.
template <int Bytes, int Threads, int First, int End, bool Skips = false, typename To,
          typename RowAt>
__device__ void copy_stored_rows(To& to, int column, int thread, const RowAt& row_at) {
  static_assert(First % 64 == 0 && End % 64 == 0 && Threads % 64 == 0);
  constexpr int kStep = Threads / 8, kRows = ceil_div(To::kRows, kStep);
  constexpr int kPanels = (End - First) / 64, kMostPanels = Skips ? 4 : 8;
  // The rows whose loads are under way at once, as far as registers allow.
  constexpr int kAtOnce = std::gcd(kRows, kPanels <= kMostPanels / 2 ? 4
                                          : kPanels <= kMostPanels   ? 2
                                                                     : 1);
  const int own_row = thread / 8, own_column = thread % 8 * 8;
  if (kStep > To::kRows && own_row >= To::kRows) return;
  unsigned char* const place = to.bytes + To::swizzled_offset(own_row, own_column);
#pragma unroll
  for (int first = 0; first < kRows; first += kAtOnce) {
    StoredRow rows[kAtOnce];
    const auto for_each_piece = [&](const auto& visit) {
#pragma unroll
      for (int i = 0; i < kAtOnce * kPanels; ++i) {
        const int row = i / kPanels, panel = i % kPanels * 64;
        if (Skips && !rows[row].columns) continue;
        visit(i, rows[row], column + panel,
              place + To::offset((first + row) * kStep, First + panel));
      }
    };
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) rows[i] = row_at((first + i) * kStep, own_row);
    if constexpr (Bytes == 0) {
      for_each_piece([&](int, const StoredRow& row, int panel, unsigned char* at) {
        vortex::copy_piece(vortex::shared_address(at), row.columns + 2 * (panel + own_column));
      });
    } else {
      RowPiece<Bytes> pieces[kAtOnce * kPanels];
      for_each_piece([&](int i, const StoredRow& row, int panel, unsigned char*) {
        pieces[i].load(row, panel, own_column);
      });
      __syncwarp();  // Or ptxas starts some loads late, to save registers.
      for_each_piece([&](int i, const StoredRow&, int panel, unsigned char* at) {
        *reinterpret_cast<uint4*>(at) = pieces[i].widened(panel);
      });
    }
  }
}

}  // namespace attention
