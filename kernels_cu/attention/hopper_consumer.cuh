// A consumer warpgroup of the Hopper kernel: 64 rows of each tile, from Q to the output.
#pragma once

#include <vortex/wgmma.cuh>

#include "epilogue.cuh"
#include "hopper_shared.cuh"
#include "mask.cuh"
#include "softmax.cuh"

namespace attention {

class Consumer {
 public:
  __device__ Consumer(const Parameters& parameters, Shared& shared, int warp)
      : parameters_(parameters), problem_(parameters.problem), shared_(shared), warp_(warp) {
    if (group() == kConsumerGroups - 1) pass_turn();
  }

  __device__ void process(const Tile& tile) {
    // The band may leave this warpgroup fewer blocks than the tile as a whole.
    const BlockRanges ranges = blocks_of(problem_, tile, 64 * group(), 64);
    BlockWalk walk(problem_, tile);
    const int end =
        vortex::warp_uniform(tile.has_row(64 * group()) ? min(ranges.touched.end, walk.end()) : 0);
    inner_ = {vortex::warp_uniform(ranges.inner.begin), vortex::warp_uniform(ranges.inner.end)};
    if (LEFT_BOUND) skip_until(min(vortex::warp_uniform(ranges.touched.begin), end), walk, tile);

    Accumulator output = {};
    Softmax softmax(problem_);
    shared_.query_ring.wait_full(query_at_);
    if (walk.block() >= end) {
      shared_.query_ring.release(query_at_);
    } else if constexpr (OVERLAP) {
      attend_overlapped(output, softmax, walk, end, tile);
    } else {
      attend_in_order(output, softmax, walk, end, tile);
    }
    skip_until(walk.end(), walk, tile);

    normalise(output, softmax, problem_, tile, first_row());
    // TMA stops at the end of the tensor, but not at the end of a packed sequence.
    if (STAGED_OUTPUT && (!VARLEN || tile.has_row(16 * warp_ + 15))) {
      store_through_shared(output, tile);
    } else {
      store_from_registers(output, problem_, tile, first_row());
    }
  }

 private:
  static constexpr int kKeySteps = TILE_KEYS / 16;
  using Scores = float[TILE_KEYS / 2];
  using Weights = uint32_t[kKeySteps][4];

  // One step at a time. The other warpgroups keep the tensor cores busy during the softmax.
  __device__ void attend_in_order(Accumulator& output, Softmax& softmax, BlockWalk& walk, int end,
                                  const Tile& tile) {
    do {
      Scores scores;
      Weights weights;
      start_scores(scores);
      pass_turn();
      finish_scores<0>(scores, softmax, walk, end, tile);
      softmax.rescale(output);
      round_weights(weights, scores);
      start_output(output, weights);
      finish_output(output);
    } while (walk.block() < end);
  }

  __device__ void attend_overlapped(Accumulator& output, Softmax& softmax, BlockWalk& walk, int end,
                                    const Tile& tile) {
    Weights weights;
    {
      Scores scores;
      start_scores(scores);
      pass_turn();
      finish_scores<0>(scores, softmax, walk, end, tile);
      round_weights(weights, scores);
    }
    while (walk.block() < end) {
      Scores scores;
      start_scores(scores);
      start_output(output, weights);
      pass_turn();
      finish_scores<1>(scores, softmax, walk, end, tile);
      vortex::pin(scores);
      finish_output(output);
      softmax.rescale(output);
      round_weights(weights, scores);
    }
    start_output(output, weights);
    finish_output(output);
  }

  // Q stays in shared memory. Held in registers, ptxas 13.0 can let P overwrite it.
  __device__ void start_scores(Scores& scores) {
    const vortex::SharedOperand queries(shared_.queries[query_at_.stage], 64 * group());
    const vortex::SharedOperand keys(shared_.keys[key_at_.stage]);
    shared_.key_ring.wait_full(key_at_);
    wait_turn();
    vortex::wgmma_begin();
#pragma unroll
    for (int column = 0; column < HEAD_DIM; column += 16) {
      vortex::wgmma<T, false>(scores, queries.descriptor(0, column), keys.descriptor(0, column),
                              column > 0);
    }
    vortex::wgmma_commit();
  }

  // Turns the block's scores into weights, while Pending later products run, and moves on.
  template <int Pending>
  __device__ void finish_scores(Scores& scores, Softmax& softmax, BlockWalk& walk, int end,
                                const Tile& tile) {
    const int block = walk.block();
    const bool needs_mask = walk.needs_mask();
    walk.advance(problem_, tile);
    vortex::wgmma_wait<Pending>();
    vortex::pin(scores);
    shared_.key_ring.release(key_at_);
    if (walk.block() >= end) shared_.query_ring.release(query_at_);

    scale_first(scores, problem_);
    if (needs_mask) apply_mask_tensor(scores, problem_, tile, first_row(), block);
    if (kBandHasEdges && (block >= inner_.end || (LEFT_BOUND && block < inner_.begin))) {
      hide_outside_band(scores, problem_, tile, first_row(), block);
    }
    if (walk.needs_mask()) prefetch_mask(problem_, tile, first_row(), walk.block());
    softmax.update(scores);
  }

  // Scores come out of one product in the order in which the next takes its left operand.
  __device__ static void round_weights(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < 4 * kKeySteps; ++i) {
      weights[i / 4][i % 4] = vortex::pack_pair<T>(scores[2 * i], scores[2 * i + 1]);
    }
  }

  __device__ void start_output(Accumulator& output, Weights& weights) {
    const vortex::SharedOperand values(shared_.values[value_at_.stage]);
    shared_.value_ring.wait_full(value_at_);
    vortex::pin(output);
    vortex::pin(weights);
    vortex::wgmma_begin();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      vortex::wgmma<T, true>(output, weights[step], values.descriptor(16 * step, 0), true);
    }
    vortex::wgmma_commit();
  }

  __device__ void finish_output(Accumulator& output) {
    vortex::wgmma_wait<0>();
    vortex::pin(output);
    shared_.value_ring.release(value_at_);
  }

  // Goes through the barriers of blocks that only other warpgroups need.
  __device__ void skip_until(int end, BlockWalk& walk, const Tile& tile) {
#pragma unroll 1
    for (; walk.block() < end; walk.advance(problem_, tile)) {
      wait_turn();
      pass_turn();
      shared_.key_ring.wait_full(key_at_);
      shared_.key_ring.release(key_at_);
      shared_.value_ring.wait_full(value_at_);
      shared_.value_ring.release(value_at_);
    }
  }

  __device__ void store_through_shared(const Accumulator& output, const Tile& tile) {
    OutputTile& staging = shared_.output_tile(warp_);
    vortex::wait_for_stores();
    __syncwarp();
#pragma unroll
    for (int column = 0; column < VALUE_DIM; column += 16) {
      uint32_t fragment[4] = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = column / 2 + 2 * j;
        if (i < VALUE_DIM / 2) fragment[j] = vortex::pack_pair<T>(output[i], output[i + 1]);
      }
      staging.store_fragment(fragment, 0, column);
    }
    vortex::publish_shared_writes();
    __syncwarp();
    if (vortex::elect_one()) {
      parameters_.output.store(staging, {tile.head, output_query(tile, 16 * warp_), tile.batch});
    }
  }

  // Taking turns staggers the warpgroups, so that one's softmax meets another's products.
  __device__ void wait_turn() const {
    if constexpr (TAKE_TURNS) vortex::named_barrier_sync(1 + group(), 256);
  }
  __device__ void pass_turn() const {
    if constexpr (TAKE_TURNS) {
      vortex::named_barrier_arrive(group() + 1 == kConsumerGroups ? 1 : group() + 2, 256);
    }
  }

  __device__ int group() const { return warp_ >> 2; }
  __device__ int first_row() const { return 16 * warp_ + vortex::lane_index() / 4; }

  const Parameters& parameters_;
  const Problem& problem_;
  Shared& shared_;
  const int warp_;  // among the consumers
  vortex::RingPosition<QUERY_STAGES> query_at_;
  vortex::RingPosition<STAGES> key_at_;
  vortex::RingPosition<STAGES> value_at_;
  Range inner_;
};

}  // namespace attention
