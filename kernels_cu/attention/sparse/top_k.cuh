// The exact top-k of each query's ranks, by a radix selection with no list of candidates.
//
// A thread block takes one query. Each pass counts the next digit of the ranks that share all the
// digits found so far. If equal ranks lie across the cut, further passes do the same on their
// positions, so the earlier keys win. A row of one segment stays in registers.
#pragma once

#include <cassert>

#include "indexer.cuh"

namespace attention {

constexpr int kTopThreads = 1024, kHeldRanks = 32, kSegment = kTopThreads * kHeldRanks;
constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;

struct TopShared {
  alignas(8) int bins[kBins];
  int in_warps[kTopThreads / 32];
  int digit, above, equal;  // The bin at the cut, and how many lie above it and in it.
};

class TopKeys {
 public:
  __device__ TopKeys(TopShared& shared, const uint32_t* ranks, Bounds bounds, int wanted)
      : shared_(shared), ranks_(ranks), bounds_(bounds), wanted_(wanted) {
    if (is_one_segment()) load(first_key());
  }

  __device__ void write(int32_t* chosen) {
    const uint32_t cut = find_cut([](uint32_t rank, int) { return rank; });
    int last_tied = INT32_MAX;
    if (wanted_ > 0) {
      last_tied = ~find_cut([&](uint32_t rank, int key) { return rank == cut ? ~key : 0; });
    }
    int written = 0;
    for_each_segment([&](int first) {
      uint32_t kept = 0;
      for_each_held(first, [&](int i, int key) {
        if (held_[i] >= cut + (key > last_tied)) kept |= 1u << i;
      });
      int32_t* to = chosen + running_sum(__popc(kept), written);
      for (; kept; kept &= kept - 1) *to++ = key_of(first, __ffs(kept) - 1);
    });
  }

 private:
  __device__ int first_key() const { return bounds_.start / 4 * 4; }
  __device__ bool is_one_segment() const { return bounds_.end - first_key() <= kSegment; }
  __device__ static int key_of(int first, int i) {
    return first + i / 4 * 4 * kTopThreads + 4 * threadIdx.x + i % 4;
  }

  // Keys outside the bounds get a rank of 0.
  __device__ void load(int first) {
#pragma unroll
    for (int i = 0; i < kHeldRanks; i += 4) {
      uint4 four = {};
      if (key_of(first, i) < bounds_.end)
        four = __ldcg(reinterpret_cast<const uint4*>(ranks_ + key_of(first, i)));
      held_[i] = four.x, held_[i + 1] = four.y, held_[i + 2] = four.z, held_[i + 3] = four.w;
    }
    for_each_held(first, [&](int i, int key) {
      if (key >= bounds_.end || (i < 4 && key < bounds_.start)) held_[i] = 0;
    });
  }

  template <typename Visit>
  __device__ void for_each_segment(const Visit& visit) {
#pragma unroll 1
    for (int first = first_key(); first < bounds_.end; first += kSegment) {
      if (!is_one_segment()) load(first);
      visit(first);
    }
  }

  template <typename Visit>
  __device__ void for_each_held(int first, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kHeldRanks; ++i) {
      if (i % 4 == 0 && first + i * kTopThreads >= bounds_.end) break;
      visit(i, key_of(first, i));
    }
  }

  // Returns the sum of `own` over the threads and the calls before this one.
  __device__ int running_sum(int own, int& total) {
    int in_warp = 0;
    const int before = attention::running_sum(own, in_warp);
    __syncthreads();
    if (vortex::lane_index() == 0) shared_.in_warps[threadIdx.x / 32] = in_warp;
    __syncthreads();
    const int of_warps = attention::running_sum(shared_.in_warps[vortex::lane_index()], total);
    return before + __shfl_sync(vortex::kWholeWarp, of_warps, threadIdx.x / 32);
  }

  // Returns the least `value_of(rank, key)` that is taken. If only some that equal it can be,
  // `wanted_` is left as their number, and otherwise as 0.
  template <typename ValueOf>
  __device__ uint32_t find_cut(const ValueOf& value_of) {
    uint32_t cut = 0;
#pragma unroll 1
    for (int top = 32; top > 0 && wanted_ > 0; top -= kDigitBits) {
      const int shift = max(top - kDigitBits, 0);
      const uint32_t span = ~0u >> (32 - top);
      // A thread owns two bins. The first thread's are the highest.
      auto& own = reinterpret_cast<int2*>(shared_.bins)[kTopThreads - 1 - threadIdx.x];
      own = {};
      __syncthreads();
      for_each_segment([&](int first) {
        for_each_held(first, [&](int i, int key) {
          const uint32_t above_cut = value_of(held_[i], key) - cut;
          if (above_cut <= span) atomicAdd(&shared_.bins[above_cut >> shift], 1);
        });
      });
      __syncthreads();
      int total = 0;
      const int2 counts = own;
      const int above = running_sum(counts.x + counts.y, total);
      if (above < wanted_ && wanted_ <= above + counts.x + counts.y) {
        const bool higher = wanted_ <= above + counts.y;
        shared_.digit = kBins - 2 - 2 * threadIdx.x + higher;
        shared_.above = higher ? above : above + counts.y;
        shared_.equal = higher ? counts.y : counts.x;
      }
      __syncthreads();
      cut += uint32_t(shared_.digit) << shift;
      wanted_ -= shared_.above;
      if (wanted_ == shared_.equal) wanted_ = 0;
    }
    return cut;
  }

  TopShared& shared_;
  const uint32_t* const ranks_;
  const Bounds bounds_;
  int wanted_;
  uint32_t held_[kHeldRanks];
};

// Stops the device on bounds or pages that do not exist. A thread block calls this.
__device__ inline void check_query(const Selection& s, int sequence, Bounds given) {
  assert(given.start >= 0 && given.start <= s.room && given.end >= 0 && given.end <= s.room &&
         "starts and ends must be from 0 to the number of keys");
  if (!s.table.data || given.start >= given.end) return;
  bool inside = true;
  for (int i = s.slots.quotient(given.start) + threadIdx.x; i <= s.slots.quotient(given.end - 1);
       i += kTopThreads) {
    inside &= unsigned(s.table(sequence, i)) < s.k.size[0];
  }
  assert(inside && "page_table must hold page numbers of k, from starts to ends");
}

static __global__ void __launch_bounds__(kTopThreads, 1)
    choose_attention_keys(const __grid_constant__ Selection s) {
  __shared__ TopShared shared;
  const int tile = blockIdx.x / kTileQueries, query = blockIdx.x % kTileQueries;
  const int token = s.token_of(tile, query), top_k = s.chosen.size[1];
  if (token < 0) return;
  const Bounds given = s.given_bounds(token), ranked = s.ranked(token);
  check_query(s, s.sequence_of(tile), given);
  // The kernel before has itself waited for all but its ranks.
  vortex::wait_for_previous_kernel();
  vortex::allow_next_kernel();
  int32_t* chosen = &s.chosen(token, 0);
  if (ranked.start < ranked.end) {
    TopKeys(shared, s.ranks_of(tile, query), ranked, top_k).write(chosen);
  } else {
    for (int i = threadIdx.x; i < top_k; i += kTopThreads) {
      chosen[i] = i < given.end - given.start ? given.start + i : -1;
    }
  }
}

}  // namespace attention
