// The kernel behind both precisions on any GPU from sm_80, for head dims up to 256.
//
// Roles. A thread block takes one tile. All its threads load, with cp.async, and each warp computes
// WARP_ROWS rows with mma.sync, as slabs of 16 that share the fragments of K and V.
//
// Layout. Q and one block each of K and V lie in shared memory as swizzled panels, zero past the
// end of the sequence. S, P and O stay in registers.
//
// Barriers. Two for each block: V arrives under Q K^T, and the next K under the softmax and P V.
// An FP8 cache takes two more, as all threads widen each when it has arrived.
#pragma once

#include <vortex/fragments.cuh>
#include <vortex/mma.cuh>

#include "../common/dropout.cuh"
#include "../common/epilogue.cuh"
#include "../common/score_step.cuh"
#include "../keys/source.cuh"
#include "../schedule/scheduler.cuh"
#include "loads.cuh"

namespace attention {

using vortex::fragments_of;
using vortex::Side;

constexpr int kSlabs = WARP_ROWS / 16;

using QueryTile = vortex::SwizzledTile<TILE_ROWS, HEAD_DIM>;
using ValueTile = vortex::SwizzledTile<TILE_KEYS, VALUE_DIM>;

template <typename KeyTile, typename Values>
struct Shared {
  QueryTile queries;
  KeyTile keys;
  Values values;
  Tile tile;
};

template <typename Score>
__device__ void fill(Score (&scores)[kSlabs][TILE_KEYS / 2], Score value) {
#pragma unroll
  for (int i = 0; i < kSlabs * TILE_KEYS / 2; ++i) scores[i % kSlabs][i / kSlabs] = value;
}

// Adds Q K^T for a warp's rows, over the first Columns of 16 bits.
template <typename Element, int Columns, typename Score, typename Memory>
__device__ void multiply_keys(Score (&scores)[kSlabs][TILE_KEYS / 2], const Memory& shared) {
  const auto queries = fragments_of<Side::kA>(shared.queries, first_warp_row());
  const auto keys = fragments_of<Side::kB>(shared.keys);
#pragma unroll
  for (int column = 0; column < Columns; column += 16) {
    uint32_t a[kSlabs][4], b[4];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) queries.read(a[slab], 16 * slab, column);
#pragma unroll
    for (int key = 0; key < TILE_KEYS; key += 16) {
      keys.read(b, key, column);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        vortex::mma_pair<Element>(scores[slab], key, a[slab], b);
      }
    }
  }
}

// A warp's softmax and output, with P and V in 16 bits.
class WarpRows {
 public:
  using Scores = float[kSlabs][TILE_KEYS / 2];

  __device__ explicit WarpRows(const Problem& problem)
      : problem_(problem), softmax_{Softmax(problem), Softmax(problem)} {}

  __device__ void attend(Scores& scores, const ValueTile& value_tile, const Tile& tile,
                         const Block& block, const BlockWalk& next) {
    const auto place = [&](int slab) -> ScorePlace {
      return {problem_, tile, first_thread_row() + 16 * slab, block, next};
    };
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      score_step(scores[slab], place(slab));
      softmax_[slab].admit(scores[slab], output_[slab]);
      if (!OVERLAP) softmax_[slab].exponentiate(scores[slab], 0, TILE_KEYS / 2);
    }
    const auto values = fragments_of<Side::kBTransposed>(value_tile);
#pragma unroll
    for (int key = 0; key < TILE_KEYS; key += 16) {
      uint32_t weights[kSlabs][4];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (OVERLAP) softmax_[slab].exponentiate(scores[slab], key / 2, key / 2 + 8);
        drop_out(scores[slab], place(slab), key / 2, key / 2 + 8);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = scores[slab] + key / 2 + 2 * i;
          weights[slab][i] = vortex::pack_pair<T>(pair[0], pair[1]);
        }
      }
#pragma unroll
      for (int column = 0; column < VALUE_DIM; column += 16) {
        uint32_t b[4];
        values.read(b, key, column);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          vortex::mma_pair<T>(output_[slab], column, weights[slab], b);
        }
      }
    }
  }

  __device__ void finish(const Tile& tile) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int row = first_thread_row() + 16 * slab;
      normalise(output_[slab], softmax_[slab], problem_, tile, row);
      store_from_registers(output_[slab], problem_, tile, row);
    }
  }

 private:
  static_assert(kSlabs <= 2);

  const Problem& problem_;
  Softmax softmax_[2];
  Accumulator output_[kSlabs] = {};
};

// Returns when the block that was loaded last can be read.
template <typename Operands>
__device__ void receive(Operands& block) {
  vortex::sync_copies();
  widen_if_fp8(block);
}

// `Warp` has the loads and the arithmetic. Its begin() follows the arrival of Q.
template <typename Warp, typename Parameters>
__device__ void run_tile(const Parameters& parameters) {
  auto& shared = *reinterpret_cast<typename Warp::Memory*>(shared_memory);
  const Problem& problem = parameters.problem;
  if (threadIdx.x == 0) Scheduler().next(problem, shared.tile);
  __syncthreads();
  const Tile& tile = shared.tile;
  if (warp_uniform(tile.batch) < 0) return;

  const BlockRanges own = blocks_of(problem, tile, first_warp_row(), WARP_ROWS);
  const Range touched = uniform(tile.has_row(first_warp_row()) ? own.touched : Range{0, 0});
  GroupWalk blocks = {{problem, tile}, warp_uniform(tile.end_block), uniform(own.inner)};
  Warp warp(parameters, shared);
  if (!blocks.done()) {
    load_rows(shared.queries, QueryRows{parameters.q, tile});
    warp.load_keys(blocks.walk.block());
    vortex::commit_copies();
    receive(shared.keys);
    warp.begin();
  }
  while (!blocks.done()) {
    const Block block = blocks.take(problem, tile);
    const bool needed = block.index < touched.end && (!LEFT_BOUND || block.index >= touched.begin);
    warp.load_values(block);
    vortex::commit_copies();
    typename Warp::Scores scores;
    if (needed) warp.score(scores, block);
    receive(shared.values);
    if (!blocks.done()) warp.load_keys(blocks.walk.block());
    vortex::commit_copies();
    if (needed) warp.attend(scores, block, blocks.walk);
    receive(shared.keys);
  }
  warp.finish();
}

template <auto Kernel, typename Warp, typename Parameters>
cudaError_t launch_tiles(const Parameters& parameters, cudaStream_t stream) {
  constexpr int kBytes = sizeof(typename Warp::Memory);
  static_assert(kBytes <= vortex::kMostSharedBytes, "these tiles do not fit in shared memory");
  return vortex::launch<Kernel>({dim3(parameters.problem.units()), kThreads, kBytes}, stream,
                                parameters);
}

}  // namespace attention
