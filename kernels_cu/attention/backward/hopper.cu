// A backward pass on Hopper: persistent and warp-specialised. pass.cuh says what a pass computes.
//
// Roles. In warpgroup 0, one warp schedules tiles and loads their operands, two load the blocks of
// one operand each, and one rounds dQ; see tender.cuh. Each further warpgroup computes 64 rows of
// the tile. With SUMS_QUERIES they take turns at dQ: one multiplies the whole tile's dS by K, while
// the others go on. That also staggers them, so that one's exponentials meet another's products.
//
// Layout. Operands lie in shared memory as swizzled panels, zero past the end of the sequence. P
// and dS go into their products from registers. For dQ, dS also goes to the buffer of the warpgroup
// whose turn it is. K and V in registers gain 4% at D=64, but ptxas 13.0 lets dS overwrite them.
// Each query's terms are read while no product competes for shared memory, which gains 10%.
// Neither prefetching blocks to L2 nor starting tiles at different blocks gains anything.
//
// Barriers. Tiles and each operand pass through a ring of mbarriers. Each buffer of dS has a named
// barrier, at which its reader waits for the others. With kLate, an mbarrier says that it has been
// read. Otherwise a warpgroup has had its own turn before it writes there again, for which it
// waited for that reader.

#include <vortex/wgmma.cuh>

#include "../hopper/boxes.cuh"
#include "../hopper/producer.cuh"
#include "../hopper/products.cuh"
#include "tender.cuh"

namespace attention {

using FirstTile = vortex::SwizzledTile<TILE_ROWS, HEAD_DIM>;
using SecondTile = vortex::SwizzledTile<TILE_ROWS, VALUE_DIM>;
using FirstBlock = vortex::SwizzledTile<TILE_KEYS, HEAD_DIM>;
using SecondBlock = vortex::SwizzledTile<TILE_KEYS, VALUE_DIM>;
using ScoreTile = vortex::SwizzledTile<TILE_ROWS, kSlotRows>;

// dV's product still runs while dS is worked out.
constexpr bool kValuesRunOn = SECOND_GRADIENT && OVERLAP;
// Reads of shared memory wait behind products that take both operands from it. So where registers
// allow, a block's offsets are read under the last product of the block before, and dP starts from
// minus delta.
constexpr bool kCrowded =
    kBendsScores || ((MASK || DROPOUT || ALIBI) && HEAD_DIM + VALUE_DIM > 128);
constexpr bool kReadsAhead = TRANSPOSED && OVERLAP && !kCrowded;
constexpr bool kCentred = FIRST_GRADIENT && OVERLAP && !kCrowded && !DROPOUT;
// Of three warpgroups, each works out dQ a block late, or it would wait for the one before it. Two
// are faster in step, as they have fewer stages to drift apart in.
constexpr bool kLate = SUMS_QUERIES && kConsumerGroups > 2;
using Terms = RowTerms<kReadsAhead>;
// The columns of dQ in one product, as far as the registers allow.
constexpr int kSumColumns =
    HEAD_DIM < 64 || (HEAD_DIM <= 128 && HEAD_DIM + VALUE_DIM <= 256) ? HEAD_DIM : 64;

static_assert(kConsumerGroups > 1 || !SUMS_QUERIES, "taking turns needs two buffers of dS");

struct Parameters {
  vortex::TileMap<FirstTile> first_tile;
  vortex::TileMap<SecondTile> second_tile;
  vortex::TileMap<FirstBlock> first_block;
  vortex::TileMap<SecondBlock> second_block;
  Pass pass;
};

// Arrays that a pass does not use have no elements.
struct Shared {
  FirstTile first_tiles[QUERY_STAGES];
  SecondTile second_tiles[FIRST_GRADIENT ? QUERY_STAGES : 0];
  FirstBlock first_blocks[STAGES];
  SecondBlock second_blocks[SECOND_STAGES];
  ScoreTile score_gradients[SUMS_QUERIES ? kConsumerGroups : 0];
  float4 staged_sums[STAGED_OUTPUT ? kConsumerWarps * 4 * HEAD_DIM : 0];
  alignas(16) float row_terms[STAGES][TRANSPOSED ? kSlotTerms : 1];  // arrive with the first block

  TileQueue tiles;
  vortex::Ring<QUERY_STAGES> tile_ring;
  vortex::Ring<STAGES> first_ring;
  vortex::Ring<SECOND_STAGES> second_ring;
  vortex::Ring<kConsumerGroups> turns;  // Only its barriers for empty buffers of dS are used.
  vortex::Barrier tile_nearly_loaded;
  vortex::Barrier added[TileQueue::kStages];  // The leg at that stage has added its all to dQ.
  uint32_t to_round;

  __device__ void init_barriers() {
    to_round = blockIdx.x;
    tiles.ring.init(kConsumerWarps + 2 + TENDS_SUMS);  // those in warpgroup 0 read it too
    for (vortex::Barrier& each : added) each.init(kConsumerWarps);
    tile_ring.init(kConsumerWarps);
    first_ring.init(kConsumerWarps);
    second_ring.init(kConsumerWarps);
    turns.init(4);
    tile_nearly_loaded.init(1);
    vortex::publish_barriers();
  }
};

__device__ void schedule_and_load_tiles(const Parameters& parameters, Shared& shared) {
  vortex::RingPosition<QUERY_STAGES> at;
  Tender tender(parameters.pass);
  const auto load = [&](const Tile& tile) {
    const int3 box = sequence_box<TILE_ROWS>(tile.batch, head_of_tile(tile), tile.first_query,
                                             tile.query_start, tile.query_len);
    if (QUERY_STAGES == 1 && vortex::elect_one()) {
      parameters.first_tile.prefetch_box(box);
      if (FIRST_GRADIENT) parameters.second_tile.prefetch_box(box);
    }
    if (TENDS_SUMS) tender.await_sums(tile);
    shared.tile_ring.wait_empty(at);
    if (vortex::elect_one()) {
      constexpr auto kOnce = vortex::Reuse::kOnce;
      vortex::Barrier& full = shared.tile_ring.full[at.stage];
      if constexpr (FIRST_GRADIENT) {
        parameters.second_tile.load<kOnce, false>(shared.second_tiles[at.stage], TILE_ROWS, box,
                                                  full);
      }
      parameters.first_tile.load<kOnce>(shared.first_tiles[at.stage], TILE_ROWS, box, full);
    }
    at.advance();
  };
  int parity = 0;
  schedule(Legs(parameters.pass), parameters.pass.problem, shared, [&](const Tile& leg) {
    if (is_first_leg(leg)) load(leg);
    if (TENDS_SUMS) tender.clear_ahead(leg, shared.tile_nearly_loaded, parity);
    parity ^= 1;
  });
}

__device__ void load_first_blocks(const Parameters& parameters, Shared& shared) {
  const Pass& pass = parameters.pass;
  const auto load = [&](const Tile& tile, const BlockWalk& walk, int stage) {
    const int block = walk.block();
    vortex::Barrier& full = shared.first_ring.full[stage];
    if constexpr (TRANSPOSED) {
      constexpr int kBytes = sizeof(shared.row_terms[0]);
      full.expect(kBytes);
      vortex::bulk_load(shared.row_terms[stage], slot_in(pass.row_terms, tile, block), kBytes,
                        full);
    }
    parameters.first_block.load<vortex::Reuse::kNormal>(
        shared.first_blocks[stage], TILE_KEYS, key_box(tile, head_of_blocks(tile), block), full);
  };
  load_blocks<true>(pass.problem, shared, shared.first_ring, load);
}

__device__ void load_second_blocks(const Parameters& parameters, Shared& shared) {
  const auto load = [&](const Tile& tile, const BlockWalk& walk, int stage) {
    const int block = walk.block();
    parameters.second_block.load<vortex::Reuse::kNormal>(shared.second_blocks[stage], TILE_KEYS,
                                                         key_box(tile, head_of_blocks(tile), block),
                                                         shared.second_ring.full[stage]);
  };
  load_blocks<false>(parameters.pass.problem, shared, shared.second_ring, load);
}

__device__ void tend_sums(const Pass& pass, Shared& shared) {
  Tender tender(pass);
  shared.tiles.for_each_at([&](const Tile& leg, TileQueue::Position at) {
    tender.accompany(leg, shared.added[at.stage], at.parity, shared.to_round);
  });
  pass.ledger.next_to_round(blockIdx.x) = shared.to_round;
}

class Consumer {
 public:
  __device__ Consumer(const Pass& pass, Shared& shared, int warp)
      : pass_(pass), shared_(shared), warp_(warp) {}

  __device__ void process(const Tile& tile) {
    const Problem& problem = pass_.problem;
    const Range inner = uniform(blocks_of(problem, tile, 64 * group(), 64).inner);
    GroupWalk blocks = {{problem, tile}, vortex::warp_uniform(tile.end_block), inner};
    Terms terms(pass_, tile, first_row());
    const int ragged = vortex::warp_uniform(!tile.has_row(16 * warp_ + 15));
    if (vortex::warp_uniform(is_first_leg(tile))) shared_.tile_ring.wait_full(tile_at_);
    if (kReadsAhead && !blocks.done()) receive_first(terms, first_at_);
    int owed = -1;  // the block whose dQ this warpgroup has yet to work out
    while (!blocks.done()) {
      const Block block = blocks.take(problem, tile);
      step({problem, tile, first_row(), block, blocks.walk}, terms, ragged);
      if constexpr (SUMS_QUERIES) {
        const int own = turn_.stage == group() ? block.index : -1, due = kLate ? owed : own;
        if (due >= 0) add_to_queries(tile, due);
        owed = own;
        turn_.advance();
      }
    }
    if constexpr (kLate) {
      if (owed >= 0) add_to_queries(tile, owed);
    }
    if (vortex::warp_uniform(is_last_leg(tile))) {
      shared_.tile_ring.release(tile_at_);
      gradients_.store(pass_, tile, first_row());
      gradients_ = {};
      // Unlike wait_for_stores, this waits until the additions are done.
      if (TENDS_SUMS && STAGED_OUTPUT) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    }
    if constexpr (TENDS_SUMS) {
      __syncwarp();
      if (vortex::elect_one()) shared_.added[&tile - shared_.tiles.tiles].arrive();
    }
  }

 private:
  // With OVERLAP, dP runs under the exponentials. Without, P is rounded first, to save registers.
  __device__ void step(const ScorePlace& at, Terms& terms, int ragged) {
    Scores products, gradients;
    if constexpr (!kReadsAhead) receive_first(terms, first_at_);
    if constexpr (kCentred) {
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 2; ++i) gradients[i] = -terms(kDelta, i);
      vortex::pin(gradients);
    }
    start_products(products, first_tile(), first_block());
    if constexpr (FIRST_GRADIENT && OVERLAP) {
      shared_.second_ring.wait_full(second_at_);
      start_products(gradients, second_tile(), second_block(), kCentred);
    }
    finish<FIRST_GRADIENT && OVERLAP>(products);
    Weights<!OVERLAP, Terms> weights(products, at, terms, ragged);
    if constexpr (!FIRST_GRADIENT) {
      shared_.first_ring.release(first_at_);
      shared_.second_ring.wait_full(second_at_);
      start_sum(gradients_.second, weights.rounded, second_block());
      if (kReadsAhead && !at.next.done()) receive_first(terms, first_at_);
      vortex::wgmma_wait<0>();
      release_second();
    } else {
      if constexpr (!OVERLAP) shared_.second_ring.wait_full(second_at_);
      if constexpr (SECOND_GRADIENT) start_sum(gradients_.second, weights.rounded, second_block());
      if constexpr (!OVERLAP) start_products(gradients, second_tile(), second_block());
      if constexpr (kLate) shared_.turns.wait_empty(turn_);
      finish<kValuesRunOn>(gradients);
      if constexpr (!kValuesRunOn) release_second();
      Rounded score_gradients;
      weights.differentiate<kCentred>(score_gradients, gradients, pass_);
      if constexpr (SUMS_QUERIES) write_for_queries(score_gradients);
      start_sum(gradients_.first, score_gradients, first_block());
      if constexpr (SUMS_QUERIES) {
        vortex::publish_shared_writes();
        if (turn_.stage != group())
          vortex::named_barrier_arrive(1 + turn_.stage, 128 * kConsumerGroups);
      }
      if constexpr (kValuesRunOn) {
        vortex::wgmma_wait<1>();
        release_second();
      }
      auto next = first_at_;
      next.advance();
      if (kReadsAhead && !at.next.done()) receive_first(terms, next);
      finish<0>(gradients_.first);
      shared_.first_ring.release(first_at_);
    }
  }

  __device__ void receive_first(Terms& terms, vortex::RingPosition<STAGES> at) {
    shared_.first_ring.wait_full(at);
    if (TRANSPOSED) terms = Terms(shared_.row_terms[at.stage]);
  }

  __device__ void release_second() {
    if constexpr (SECOND_GRADIENT) vortex::pin(gradients_.second);
    shared_.second_ring.release(second_at_);
  }

  template <typename Rows, typename Columns>
  __device__ void start_products(Scores& products, const Rows& tile, const Columns& block,
                                 bool add = false) const {
    const vortex::SharedOperand left(tile, 64 * group());
    start_product(products, left, vortex::SharedOperand(block), add);
  }

  template <int Pending, int Count>
  __device__ static void finish(float (&results)[Count]) {
    vortex::wgmma_wait<Pending>();
    vortex::pin(results);
  }

  __device__ void write_for_queries(const Rounded& gradients) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      shared_.score_gradients[turn_.stage].store_fragment(gradients[step], 16 * warp_, 16 * step);
    }
  }

  __device__ void add_to_queries(const Tile& tile, int block) {
    vortex::named_barrier_sync(1 + group(), 128 * kConsumerGroups);
    if (STAGED_OUTPUT) {
      vortex::wait_for_stores();
      __syncwarp();
    }
    // A loop, or ptxas would hold several products at once.
    constexpr int kWhole = HEAD_DIM / kSumColumns * kSumColumns;
#pragma unroll 1
    for (int first = 0; first < kWhole; first += kSumColumns)
      add_columns<kSumColumns>(tile, block, first);
    if constexpr (kWhole < HEAD_DIM) add_columns<HEAD_DIM - kWhole>(tile, block, kWhole);
  }

  // With STAGED_OUTPUT they go through shared memory, which frees the warps sooner.
  template <int Columns>
  __device__ void add_columns(const Tile& tile, int block, int first) {
    float sums[Columns / 2];
    start_sum_over_rows(sums, shared_.score_gradients[group()], first_tile(), first);
    float4* to = sums_of(slot_in(pass_.query_sums, tile, block), warp_ % 4);
    finish<0>(sums);
    if (kLate && first + Columns == HEAD_DIM && vortex::elect_one())
      shared_.turns.empty[group()].arrive();
    if (!STAGED_OUTPUT) return add_sums(to, sums, first);
    float4* staged = shared_.staged_sums + 4 * (warp_ * HEAD_DIM + first);
#pragma unroll
    for (int i = 0; i < Columns / 2; i += 4) {
      staged[8 * i + vortex::lane_index()] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
    vortex::publish_shared_writes();
    __syncwarp();
    if (vortex::elect_one()) vortex::bulk_add(to + 4 * first, staged, 64 * Columns);
  }

  __device__ int group() const { return warp_ >> 2; }
  __device__ int first_row() const { return 16 * warp_ + vortex::lane_index() / 4; }
  __device__ const FirstTile& first_tile() const { return shared_.first_tiles[tile_at_.stage]; }
  __device__ const SecondTile& second_tile() const { return shared_.second_tiles[tile_at_.stage]; }
  __device__ const FirstBlock& first_block() const { return shared_.first_blocks[first_at_.stage]; }
  __device__ const SecondBlock& second_block() const {
    return shared_.second_blocks[second_at_.stage];
  }

  const Pass& pass_;
  Shared& shared_;
  const int warp_;                              // among the consumers
  vortex::RingPosition<kConsumerGroups> turn_;  // the warpgroup that computes dQ for this block
  vortex::RingPosition<QUERY_STAGES> tile_at_;
  vortex::RingPosition<STAGES> first_at_;
  vortex::RingPosition<SECOND_STAGES> second_at_;
  TileGradients gradients_;
};

static __global__ void __launch_bounds__(kThreads, RESIDENT_BLOCKS)
    hopper_attention_backward(const __grid_constant__ Parameters parameters) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory);
  const int warp = vortex::warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) shared.init_barriers();
  clear_spare_columns(shared.first_tiles, QUERY_STAGES);
  clear_spare_columns(shared.second_tiles, FIRST_GRADIENT ? QUERY_STAGES : 0);
  clear_spare_columns(shared.first_blocks, STAGES);
  clear_spare_columns(shared.second_blocks, SECOND_STAGES);
  __syncthreads();
  // A later pass reads nothing of an earlier one's, so it starts on each SM that has come free.
  if (SECOND_GRADIENT) vortex::wait_for_previous_kernel();
  vortex::allow_next_kernel();

  if (warp < 4) {
    vortex::shrink_warpgroup_registers<kProducerRegisters>();
    if (warp == 0) {
      schedule_and_load_tiles(parameters, shared);
    } else if (warp == 1) {
      load_first_blocks(parameters, shared);
    } else if (warp == 2) {
      load_second_blocks(parameters, shared);
    } else if (TENDS_SUMS) {
      tend_sums(parameters.pass, shared);
    }
  } else {
    vortex::grow_warpgroup_registers<kConsumerRegisters>();
    Consumer consumer(parameters.pass, shared, warp - 4);
    shared.tiles.for_each([&](const Tile& tile) { consumer.process(tile); });
    if (STAGED_OUTPUT) vortex::wait_for_stores();
    if (!SECOND_GRADIENT) vortex::wait_for_previous_kernel();
  }
}

VORTEX_ENTRY cudaError_t differentiate(BACKWARD_PARAMETERS, cudaStream_t stream) {
  static_assert(sizeof(Shared) <= vortex::kMostSharedBytes,
                "these tiles do not fit in shared memory");
  Parameters parameters = {};
  parameters.pass = BACKWARD_PASS;
  VORTEX_TRY(parameters.first_tile.init(sequence_rows(q, TILE_ROWS)));
  VORTEX_TRY(parameters.second_tile.init(sequence_rows(second, TILE_ROWS)));
  VORTEX_TRY(parameters.first_block.init(key_rows(k)));
  VORTEX_TRY(parameters.second_block.init(key_rows(v)));
  const dim3 workers(min(parameters.pass.problem.units(), multiprocessors * RESIDENT_BLOCKS));
  return launch_with_rows(BACKWARD_ROW_WORK(parameters.pass), stream, [&] {
    return vortex::launch<hopper_attention_backward>(
        {workers, kThreads, sizeof(Shared), /*overlap_previous=*/true}, stream, parameters);
  });
}

}  // namespace attention
