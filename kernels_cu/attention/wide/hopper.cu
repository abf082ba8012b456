// Wide and fp32 attention on Hopper. wide/stages.cuh has the algorithm.
//
// Roles. One warp schedules tiles and loads; see boxes.cuh. Each further warpgroup computes 64
// rows of the tile, with wgmma. They also widen an FP8 cache, together.
//
// Barriers. Tiles pass through one ring of mbarriers, and all loads through another.

#include <vortex/async_copy.cuh>
#include <vortex/wgmma.cuh>

#include "../hopper/roles.cuh"
#include "boxes.cuh"
#include "cutting.cuh"
#if BACKWARD
#include "backward.cuh"
#else
#include "forward.cuh"
#endif

namespace attention {

struct Parameters {
  vortex::PanelMap<QueryPanel> queries;
  BlockPanels<KeyPanel, kKeyWidth> keys;
  BlockPanels<ValueChunk, kValueWidth> values;
  vortex::PanelMap<QueryPanel> second_queries[kSumsKeys];
  BlockPanels<KeyPanel, VALUE_DIM> second_keys[kSumsKeys];
  Job job;
};

struct Shared {
  Stage stages[STAGES];
  vortex::Ring<STAGES> ring;
  TileQueue tiles;
};

constexpr int kQueryPanelBytes = kTileQueries * PACKED_HEADS * QueryPanel::kRowBytes;

__device__ inline void load_stage(Stage& stage, const LoadWalk& at, const Tile& tile,
                                  const Parameters& parameters, vortex::Barrier& full) {
  const int3 box = key_box(tile, head_of_blocks(tile), at.block());
  if (at.at_values()) {
    full.arrive_expecting(sizeof(stage.values));
#pragma unroll
    for (int half = 0; half < kParts; ++half) {
      parameters.values.load(stage.values[half], at.column() + half * VALUE_CHUNK, box, full);
    }
  } else {
    full.arrive_expecting(kQueryPanelBytes + sizeof(KeyPanel));
    const auto& queries = at.at_second() ? *parameters.second_queries : parameters.queries;
    queries.load(stage.panels.queries, at.column(), query_box(tile), full);
    at.at_second() ? parameters.second_keys->load(stage.panels.keys, at.column(), box, full)
                   : parameters.keys.load(stage.panels.keys, at.column(), box, full);
  }
}

// The same from a cache of pages. A whole warp calls it.
template <typename KeyBlock>
__device__ void copy_stage(Stage& stage, const LoadWalk& at, const Tile& tile,
                           const KeyBlock& found, const Parameters& parameters,
                           vortex::Barrier& full) {
  const int column = at.column(), head = tile.kv_head;
  const int bytes = at.at_values()
                        ? parameters.values.copy(stage.values[0], column, found, head, full)
                        : parameters.keys.copy(stage.panels.keys, column, found, head, full);
  __syncwarp();
  if (!vortex::elect_one()) return;
  full.arrive_expecting(at.at_values() ? bytes : bytes + kQueryPanelBytes);
  if (!at.at_values()) parameters.queries.load(stage.panels.queries, column, query_box(tile), full);
}

// A cache needs many boxes, so warps take its stages in turn. With more warps than stages, one
// could run two phases of a barrier ahead.
constexpr int kLoadingWarps = !Problem::kScattered ? 1 : STAGES < 4 ? STAGES : 4;

template <typename Problem>
__device__ void schedule_and_load(const Problem& problem, const Parameters& parameters,
                                  Shared& shared, int warp) {
  vortex::RingPosition<STAGES> at;
  unsigned turn = warp;
  auto order = parameters.job.order();
  for (TileQueue::Position tile_at;;) {
    if (warp == 0) shared.tiles.publish(order, problem, tile_at);
    if (warp > 0) shared.tiles.ring.wait_full(tile_at);
    const Tile& tile = shared.tiles.tiles[tile_at.stage];
    if (tile.batch < 0) break;
    for (LoadWalk loads(problem, tile); !loads.done(); loads.advance(problem, tile), at.advance()) {
      Stage& stage = shared.stages[at.stage];
      vortex::Barrier& full = shared.ring.full[at.stage];
      if constexpr (Problem::kScattered) {
        turn = turn ? turn - 1 : kLoadingWarps - 1;
        if (turn) continue;
        const auto found = problem.block_of(tile, loads.block());  // It is read under the wait.
        shared.ring.wait_empty(at);
        copy_stage(stage, loads, tile, found, parameters, full);
      } else {
        shared.ring.wait_empty(at);
        if (vortex::elect_one()) load_stage(stage, loads, tile, parameters, full);
      }
    }
    __syncwarp();
    warp == 0 ? tile_at.advance() : shared.tiles.ring.release(tile_at);
  }
  if (Problem::kScattered) vortex::wait_for_copies();
}

class WarpgroupEngine {
 public:
  __device__ WarpgroupEngine(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  // A panel is released while the products of the next one run.
  template <int Panels>
  __device__ void score(Scores& scores) {
    if constexpr (CUTS_QUERIES) return cut_and_score(scores);
    start_panel(scores, /*add=*/false);
#pragma unroll(Panels <= 4 ? Panels : 1)
    for (int panel = 1; panel < Panels; ++panel) {
      start_panel(scores, /*add=*/true);
      vortex::wgmma_wait<1>();
      shared_.ring.release(oldest_);
    }
    vortex::wgmma_wait<0>();
    vortex::pin(scores);
    shared_.ring.release(oldest_);
  }

  __device__ float query_factor(int half) const { return cutter_.factor(half); }

  __device__ void weigh_values(Chunk& product, WeightParts& weights) {
    Stage& stage = take();
    receive(stage.values[0]);
    for (auto& part : weights) vortex::pin(part);
    vortex::wgmma_begin();
    bool add = false;
    for_each_term([&](int of_weights, int of_values) {
      const vortex::SharedOperand values(stage.values[of_values]);
#pragma unroll
      for (int step = 0; step < TILE_KEYS / 16; ++step, add = true) {
        vortex::wgmma<Operand, true>(product, weights[of_weights][step],
                                     values.descriptor(16 * step, 0), add);
      }
    });
    vortex::wgmma_commit();
    vortex::wgmma_wait<0>();
    vortex::pin(product);
    shared_.ring.release(oldest_);
  }

 private:
  __device__ Stage& take() {
    shared_.ring.wait_full(next_);
    Stage& stage = shared_.stages[next_.stage];
    next_.advance();
    return stage;
  }

  // Makes a panel from a cache fit for wgmma to read.
  template <typename Panel>
  __device__ static void receive(Panel& panel) {
    constexpr int kComputing = 32 * kConsumerWarps;
    if constexpr (FP8_CACHE) widen<kComputing, true>(panel, threadIdx.x - 128);
    if (Problem::kScattered) vortex::publish_shared_writes();
    if (FP8_CACHE) vortex::named_barrier_sync(1, kComputing);
  }

  __device__ void start_panel(Scores& scores, bool add) {
    Stage& stage = take();
    receive(stage.panels.keys);
    const vortex::SharedOperand queries(stage.panels.queries, warp_ / 4 * 64);
    const vortex::SharedOperand keys(stage.panels.keys);
    vortex::wgmma_begin();
    for_each_term([&](int of_queries, int of_keys) {
#pragma unroll
      for (int column = 0; column < kPanelDims; column += 16, add = true) {
        vortex::wgmma<ScoreOperand, false>(scores,
                                           queries.descriptor(0, of_queries * kPanelDims + column),
                                           keys.descriptor(0, of_keys * kPanelDims + column), add);
      }
    });
    vortex::wgmma_commit();
  }

  // One warpgroup's products run while the other cuts.
  __device__ void cut_and_score(Scores& scores) {
    cutter_ = {};
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; ++i) scores[i] = 0;
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      Stage& stage = take();
      QueryCutter::Parts queries;
      cutter_.cut(queries, stage.panels.queries, 16 * warp_ + vortex::lane_index() / 4, scores);
      const vortex::SharedOperand keys(stage.panels.keys);
      vortex::pin(scores);
      for (auto& part : queries) vortex::pin(part);
      vortex::wgmma_begin();
      for_each_term([&](int of_queries, int of_keys) {
#pragma unroll
        for (int step = 0; step < kPanelDims / 16; ++step) {
          vortex::wgmma<ScoreOperand, false>(scores, queries[of_queries][step],
                                             keys.descriptor(0, of_keys * kPanelDims + 16 * step),
                                             true);
        }
      });
      vortex::wgmma_commit();
      vortex::wgmma_wait<0>();
      vortex::pin(scores);
      shared_.ring.release(oldest_);
    }
  }

  Shared& shared_;
  const int warp_;  // among those that compute
  QueryCutter cutter_;
  vortex::RingPosition<STAGES> next_, oldest_;
};

static __global__ void __launch_bounds__(kThreads, 1)
    hopper_wide_attention(const __grid_constant__ Parameters parameters) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory);
  const int warp = vortex::warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.ring.init(kConsumerWarps);
    shared.tiles.ring.init(kConsumerWarps + kLoadingWarps - 1);
    vortex::publish_barriers();
  }
  __syncthreads();
  vortex::wait_for_previous_kernel();

  if (warp < 4) {
    if constexpr (kConsumerGroups > 1) vortex::shrink_warpgroup_registers<kProducerRegisters>();
    if (warp < kLoadingWarps) {
      schedule_and_load(parameters.job.problem(), parameters, shared, kLoadingWarps > 1 ? warp : 0);
    }
  } else {
    if constexpr (kConsumerGroups > 1) vortex::grow_warpgroup_registers<kConsumerRegisters>();
    WarpgroupEngine engine(shared, warp - 4);
    shared.tiles.for_each(
        [&](const Tile& tile) { parameters.job.process(engine, tile, warp - 4); });
  }
}

VORTEX_ENTRY cudaError_t WIDE_ENTRY(WIDE_PARAMETERS, cudaStream_t stream) {
  static_assert(sizeof(Shared) <= vortex::kMostSharedBytes, "these tiles do not fit");
  Parameters parameters = {};
  const Job& job = parameters.job = WIDE_JOB;
  const Operands operands = WIDE_OPERANDS;
  VORTEX_TRY(parameters.queries.init(query_rows(operands.q), kQueryWidth));
  if (operands.k.size[2] > 0) {  // Otherwise no block is loaded, and an empty map is refused.
    VORTEX_TRY(parameters.keys.init(operands.k));
    VORTEX_TRY(parameters.values.init(operands.summed()));
  }
  if constexpr (kSumsKeys) {
    VORTEX_TRY(parameters.second_queries->init(query_rows(operands.second), VALUE_DIM));
    VORTEX_TRY(parameters.second_keys->init(operands.v));
  }
  const dim3 grid(workers_for(job.problem()));
  return job.launch(stream, [&] {
    return vortex::launch<hopper_wide_attention>(
        {grid, kThreads, sizeof(Shared), /*overlap_previous=*/true}, stream, parameters);
  });
}

}  // namespace attention
