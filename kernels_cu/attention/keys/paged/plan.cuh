// Divides a paged call's work from the true lengths: how far each sequence's keys are split.
//
// Each warp of one thread block tries another limit on the blocks of a unit, with or without shared
// prefixes, and estimates when the last SM would end. The best writes the Divisions.
//
// With BATCH_INVARIANT there is nothing to choose. Keys are split at fixed places, and a call takes
// as many rounds as it needs for the partial results to fit.
#pragma once

#include "../counting.cuh"
#include "prefixes.cuh"

namespace attention {

constexpr int kPlanThreads = 1024;
constexpr int kFewestSplitBlocks = ceil_div(256, TILE_KEYS);
// What a unit costs beside its blocks, in keys: to start, and for each row of a partial result.
constexpr float kStartKeys = 128, kPartialRowKeys = 3;

// Writes `count` divisions and their totals. All lanes of a warp call `division_at` together.
template <typename DivisionAt>
__device__ void write_divisions(const PagedProblem& problem, int count, DivisionAt division_at) {
  Totals totals = {count};
  for (int first = 0, rows = 0; first < count; first += 32) {
    const int i = first + vortex::lane_index();
    Division own = division_at(min(i, count - 1));
    const int queries = i < count ? own.query_len : 0, partial = own.is_partial ? queries : 0;
    const int units = problem.heads / PACKED_HEADS * ceil_div(queries, kTileQueries) * own.splits;
    own.first_unit = running_sum(units, totals.units);
    own.first_partial = running_sum(partial * own.splits, rows);
    own.first_merged = running_sum(i < problem.batch ? partial : 0, totals.merged);
    totals.most_splits = max(totals.most_splits, __reduce_max_sync(vortex::kWholeWarp, own.splits));
    if (i < count) problem.divisions[i] = own;
  }
  if (vortex::lane_index() == 0) *problem.totals = totals;
}

// The work of one division and one tile's worth of heads, in units of at most `limit` blocks.
struct Work {
  Division division;
  int tiles;
  int first_blocks, last_blocks;  // The blocks of its first tile, and of its last.

  __device__ Work(const PagedProblem& problem, const Division& unsplit, int limit)
      : division(unsplit), tiles(ceil_div(unsplit.query_len, kTileQueries)) {
    BaseTile tile = problem.band_tile(division);
    const auto blocks_from = [&](int query) {
      tile.first_query = query;
      const Range blocks = blocks_of(problem, tile, 0, kTileQueries * PACKED_HEADS).touched;
      return tiles > 0 ? max(0, blocks.end - max(blocks.begin, division.first_block)) : 0;
    };
    first_blocks = blocks_from(0);
    last_blocks = blocks_from((tiles - 1) * kTileQueries);
    division.splits = max(1, ceil_div(most_blocks(), limit));
    division.is_partial |= division.splits > 1;
  }

  __device__ int most_blocks() const { return max(first_blocks, last_blocks); }
  __device__ float keys() const { return 0.5f * TILE_KEYS * tiles * (first_blocks + last_blocks); }
};

// One warp's way to divide the work.
class Attempt {
 public:
  // The first warp splits nothing. The others go down from twice a worker's share, to a sixteenth.
  __device__ Attempt(const PagedProblem& problem, int warp, bool shares)
      : problem_(problem), shares_(shares) {
    float keys = 0;
    for (int i = vortex::lane_index(); i < count(); i += 32) keys += work(i).keys();
    const float share =
        vortex::sum_over_warp(keys) * (problem.heads / PACKED_HEADS) / problem.workers;
    const float blocks = warp ? share / TILE_KEYS * exp2f((7 - warp) / 6.f) : vortex::kInfinity;
    limit_ = max(kFewestSplitBlocks, __float2int_ru(fminf(blocks, 0x1p29f)));
  }

  // Returns the time in keys, which is infinite if the partial results would not fit.
  __device__ float time() const {
    float units = 0, added_tiles = 0, partial_rows = 0, total = 0, longest = 0;
    for (int i = vortex::lane_index(); i < count(); i += 32) {
      const Work own = work(i);
      const int splits = own.division.splits,
                queries = own.division.is_partial * own.division.query_len;
      const float tiles = float(own.tiles) * splits;
      const float extra = kStartKeys + kPartialRowKeys * PACKED_HEADS * min(queries, kTileQueries);
      units += tiles;
      added_tiles += tiles - (i < problem_.batch ? own.tiles : 0);
      partial_rows += float(queries) * splits;
      total += own.keys() + tiles * extra;
      longest = fmaxf(longest, ceil_div(own.most_blocks(), splits) * TILE_KEYS + extra);
    }
    if (vortex::sum_over_warp(added_tiles) > problem_.most_added_tiles() ||
        vortex::sum_over_warp(partial_rows) > problem_.partial_rows()) {
      return vortex::kInfinity;
    }
    units = fmaxf(1, vortex::sum_over_warp(units));
    longest = vortex::over_warp(longest, [](float a, float b) { return fmaxf(a, b); });
    const float mean = vortex::sum_over_warp(total) / units;
    const float waves = ceilf(units * (problem_.heads / PACKED_HEADS) / problem_.workers);
    return fmaxf(longest, waves * mean + (longest - mean) / 2);
  }

  __device__ void write() const {
    write_divisions(problem_, count(), [&](int i) { return work(i).division; });
  }

 private:
  __device__ int count() const { return problem_.batch << shares_; }
  __device__ Work work(int i) const {
    return {problem_, shares_ ? with_prefixes(problem_, i) : problem_.whole(i), limit_};
  }

  const PagedProblem& problem_;
  const bool shares_;
  int limit_ = 1 << 29;
};

// All kPlanThreads of a thread block call this.
__device__ inline void divide_for_speed(const PagedProblem& problem) {
  __shared__ float times[32];
  const int warp = threadIdx.x / 32;
  const Attempt attempt(problem, warp, find_prefixes(problem) && warp % 2);
  const float time = attempt.time();
  if (vortex::lane_index() == 0) times[warp] = time;
  __syncthreads();
  const float other = times[vortex::lane_index()];
  const bool beaten = other < time || (other == time && vortex::lane_index() < warp);
  if (!__any_sync(vortex::kWholeWarp, beaten)) attempt.write();
}

// Takes the queries that earlier rounds have left, as far as there is room. One warp calls this.
__device__ inline void divide_at_fixed_places(const PagedProblem& problem, int round) {
  const int room = problem.partial_rows();
  write_divisions(problem, problem.batch, [&, taken = 0](int sequence) mutable {
    Division own = problem.whole(sequence);
    const Division& last = problem.divisions[sequence];
    const int done = round ? last.query_start + last.query_len - own.query_start : 0;
    own.query_start += done;
    own.query_len -= done;
    own.diagonal += done;
    const Range parts = problem.parts_of(problem.band_tile(own), 0, own.query_len);
    own.first_block = parts.begin * kPartBlocks;
    own.splits = max(1, parts.end - parts.begin);
    own.is_partial = own.splits > 1;
    const int wanted = own.is_partial * min(own.query_len, room / own.splits + 1) * own.splits;
    const int left = max(0, room - running_sum(wanted, taken));
    taken = min(taken, room);
    if (own.is_partial) own.query_len = min(own.query_len, left / own.splits);
    return own;
  });
}

// Returns enough rounds for any lengths. One that cannot finish fills all but a query's rows.
inline int rounds_for(const PagedProblem& problem) {
  if (!BATCH_INVARIANT || problem.most_parts() == 1) return 1;
  return ceil_div(problem.query_len, problem.partial_rows() / problem.most_parts());
}

}  // namespace attention
