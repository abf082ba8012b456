// Finds groups of neighbouring sequences whose leading pages are the same.
//
// A group's queries lie together in q, so they fill tiles that read those pages once. Each sequence
// then has only the rest of its keys, and the merge joins the two.
#pragma once

#include "problem.cuh"

namespace attention {

// Each query of a group must see the whole prefix, and score it alike wherever it stands.
constexpr bool kMayShare =
    PAGE_SIZE > 0 && kTileQueries > 1 && !LEFT_BOUND && !ALIBI && !BATCH_INVARIANT;
constexpr int kFewestSharedBlocks = ceil_div(256, TILE_KEYS);

// Returns how many keys a sequence could share with the one before it. Lengths are still unchecked.
__device__ inline int keys_to_compare(const PagedProblem& problem, int sequence) {
  if (sequence == 0 || problem.top_left) return 0;
  int keys = problem.key_len;
  for (int s = sequence - 1; s <= sequence; ++s) {
    const Division own = problem.whole(s);
    keys = min(keys, own.query_len > 0 && own.query_len <= kTileQueries / 2 ? own.first_new : 0);
  }
  return keys < kFewestSharedBlocks * TILE_KEYS ? 0 : keys;
}

// Returns the leading blocks that a sequence has in common with the one before. A warp calls this.
__device__ inline int common_blocks(const PagedProblem& problem, int sequence) {
  constexpr int kLoads = vortex::kTarget < 1000 ? 8 : 6;  // More would spill.
  const unsigned keys = keys_to_compare(problem, sequence);
  int same = ceil_div(keys, kPageSize);
  for (int first = 0; first < same; first += 32 * kLoads) {
    const int32_t *own = &problem.table(sequence, 0), *other = &problem.table(sequence - 1, 0);
    const int last = same - 1;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int page = min(first + 32 * i + vortex::lane_index(), last);
      if (__ldg(own + page) != __ldg(other + page)) same = min(same, page);
    }
    same = __reduce_min_sync(vortex::kWholeWarp, same);
  }
  return min(keys, same * kPageSize) / TILE_KEYS;
}

// Groups the 32 sequences from `first`. Where prefixes nest, a much longer one parts its sequences
// from those that share only the shorter. A warp calls this.
__device__ inline void form_groups(const PagedProblem& problem, int first) {
  const auto link = [&](int s) {
    return s >= 0 && s < problem.batch ? problem.shares[s].with_previous : 0;
  };
  const int lane = vortex::lane_index(), s = first + lane, own = link(s);
  const bool joins =
      lane > 0 && own >= kFewestSharedBlocks && 2 * own >= max(link(s - 1), link(s + 1));
  const int leader = 31 - __clz(__ballot_sync(vortex::kWholeWarp, !joins) & ((2u << lane) - 1));
  const unsigned members = __match_any_sync(vortex::kWholeWarp, leader);
  const int blocks = __reduce_min_sync(members, joins ? own : INT32_MAX);
  if (s >= problem.batch) return;
  Share& share = problem.shares[s];
  share.first = first + leader;
  share.end = first + 32 - __clz(members);
  share.blocks = __popc(members) > 1 ? blocks : 0;
}

// Returns whether any sequence may share a prefix, and then writes the Shares. A thread block
// calls this.
__device__ inline bool find_prefixes(const PagedProblem& problem) {
  if (!kMayShare || problem.key_len == 0) return false;
  bool any = false;
  for (int s = 1 + threadIdx.x; s < problem.batch; s += blockDim.x) {
    any |= (problem.table(s, 0) == problem.table(s - 1, 0)) & (keys_to_compare(problem, s) > 0);
  }
  if (!__syncthreads_or(any)) return false;
  const int warp = threadIdx.x / 32;
  for (int s = warp; s < problem.batch; s += blockDim.x / 32) {
    const int blocks = common_blocks(problem, s);
    if (vortex::lane_index() == 0) problem.shares[s].with_previous = blocks;
  }
  __syncthreads();
  for (int s = 32 * warp; s < problem.batch; s += blockDim.x) form_groups(problem, s);
  __syncthreads();
  return true;
}

// Returns a division, unsplit, where the groups share their prefixes.
__device__ inline Division with_prefixes(const PagedProblem& problem, int index) {
  const int sequence = index < problem.batch ? index : index - problem.batch;
  const Share share = problem.shares[sequence];
  Division own = problem.whole(sequence);
  if (index < problem.batch) {
    own.first_block = share.blocks;
    own.is_partial = share.blocks > 0;
    own.prefix = own.is_partial ? problem.batch + share.first : 0;
  } else {
    own.is_partial = share.blocks > 0 && share.first == sequence;
    own.query_len = own.is_partial ? problem.query_start(share.end) - own.query_start : 0;
    own.key_len = own.diagonal = own.first_new = share.blocks * TILE_KEYS;
  }
  return own;
}

}  // namespace attention
