// The rows that each query has chosen, as a list with no holes.
//
// A small kernel checks the indices and writes the lists, so that attention needs no mask and
// spends nothing on padding. A list is its length and then its entries. An entry is a row of the
// cache, or with kInExtra of the second one.
#pragma once

#include <cassert>

#include "../counting.cuh"
#include "../rows.cuh"

#ifndef VORTEX_JIT
constexpr bool EXTRA_CACHE = false;
constexpr int EXTRA_ROW_BYTES = 0;  // Without a second cache, it is ROW_BYTES.
#endif

namespace attention {

constexpr uint32_t kInExtra = 1u << 31;

struct ChosenRows {
  Input caches[2];
  Divisor slots[2];
  vortex::View<const int32_t, 2> indices[2];  // Their rows are contiguous.
  const int32_t* counts;
  vortex::View<uint32_t, 2> lists;

  __device__ int length(int token) const { return lists(token, 0); }
  __device__ const uint32_t* entries(int token) const { return &lists(token, 1); }
};

#define CHOSEN_PARAMETERS                                                                     \
  vortex::OptionalView<const Operand, 4> extra_cache, vortex::View<const int32_t, 2> indices, \
      vortex::OptionalView<const int32_t, 2> extra_indices,                                   \
      vortex::OptionalView<const int32_t, 1> counts, vortex::View<uint32_t, 2> lists

#define CHOSEN_ROWS                                               \
  (ChosenRows{{k, extra_cache},                                   \
              {Divisor(k.size[2]), Divisor(extra_cache.size[2])}, \
              {indices, extra_indices},                           \
              counts.data,                                        \
              lists})

constexpr int kListWarps = 8, kListRounds = 8;

// A thread block takes one query. It counts the entries of each of 32 bins, and writes them bin by
// bin. A bin is a warp's indices, or if `sorted` a range of rows, whose order then varies by run.
static __global__ void __launch_bounds__(32 * kListWarps)
    list_attention_rows(const __grid_constant__ ChosenRows chosen, bool sorted) {
  __shared__ int in_bins[32];
  vortex::wait_for_previous_kernel();
  vortex::allow_next_kernel();
  const int token = blockIdx.x, warp = threadIdx.x / 32, lane = vortex::lane_index();
  int length = 0;
  for (int cache = 0; cache <= EXTRA_CACHE; ++cache) {
    const int rows = chosen.caches[cache].size[0] * chosen.caches[cache].size[2];
    const int32_t* indices = &chosen.indices[cache](token, 0);
    const int count = cache == 0 && chosen.counts ? chosen.counts[token] : INT32_MAX;
    const int end = chosen.indices[cache].size[1], bin_bits = max(0, 27 - __clz(rows - 1));
    for (int first = 0; first < end; first += 32 * kListWarps * kListRounds) {
      int named[kListRounds], places[kListRounds], in_warp = 0;
#pragma unroll
      for (int i = 0; i < kListRounds; ++i) {
        const int at = first + 32 * (warp * kListRounds + i) + lane;
        named[i] = at < end && at < count ? indices[at] : -1;
      }
      __syncthreads();
      if (warp == 0) in_bins[lane] = 0;
      __syncthreads();
      bool inside = true;
#pragma unroll
      for (int i = 0; i < kListRounds; ++i) {
        inside &= named[i] < rows;
        if (named[i] >= rows) named[i] = -1;
        const unsigned kept = __ballot_sync(vortex::kWholeWarp, named[i] >= 0);
        places[i] = in_warp + __popc(kept & ((1u << lane) - 1));
        in_warp += __popc(kept);
        if (sorted && named[i] >= 0) places[i] = atomicAdd(&in_bins[named[i] >> bin_bits], 1);
      }
      assert(inside && "an index is past the last row of its cache");
      if (!sorted) in_bins[warp] = in_warp;
      __syncthreads();
      const int before = running_sum(in_bins[lane], length);
#pragma unroll
      for (int i = 0; i < kListRounds; ++i) {
        const int bin = sorted ? named[i] >> bin_bits : warp;
        const int place = __shfl_sync(vortex::kWholeWarp, before, bin) + places[i];
        if (named[i] >= 0) chosen.lists(token, 1 + place) = named[i] | cache * kInExtra;
      }
    }
  }
  if (threadIdx.x == 0) chosen.lists(token, 0) = length;
}

inline cudaError_t list_rows(const ChosenRows& chosen, bool sorted, cudaStream_t stream) {
  const vortex::LaunchShape shape = {dim3(chosen.lists.size[0]), 32 * kListWarps, 0,
                                     /*overlap_previous=*/true};
  return vortex::launch<list_attention_rows>(shape, stream, chosen, sorted);
}

// One block of a list. A whole warp makes it, and each lane holds a few entries. Past the list's
// end it repeats the last, which then gets no weight.
class GatheredBlock {
 public:
  __device__ GatheredBlock(const ChosenRows& chosen, int token, int length, int block)
      : chosen_(&chosen) {
#pragma unroll
    for (int row = 0; row < TILE_KEYS; row += 32) {
      const int key = min(block * TILE_KEYS + row + vortex::lane_index(), length - 1);
      entries_[row / 32] = __ldg(chosen.entries(token) + key);
    }
  }

  // These two are as PagedBlock's, but the entries say which cache a row is in.
  template <int Threads, int First, int End, typename To>
  __device__ void copy(To& to, const Input& from, int, int column, int, int thread) const {
    copy_latent<Threads>(to, Panels<First, End>(), from, column, thread);
  }

  template <int Threads, typename To, typename Parts>
  __device__ void copy_latent(To& to, const Parts& panels, const Input&, int column,
                              int thread) const {
    const auto entry = [&](int first, int own) {
      return __shfl_sync(vortex::kWholeWarp, entries_[first / 32], first + own);
    };
    constexpr bool kMixed = ROW_BYTES != EXTRA_ROW_BYTES;
    copy_stored_rows<ROW_BYTES, Threads, kMixed>(
        to, panels, column, thread,
        [&](int first, int own) { return row<ROW_BYTES>(entry(first, own)); });
    if constexpr (kMixed) {
      copy_stored_rows<EXTRA_ROW_BYTES, Threads, 2>(
          to, panels, column, thread,
          [&](int first, int own) { return row<EXTRA_ROW_BYTES>(entry(first, own)); });
    }
  }

  // A warpgroup calls this for 64 rows.
  __device__ void prefetch(const Input&, int warp) const {
    const StoredRow own = row<ROW_BYTES>(warp % 2 ? entries_[TILE_KEYS > 32] : entries_[0]);
    if (own.columns) prefetch_row<ROW_BYTES>(own, warp / 2);
  }

 private:
  // Returns no address for a row of another format.
  template <int Bytes>
  __device__ StoredRow row(uint32_t entry) const {
    const int cache = EXTRA_CACHE && entry >= kInExtra, index = entry % kInExtra;
    if ((cache ? EXTRA_ROW_BYTES : ROW_BYTES) != Bytes) return {};
    const int page = chosen_->slots[cache].quotient(index);
    return stored_row<Bytes>(chosen_->caches[cache], page,
                             index - page * chosen_->slots[cache].value);
  }

  const ChosenRows* chosen_;
  uint32_t entries_[ceil_div(TILE_KEYS, 32)];
};

}  // namespace attention
