// Wide and fp32 attention on any GPU from sm_80. wide/stages.cuh has the algorithm.
//
// Roles. A thread block works through tiles. All its threads load, with cp.async, STAGES - 1 stages
// ahead, and each warp computes 16 rows with mma.sync.
//
// Barriers. One for each stage: it has arrived, and the one before it is free to be filled.

#include <vortex/fragments.cuh>
#include <vortex/mma.cuh>

#include "../portable/loads.cuh"
#if BACKWARD
#include "backward.cuh"
#else
#include "forward.cuh"
#endif

namespace attention {

using vortex::fragments_of;
using vortex::Side;

static_assert(WARP_ROWS == 16 && STAGES >= 2);

struct Parameters {
  Job job;
  Operands operands;
};

struct Shared {
  Stage stages[STAGES];
  Tile tile;
};

class WarpEngine {
 public:
  __device__ WarpEngine(const Parameters& parameters, Shared& shared)
      : problem_(parameters.job.problem()),
        operands_(parameters.operands),
        shared_(shared),
        keys_(problem_, operands_.k, shared.tile),
        values_(problem_, operands_.v, shared.tile),
        loads_(problem_, shared.tile) {
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) load_next(shared.stages[stage]);
  }

  template <int Panels>
  __device__ void score(Scores& scores) {
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll 1
    for (int panel = 0; panel < Panels; ++panel) {
      Stage& stage = take();
      widen_if_fp8(stage.panels.keys);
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

  __device__ void weigh_values(Chunk& product, const WeightParts& weights) {
    Stage& stage = take();
    widen_if_fp8(stage.values[0]);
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
  __device__ Stage& take() {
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
          load_rows(stage.values[part], (kSumsKeys ? keys_ : values_).of(block, first),
                    present<kValueWidth, VALUE_CHUNK>(first));
        }
      } else if (loads_.at_second()) {
        const int columns = present<VALUE_DIM, kPanelWidth>(column);
        load_rows(stage.panels.queries, QueryRows{operands_.second, tile, column}, columns);
        load_rows(stage.panels.keys, values_.of(block, column), columns);
      } else {
        const int columns = present<kKeyWidth, kPanelWidth>(column);
        load_rows(stage.panels.queries, QueryRows{operands_.q, tile, column}, columns);
        load_rows(stage.panels.keys, keys_.of(block, column), columns);
      }
      loads_.advance(problem_, tile);
    }
    vortex::commit_copies();
  }

  const Problem& problem_;
  const Operands& operands_;
  Shared& shared_;
  const SourceRows keys_, values_;
  LoadWalk loads_;
  int free_ = STAGES - 1;  // the stage that was taken last
};

static __global__ void __launch_bounds__(kThreads, 1)
    portable_wide_attention(const __grid_constant__ Parameters parameters) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory);
  for (auto order = parameters.job.order();; __syncthreads()) {
    if (threadIdx.x == 0) order.next(parameters.job.problem(), shared.tile);
    __syncthreads();
    if (vortex::warp_uniform(shared.tile.batch) < 0) return;
    WarpEngine engine(parameters, shared);
    parameters.job.process(engine, shared.tile, threadIdx.x / 32);
  }
}

VORTEX_ENTRY cudaError_t WIDE_ENTRY(WIDE_PARAMETERS, cudaStream_t stream) {
  static_assert(sizeof(Shared) <= vortex::kMostSharedBytes, "these tiles do not fit");
  const Parameters parameters = {WIDE_JOB, WIDE_OPERANDS};
  const dim3 grid(workers_for(parameters.job.problem()));
  return parameters.job.launch(stream, [&] {
    return vortex::launch<portable_wide_attention>({grid, kThreads, sizeof(Shared)}, stream,
                                                   parameters);
  });
}

}  // namespace attention
