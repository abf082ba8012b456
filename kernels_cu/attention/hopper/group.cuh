// A consumer warpgroup's part in the pipeline: which blocks it takes, the buffers that it waits for
// and releases, and how its 64 rows leave. The arithmetic is its caller's.
#pragma once

#include "../common/epilogue.cuh"
#include "../common/score_step.cuh"
#include "shared.cuh"

namespace attention {

template <typename Keys>
class ConsumerGroup {
 public:
  __device__ ConsumerGroup(const Parameters<Keys>& parameters, Shared<Keys>& shared, int warp)
      : parameters(parameters), problem(parameters.problem), shared(shared), warp_(warp) {
    if (index() == kConsumerGroups - 1) pass_turn();
  }

  // Returns when the tile's queries have arrived.
  __device__ GroupWalk begin(const Tile& tile) {
    using vortex::warp_uniform;
    const BlockRanges ranges = blocks_of(problem, tile, first_tile_row(), 64);
    BlockWalk walk(problem, tile);
    const int end =
        warp_uniform(tile.has_row(first_tile_row()) ? min(ranges.touched.end, walk.end()) : 0);
    if (LEFT_BOUND) skip_until(min(warp_uniform(ranges.touched.begin), end), walk, tile);
    shared.query_ring.wait_full(query_at_);
    if (walk.block() >= end) release_queries();
    return {walk, end, uniform(ranges.inner)};
  }

  __device__ QueryTile& queries() const { return shared.queries[query_at_.stage]; }

  // These two return the stage that holds the block. `ahead` looks past one that is still held.
  __device__ int wait_keys(bool ahead = false) {
    vortex::RingPosition<STAGES> at = key_at_;
    if (ahead) at.advance();
    shared.key_ring.wait_full(at);
    acquire_copies();
    return at.stage;
  }
  __device__ int wait_values() {
    shared.value_ring.wait_full(value_at_);
    acquire_copies();
    return value_at_.stage;
  }

  __device__ void release_queries() { shared.query_ring.release(query_at_); }
  __device__ void release_keys() { shared.key_ring.release(key_at_); }
  // After the last block, this releases the queries too.
  __device__ void release_keys(const GroupWalk& rest) {
    release_keys();
    if (rest.done()) release_queries();
  }
  __device__ void release_values() { shared.value_ring.release(value_at_); }

  __device__ ScorePlace place_of(const Block& block, const GroupWalk& rest,
                                 const Tile& tile) const {
    const auto* bias = reinterpret_cast<const BiasSlab*>(shared.bias + key_at_.stage) + warp_;
    return {problem, tile, first_row(), block, rest.walk, bias};
  }

  template <typename RunningSoftmax>
  __device__ void finish(Accumulator& output, const RunningSoftmax& softmax, GroupWalk& rest,
                         const Tile& tile) {
    skip_until(rest.walk.end(), rest.walk, tile);
    normalise(output, softmax, problem, tile, first_row());
    // TMA stops at the end of the tensor, but not at the end of a packed sequence.
    if (STAGED_OUTPUT && (!VARLEN || tile.has_row(16 * warp_ + 15))) {
      store_through_shared(output, shared.output_tile(warp_), parameters.output, tile, 16 * warp_);
    } else {
      store_from_registers(output, problem, tile, first_row());
    }
  }

  // Taking turns staggers the warpgroups, so that one's softmax meets another's products. Each
  // takes one turn for each block.
  __device__ void wait_turn() const {
    if constexpr (TAKE_TURNS) vortex::named_barrier_sync(1 + index(), 256);
  }
  __device__ void pass_turn() const {
    if constexpr (TAKE_TURNS) {
      vortex::named_barrier_arrive(index() + 1 == kConsumerGroups ? 1 : index() + 2, 256);
    }
  }

  __device__ void sync() const { vortex::named_barrier_sync(1 + kConsumerGroups + index(), 128); }

  __device__ int index() const { return warp_ >> 2; }
  // With LATENT, all warpgroups have the same rows.
  __device__ int first_tile_row() const { return LATENT ? 0 : 64 * index(); }
  __device__ int first_row() const {
    return 16 * (LATENT ? warp_ % 4 : warp_) + vortex::lane_index() / 4;
  }

  const Parameters<Keys>& parameters;
  const Problem& problem;
  Shared<Keys>& shared;

 private:
  // Unlike TMA, cp.async writes as a thread does, and its warp has gone on before the data arrives.
  __device__ static void acquire_copies() {
    if (Problem::kScattered && !FP8_CACHE) vortex::publish_shared_writes();
  }

  // Goes through the barriers of blocks that only other warpgroups need.
  __device__ void skip_until(int end, BlockWalk& walk, const Tile& tile) {
#pragma unroll 1
    for (; walk.block() < end; walk.advance(problem, tile)) {
      wait_turn();
      pass_turn();
      wait_keys();
      release_keys();
      wait_values();
      release_values();
    }
  }

  const int warp_;  // among the consumers
  vortex::RingPosition<QUERY_STAGES> query_at_;
  vortex::RingPosition<STAGES> key_at_;
  vortex::RingPosition<STAGES> value_at_;
};

}  // namespace attention
