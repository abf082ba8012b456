// The whole backward pass on Hopper, where one tile holds all the queries of a head. Each gradient
// is then complete on the chip, so nothing is summed in memory and the result is deterministic.
// short/tiles.cuh has the sizes and the order of work, and backward/pass.cuh the operands.
//
// Roles. Each warpgroup computes P, dS and dQ for 64 queries. For each block of keys, the last two
// then multiply all of P by dO, and all of dS by Q. The first warp also loads.
//
// Layout. Q and dO pass through one ring, and blocks of K and V through another. P and dS of one
// block lie in shared memory. dK and dV leave through the stage of their K and V.
//
// Barriers. An mbarrier for each stage's arrival. All threads meet before P and dS are written, and
// after. That also tells the first warp which stages are free.

#include "../backward/rows.cuh"
#include "../hopper/output.cuh"
#include "tiles.cuh"

namespace attention {

static_assert(!TRANSPOSED && kRowTiles == 1 && TILE_KEYS <= 64 && QUERY_STAGES >= 2);
// Without a cap, dS is also the mask's gradient.
constexpr bool kMaskTakesScores = MASK_GRADIENT && !SOFTCAP;

using GradientTile = vortex::SwizzledTile<kQueryRows, VALUE_DIM>;
using KeyBlock = vortex::SwizzledTile<TILE_KEYS, HEAD_DIM>;
using ValueBlock = vortex::SwizzledTile<TILE_KEYS, VALUE_DIM>;
using ScoreTile = vortex::SwizzledTile<kQueryRows, 64>;
using Terms = RowTerms<false>;

struct Parameters {
  vortex::TileMap<QueryTile> queries;
  vortex::TileMap<GradientTile> gradients;
  vortex::TileMap<KeyBlock> keys, grad_k;  // dK and dV have a head for each of Q's.
  vortex::TileMap<ValueBlock> values, grad_v;
  Pass pass;
};

struct Shared {
  QueryTile queries[QUERY_STAGES];
  GradientTile gradients[QUERY_STAGES];
  ScoreTile weights, score_gradients;
  KeyBlock keys[STAGES];
  ValueBlock values[STAGES];
  vortex::Barrier tile_full[QUERY_STAGES], block_full[STAGES];
};

// One thread calls these two. `count` is of all the blocks that this thread block has taken before.
__device__ void load_tile(const Parameters& parameters, Shared& shared, int turn) {
  if (!has_turn(parameters.pass.problem, turn)) return;
  constexpr auto kReuse = vortex::Reuse::kNormal;
  const int3 box = query_box(tile_in(parameters.pass.problem, turn));
  const int stage = turn % QUERY_STAGES;
  vortex::Barrier& full = shared.tile_full[stage];
  parameters.gradients.load<kReuse, false>(shared.gradients[stage], kQueryRows, box, full);
  parameters.queries.load<kReuse>(shared.queries[stage], kQueryRows, box, full);
}

__device__ void load_block(const Parameters& parameters, Shared& shared, unsigned count) {
  if (!has_turn(parameters.pass.problem, count / kBlocks)) return;
  constexpr auto kReuse = vortex::Reuse::kNormal;
  const Tile tile = tile_in(parameters.pass.problem, count / kBlocks);
  const int3 box = key_box(tile, tile.kv_head, count % kBlocks);
  const int stage = count % STAGES;
  vortex::Barrier& full = shared.block_full[stage];
  parameters.values.load<kReuse, false>(shared.values[stage], TILE_KEYS, box, full);
  parameters.keys.load<kReuse>(shared.keys[stage], TILE_KEYS, box, full);
}

// One warp's part in one tile.
struct WarpRows {
  const Parameters& parameters;
  Shared& shared;
  const Tile& tile;
  const int warp, turn;
  const Pass& pass = parameters.pass;
  const QueryTile& queries = shared.queries[turn % QUERY_STAGES];
  const GradientTile& gradients = shared.gradients[turn % QUERY_STAGES];
  const int row = 16 * warp + vortex::lane_index() / 4;
  const bool present = tile.has_row(16 * warp);
  const Terms terms{pass, tile, row};
  float grad_q[HEAD_DIM / 2] = {};

  __device__ void differentiate() {
    shared.tile_full[turn % QUERY_STAGES].wait(turn / QUERY_STAGES % 2);
#pragma unroll 1
    for (int index = 0; index < kBlocks; ++index) take_block(index);
    if (!present) return;
    store_gradient(pass.grad_q, grad_q, pass.problem.scale, tile.batch, tile.head, row, QUERY_LEN);
  }

  __device__ void take_block(int index) {
    const unsigned count = turn * kBlocks + index, stage = count % STAGES;
    shared.block_full[stage].wait(count / STAGES % 2);
    Rounded weights, score_gradients;
    weigh(weights, score_gradients, index, stage);
    vortex::wait_for_stores();
    __syncthreads();
    if (warp == 0 && count > 0 && vortex::elect_one()) {
      if (index == 0) load_tile(parameters, shared, turn - 1 + QUERY_STAGES);
      load_block(parameters, shared, count - 1 + STAGES);
    }
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kSteps && present; ++step) {
      shared.weights.store_fragment(weights[step], 16 * warp, 16 * step);
      shared.score_gradients.store_fragment(score_gradients[step], 16 * warp, 16 * step);
    }
    vortex::publish_shared_writes();  // Under the product, this crashes ptxas 12.8.
    start_sum(grad_q, score_gradients, shared.keys[stage]);
    vortex::wgmma_wait<0>();
    vortex::pin(grad_q);
    __syncthreads();
    if (warp / 4 == max(0, kGroups - 2)) {
      sum_over_queries(shared.values[stage], parameters.grad_v, shared.weights, gradients,
                       DROPOUT ? pass.problem.dropout_scale : 1, index);
    }
    if (warp / 4 == kGroups - 1) {
      sum_over_queries(shared.keys[stage], parameters.grad_k, shared.score_gradients, queries,
                       pass.problem.scale, index);
    }
    if constexpr (kMaskTakesScores) add_to_mask(index);
  }

  __device__ void weigh(Rounded& weights, Rounded& score_gradients, int index, int stage) const {
    using vortex::SharedOperand;
    Scores products, by_weights;
    start_product(products, SharedOperand(queries, warp / 4 * 64),
                  SharedOperand(shared.keys[stage]));
    start_product(by_weights, SharedOperand(gradients, warp / 4 * 64),
                  SharedOperand(shared.values[stage]));
    vortex::wgmma_wait<0>();
    vortex::pin(products);
    vortex::pin(by_weights);
    const Block block = block_at(index);
    const BlockWalk none;
    const ScorePlace place = {pass.problem, tile, row, block, none};
    Weights<false, Terms> own(products, place, terms, !tile.has_row(16 * warp + 15));
    own.differentiate<false, MASK_GRADIENT && !kMaskTakesScores>(score_gradients, by_weights, pass);
    memcpy(weights, own.rounded, sizeof(weights));
  }

  // Writes scores^T * rows for one block of keys.
  template <typename Keys, typename Rows>
  __device__ void sum_over_queries(Keys& staging, const vortex::TileMap<Keys>& to,
                                   const ScoreTile& scores, const Rows& rows, float factor,
                                   int index) const {
    float sums[Rows::kColumns / 2];
    start_sum_over_rows(sums, scores, rows);
    vortex::wgmma_wait<0>();
    vortex::pin(sums);
    const int own = warp % 4 * 16, key = index * TILE_KEYS + own;
    if (own >= TILE_KEYS || key >= KEY_LEN) return;
    store_through(staging, own, to, {tile.head, key, tile.batch}, sums, [&](float low, float high) {
      return vortex::pack_pair<T>(low * factor, high * factor);
    });
  }

  // Lanes take neighbouring keys. From registers, the same would touch four times as many sectors.
  __device__ void add_to_mask(int index) const {
    const int rows = min(16, QUERY_LEN - 16 * warp);
    for (int column = vortex::lane_index(); column < TILE_KEYS; column += 32) {
      const int key = index * TILE_KEYS + column;
      float* to = &pass.grad_mask(tile.batch, tile.head, 16 * warp, key);
#pragma unroll
      for (int i = 0; i < 16; ++i, to += pass.grad_mask.stride[2]) {
        if (i >= rows || key >= KEY_LEN) continue;
        atomicAdd(to, float(shared.score_gradients.at<T>(16 * warp + i, column)));
      }
    }
  }
};

__device__ void prefetch_terms(const Pass& pass, int turn) {
  constexpr int kLines = ceil_div(QUERY_LEN, kSlotRows) * kSlotTerms / 32;
  if (threadIdx.x >= kLines || !has_turn(pass.problem, turn)) return;
  const float* line = slot_in(pass.row_terms, tile_in(pass.problem, turn), 0) + 32 * threadIdx.x;
  asm volatile("prefetch.global.L1 [%0];" ::"l"(line));
}

static __global__ void __launch_bounds__(kThreads, RESIDENT_BLOCKS)
    short_attention_backward(const __grid_constant__ Parameters parameters) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory);
  const Problem& problem = parameters.pass.problem;
  const int warp = vortex::warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    for (vortex::Barrier& full : shared.tile_full) full.init(1);
    for (vortex::Barrier& full : shared.block_full) full.init(1);
    vortex::publish_barriers();
  }
  clear_spare_columns(shared.queries, QUERY_STAGES);
  clear_spare_columns(shared.gradients, QUERY_STAGES);
  clear_spare_columns(shared.keys, STAGES);
  clear_spare_columns(shared.values, STAGES);
  __syncthreads();
  vortex::wait_for_previous_kernel();
  if (warp == 0 && vortex::elect_one()) {
#pragma unroll 1
    for (int turn = 0; turn < QUERY_STAGES; ++turn) load_tile(parameters, shared, turn);
#pragma unroll 1
    for (int count = 0; count < STAGES; ++count) load_block(parameters, shared, count);
  }
  for (int turn = 0; has_turn(problem, turn); ++turn) {
    const Tile tile = tile_in(problem, turn);
    WarpRows rows = {parameters, shared, tile, warp, turn};
    prefetch_terms(parameters.pass, turn + 1);
    prefetch_mask_of(problem, turn + 1, rows.row);
    rows.differentiate();
  }
  vortex::wait_for_stores();
}

VORTEX_ENTRY cudaError_t differentiate(BACKWARD_PARAMETERS, cudaStream_t stream) {
  Parameters parameters = {};
  parameters.pass = BACKWARD_PASS;
  VORTEX_TRY(parameters.queries.init(rows_of(q, 1, kQueryRows)));
  VORTEX_TRY(parameters.gradients.init(rows_of(second, 1, kQueryRows)));
  VORTEX_TRY(parameters.keys.init(key_rows(k)));
  VORTEX_TRY(parameters.values.init(key_rows(v)));
  VORTEX_TRY(parameters.grad_k.init(rows_of(out, 1, 16)));
  VORTEX_TRY(parameters.grad_v.init(rows_of(second_out, 1, 16)));
  return launch_with_rows(BACKWARD_ROW_WORK(parameters.pass), stream, [&] {
    return launch_in_rotation<short_attention_backward, Shared>(parameters, parameters.pass.problem,
                                                                stream);
  });
}

}  // namespace attention
