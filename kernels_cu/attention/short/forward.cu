// Exact attention on Hopper for short keys. short/tiles.cuh has the sizes and the order of work.
//
// Roles. Each warpgroup computes 64 rows of the tile, in one block of keys where its registers
// allow. The last warp to finish with a stage loads a later tile into it.
//
// Layout. A stage holds a tile's queries, and all the keys and values of its head. With
// STAGED_BIAS, the head's bias stays in shared memory for the whole batch.
//
// Barriers. One mbarrier for each stage's arrival. Warpgroups never wait for each other.

#include "../common/dropout.cuh"
#include "../hopper/output.cuh"
#include "tiles.cuh"

namespace attention {

constexpr int kWarps = 4 * kGroups, kSlabs = kQueryRows / 16;
constexpr int kKeyRows = ceil_div(KEY_LEN, 16) * 16;
static_assert(kKeyRows <= 512 && (!STAGED_BIAS || (kRowTiles == 1 && sizeof(MASK_T) == 2)));

using KeyTile = vortex::SwizzledTile<kKeyRows, HEAD_DIM>;
using ValueTile = vortex::SwizzledTile<kKeyRows, VALUE_DIM>;

struct Parameters {
  vortex::TileMap<QueryTile> queries;
  vortex::TileMap<KeyTile> keys;
  vortex::TileMap<ValueTile> values;
  vortex::TileMap<OutputTile> output;
  Problem problem;
};

// Arrays that are not used have no elements.
struct Shared {
  QueryTile queries[STAGES];
  KeyTile keys[STAGES];
  ValueTile values[STAGES];
  BiasSlab bias[STAGED_BIAS ? kSlabs * kBlocks : 0];
  OutputTile outputs[STAGED_OUTPUT ? (kGroups > 1 ? kWarps : kSlabs) : 0];
  vortex::Barrier full[STAGES];
  unsigned warps_finished[STAGES];
};

// TMA takes 256 rows at most.
template <typename Rows>
constexpr int kBoxRows = Rows::kRows > 256 ? Rows::kRows / 2 : Rows::kRows;

template <typename Rows>
__device__ void load_boxes(Rows& to, const vortex::TileMap<Rows>& from, int3 at,
                           vortex::Barrier& full) {
  for (int row = 0; row < Rows::kRows; row += kBoxRows<Rows>) {
    from.template load_rows<vortex::Reuse::kNormal>(to, row, {at.x, at.y + row, at.z}, full);
  }
}

// Called by one thread.
__device__ void load(const Parameters& parameters, Shared& shared, int turn, int stage) {
  if (!has_turn(parameters.problem, turn)) return;
  const Tile tile = tile_in(parameters.problem, turn);
  vortex::Barrier& full = shared.full[stage];
  full.arrive_expecting(2 * (kQueryRows * HEAD_DIM + kKeyRows * (HEAD_DIM + VALUE_DIM)));
  load_boxes(shared.queries[stage], parameters.queries, query_box(tile), full);
  load_boxes(shared.keys[stage], parameters.keys, key_box(tile, tile.kv_head, 0), full);
  load_boxes(shared.values[stage], parameters.values, key_box(tile, tile.kv_head, 0), full);
}

// All threads call this. Its rows may have any alignment, so it is read an element at a time.
__device__ void load_bias(const Problem& problem, Shared& shared) {
  constexpr int kAcross = kKeyRows / 8, kPieces = kQueryRows * kAcross;
  const MASK_T* bias = &problem.mask(0, blockIdx.x % problem.heads, 0, 0);
  constexpr int kAtOnce = kThreads * RESIDENT_BLOCKS > 512 ? 2 : 4;  // as the registers allow
#pragma unroll(kAtOnce)
  for (int piece = threadIdx.x; piece < kPieces; piece += kThreads) {
    const int query = piece / kAcross, key = piece % kAcross * 8;
    const MASK_T* row = bias + min(query, QUERY_LEN - 1) * problem.mask.stride[2];
    alignas(16) MASK_T values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = row[min(key + i, KEY_LEN - 1)];
    BiasSlab& slab = shared.bias[query / 16 * kBlocks + key / TILE_KEYS];
    slab.at<uint4>(query % 16, key % TILE_KEYS) = reinterpret_cast<const uint4&>(values);
  }
}

// Which rows a warp has in one turn. The four warps of a warpgroup run on different quarters of the
// SM. So where the last warpgroup has warps to spare, its rows move on to others in each turn.
struct WarpRows {
  int first_of_group, slab;
  bool present;

  __device__ WarpRows(const Tile& tile, int warp, int turn) {
    const bool moves = kGroups > 1 && warp >= kWarps - 4;
    const int shift = moves ? unsigned(turn) % (kWarps - kSlabs + 1) : 0;
    first_of_group = warp / 4 * 64 - 16 * shift;
    slab = warp - shift;
    present = slab >= warp / 4 * 4 && tile.has_row(16 * slab);
  }

  __device__ int first() const { return 16 * slab + vortex::lane_index() / 4; }
};

// Takes the blocks of keys from Index on. The last may be narrower.
template <int Index = 0>
__device__ void take_blocks(Accumulator& output, Softmax& softmax, const Problem& problem,
                            const Tile& tile, const Shared& shared, int stage,
                            const WarpRows& rows) {
  constexpr int kFirst = Index * TILE_KEYS;
  constexpr int kKeys = Index + 1 < kBlocks ? TILE_KEYS : kKeyRows - kFirst;
  float scores[kKeys / 2];
  start_product(scores, vortex::SharedOperand(shared.queries[stage], rows.first_of_group),
                vortex::SharedOperand(shared.keys[stage], kFirst));
  vortex::wgmma_wait<0>();
  vortex::pin(scores);
  if (rows.present) {
    const Block block = block_at(Index);
    const BlockWalk none;
    const BiasSlab* bias = shared.bias + rows.slab * kBlocks + Index;
    const ScorePlace place = {problem, tile, rows.first(), block, none, bias};
    score_step(scores, place);
    softmax.update(scores);
    drop_out(scores, place);
    if (Index > 0) softmax.rescale(output);
  }
  uint32_t weights[kKeys / 16][4];
  round_weights(weights, scores);
  start_sum(output, weights, shared.values[stage], 0, kFirst, /*add=*/Index > 0);
  vortex::wgmma_wait<0>();
  vortex::pin(output);
  if constexpr (Index + 1 < kBlocks) {
    take_blocks<Index + 1>(output, softmax, problem, tile, shared, stage, rows);
  }
}

static __global__ void __launch_bounds__(kThreads, RESIDENT_BLOCKS)
    short_attention(const __grid_constant__ Parameters parameters) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory);
  const Problem& problem = parameters.problem;
  const int warp = vortex::warp_uniform(threadIdx.x / 32);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(1);
    shared.warps_finished[threadIdx.x] = 0;
    vortex::publish_barriers();
  }
  clear_spare_columns(shared.queries, STAGES);
  clear_spare_columns(shared.keys, STAGES);
  __syncthreads();
  vortex::wait_for_previous_kernel();
  if (warp == 0 && vortex::elect_one()) {
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) load(parameters, shared, stage, stage);
  }
  if constexpr (STAGED_BIAS) {
    load_bias(problem, shared);
    __syncthreads();
  }

  vortex::RingPosition<STAGES> at;
  for (int turn = 0; has_turn(problem, turn); ++turn, at.advance()) {
    const Tile tile = tile_in(problem, turn);
    const WarpRows rows(tile, warp, turn);
    prefetch_mask_of(problem, turn + 1, 16 * warp + vortex::lane_index() / 4);
    shared.full[at.stage].wait(at.parity);
    Accumulator output;
    Softmax softmax(problem);
    take_blocks(output, softmax, problem, tile, shared, at.stage, rows);
    if (vortex::elect_one() &&
        atomicInc(&shared.warps_finished[at.stage], kWarps - 1) == kWarps - 1) {
      load(parameters, shared, turn + STAGES, at.stage);
    }
    __syncwarp();
    if (!rows.present) continue;
    normalise(output, softmax, problem, tile, rows.first());
    if constexpr (STAGED_OUTPUT) {
      store_through_shared(output, shared.outputs[warp], parameters.output, tile, 16 * rows.slab);
    } else {
      store_from_registers(output, problem, tile, rows.first());
    }
  }
  if (STAGED_OUTPUT) vortex::wait_for_stores();
}

VORTEX_ENTRY cudaError_t attend(ATTENTION_PARAMETERS, cudaStream_t stream) {
  Parameters parameters = {};
  parameters.problem = ATTENTION_PROBLEM;
  VORTEX_TRY(parameters.queries.init(rows_of(q, 1, kBoxRows<QueryTile>)));
  VORTEX_TRY(parameters.keys.init(rows_of(k, 1, kBoxRows<KeyTile>)));
  VORTEX_TRY(parameters.values.init(rows_of(v, 1, kBoxRows<ValueTile>)));
  if (STAGED_OUTPUT) VORTEX_TRY(parameters.output.init(rows_of(out, 1, 16)));
  return launch_in_rotation<short_attention, Shared>(parameters, parameters.problem, stream);
}

}  // namespace attention
