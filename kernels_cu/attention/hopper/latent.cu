// Attention on MLA's cache on Hopper, where V is the first columns of K and each row is read once.
//
// Roles. Those of hopper/kernel.cuh, but 64 rows of the output fill the registers of two
// warpgroups, so each holds half of its columns. The leader also works out the weights, and hands
// them to the follower: each thread to the one that has the same rows.
//
// Layout. The ring of V carries the follower's columns of a block, which are the first, and that of
// K all the others.
//
// Barriers. Beside the rings, one named barrier says that the handover is written, and one that it
// has been read. A third holds the follower's product until the next block nearly has its
// scores, so that it runs under their softmax.

#include <vortex/wgmma.cuh>

#include "../common/softmax.cuh"
#include "kernel.cuh"
#include "products.cuh"

namespace attention {

static_assert(Problem::kScattered && LATENT && TILE_ROWS == 64 && !TAKE_TURNS &&
              VALUE_DIM % 128 == 0);

constexpr int kHalf = VALUE_DIM / 2, kSteps = TILE_KEYS / 16;
// ptxas wants each instruction to fit the registers that a thread is launched with.
constexpr int kSumParts = kGroupCopies && kHalf == 256 ? 2 : 1;
constexpr int kWritten = 1, kRead = 2, kNearlyScored = 3;

using RowTile = vortex::SwizzledTile<TILE_KEYS, HEAD_DIM>;

struct LatentKeys {
  static constexpr int kColumns = HEAD_DIM, kSplit = kHalf;

  struct Buffers {
    RowTile rows[STAGES];
    uint4 weights[kSteps][128];
    float2 factors[128];  // The output so far is multiplied by these.
  };

  __device__ void prefetch() const {
    first.prefetch();
    rest.prefetch();
  }

  template <typename Memory>
  __device__ static void prepare(Memory&) {}

  template <bool IsKeys, typename KeyBlock>
  __device__ void copy(Buffers& to, int stage, const KeyBlock& found, int,
                       vortex::Barrier& arrived) const {
    if constexpr (!IsKeys) first.copy(to.rows[stage], found, 0, arrived);
    if constexpr (IsKeys) rest.copy(to.rows[stage], found, 0, arrived);
  }

  ScatteredColumns<RowTile, 0, kHalf> first;
  ScatteredColumns<RowTile, kHalf> rest;
  Input cache;  // With kGroupCopies, it is read in place of those two.
};

struct LatentConsumer {
  using Half = float[kHalf / 2];
  using Weights = uint32_t[kSteps][4];

  __device__ LatentConsumer(const ConsumerGroup<LatentKeys>& own) : group(own) {
    if (group.index() == 1) vortex::named_barrier_arrive(kRead, 256);
  }

  __device__ void process(const Tile& tile) { group.index() == 0 ? lead(tile) : follow(tile); }

  __device__ void lead(const Tile& tile) {
    GroupWalk blocks = group.begin(tile);
    Half output = {};
    Softmax softmax(group.problem);
    if (!blocks.done()) {
      Weights weights;
      int stage = weigh_block<true>(weights, output, softmax, blocks, tile);
      while (!blocks.done()) {
        start_sum<kSumParts>(output, weights, buffers().rows[stage], kHalf);
        stage = weigh_block<false>(weights, output, softmax, blocks, tile);
      }
      add_block(output, weights, buffers().rows[stage], kHalf);
      group.release_keys(blocks);
    }
    float factor[2];
    finish_rows(factor, softmax, group.problem, tile, group.first_row());
    hand_over({factor[0], factor[1]}, nullptr);
    store(output, {factor[0], factor[1]}, tile, kHalf);
  }

  // Returns the block's stage. Unless it is the First, the product of the one before still runs.
  template <bool First>
  __device__ int weigh_block(Weights& weights, Half& output, Softmax& softmax, GroupWalk& blocks,
                             const Tile& tile) {
    float scores[TILE_KEYS / 2];
    const int stage = group.wait_keys(/*ahead=*/!First);
    const vortex::SharedOperand queries(group.queries());
    const vortex::SharedOperand keys(buffers().rows[stage]);
    start_product<kHalf>(scores, queries, keys);
    if constexpr (!First) {
      vortex::wgmma_wait<1>();
      vortex::pin(output);
      group.release_keys(blocks);
    }
    group.wait_values();
    start_product<0, kHalf>(scores, queries, keys, /*add=*/true);
    const Block block = blocks.take(group.problem, tile);
    if constexpr (!First) {
      vortex::wgmma_wait<1>();
      vortex::named_barrier_arrive(kNearlyScored, 256);
    }
    vortex::wgmma_wait<0>();
    vortex::pin(scores);
    group.release_values();
    score_step(scores, group.place_of(block, blocks, tile));
    softmax.update(scores);
    round_weights(weights, scores);
    const float2 shrink = {softmax.take_shrink(0), softmax.take_shrink(1)};
    hand_over(shrink, &weights);
    rescale(output, shrink);
    return stage;
  }

  __device__ void follow(const Tile& tile) {
    GroupWalk blocks = group.begin(tile);
    Half output = {};
    while (!blocks.done()) {
      blocks.take(group.problem, tile);
      group.wait_keys();
      group.release_keys(blocks);
      const auto& rows = buffers().rows[group.wait_values()];
      Weights weights;
      rescale(output, receive(&weights));
      if (!blocks.done()) vortex::named_barrier_sync(kNearlyScored, 256);
      add_block(output, weights, rows, 0);
      group.release_values();
    }
    store(output, receive(nullptr), tile, 0);
  }

  __device__ void hand_over(float2 factors, const Weights* weights) {
    vortex::named_barrier_sync(kRead, 256);
    buffers().factors[threadIdx.x % 128] = factors;
#pragma unroll
    for (int step = 0; step < kSteps && weights; ++step) {
      const uint32_t* four = (*weights)[step];
      buffers().weights[step][threadIdx.x % 128] = {four[0], four[1], four[2], four[3]};
    }
    vortex::named_barrier_arrive(kWritten, 256);
  }

  __device__ float2 receive(Weights* weights) {
    vortex::named_barrier_sync(kWritten, 256);
    const float2 factors = buffers().factors[threadIdx.x % 128];
#pragma unroll
    for (int step = 0; step < kSteps && weights; ++step) {
      const uint4 four = buffers().weights[step][threadIdx.x % 128];
      uint32_t* to = (*weights)[step];
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
    vortex::named_barrier_arrive(kRead, 256);
    return factors;
  }

  __device__ static void rescale(Half& output, float2 shrink) {
    if (__any_sync(vortex::kWholeWarp, shrink.x != 1 || shrink.y != 1)) multiply(output, shrink);
  }

  __device__ static void add_block(Half& output, Weights& weights, const RowTile& rows,
                                   int column) {
    start_sum<kSumParts>(output, weights, rows, column);
    vortex::wgmma_wait<0>();
    vortex::pin(output);
  }

  __device__ void store(Half& output, float2 factors, const Tile& tile, int column) const {
    multiply(output, factors);
    store_from_registers(output, group.problem, tile, group.first_row(), column);
  }

  __device__ static void multiply(Half& output, float2 factors) {
#pragma unroll
    for (int i = 0; i < kHalf / 2; ++i) output[i] *= half_of(i) ? factors.y : factors.x;
  }

  __device__ LatentKeys::Buffers& buffers() const { return group.shared.blocks; }

  ConsumerGroup<LatentKeys> group;
};

static __global__ void __launch_bounds__(kThreads, 1)
    hopper_latent_attention(const __grid_constant__ Parameters<LatentKeys> parameters) {
  run_roles<LatentKeys, LatentConsumer>(parameters, shared_memory);
}

VORTEX_ENTRY cudaError_t attend(ATTENTION_PARAMETERS, cudaStream_t stream) {
  Parameters<LatentKeys> parameters = {};
  parameters.problem = ATTENTION_PROBLEM;
  parameters.keys.cache = k;
  VORTEX_TRY(parameters.keys.first.init(k));
  VORTEX_TRY(parameters.keys.rest.init(k));
  return launch_on_source(parameters.problem, stream, [&] {
    return launch_roles<hopper_latent_attention>(parameters, q, stream);
  });
}

}  // namespace attention
