// A Hopper thread block: one warpgroup that loads, and one that computes for each 64 rows.
#pragma once

#include <vortex/barrier.cuh>
#include <vortex/tma.cuh>

#include "../schedule/scheduler.cuh"

namespace attention {

constexpr int kConsumerGroups = LATENT ? 2 : TILE_ROWS / 64;
constexpr int kConsumerWarps = 4 * kConsumerGroups;
// Latent rows that TMA cannot bring are too much for two warps, so a warpgroup copies them.
constexpr bool kGroupCopies = LATENT && HEAD_DIM % 64 == 0 && (ROW_BYTES || Problem::kRunKeys % 8);
// Except in the wide kernel, further warpgroups widen the FP8 that the first has loaded. Decoding
// waits for them, so K and V each get one where that leaves a product its registers.
constexpr bool kWidensApart = FP8_CACHE && HEAD_DIM <= 256 && VALUE_DIM <= 256;
constexpr int kWideningGroups = kWidensApart * (kConsumerGroups == 1 && VALUE_DIM <= 160 ? 2 : 1);
constexpr int kProducerGroups = 1 + kWideningGroups + kGroupCopies;
constexpr int kGroups = kProducerGroups + kConsumerGroups;
constexpr int kThreads = 128 * kGroups;

// The roles share out the registers that the block is launched with. Walking a mask or a table of
// pages takes the loaders more than the minimum.
constexpr int kProducerRegisters = kGroupCopies || RESIDENT_BLOCKS == 3   ? 24
                                   : kConsumerGroups > 2                  ? 32
                                   : kWideningGroups == 2                 ? 88
                                   : kWidensApart && kConsumerGroups == 1 ? 128
                                   : MASK || Problem::kScattered          ? 40
                                                                          : 24;
constexpr int kBlockRegisters = 65536 / RESIDENT_BLOCKS / kThreads / 8 * 8 * kGroups;
constexpr bool kSharesRegisters = kGroups * RESIDENT_BLOCKS > 2;
constexpr int kCopierRegisters = kGroupCopies ? 72 : kWideningGroups * kProducerRegisters;
constexpr int kConsumerRegisters =
    (kBlockRegisters - kProducerRegisters - kCopierRegisters) / kConsumerGroups;

extern __shared__ __align__(1024) unsigned char shared_memory[];

// Takes tiles from the scheduler's warp to the others. A whole warp calls each function together.
struct TileQueue {
  static constexpr int kStages = 4;
  using Position = vortex::RingPosition<kStages>;

  Tile tiles[kStages];
  vortex::Ring<kStages> ring;

  // Returns what it has published: the next tile, or the mark of the end.
  template <typename Order>
  __device__ const Tile& publish(Order& scheduler, const Problem& problem, Position at) {
    ring.wait_empty(at);
    if (vortex::elect_one()) {
      scheduler.next(problem, tiles[at.stage]);
      ring.full[at.stage].arrive();
    }
    __syncwarp();
    return tiles[at.stage];
  }

  template <typename Work>
  __device__ void for_each(const Work& work) {
    for_each_at([&](const Tile& tile, Position) { work(tile); });
  }

  template <typename Work>
  __device__ void for_each_at(const Work& work) {
    for (Position at;;) {
      ring.wait_full(at);
      const Tile& tile = tiles[at.stage];
      if (vortex::warp_uniform(tile.batch) < 0) return;
      work(tile, at);
      __syncwarp();
      ring.release(at);
    }
  }
};

}  // namespace attention
