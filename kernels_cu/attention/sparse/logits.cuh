// The indexer's logits: scale * sum over heads of weight * relu(q . k).
//
// Roles. The thread blocks have equal shares of the chunk's blocks of 64 keys. A warpgroup takes a
// few queries, whose heads are the columns of its product, so the sum over them stays in registers.
// Warpgroups take turns at their products, so that one's sums run under another's product.
//
// Layout. Keys go from global memory straight to registers, 16 bytes at a time. That reorders the
// inner axis, and the queries lie in shared memory in the same order. Working out an address is
// slow beside the products, so with WHOLE_RUNS each lane does that for one of the next 32 blocks.
#pragma once

#include <vortex/fragments.cuh>
#include <vortex/mma.cuh>
#include <vortex/tma.cuh>
#include <vortex/wgmma.cuh>

#include "../keys/e4m3.cuh"
#include "../keys/owner.cuh"
#include "indexer.cuh"

namespace attention {

constexpr int kLogitThreads = 128 * GROUPS, kMostTiles = 512, kBlockKeys = 64;
constexpr int kColumns = GROUP_QUERIES * HEADS;
constexpr bool kFp8Products = WARPGROUPS && FP8_QUERIES && FP8_KEYS;
// The words of a row that one of four lanes holds, as an operand and as it is stored.
constexpr int kWords = kFp8Products ? 8 : 16, kStoredWords = FP8_KEYS ? 8 : 16;

constexpr bool kTakesTurns = WARPGROUPS && GROUPS > 1;
constexpr int kFirstTurn =
    1 + GROUPS;  // Each group has a named barrier for its turn, after one for itself.

using QueryColumns = vortex::SwizzledTile<ceil_div(kColumns, 16) * 16, 8 * kWords>;

struct LogitShared {
  QueryColumns queries[GROUPS];
  int first_block[kMostTiles];
  int blocks_before[kMostTiles + 1];
};

extern __shared__ __align__(1024) unsigned char shared_memory[];

// The addresses of a key and of its scale.
struct Place {
  uint64_t row, scale;
};

// A thread's share of two neighbouring keys.
struct KeyPair {
  uint32_t words[2][kStoredWords];
  float scales[2];
};

class LogitGroup {
 public:
  __device__ LogitGroup(const Selection& selection, LogitShared& shared, int tile)
      : s_(selection),
        group_(vortex::warp_uniform(threadIdx.x / 128)),
        queries_(shared.queries[group_]),
        table_(s_.table.data ? &s_.table(s_.sequence_of(tile), 0) : nullptr) {
    const int first_query = group_ * GROUP_QUERIES, own = threadIdx.x % 4;
    vortex::named_barrier_sync(1 + group_, 128);
#pragma unroll
    for (int query = 0; query < GROUP_QUERIES; ++query) {
      load_query(query, s_.token_of(tile, first_query + query));
    }
    if (WARPGROUPS) vortex::publish_shared_writes();
    vortex::named_barrier_sync(1 + group_, 128);
    const bool has_query = own < GROUP_QUERIES && s_.token_of(tile, first_query + own) >= 0;
    ranks_ = has_query ? s_.ranks_of(tile, first_query + own) + own_key() : nullptr;
  }

  __device__ void rank(int first_block, int end_block) const {
    int run = first_block * kBlockKeys + threadIdx.x % 128 / 32 * 16;
    Place runs = locate(run + vortex::lane_index() * kBlockKeys);
    KeyPair next = load(run, runs, 0);
#pragma unroll 1
    for (int done = 1; done <= end_block - first_block; ++done, run += kBlockKeys) {
      if (WHOLE_RUNS && done % 32 == 0)
        runs = locate(run + (1 + vortex::lane_index()) * kBlockKeys);
      uint32_t keys[kWords / 2][4];
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) {
        const uint32_t* words = next.words[i % 2];
        keys[i / 4][i % 4] =
            kWords == kStoredWords ? words[i / 2] : widen_pair<T>(words[i / 4], i / 2 % 2);
      }
      const float2 scales = {next.scales[0], next.scales[1]};
      float scores[kColumns / 2];
      if (kTakesTurns) vortex::named_barrier_sync(kFirstTurn + group_, 256);
      start_scores(scores, keys);
      if (kTakesTurns)
        vortex::named_barrier_arrive(kFirstTurn + (group_ + 1 < GROUPS ? group_ + 1 : 0), 256);
      next = load(run + kBlockKeys, runs, done);
      __syncwarp();  // Or ptxas starts those loads late, to save registers.
      if constexpr (WARPGROUPS) {
        vortex::wgmma_wait<0>();
        vortex::pin(scores);
        vortex::pin(keys);
      }
      const float2 logits = own_logits(scores);
      if (ranks_) {
        *reinterpret_cast<uint2*>(ranks_ + run) = {rank_of(logits.x * scales.x),
                                                   rank_of(logits.y * scales.y)};
      }
    }
  }

 private:
  __device__ void load_query(int query, int token) {
    const int heads = token < 0 ? 0 : s_.q.size[1];
#pragma unroll
    for (int i = 0; i < HEADS / 4; ++i) {
      const int head = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      weights_[query][i] = head < heads ? float(s_.weights(token, head)) : 0;
    }
    // A lane's 16 stored bytes of a key make kInPiece words, and hold kPieceColumns.
    constexpr int kInPiece = 4 * kWords / kStoredWords, kPieceColumns = FP8_KEYS ? 16 : 8;
    constexpr bool kWidens = FP8_QUERIES && !kFp8Products;
    const int word = threadIdx.x % kWords;
    const int column = word / kInPiece * 4 * kPieceColumns + word % kInPiece * (32 / kWords);
#pragma unroll
    for (int first = 0; first < HEADS; first += 128 / kWords) {
      const int head = first + threadIdx.x % 128 / kWords;
      uint32_t four[4] = {};
#pragma unroll
      for (int lane = 0; lane < 4 && head < heads; ++lane) {
        const auto* from =
            &s_.q(token, head, 0) + (column + lane * kPieceColumns) * (FP8_QUERIES ? 1 : 2);
        four[lane] = kWidens ? widen_pair<T>(__ldg(reinterpret_cast<const uint16_t*>(from)), false)
                             : __ldg(reinterpret_cast<const uint32_t*>(from));
      }
      if (head < HEADS) {
        queries_.at<uint4>(query * HEADS + head, 8 * word) = {four[0], four[1], four[2], four[3]};
      }
    }
  }

  __device__ static int own_key() { return vortex::lane_index() / 4 * 2; }

  // An entry of the table may be anything where no query looks. top_k.cuh checks the others.
  __device__ Place locate(int key) const {
    const unsigned position = min(key, s_.room - 1), index = s_.slots.quotient(position);
    const unsigned page = min(table_ ? table_[index] : index, unsigned(s_.k.size[0] - 1));
    const unsigned slot = position - index * s_.slots.value;
    return {uint64_t(&s_.k(page, slot, 0)), uint64_t(&s_.scales(page, slot, 0))};
  }

  // `run` is the first of the warp's 16 keys. With WHOLE_RUNS, `lane` has found it in `runs`.
  __device__ KeyPair load(int run, const Place& runs, int lane) const {
    const Place first = {__shfl_sync(vortex::kWholeWarp, runs.row, lane),
                         __shfl_sync(vortex::kWholeWarp, runs.scale, lane)};
    KeyPair pair;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint64_t own = unsigned(max(0, min(own_key() + i, s_.room - 1 - run)));
      const Place place = WHOLE_RUNS ? Place{first.row + own * unsigned(s_.k.stride[1]),
                                             first.scale + own * unsigned(s_.scales.stride[1])}
                                     : locate(run + own_key() + i);
      const auto* from = reinterpret_cast<const uint4*>(place.row) + threadIdx.x % 4;
#pragma unroll
      for (int j = 0; j < kStoredWords; j += 4) {
        uint32_t* to = pair.words[i] + j;
#define LOAD_KEYS(hints)                                            \
  asm volatile("ld.global" hints ".v4.u32 {%0, %1, %2, %3}, [%4];"  \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) \
               : "l"(from + j))
        // Warpgroups share their keys through L1. A lone one streams them from memory.
        if (GROUPS > 1) LOAD_KEYS(".L2::128B");
        if (GROUPS == 1) LOAD_KEYS(".L1::no_allocate.L2::256B");
#undef LOAD_KEYS
      }
      pair.scales[i] = s_.scales.data ? __ldca(reinterpret_cast<const float*>(place.scale)) : 1;
    }
    return pair;
  }

  __device__ void start_scores(float (&scores)[kColumns / 2],
                               uint32_t (&keys)[kWords / 2][4]) const {
    if constexpr (WARPGROUPS) {
      const vortex::SharedOperand queries(queries_);
      vortex::pin(keys);
      vortex::wgmma_begin();
#pragma unroll
      for (int step = 0; step < kWords / 2; ++step) {
        const uint64_t columns = queries.descriptor(0, 16 * step);
        if constexpr (kFp8Products) vortex::wgmma_e4m3(scores, keys[step], columns, step > 0);
        if constexpr (!kFp8Products) vortex::wgmma<T, false>(scores, keys[step], columns, step > 0);
      }
      vortex::wgmma_commit();
    } else {
      const auto queries = vortex::fragments_of<vortex::Side::kB>(queries_);
#pragma unroll
      for (float& score : scores) score = 0;
#pragma unroll
      for (int i = 0; i < kWords / 2 * ceil_div(kColumns, 16); ++i) {
        const int step = i / ceil_div(kColumns, 16), column = i % ceil_div(kColumns, 16) * 16;
        uint32_t b[4];
        queries.read(b, column, 16 * step);
        vortex::mma_pair<T>(scores, column, keys[step], b);
      }
    }
  }

  // Returns the logits of the thread's two keys, for the query that has its place among four lanes.
  __device__ float2 own_logits(const float (&scores)[kColumns / 2]) const {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const int query = i % GROUP_QUERIES, at = i / GROUP_QUERIES;
      float& sum = sums[at / 2 % 2][query];
      const float score = vortex::max_or_nan(scores[query * HEADS / 2 + at], 0);
      sum = fmaf(score, weights_[query][at / 4 * 2 + at % 2], sum);
    }
    const auto trade = [](float even, float odd, int distance) {
      const bool upper = threadIdx.x & distance;
      return (upper ? odd : even) +
             __shfl_xor_sync(vortex::kWholeWarp, upper ? even : odd, distance);
    };
    const auto total = [&](const float (&own)[4]) {
      return trade(trade(own[0], own[1], 1), trade(own[2], own[3], 1), 2);
    };
    return {total(sums[0]), total(sums[1])};
  }

  const Selection& s_;
  const int group_;
  QueryColumns& queries_;
  const int32_t* const table_;
  uint32_t* ranks_;
  float weights_[GROUP_QUERIES][HEADS / 4];
};

// Finds the blocks of each of the chunk's tiles. All threads call this.
__device__ inline void count_blocks(const Selection& selection, LogitShared& shared) {
  for (int tile = threadIdx.x; tile < selection.tiles; tile += kLogitThreads) {
    Bounds all = {selection.room, 0};
#pragma unroll
    for (int query = 0; query < kTileQueries; ++query) {
      const Bounds own = selection.ranked(selection.token_of(tile, query));
      all = {min(all.start, own.start), max(all.end, own.end)};
    }
    shared.first_block[tile] = all.start / kBlockKeys;
    shared.blocks_before[tile] = max(0, ceil_div(all.end, kBlockKeys) - all.start / kBlockKeys);
  }
  __syncthreads();
  for (int first = 0, total = 0; threadIdx.x < 32 && first <= selection.tiles; first += 32) {
    const int tile = first + threadIdx.x;
    const int before = running_sum(tile < selection.tiles ? shared.blocks_before[tile] : 0, total);
    if (tile <= selection.tiles) shared.blocks_before[tile] = before;
  }
  __syncthreads();
}

static __global__ void __launch_bounds__(kLogitThreads, RESIDENT_BLOCKS)
    rank_attention_keys(const __grid_constant__ Selection selection) {
  auto& shared = *reinterpret_cast<LogitShared*>(shared_memory);
  vortex::wait_for_previous_kernel();
  vortex::allow_next_kernel();
  count_blocks(selection, shared);
  if (kTakesTurns && threadIdx.x / 128 == GROUPS - 1) vortex::named_barrier_arrive(kFirstTurn, 256);
  const int64_t blocks = shared.blocks_before[selection.tiles];
  const int end = vortex::warp_uniform(blocks * (blockIdx.x + 1) / gridDim.x);
  for (int at = vortex::warp_uniform(blocks * blockIdx.x / gridDim.x); at < end;) {
    const int tile = owner_of(at, selection.tiles, [&](int i) { return shared.blocks_before[i]; });
    const int stop = vortex::warp_uniform(min(end, shared.blocks_before[tile + 1]));
    const int first = shared.first_block[tile] + at - shared.blocks_before[tile];
    LogitGroup(selection, shared, tile).rank(first, first + stop - at);
    at = stop;
  }
}

}  // namespace attention
