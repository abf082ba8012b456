// The persistent, warp-specialised kernel behind both precisions on Hopper, for head dims up to
// 256.
//
// Roles. In warpgroup 0, one warp schedules tiles and loads Q, one loads K and one loads V. Each
// further warpgroup is a Consumer of 64 rows of the tile: S = Q K^T, the softmax, O += P V. An
// FP8 cache has more before those, as do some latent ones; see hopper/scattered/.
//
// Layout. Q, K and V lie in shared memory as swizzled panels of columns, zero past the end of the
// sequence. S, P and O stay in registers.
//
// Barriers. Tiles, Q, K and V each pass through a ring with a full and an empty mbarrier for each
// stage. The K warp tells the scheduler when to claim the next tile. Each consumer has two named
// barriers: one for its turn, and one among its own warps.
#pragma once

#include "../keys/source.cuh"
#include "boxes.cuh"
#include "group.cuh"
#include "producer.cuh"
#include "scattered/loads.cuh"

namespace attention {

template <typename Keys>
__device__ void schedule_and_load_queries(const Parameters<Keys>& parameters,
                                          Shared<Keys>& shared) {
  vortex::RingPosition<QUERY_STAGES> at;
  schedule(Scheduler(), parameters.problem, shared, [&](const Tile& tile) {
    shared.query_ring.wait_empty(at);
    if (vortex::elect_one()) {
      parameters.queries.template load<vortex::Reuse::kOnce>(
          shared.queries[at.stage], kTileQueries * PACKED_HEADS, query_box(tile),
          shared.query_ring.full[at.stage]);
    }
    at.advance();
  });
}

template <bool IsKeys, typename Keys>
__device__ void load_keys_or_values(const Parameters<Keys>& parameters, Shared<Keys>& shared) {
  if constexpr (Problem::kScattered) {
    copy_scattered<IsKeys>(parameters, shared);
  } else {
    vortex::Ring<STAGES>& ring = IsKeys ? shared.key_ring : shared.value_ring;
    const auto load = [&](const Tile& tile, const BlockWalk& walk, int stage) {
      const int block = walk.block();
      if constexpr (IsKeys && STAGED_BIAS) {
        if (walk.needs_mask())
          parameters.bias->load(shared.bias[stage], parameters.problem, tile, block,
                                ring.full[stage]);
      }
      parameters.keys.template load<IsKeys>(shared, stage, tile, block, ring.full[stage]);
    };
    load_blocks<IsKeys>(parameters.problem, shared, ring, load);
  }
}

// `memory` points to shared_memory.
template <typename Keys, typename Consumer>
__device__ void run_roles(const Parameters<Keys>& parameters, void* memory) {
  if constexpr (Problem::kScattered && TILE_ROWS == 64 && !LATENT) {
    parameters.keys.prefetch_first_keys(parameters.problem);
  }
  auto& shared = *static_cast<Shared<Keys>*>(memory);
  const int warp = vortex::warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) shared.init_barriers();
  if (threadIdx.x == 32) {
    parameters.queries.prefetch();
    parameters.keys.prefetch();
  }
  Keys::prepare(shared);
  __syncthreads();
  vortex::wait_for_previous_kernel();
  if (Problem::kScattered || parameters.problem.is_split()) vortex::allow_next_kernel();

  if (kGroupCopies && warp / 4 == 1) {
    if constexpr (kGroupCopies) {
      vortex::shrink_warpgroup_registers<kCopierRegisters>();
      copy_as_group(parameters, shared, warp % 4);
    }
  } else if (warp < 4 * kProducerGroups) {
    if constexpr (kSharesRegisters) vortex::shrink_warpgroup_registers<kProducerRegisters>();
    if (warp == 0) {
      schedule_and_load_queries(parameters, shared);
    } else if constexpr (!kGroupCopies) {
      if (warp == 1) {
        load_keys_or_values<true>(parameters, shared);
      } else if (warp == 2) {
        load_keys_or_values<false>(parameters, shared);
      } else if constexpr (FP8_CACHE) {
        if (warp >= 4) widen_blocks(parameters.problem, shared, warp / 4 - 1);
      }
    }
  } else {
    if constexpr (kSharesRegisters) vortex::grow_warpgroup_registers<kConsumerRegisters>();
    Consumer consumer{ConsumerGroup(parameters, shared, warp - 4 * kProducerGroups)};
    shared.tiles.for_each([&](const Tile& tile) { consumer.process(tile); });
    if (STAGED_OUTPUT) vortex::wait_for_stores();
  }
}

// Launches Kernel, which calls run_roles, once `parameters` has its problem and its keys.
template <auto Kernel, typename Keys>
cudaError_t launch_roles(Parameters<Keys>& parameters, const Input& q, cudaStream_t stream) {
  constexpr int kBytes = sizeof(Shared<Keys>) + STAGED_OUTPUT * kConsumerWarps * sizeof(OutputTile);
  static_assert(kBytes <= vortex::kMostSharedBytes, "these tiles do not fit in shared memory");
  const Problem& problem = parameters.problem;
  VORTEX_TRY(parameters.queries.init(query_rows(q)));
  if (STAGED_OUTPUT) VORTEX_TRY(parameters.output.init(rows_of(problem.out, 1, 16)));
  if constexpr (STAGED_BIAS) VORTEX_TRY(parameters.bias->init(problem));
  const int workers = min(problem.units(), problem.multiprocessors * RESIDENT_BLOCKS);
  return vortex::launch<Kernel>({dim3(workers), kThreads, kBytes, /*overlap_previous=*/true},
                                stream, parameters);
}

}  // namespace attention
