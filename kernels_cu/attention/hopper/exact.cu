// Exact attention on Hopper. hopper/kernel.cuh has the roles, the layout and the barriers.
//
// K and V are read by TMA as they lie, or copied from a cache of pages. Both products are in bf16
// or fp16. MLA's two parts of K first meet in the tile.

#include <vortex/wgmma.cuh>

#include "../common/dropout.cuh"
#include "../common/softmax.cuh"
#include "kernel.cuh"
#include "products.cuh"

namespace attention {

using KeyTile = vortex::SwizzledTile<TILE_KEYS, HEAD_DIM>;
using ValueTile = vortex::SwizzledTile<TILE_KEYS, VALUE_DIM>;

struct ExactBuffers {
  struct Buffers {
    KeyTile keys[STAGES];
    ValueTile values[STAGES];
  };

  template <typename Memory>
  __device__ static void prepare(Memory& shared) {
    clear_spare_columns(shared.queries, QUERY_STAGES);
    clear_spare_columns(shared.blocks.keys, STAGES);
  }
};

// Each thread block loads for itself. Multicast in a cluster gains nothing.
struct MappedKeys : ExactBuffers {
  cudaError_t init(const Problem& problem, const Input& k, const Input& k_rope, const Input& v) {
    // Measured to pay where the keys are few enough to be split, and to cost a little beyond.
    streamed = problem.splits > 1 && int64_t{problem.query_len} * problem.heads_per_kv_head <=
                                         int64_t{TILE_ROWS} * (VARLEN ? problem.batch : 1);
    if (k.size[2] == 0) return cudaSuccess;  // No block is loaded, and an empty map is refused.
    VORTEX_TRY(key_map.init(key_rows(k)));
    if constexpr (ROPE_DIM > 0) VORTEX_TRY(rope_map.init(key_rows(k_rope)));
    return value_map.init(key_rows(v));
  }

  __device__ void prefetch() const {
    key_map.prefetch();
    if constexpr (ROPE_DIM > 0) rope_map.prefetch();
    value_map.prefetch();
  }

  template <bool IsKeys, typename Memory>
  __device__ void load(Memory& shared, int stage, const Tile& tile, int block,
                       vortex::Barrier& full) const {
    const int3 at = key_box(tile, tile.kv_head, block);
    const auto load_own = [&](const auto& map, auto& to) {
      if (SPLIT && streamed)
        return map.template load<vortex::Reuse::kOnce>(to, TILE_KEYS, at, full);
      map.template load<kKeyReuse>(to, TILE_KEYS, at, full);
    };
    if constexpr (IsKeys) {
      load_own(key_map, shared.blocks.keys[stage]);
      if constexpr (ROPE_DIM > 0) {
        rope_map.load<vortex::Reuse::kNormal>(shared.blocks.keys[stage], TILE_KEYS, {0, at.y, at.z},
                                              full);
      }
    } else {
      load_own(value_map, shared.blocks.values[stage]);
    }
  }

  vortex::TileMap<KeyTile, 0, kOwnKeyColumns> key_map;
  vortex::TileMap<KeyTile, ROPE_DIM ? kOwnKeyColumns : 0> rope_map;
  vortex::TileMap<ValueTile> value_map;
  bool streamed;  // K and V are read once, so L2 need not keep them
};

struct ScatteredKeys : ExactBuffers {
  cudaError_t init(const Problem&, const Input& k, const Input&, const Input& v) {
    VORTEX_TRY(keys.init(k));
    return values.init(v);
  }

  __device__ void prefetch() const {
    keys.prefetch();
    values.prefetch();
  }

  // Memory would be idle while the work is planned, so all threads call this. It gains 1 to 3%.
  template <typename Paged>
  __device__ void prefetch_first_keys(const Paged& problem) const {
    constexpr int kBytes = 192 * 1024, kKeys = kBytes / (2 * stored(HEAD_DIM + VALUE_DIM));
    if (int3 run; problem.guess_first_run(kKeys, run)) {
      keys.prefetch_run(run);
      values.prefetch_run(run);
    }
  }

  template <bool IsKeys, typename KeyBlock>
  __device__ void copy(Buffers& to, int stage, const KeyBlock& found, int head,
                       vortex::Barrier& arrived) const {
    if constexpr (IsKeys) keys.copy(to.keys[stage], found, head, arrived);
    if constexpr (!IsKeys) values.copy(to.values[stage], found, head, arrived);
  }

  ScatteredColumns<KeyTile> keys;
  ScatteredColumns<ValueTile> values;
};

using ExactKeys = std::conditional_t<Problem::kScattered, ScatteredKeys, MappedKeys>;

struct ExactConsumer {
  using Scores = float[TILE_KEYS / 2];
  using Weights = uint32_t[TILE_KEYS / 16][4];

  // A Low tile has at most eight rows, so no thread needs its second. Decoding from a cache would
  // otherwise wait for the softmax of one warp.
  static constexpr bool kMayBeLow =
      Problem::kScattered && TILE_ROWS == 64 && PACKED_HEADS <= 8 && !kMayHaveFewRows;

  ConsumerGroup<ExactKeys> group;

  __device__ void process(const Tile& tile) {
    GroupWalk blocks = group.begin(tile);
    Accumulator output = {};
    Softmax softmax(group.problem);
    if (!blocks.done()) {
      if (has_few_rows(tile)) {
        attend_with_few_rows(group, output, softmax, blocks, tile);
      } else if constexpr (!OVERLAP) {
        attend_in_order(output, softmax, blocks, tile);
      } else if (kMayBeLow && !vortex::warp_uniform(tile.has_row(8))) {
        attend_overlapped</*Low=*/kMayBeLow>(output, softmax, blocks, tile);
      } else {
        attend_overlapped</*Low=*/false>(output, softmax, blocks, tile);
      }
    }
    group.finish(output, softmax, blocks, tile);
  }

  // One step at a time. The other warpgroups keep the tensor cores busy during the softmax.
  __device__ void attend_in_order(Accumulator& output, Softmax& softmax, GroupWalk& blocks,
                                  const Tile& tile) {
    do {
      Scores scores;
      Weights weights;
      start_scores(scores);
      group.pass_turn();
      finish_scores<0>(scores, softmax, blocks, tile);
      softmax.rescale(output);
      round_weights(weights, scores);
      start_output(output, weights);
      finish_output(output);
    } while (!blocks.done());
  }

  template <bool Low>
  __device__ void attend_overlapped(Accumulator& output, Softmax& softmax, GroupWalk& blocks,
                                    const Tile& tile) {
    Weights weights;
    {
      Scores scores;
      start_scores(scores);
      group.pass_turn();
      finish_scores<0, Low>(scores, softmax, blocks, tile);
      round_weights(weights, scores);
    }
    while (!blocks.done()) {
      Scores scores;
      start_scores(scores);
      start_output(output, weights);
      group.pass_turn();
      finish_scores<1, Low>(scores, softmax, blocks, tile);
      vortex::pin(scores);
      finish_output(output);
      softmax.rescale(output);
      round_weights(weights, scores);
    }
    start_output(output, weights);
    finish_output(output);
  }

  __device__ void start_scores(Scores& scores) {
    // Q in registers gains at most 3%, and ptxas 13.0 lets P overwrite it if both have one shape.
    const vortex::SharedOperand queries(group.queries(), group.first_tile_row());
    const vortex::SharedOperand keys(group.shared.blocks.keys[group.wait_keys()]);
    group.wait_turn();
    start_product(scores, queries, keys);
  }

  // Turns the next block's scores into weights, while Pending later products run.
  template <int Pending, bool Low = false>
  __device__ void finish_scores(Scores& scores, Softmax& softmax, GroupWalk& blocks,
                                const Tile& tile) {
    const Block block = blocks.take(group.problem, tile);
    vortex::wgmma_wait<Pending>();
    vortex::pin(scores);
    if (!STAGED_BIAS) group.release_keys(blocks);
    const ScorePlace place = group.place_of(block, blocks, tile);
    score_step(scores, place);
#pragma unroll
    for (int i = 0; Low && i < TILE_KEYS / 2; ++i) {
      if (half_of(i)) scores[i] = 0;  // The compiler then works that row out once.
    }
    softmax.update(scores);
    if (STAGED_BIAS) group.release_keys(blocks);  // Any earlier, and it spills.
    drop_out(scores, place);
  }

  __device__ void start_output(Accumulator& output, Weights& weights) {
    start_sum(output, weights, group.shared.blocks.values[group.wait_values()]);
  }

  __device__ void finish_output(Accumulator& output) {
    vortex::wgmma_wait<0>();
    vortex::pin(output);
    group.release_values();
  }
};

static __global__ void __launch_bounds__(kThreads, RESIDENT_BLOCKS)
    hopper_attention(const __grid_constant__ Parameters<ExactKeys> parameters) {
  run_roles<ExactKeys, ExactConsumer>(parameters, shared_memory);
}

VORTEX_ENTRY cudaError_t attend(ATTENTION_PARAMETERS, cudaStream_t stream) {
  Parameters<ExactKeys> parameters = {};
  parameters.problem = ATTENTION_PROBLEM;
  VORTEX_TRY(parameters.keys.init(parameters.problem, k, k_rope, v));
  return launch_on_source(parameters.problem, stream,
                          [&] { return launch_roles<hopper_attention>(parameters, q, stream); });
}

}  // namespace attention
