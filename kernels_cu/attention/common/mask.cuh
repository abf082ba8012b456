// Which keys a query sees: the band that lengths, causality and windows leave, and mask tensors.
#pragma once

#include <vortex/barrier.cuh>
#include <vortex/fragments.cuh>
#include <vortex/numeric.cuh>

#include "block_kind.cuh"
#include "problem.cuh"
#include "run.cuh"

namespace attention {

__device__ inline Range uniform(const Range& range) {
  return {vortex::warp_uniform(range.begin), vortex::warp_uniform(range.end)};
}

// The keys inside the band of `query`. Neither bound ever falls as the query rises.
__device__ inline Range band_of(const BaseProblem& problem, const BaseTile& tile, int query) {
  const int centre = query + tile.diagonal;
  return {LEFT_BOUND ? max(0, centre - problem.left) : 0,
          RIGHT_BOUND ? max(0, min(tile.keys(), centre + problem.right + 1)) : tile.keys()};
}

struct BlockRanges {
  Range touched;  // some row sees some key
  Range inner;    // every row sees every key
};

// The key blocks in the band of `rows` rows of a tile.
__device__ inline BlockRanges blocks_of(const BaseProblem& problem, const BaseTile& tile,
                                        int first_row, int rows) {
  const int last_query = min(tile.query_of(first_row + rows - 1), tile.queries() - 1);
  const Range top = band_of(problem, tile, tile.query_of(first_row));
  const Range bottom = band_of(problem, tile, last_query);
  const auto below = [](unsigned key) { return static_cast<int>(key / TILE_KEYS); };
  const auto above = [&](int key) { return below(key + TILE_KEYS - 1); };
  int seen_by_all = top.end;
  if constexpr (NEW_MASK) seen_by_all = max(0, min(seen_by_all, tile.first_new[0]));
  return {{below(top.begin), above(bottom.end)}, {above(bottom.begin), below(seen_by_all)}};
}

// Steps through a tile's key blocks, past those that the mask tensor hides. A whole warp does so
// together, and every warp that works on the tile meets the same blocks.
class BlockWalk {
 public:
  BlockWalk() = default;  // over no block

  __device__ BlockWalk(const BaseProblem& problem, const BaseTile& tile)
      : block_(vortex::warp_uniform(tile.first_block)), end_(vortex::warp_uniform(tile.end_block)) {
    if constexpr (MASK) {
      read_summary(problem, tile);
      skip_hidden(problem, tile);
    }
  }

  __device__ int block() const { return block_; }
  __device__ int end() const { return end_; }
  __device__ bool done() const { return block_ >= end_; }
  __device__ bool needs_mask() const { return MASK && (needs_mask_ >> (block_ & 31) & 1); }

  __device__ void advance(const BaseProblem& problem, const BaseTile& tile) {
    ++block_;
    if constexpr (MASK) {
      if ((block_ & 31) == 0) read_summary(problem, tile);
      skip_hidden(problem, tile);
    }
  }

 private:
  __device__ void read_summary(const BaseProblem& problem, const BaseTile& tile) {
    const int block = (block_ & ~31) + vortex::lane_index();
    const int kind = block >= end_ ? kHidden
                     : DECODING && !problem.mask_summary.data
                         ? kHasVisible
                         : problem.mask_summary(tile.sequence, tile.head / PACKED_HEADS,
                                                tile.first_query / kTileQueries, block);
    visible_ = __ballot_sync(vortex::kWholeWarp, kind & kHasVisible);
    needs_mask_ = __ballot_sync(vortex::kWholeWarp, kind & kNeedsMask);
  }

  __device__ void skip_hidden(const BaseProblem& problem, const BaseTile& tile) {
    while (!done()) {
      if (const unsigned ahead = visible_ >> (block_ & 31)) {
        block_ += __ffs(ahead) - 1;
        return;
      }
      block_ = (block_ | 31) + 1;
      read_summary(problem, tile);
    }
  }

  int block_ = 0;
  int end_ = 0;
  unsigned visible_ = 0;  // one bit for each of the 32 blocks around block_
  unsigned needs_mask_ = 0;
};

// Whether any block can cross the edge of the band.
constexpr bool kBandHasEdges = LEFT_BOUND || RIGHT_BOUND || !KEY_LEN || KEY_LEN % TILE_KEYS;

// One block of keys, and what it needs before the softmax.
struct Block {
  int index;
  bool needs_mask;
  bool on_edge;     // It crosses the edge of the band.
  int skipped = 0;  // So many of its first keys are other warps'.

  // Returns the key of a thread's first score.
  __device__ int first_key() const { return index * TILE_KEYS + skipped + first_column(); }
};

// The blocks of one tile that some of its rows need. The band may leave them fewer than the tile
// has.
struct GroupWalk {
  BlockWalk walk;
  int end;
  Range inner;

  __device__ bool done() const { return walk.block() >= end; }

  __device__ Block take(const BaseProblem& problem, const BaseTile& tile) {
    const int index = walk.block();
    const bool on_edge =
        kBandHasEdges && (index >= inner.end || (LEFT_BOUND && index < inner.begin));
    const Block block = {index, walk.needs_mask(), on_edge};
    walk.advance(problem, tile);
    return block;
  }
};

// What a hidden key scores. Integer scores are negated, and this is far beyond any of them.
template <typename Score>
constexpr Score kHiddenScore = -vortex::kInfinity;
template <>
constexpr int kHiddenScore<int> = 1 << 29;

template <typename Score, int Count>
__device__ void hide_outside_band(Score (&scores)[Count], const BaseProblem& problem,
                                  const BaseTile& tile, int row, const Block& block) {
  const int first_key = block.first_key();
  Range band[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    band[half] = band_of(problem, tile, tile.query_of(row + 8 * half));
    band[half] = {band[half].begin - first_key, band[half].end - first_key};
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const Range& visible = band[half_of(i)];
    if (column_of(i) >= visible.end || (LEFT_BOUND && column_of(i) < visible.begin)) {
      scores[i] = kHiddenScore<Score>;
    }
  }
}

// Hides those of a sequence's new tokens that its mask does not show. Their blocks are on the edge.
template <typename Score, int Count>
__device__ void hide_new_tokens(Score (&scores)[Count], const BaseProblem& problem,
                                const BaseTile& tile, int row, const Block& block) {
  const int first_new = tile.first_new[0], first = block.first_key() - first_new;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = tile.query_of(row + 8 * half) + tile.diagonal - first_new;
    const unsigned count = tile.has_row(row + 8 * half) ? tile.key_len - first_new : 0;
    const auto* shown =
        reinterpret_cast<const bool*>(&problem.mask(tile.sequence, 0, token, 0)) + first;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (half_of(i) == half && unsigned(first + column_of(i)) < count && !shown[column_of(i)]) {
        scores[i] = kHiddenScore<Score>;
      }
    }
  }
}

template <typename Score, typename Value>
__device__ Score masked(Score score, Value value) {
  if constexpr (std::is_same_v<Value, bool>) {
    return value ? score : kHiddenScore<Score>;
  } else {
    // A hidden key stays hidden even where its score has overflowed.
    const float bias = static_cast<float>(value);
    return bias == -vortex::kInfinity ? bias : score + bias;
  }
}

__device__ inline const MASK_T* mask_row(const BaseProblem& problem, const BaseTile& tile,
                                         int row) {
  const int at = MASK_PER_ROW && tile.has_row(row) ? row : 0;
  return &problem.mask(tile.sequence, tile.head_of(at), tile.query_of(at), 0);
}

// A mask with a row for each query is too large to stay in cache, so a block of it is asked for
// early.
__device__ inline void prefetch_mask(const BaseProblem& problem, const BaseTile& tile, int row,
                                     int block) {
  if constexpr (MASK_PER_ROW && MASK_RUN && TRANSPOSED) {
    const int key = block * TILE_KEYS + threadIdx.x % TILE_KEYS;
    const MASK_T* values = mask_row(problem, tile, row) + key * problem.mask.stride[3];
    if (key < tile.keys()) asm volatile("prefetch.global.L1 [%0];" ::"l"(values));
  } else if constexpr (MASK_PER_ROW && MASK_RUN) {
    const int lane = threadIdx.x % 4;
    const int key = block * TILE_KEYS + lane / 2 * (TILE_KEYS / 2);
    const MASK_T* values = mask_row(problem, tile, row + lane % 2 * 8) + key;
    if (key < tile.keys()) asm volatile("prefetch.global.L1 [%0];" ::"l"(values));
  }
}

// Keys past the end get an arbitrary bias here, so hide_outside_band must follow.
template <typename Score, int Count>
__device__ void apply_mask_tensor(Score (&scores)[Count], const BaseProblem& problem,
                                  const BaseTile& tile, int row, const Block& block) {
  constexpr int kRun = MASK_RUN == 2 ? 2 : 1;
  using Values = Run<MASK_T, kRun>;
  const int first_key = block.first_key();
  const int keys_left = tile.keys() - first_key;
  const int64_t step = !MASK_RUN ? 0 : TRANSPOSED ? problem.mask.stride[3] : 1;
  const MASK_T* rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    rows[half] = mask_row(problem, tile, row + 8 * half) + first_key * step;
  }
#pragma unroll
  for (int i = 0; i < Count; i += kRun) {
    Values run = {};
    if (column_of(i) < keys_left) {
      run = *reinterpret_cast<const Values*>(rows[half_of(i)] + column_of(i) * step);
    }
#pragma unroll
    for (int j = 0; j < kRun; ++j) scores[i + j] = masked(scores[i + j], run.values[j]);
  }
}

// One warp's rows of one block of a 16-bit bias, in shared memory.
using BiasSlab = vortex::SwizzledTile<16, TILE_KEYS>;

template <int Count>
__device__ void apply_staged_bias(float (&scores)[Count], const BiasSlab& bias) {
  const auto fragments = vortex::fragments_of<vortex::Side::kA>(bias);
#pragma unroll
  for (int first = 0; first < Count; first += 8) {
    uint32_t pairs[4];
    fragments.read(pairs, 0, 2 * first);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = vortex::unpack_pair<MASK_T>(pairs[i / 2]);
      scores[first + i] = masked(scores[first + i], i % 2 ? pair.y : pair.x);
    }
  }
}

}  // namespace attention
