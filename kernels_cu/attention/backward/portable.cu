// A backward pass on any GPU from sm_80. pass.cuh says what a pass computes.
//
// Roles. A thread block takes one tile. All its threads load, with cp.async, and each warp computes
// 16 of its rows with mma.sync. With SUMS_QUERIES, each then computes a part of the block's dQ.
//
// Layout. Operands lie in shared memory as swizzled panels, zero past the end of the sequence. P
// and dS go into their products from registers. For dQ, dS also goes to shared memory.
//
// Barriers. One for each block's arrival, and one before dQ or before a single buffer is refilled.

#include <vortex/fragments.cuh>
#include <vortex/mma.cuh>

#include "../portable/loads.cuh"
#include "rows.cuh"

namespace attention {

using vortex::fragments_of;
using vortex::Side;
using Terms = RowTerms<false>;

static_assert(WARP_ROWS == 16 && STAGES <= 2 && (!SUMS_QUERIES || TILE_ROWS % kSlotRows == 0));
constexpr bool kFewRegisters =
    SOFTCAP || Variant::kSloped || FIRST_GRADIENT * HEAD_DIM + SECOND_GRADIENT * VALUE_DIM > 256;
constexpr int kSumColumns = HEAD_DIM > 64 && !kFewRegisters ? 64 : 32;  // dQ's, in one product

struct Parameters {
  Pass pass;
  Input first_tile, second_tile, first_block, second_block;
};

// Arrays that a pass does not use have no elements.
struct Shared {
  vortex::SwizzledTile<TILE_ROWS, HEAD_DIM> first_tile;
  vortex::SwizzledTile<TILE_ROWS, VALUE_DIM> second_tile[FIRST_GRADIENT];
  vortex::SwizzledTile<TILE_KEYS, HEAD_DIM> first_blocks[STAGES];
  vortex::SwizzledTile<TILE_KEYS, VALUE_DIM> second_blocks[STAGES];
  vortex::SwizzledTile<TILE_ROWS, kSlotRows> score_gradients[SUMS_QUERIES];
  alignas(16) float row_terms[STAGES][TRANSPOSED ? kSlotTerms : 1];
  Tile tile;
  Legs legs;
};

__device__ inline vortex::StridedRows rows_of_tile(const Input& from, const Tile& tile) {
  const T* first = &from(tile.batch, head_of_tile(tile), tile.output_query(0), 0);
  return {reinterpret_cast<const unsigned char*>(first), 2 * from.stride[2],
          tile.queries() - tile.first_query};
}

// A warp's rows of a tile, times the transpose of a block.
template <typename Rows, typename Columns>
__device__ void multiply(Scores& products, const Rows& rows, const Columns& block) {
  const auto left = fragments_of<Side::kA>(rows, first_warp_row());
  const auto right = fragments_of<Side::kB>(block);
#pragma unroll
  for (float& product : products) product = 0;
#pragma unroll
  for (int column = 0; column < Rows::kColumns; column += 16) {
    uint32_t a[4], b[4];
    left.read(a, 0, column);
#pragma unroll
    for (int key = 0; key < TILE_KEYS; key += 16) {
      right.read(b, key, column);
      vortex::mma_pair<T>(products, key, a, b);
    }
  }
}

// Adds `left` times 16 rows of an operand, from its column `first`.
template <int Count, typename Reader>
__device__ void add_product(float (&sums)[Count], const uint32_t (&left)[4], const Reader& right,
                            int row, int first = 0) {
#pragma unroll
  for (int column = 0; column < 2 * Count; column += 16) {
    uint32_t b[4];
    right.read(b, row, first + column);
    vortex::mma_pair<T>(sums, column, left, b);
  }
}

template <int Count, typename Columns>
__device__ void add_block(float (&sums)[Count], const Rounded& left, const Columns& block) {
  const auto right = fragments_of<Side::kBTransposed>(block);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) add_product(sums, left[step], right, 16 * step);
}

class Warp {
 public:
  __device__ Warp(const Parameters& parameters, Shared& shared)
      : parameters_(parameters), pass_(parameters.pass), shared_(shared), tile_(shared.tile) {}

  // One leg of the tile.
  __device__ void process() {
    const Problem& problem = pass_.problem;
    const Range inner = uniform(blocks_of(problem, tile_, first_warp_row(), WARP_ROWS).inner);
    GroupWalk blocks = {{problem, tile_}, warp_uniform(tile_.end_block), inner};
    const Terms own_terms(pass_, tile_, first_thread_row());
    const bool ragged = warp_uniform(!tile_.has_row(first_warp_row() + 15));
    load_next(blocks, 0);
    for (int stage = 0; !blocks.done(); stage ^= STAGES - 1) {
      const Block block = blocks.take(problem, tile_);
      vortex::sync_copies();
      if (STAGES == 2) load_next(blocks, stage ^ 1);
      const Terms terms = TRANSPOSED ? Terms(shared_.row_terms[stage]) : own_terms;
      step(stage, {problem, tile_, first_thread_row(), block, blocks.walk}, terms, ragged);
      if (SUMS_QUERIES || STAGES == 1) __syncthreads();
      if (STAGES == 1) load_next(blocks, 0);
      if constexpr (SUMS_QUERIES) add_to_queries<0>(block.index);
    }
  }

  __device__ void finish() const { gradients_.store(pass_, tile_, first_thread_row()); }

 private:
  __device__ void load_next(const GroupWalk& blocks, int stage) {
    if (!blocks.done()) {
      const int block = blocks.walk.block(), head = head_of_blocks(tile_);
      load_rows(shared_.first_blocks[stage],
                KeyRows(parameters_.first_block, tile_, head).of(block));
      load_rows(shared_.second_blocks[stage],
                KeyRows(parameters_.second_block, tile_, head).of(block));
      if constexpr (TRANSPOSED) {
        vortex::copy_bytes<kThreads, sizeof(shared_.row_terms[0])>(
            vortex::shared_address(shared_.row_terms[stage]),
            reinterpret_cast<unsigned char*>(slot_in(pass_.row_terms, tile_, block)));
      }
    }
    vortex::commit_copies();
  }

  __device__ void step(int stage, const ScorePlace& at, const Terms& terms, bool ragged) {
    Scores products;
    multiply(products, shared_.first_tile, shared_.first_blocks[stage]);
    Weights<kFewRegisters, Terms> weights(products, at, terms, ragged);
    if (SECOND_GRADIENT)
      add_block(gradients_.second, weights.rounded, shared_.second_blocks[stage]);
    if constexpr (FIRST_GRADIENT) {
      Rounded score_gradients;
      multiply(products, shared_.second_tile[0], shared_.second_blocks[stage]);
      weights.differentiate(score_gradients, products, pass_);
      if constexpr (SUMS_QUERIES) write_for_queries(score_gradients);
      add_block(gradients_.first, score_gradients, shared_.first_blocks[stage]);
    }
  }

  __device__ void write_for_queries(const Rounded& gradients) {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; i += 2) {
      shared_.score_gradients[0].at<uint32_t>(first_thread_row() + 8 * half_of(i),
                                              column_of(i) + first_column()) =
          gradients[i / 8][i / 2 % 4];
    }
  }

  // A warp takes one slab of the queries. Warps with the same slab share out its columns.
  template <int First>
  __device__ void add_to_queries(int block) {
    constexpr int kEnd = First + kSumColumns < HEAD_DIM ? First + kSumColumns : HEAD_DIM;
    const int warp = warp_uniform(threadIdx.x / 32), slab = warp % 4;
    if (First / kSumColumns % ceil_div(TILE_ROWS, kSlotRows) == warp / 4) {
      const auto gradients = fragments_of<Side::kBTransposed>(shared_.score_gradients[0]);
      const auto keys = fragments_of<Side::kBTransposed>(shared_.first_tile);
      float sums[(kEnd - First) / 2] = {};
#pragma unroll
      for (int row = 0; row < TILE_ROWS; row += 16) {
        uint32_t read[4];
        gradients.read(read, row, 16 * slab);
        add_product(sums, {read[0], read[2], read[1], read[3]}, keys, row, First);
      }
      add_sums(sums_of(slot_in(pass_.query_sums, tile_, block), slab), sums, First);
    }
    if constexpr (kEnd < HEAD_DIM) add_to_queries<kEnd>(block);
  }

  const Parameters& parameters_;
  const Pass& pass_;
  Shared& shared_;
  const Tile& tile_;
  TileGradients gradients_;
};

static __global__ void __launch_bounds__(kThreads, 1)
    portable_attention_backward(const __grid_constant__ Parameters parameters) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory);
  const Tile& tile = shared.tile;
  const Problem& problem = parameters.pass.problem;
  if (threadIdx.x == 0) (shared.legs = Legs(parameters.pass)).next(problem, shared.tile);
  __syncthreads();
  if (warp_uniform(tile.batch) < 0) return;
  load_rows(shared.first_tile, rows_of_tile(parameters.first_tile, tile));
  if constexpr (FIRST_GRADIENT) {
    load_rows(shared.second_tile[0], rows_of_tile(parameters.second_tile, tile));
  }
  Warp warp(parameters, shared);
  while (true) {
    warp.process();
    const bool last = is_last_leg(tile);
    vortex::sync_copies();
    if (last) break;
    if (threadIdx.x == 0) shared.legs.next(problem, shared.tile);
    __syncthreads();
  }
  warp.finish();
}

VORTEX_ENTRY cudaError_t differentiate(BACKWARD_PARAMETERS, cudaStream_t stream) {
  static_assert(sizeof(Shared) <= vortex::kMostSharedBytes,
                "these tiles do not fit in shared memory");
  const Parameters parameters = {BACKWARD_PASS, q, second, k, v};
  const dim3 tiles(parameters.pass.problem.units());
  return launch_with_rows(BACKWARD_ROW_WORK(parameters.pass), stream, [&] {
    return vortex::launch<portable_attention_backward>({tiles, kThreads, sizeof(Shared)}, stream,
                                                       parameters);
  });
}

}  // namespace attention
