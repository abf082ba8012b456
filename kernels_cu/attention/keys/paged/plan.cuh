// Divides a paged call's work from the true lengths: how far each sequence's keys are split.
//
// Each warp of one thread block tries another limit on the blocks of a unit, and estimates when the
// last SM would end. The best writes the Divisions. The result depends on the lengths alone.
#pragma once

#include "../counting.cuh"
#include "problem.cuh"

namespace attention {

constexpr int kPlanThreads = 1024;
constexpr int kFewestSplitBlocks = ceil_div(256, TILE_KEYS);
// What a unit costs beside its blocks, in keys: to start, and for each row of a partial result.
constexpr float kStartKeys = 128, kPartialRowKeys = 3;

// The work of one sequence and one tile's worth of heads.
struct Work {
  int queries, tiles;
  int first_blocks, last_blocks;  // The blocks of its first tile, and of its last.

  __device__ Work(const PagedProblem& problem, int sequence) {
    PagedTile tile;
    problem.locate(sequence, tile);
    queries = tile.query_len;
    tiles = ceil_div(queries, kTileQueries);
    const auto blocks_from = [&](int query) {
      tile.first_query = query;
      const Range blocks = blocks_of(problem, tile, 0, kTileQueries * PACKED_HEADS).touched;
      return tiles > 0 ? max(0, blocks.end - blocks.begin) : 0;
    };
    first_blocks = blocks_from(0);
    last_blocks = blocks_from((tiles - 1) * kTileQueries);
  }

  __device__ int most_blocks() const { return max(first_blocks, last_blocks); }
  __device__ float keys() const { return 0.5f * TILE_KEYS * tiles * (first_blocks + last_blocks); }
  __device__ int splits(int limit) const { return max(1, ceil_div(most_blocks(), limit)); }
};

// Returns a warp's limit on the blocks of a unit. The first warp splits nothing. The others go down
// from twice a worker's share, to a sixteenth.
__device__ inline int limit_to_try(const PagedProblem& problem, int warp) {
  float keys = 0;
  for (int s = vortex::lane_index(); s < problem.batch; s += 32) keys += Work(problem, s).keys();
  const float share =
      vortex::sum_over_warp(keys) * (problem.heads / PACKED_HEADS) / problem.workers;
  const float blocks = warp ? share / TILE_KEYS * exp2f((7 - warp) / 6.f) : vortex::kInfinity;
  return max(kFewestSplitBlocks, __float2int_ru(fminf(blocks, 0x1p29f)));
}

// Returns the time in keys, which is infinite if the partial results would not fit.
__device__ inline float estimate_time(const PagedProblem& problem, int limit) {
  float units = 0, split_tiles = 0, total = 0, longest = 0;
  for (int s = vortex::lane_index(); s < problem.batch; s += 32) {
    const Work work(problem, s);
    const int splits = work.splits(limit), rows = min(work.queries, kTileQueries) * PACKED_HEADS;
    const float own = float(work.tiles) * splits;
    const float extra = kStartKeys + (splits > 1 ? kPartialRowKeys * rows : 0);
    units += own;
    split_tiles += splits > 1 ? own : 0;
    total += work.keys() + own * extra;
    longest = fmaxf(longest, ceil_div(work.most_blocks(), splits) * TILE_KEYS + extra);
  }
  if (vortex::sum_over_warp(split_tiles) > problem.most_split_tiles()) return vortex::kInfinity;
  units = fmaxf(1, vortex::sum_over_warp(units));
  longest = vortex::over_warp(longest, [](float a, float b) { return fmaxf(a, b); });
  const float mean = vortex::sum_over_warp(total) / units;
  const float waves = ceilf(units * (problem.heads / PACKED_HEADS) / problem.workers);
  return fmaxf(longest, waves * mean + (longest - mean) / 2);
}

__device__ inline void write_divisions(const PagedProblem& problem, int limit) {
  Division totals = {};
  for (int first = 0; first <= problem.batch; first += 32) {
    const int s = first + vortex::lane_index();
    const Work work(problem, min(s, problem.batch - 1));
    const int splits = work.splits(limit), merged = splits > 1 ? work.queries : 0;
    totals.splits = max(totals.splits, __reduce_max_sync(vortex::kWholeWarp, splits));
    const Division own = {
        s < problem.batch ? splits : totals.splits,
        running_sum(problem.heads / PACKED_HEADS * work.tiles * splits, totals.first_unit),
        running_sum(merged * splits, totals.first_partial),
        running_sum(merged, totals.first_merged)};
    if (s <= problem.batch) problem.divisions[s] = own;
  }
}

// Writes the Divisions. All kPlanThreads of a thread block call this.
__device__ inline void divide_work(const PagedProblem& problem) {
  __shared__ float times[32];
  const int warp = threadIdx.x / 32, limit = limit_to_try(problem, warp);
  const float time = estimate_time(problem, limit);
  if (vortex::lane_index() == 0) times[warp] = time;
  __syncthreads();
  const float other = times[vortex::lane_index()];
  const bool beaten = other < time || (other == time && vortex::lane_index() < warp);
  if (!__any_sync(vortex::kWholeWarp, beaten)) write_divisions(problem, limit);
}

}  // namespace attention
