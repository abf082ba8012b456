// The warps that bring scattered keys, such as a cache of pages, to a Hopper kernel.
//
// TMA takes a box for each run of keys that lie together. It cannot gather fewer than eight rows,
// or leave out those past a sequence's end, so there all the lanes of a loading warp copy with
// cp.async. FP8 then goes to further warpgroups, which widen it unless the tile has few rows.
// Latent rows that TMA cannot bring are all copied by one such warpgroup.
#pragma once

#include <vortex/async_copy.cuh>

#include "../../keys/rows.cuh"
#include "../boxes.cuh"
#include "../producer.cuh"
#include "../shared.cuh"
#include "few_rows.cuh"

namespace attention {

// Some columns of a cache, for the same columns of a tile. First is the start of a panel.
template <typename To, int First = 0, int End = To::kColumns>
class ScatteredColumns {
 public:
  cudaError_t init(const Input& cache) {
    cache_ = cache;
    cache_.data += First;
    return kBoxed ? map_.init(rows_of(cache_, 1, Problem::kRunKeys)) : cudaSuccess;
  }

  __device__ void prefetch() const {
    if (kBoxed) map_.prefetch();
  }

  // Asks L2 for the run of keys at (head, slot, page).
  __device__ void prefetch_run(int3 at) const {
    if (kBoxed) map_.prefetch_box(at);
  }

  // A whole warp calls this, and gives `arrived` one arrival.
  template <typename KeyBlock>
  __device__ void copy(To& to, const KeyBlock& found, int head, vortex::Barrier& arrived) const {
    const bool boxed = kBoxed && vortex::warp_uniform(found.is_whole());
    if (boxed) {
      found.for_each_run([&](int row, int slot, int page) {
        map_.template load_rows<kKeyReuse>(to, row, {head, slot, page}, arrived);
      });
    } else {
      found.template copy<32, First, End>(to, cache_, head, 0, End - First, vortex::lane_index());
      arrived.expect_copies();
    }
    __syncwarp();
    if (vortex::elect_one()) arrived.arrive_expecting(boxed ? 2 * kStored * TILE_KEYS : 0);
  }

 private:
  // Prefill is 16% faster by TMA than by cp.async. Prefetching every page to L2 loses 2%.
  static constexpr bool kBoxed = Problem::kRunKeys % 8 == 0 && !kGroupCopies;
  static constexpr int kStored = stored(End - First);

  vortex::TileMap<To, First, kStored> map_;
  Input cache_;
};

template <bool IsKeys, typename Keys>
__device__ void copy_scattered(const Parameters<Keys>& parameters, Shared<Keys>& shared) {
  vortex::Ring<STAGES>& ring = IsKeys ? shared.key_ring : shared.value_ring;
  walk_blocks<IsKeys, STAGES>(
      parameters.problem, shared, [&](const auto& tile, const BlockWalk& walk, auto at) {
        // The table is read under the wait.
        const auto found = parameters.problem.block_of(tile, walk.block());
        ring.wait_empty(at);
        vortex::Barrier& arrived =
            FP8_CACHE ? shared.stored[2 * at.stage + !IsKeys] : ring.full[at.stage];
        parameters.keys.template copy<IsKeys>(shared.blocks, at.stage, found, tile.kv_head,
                                              arrived);
      });
  vortex::wait_for_copies();
}

template <typename Keys>
__device__ void widen_blocks(const Problem& problem, Shared<Keys>& shared, int group) {
  walk_blocks<false, STAGES>(problem, shared, [&](const Tile& tile, const BlockWalk&, auto at) {
    const auto pass_on = [&](auto& block, vortex::Barrier& full) {
      if (!has_few_rows(tile)) {
        widen<128, true>(block, threadIdx.x % 128);
        vortex::publish_shared_writes();
        __syncwarp();
      }
      if (vortex::elect_one()) full.arrive();
    };
    if (group == 0) {
      shared.stored[2 * at.stage].wait(at.parity);
      pass_on(shared.blocks.keys[at.stage], shared.key_ring.full[at.stage]);
    }
    if (group == kWideningGroups - 1) {
      shared.stored[2 * at.stage + 1].wait(at.parity);
      pass_on(shared.blocks.values[at.stage], shared.value_ring.full[at.stage]);
    }
  });
}

// Fills the two rings of hopper/latent.cu in turn. Each of the four warps gives them an arrival.
template <typename Keys>
__device__ void copy_as_group(const Parameters<Keys>& parameters, Shared<Keys>& shared, int warp) {
  const auto& problem = parameters.problem;
  using KeyBlock = decltype(problem.block_of({}, 0));

  struct Halves : Panels<0, Keys::kColumns, Keys::kSplit> {
    Shared<Keys>& shared;
    vortex::RingPosition<STAGES> at;
    const Input& cache;
    const KeyBlock& next;
    int warp;

    __device__ auto& ring(int part) const { return part ? shared.value_ring : shared.key_ring; }
    __device__ void before(int part) const {
      // FP8 rows pass through registers, so asking L2 for them a block ahead gains 11%.
      if (ROW_BYTES && part == 0) next.prefetch(cache, warp);
      ring(part).wait_empty(at);
    }
    __device__ void after(int part) const {
      ring(part).full[at.stage].expect_copies();
      __syncwarp();
      if (vortex::elect_one()) ring(part).full[at.stage].arrive();
    }
  };

  vortex::RingPosition<STAGES> at;
  shared.tiles.for_each([&](const Tile& tile) {
    if (vortex::warp_uniform(tile.first_block >= tile.end_block)) {
      return walk_tile<true>(problem, shared, tile, at, [](const auto&...) {});
    }
    KeyBlock next = problem.block_of(tile, tile.first_block);
    walk_tile<true>(problem, shared, tile, at, [&](const Tile&, const BlockWalk& walk, auto) {
      const KeyBlock found = MASK ? problem.block_of(tile, walk.block()) : next;
      next = problem.block_of(tile, walk.block() + 1);
      const Halves halves = {{}, shared, at, parameters.keys.cache, next, warp};
      found.template copy_latent<128>(shared.blocks.rows[at.stage], halves, halves.cache, 0,
                                      threadIdx.x % 128);
    });
  });
  vortex::wait_for_copies();
}

}  // namespace attention
