// Wide and fp32 attention on any GPU from sm_80. wide/algorithm.cuh has the algorithm.
//
// Roles. A thread block works through tiles. All its threads load, with cp.async, STAGES - 1 stages
// ahead, and each warp computes 16 rows with mma.sync.
//
// Barriers. One for each stage: it has arrived, and the one before it is free to be filled.

#include <vortex/fragments.cuh>
#include <vortex/mma.cuh>

#include "../portable/loads.cuh"
#include "../schedule/scheduler.cuh"
#include "algorithm.cuh"

namespace attention {

using vortex::fragments_of;
using vortex::Side;

static_assert(WARP_ROWS == 16 && STAGES >= 2);

struct Parameters {
  Problem problem;
  Input q, k, v;
  Extras extras;
};

struct Shared {
  Stage stages[STAGES];
  Tile tile;
};

class WarpEngine {
 public:
  __device__ WarpEngine(const Parameters& parameters, Shared& shared)
      : parameters_(parameters),
        shared_(shared),
        keys_(parameters.problem, parameters.k, shared.tile),
        values_(parameters.problem, parameters.v, shared.tile),
        loads_(parameters.problem, shared.tile) {
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) load_next(shared.stages[stage]);
  }

  __device__ void score(Scores& scores) {
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      const Stage& stage = take();
      const auto queries = fragments_of<Side::kA>(stage.panels.queries, first_warp_row());
      const auto keys = fragments_of<Side::kB>(stage.panels.keys);
#pragma unroll
      for (int column = 0; column < kPanelDims; column += 16) {
        uint32_t a[kParts][4], b[kParts][4];
        for (int half = 0; half < kParts; ++half) {
          queries.read(a[half], 0, half * kPanelDims + column);
        }
#pragma unroll
        for (int key = 0; key < TILE_KEYS; key += 16) {
          for (int half = 0; half < kParts; ++half) {
            keys.read(b[half], key, half * kPanelDims + column);
          }
          for_each_term(
              [&](int i, int j) { vortex::mma_pair<ScoreOperand>(scores, key, a[i], b[j]); });
        }
      }
    }
  }

  __device__ void weigh_values(Chunk& product, const Weights& weights) {
    const Stage& stage = take();
#pragma unroll
    for (float& value : product) value = 0;
#pragma unroll
    for (int key = 0; key < TILE_KEYS; key += 16) {
#pragma unroll
      for (int column = 0; column < VALUE_CHUNK; column += 16) {
        uint32_t b[kParts][4];
        for (int half = 0; half < kParts; ++half) {
          fragments_of<Side::kBTransposed>(stage.values[half]).read(b[half], key, column);
        }
        for_each_term([&](int i, int j) {
          vortex::mma_pair<Operand>(product, column, weights[i][key / 16], b[j]);
        });
      }
    }
  }

 private:
  __device__ const Stage& take() {
    vortex::sync_copies<STAGES - 2>();
    load_next(shared_.stages[free_]);
    free_ = free_ + 1 == STAGES ? 0 : free_ + 1;
    return shared_.stages[free_];
  }

  // Returns how many of the Step columns from `first` exist, in rows that are Width wide.
  template <int Width, int Step>
  __device__ static int present(int first) {
    return Width % Step == 0 ? Step : Width - first;
  }

  __device__ void load_next(Stage& stage) {
    const Tile& tile = shared_.tile;
    if (!loads_.done()) {
      const int block = loads_.block(), column = loads_.column();
      if (loads_.at_values()) {
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          const int first = column + part * VALUE_CHUNK;
          load_rows(stage.values[part], values_.of(block, first),
                    present<kValueWidth, VALUE_CHUNK>(first));
        }
      } else {
        const int columns = present<kKeyWidth, kPanelWidth>(column);
        load_rows(stage.panels.queries, QueryRows{parameters_.q, tile, column}, columns);
        load_rows(stage.panels.keys, keys_.of(block, column), columns);
      }
      loads_.advance(parameters_.problem, tile);
    }
    vortex::commit_copies();
  }

  const Parameters& parameters_;
  Shared& shared_;
  const SourceRows keys_, values_;
  LoadWalk loads_;
  int free_ = STAGES - 1;  // the stage that was taken last
};

static __global__ void __launch_bounds__(kThreads, 1)
    portable_wide_attention(const __grid_constant__ Parameters parameters) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory);
  for (Scheduler scheduler;; __syncthreads()) {
    if (threadIdx.x == 0) scheduler.next(parameters.problem, shared.tile);
    __syncthreads();
    if (vortex::warp_uniform(shared.tile.batch) < 0) return;
    WarpEngine engine(parameters, shared);
    WideRows(engine, parameters.problem, parameters.extras, shared.tile, threadIdx.x / 32).attend();
  }
}

VORTEX_ENTRY cudaError_t attend(WIDE_PARAMETERS, cudaStream_t stream) {
  const Parameters parameters = {
      ATTENTION_PROBLEM, q, k, v, {parking, query_factors, key_factors, has_factors.data}};
  return launch_wide<portable_wide_attention, Shared>(parameters, kThreads,
                                                      /*overlap_previous=*/false, stream);
}

}  // namespace attention
