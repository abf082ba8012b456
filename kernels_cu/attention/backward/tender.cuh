// Two warps of each thread block tend the sums of dQ. The scheduler's clears them ahead of the
// pass, and another rounds them behind it.
//
// That hides both under the products, and the sums are in L2 from first to last. Nearly all of the
// gain is from the clearing. Tiles go through the groups in order. Slots to clear are claimed from
// a counter, and those to round are dealt out in rotation. What is left at the end goes to
// round_sums.
//
// A thread block only ever waits for a warp that is clearing a slot. So the pass also ends where
// some of its thread blocks have to wait for an SM.
#pragma once

#include "rows.cuh"

namespace attention {

// A whole warp calls each function together.
class Tender {
 public:
  __device__ explicit Tender(const Pass& pass) : pass_(pass), ledger_(pass.ledger) {}

  // Returns when a tile may add to its sums, and helps to clear them if they are late.
  __device__ void await_sums(const Tile& tile) {
    const int group = group_of(tile);
    while (!has_reached(ledger_.cleared_slots(group), ledger_.group_slots)) clear_before(group + 1);
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  // Clears the sums of later tiles, until the phase of `enough` ends.
  __device__ void clear_ahead(const Tile& leg, vortex::Barrier& enough, int parity) {
    const int ahead = vortex::warp_uniform(group_of(leg)) + 1 + ledger_.groups_ahead;
    // The tiles of the last section start in no order of their groups.
    const bool near_end = ahead > ledger_.groups - pass_.problem.heads_in_last_section;
    while (!has_ended(enough, parity) && clear_before(near_end ? ledger_.groups : ahead)) continue;
  }

  // Rounds until the warps that compute have arrived at `added`, with all of a leg's additions.
  // `to_round` is the next slot. It lies in shared memory, as this warp has few registers.
  __device__ void accompany(const Tile& leg, vortex::Barrier& added, int parity,
                            volatile uint32_t& to_round) {
    while (!has_ended(added, parity)) {
      if (!round_next(to_round)) __nanosleep(1000);
    }
    if (is_last_leg(leg)) add_one(ledger_.finished_tiles(group_of(leg)));
  }

 private:
  __device__ int group_of(const Tile& tile) const {
    return tile.batch * pass_.problem.heads + unsigned(tile.head) / pass_.summed_heads;
  }

  // Clears one slot, unless all before this group are claimed. Returns whether it did.
  __device__ bool clear_before(int group) {
    const uint32_t end = group * ledger_.group_slots;
    uint32_t slot = peek(ledger_.next_to_clear());
    if (slot >= end) return false;
    if (vortex::lane_index() == 0) slot = atomicAdd(&ledger_.next_to_clear(), 1);
    slot = vortex::warp_uniform(slot);
    if (slot >= ledger_.groups * ledger_.group_slots) return false;
    float* start = pass_.query_sums.data + uint64_t{slot} * (kSlotRows * HEAD_DIM);
    float4* sums = sums_of(start, 0) + vortex::lane_index();
#pragma unroll 4
    for (int i = 0; i < HEAD_DIM / 2; ++i) __stcg(sums + 32 * i, {});
    add_one(ledger_.cleared_slots(slot / ledger_.group_slots));
    return true;
  }

  // Rounds this thread block's next slot, if its sums are whole. Returns whether it did.
  __device__ bool round_next(volatile uint32_t& to_round) {
    const uint32_t slot = vortex::warp_uniform(to_round);
    const int group = slot / ledger_.group_slots;
    if (group >= ledger_.groups) return false;
    if (!has_reached(ledger_.finished_tiles(group), ledger_.group_tiles)) return false;
    to_round = slot + gridDim.x;
    Rounder rounder(pass_, Slot(pass_, slot), 0);
#pragma unroll 1
    for (int slab = 0; slab < kSlotRows / 16; ++slab) rounder.round_slab<1>();
    return true;
  }

  __device__ static uint32_t peek(const uint32_t& count) {
    uint32_t value;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(&count) : "memory");
    return vortex::warp_uniform(value);
  }

  // If so, all that was written before those additions is visible. Acquiring empties L1, so it is
  // not done while waiting.
  __device__ static bool has_reached(const uint32_t& count, uint32_t goal) {
    if (peek(count) < goal) return false;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(goal) : "l"(&count) : "memory");
    return true;
  }

  __device__ static void add_one(uint32_t& count) {
    __syncwarp();
    if (vortex::lane_index() != 0) return;
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&count) : "memory");
  }

  __device__ static bool has_ended(vortex::Barrier& barrier, int parity) {
    int ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.b32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(barrier.address()), "r"(parity)
        : "memory");
    return __all_sync(vortex::kWholeWarp, ended);
  }

  const Pass& pass_;
  const Ledger& ledger_;
};

}  // namespace attention
