// What the two kernels for short sequences share: their sizes, and the order of their tiles.
//
// Both lengths are constants, so buffers and products are cut to them, in steps of 16. A tile takes
// a microsecond or two, which leaves no time for a scheduler or for a warp that only loads. Thread
// blocks take the tiles in rotation, neighbouring heads side by side, and every warp computes.
#pragma once

#include "../common/score_step.cuh"
#include "../hopper/boxes.cuh"
#include "../hopper/products.cuh"
#include "../schedule/scheduler.cuh"

namespace attention {

static_assert(QUERY_LEN > 0 && KEY_LEN > 0 && !VARLEN && !SPLIT && PACKED_HEADS == 1);
static_assert(TILE_ROWS % 64 == 0 && TILE_KEYS % 16 == 0 && STAGES >= 2);

constexpr int kGroups = TILE_ROWS / 64, kThreads = 128 * kGroups;
constexpr int kRowTiles = ceil_div(QUERY_LEN, TILE_ROWS);
constexpr int kBlocks = ceil_div(KEY_LEN, TILE_KEYS);
// A product reads 64 rows all the same, on into the next buffer. Warps with no row ignore theirs.
constexpr int kQueryRows = kRowTiles > 1 ? TILE_ROWS : ceil_div(QUERY_LEN, 16) * 16;

using QueryTile = vortex::SwizzledTile<kQueryRows, HEAD_DIM>;

extern __shared__ __align__(1024) unsigned char shared_memory[];

// The unit of work that this thread block takes in one of its turns.
__device__ inline int unit_in(int turn) { return blockIdx.x + turn * gridDim.x; }

__device__ inline bool has_turn(const Problem& problem, int turn) {
  return unit_in(turn) < problem.units();
}

__device__ inline Tile tile_in(const Problem& problem, int turn) {
  const unsigned unit = unit_in(turn), outer = unit / problem.heads;
  Tile tile = {};
  problem.locate(outer / kRowTiles, tile);
  tile.first_query = outer % kRowTiles * TILE_ROWS;
  tile.head = unit % problem.heads;
  tile.kv_head = static_cast<unsigned>(tile.head) / problem.heads_per_kv_head;
  set_dropout_key(problem, tile);
  return tile;
}

// No block is skipped, so a mask needs no summary.
__device__ inline Block block_at(int index) {
  return {index, MASK, LEFT_BOUND || RIGHT_BOUND || (index + 1) * TILE_KEYS > KEY_LEN};
}

__device__ inline void prefetch_mask_of(const Problem& problem, int turn, int row) {
  if (!MASK || STAGED_BIAS || !has_turn(problem, turn)) return;
  const Tile tile = tile_in(problem, turn);
  for (int block = 0; block < kBlocks; ++block) prefetch_mask(problem, tile, row, block);
}

// With STAGED_BIAS, each thread block stays with one head.
template <auto Kernel, typename Shared, typename Parameters>
cudaError_t launch_in_rotation(const Parameters& parameters, const Problem& problem,
                               cudaStream_t stream) {
  static_assert(sizeof(Shared) <= vortex::kMostSharedBytes,
                "these tiles do not fit in shared memory");
  int workers = problem.multiprocessors * RESIDENT_BLOCKS;
  if (STAGED_BIAS) workers = max(1, workers / problem.heads) * problem.heads;
  const dim3 grid(min(workers, problem.units()));
  return vortex::launch<Kernel>({grid, kThreads, sizeof(Shared), /*overlap_previous=*/true}, stream,
                                parameters);
}

}  // namespace attention
