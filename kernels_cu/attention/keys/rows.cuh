// Brings rows of a latent cache to shared memory, each from its own address.
//
// Eight lanes share a row. With Bytes of 0 it holds 16-bit elements, and comes by cp.async. An FP8
// row passes through registers, where it is scaled in fp32 and rounded once. Addresses are worked
// out before the buffer is free, because integer multiplications are slow while wgmma runs.
#pragma once

#include <vortex/async_copy.cuh>
#include <vortex/numeric.cuh>

#include "../common/problem.cuh"
#include "e4m3.cuh"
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

  __device__ void store(unsigned char* to, int panel) const {
    *reinterpret_cast<uint4*>(to) =
        is_narrow(panel) ? uint4{narrow(first_.x, false), narrow(first_.x, true),
                                 narrow(first_.y, false), narrow(first_.y, true)}
                         : uint4{wide(first_.x), wide(first_.y), wide(second_.x), wide(second_.y)};
  }

 private:
  using Format = RowFormat<Bytes>;

  __device__ static bool is_narrow(int panel) { return panel < Format::kNarrow; }

  __device__ uint32_t narrow(uint32_t four, bool high) const {
    const float2 pair = vortex::unpack_pair<__half>(widen_pair<__half>(four, high));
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

template <>
class RowPiece<0> {
 public:
  __device__ void load(const StoredRow& row, int panel, int column) {
    from_ = row.columns + 2 * (panel + column);
  }
  __device__ void store(unsigned char* to, int) const {
    vortex::copy_piece(vortex::shared_address(to), from_);
  }

 private:
  const unsigned char* from_;
};

// The panels of a tile that a copy fills: from Split to End, and then any from First to Split. It
// calls before(part) ahead of its first store to one of those two parts, and after(part) behind
// its last.
template <int First, int End, int Split = First>
struct Panels {
  static_assert(First % 64 == 0 && Split % 64 == 0 && End % 64 == 0);
  static constexpr int kFirst = First, kParts = 1 + (Split > First);
  static constexpr int kMost = (End - Split > Split - First ? End - Split : Split - First) / 64;

  __device__ static constexpr int column(int part, int i) {
    return (part ? First : Split) + 64 * i;
  }
  __device__ static constexpr bool has(int part, int i) {
    return column(part, i) < (part ? Split : End);
  }
  __device__ void before(int) const {}
  __device__ void after(int) const {}
};

// Fills the `panels` of `to`, from `column` of each `row_at(first, own)`. Whole warps call that,
// for row first + own. `thread` is one of Threads. With Pass 1 and then 2, two copies share the
// tile, and each leaves alone the rows that have no address.
template <int Bytes, int Threads, int Pass = 0, typename To, typename Parts, typename RowAt>
__device__ void copy_stored_rows(To& to, const Parts& panels, int column, int thread,
                                 const RowAt& row_at) {
  constexpr int kStep = Threads / 8, kRows = ceil_div(To::kRows, kStep);
  constexpr int kRounds = Parts::kParts * kRows;
  // The loads of so many later rounds are under way during a store, as far as registers allow.
  constexpr int kAhead = Bytes == 0 || Pass || Parts::kMost > 5 ? 0 : Parts::kMost > 1 ? 2 : 3;
  const int own_row = thread / 8, own_column = thread % 8 * 8;
  if (kStep > To::kRows && own_row >= To::kRows) return;
  unsigned char* const place = to.bytes + To::swizzled_offset(own_row, own_column);
  column -= Parts::kFirst;
  RowPiece<Bytes> pieces[kRounds][Parts::kMost] = {};
  bool skipped[kRounds];
  // Working out an address is slow, so where registers allow, that is done before any wait.
  constexpr bool kFindsFirst = Bytes == 0 && Parts::kParts == 2;
  StoredRow rows[kRows];
#pragma unroll
  for (int i = 0; kFindsFirst && i < kRows; ++i) {
    rows[i] = row_at(i * kStep, own_row);
    asm volatile("" : "+l"(rows[i].columns));
  }
  const auto for_each_piece = [&](int round, const auto& visit) {
#pragma unroll
    for (int i = 0; i < Parts::kMost; ++i) {
      if (Parts::has(round / kRows, i) && !skipped[round]) {
        visit(pieces[round][i], Parts::column(round / kRows, i));
      }
    }
  };
#pragma unroll
  for (int round = -kAhead; round < kRounds; ++round) {
    if (const int later = round + kAhead; later < kRounds) {
      const StoredRow row =
          kFindsFirst ? rows[later % kRows] : row_at(later % kRows * kStep, own_row);
      skipped[later] = Pass && !row.columns;
      for_each_piece(later, [&](auto& piece, int at) { piece.load(row, column + at, own_column); });
      if (Bytes) __syncwarp();  // Or ptxas starts the loads late, to save registers.
    }
    if (round < 0) continue;
    if (Pass != 2 && round % kRows == 0) panels.before(round / kRows);
    for_each_piece(round, [&](auto& piece, int at) {
      piece.store(place + To::offset(round % kRows * kStep, at), column + at);
    });
    if (Pass != 1 && round % kRows == kRows - 1) panels.after(round / kRows);
  }
}

}  // namespace attention
