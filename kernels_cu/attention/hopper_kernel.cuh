// The persistent, warp-specialised kernel behind both precisions on Hopper.
//
// Roles. In warpgroup 0, one warp schedules tiles and loads Q, one loads K and one loads V. Each
// further warpgroup is a Consumer of 64 rows of the tile: S = Q K^T, the softmax, O += P V.
//
// Layout. Q, K and V lie in shared memory as swizzled panels of columns, zero past the end of the
// sequence. S, P and O stay in registers.
//
// Barriers. Tiles, Q, K and V each pass through a ring with a full and an empty mbarrier for each
// stage. The K warp tells the scheduler when to claim the next tile. Each consumer has two named
// barriers: one for its turn, and one among its own warps.
#pragma once

#include "hopper_group.cuh"
#include "hopper_producer.cuh"
#include "varlen.cuh"

namespace attention {

// The roles share out the registers that the block is launched with. Walking a mask takes the
// loaders more than the minimum.
constexpr int kProducerRegisters = kConsumerGroups > 2 ? 32 : MASK ? 40 : 24;
constexpr int kBlockRegisters = 65536 / kThreads / 8 * 8 * (1 + kConsumerGroups);
constexpr int kConsumerRegisters = (kBlockRegisters - kProducerRegisters) / kConsumerGroups;

extern __shared__ __align__(1024) unsigned char shared_memory[];

// `memory` points to shared_memory.
template <typename Keys, typename Consumer>
__device__ void run_roles(const Parameters<Keys>& parameters, void* memory) {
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
  if (SPLIT) vortex::allow_next_kernel();

  if (warp < 4) {
    if constexpr (kConsumerGroups > 1) vortex::shrink_warpgroup_registers<kProducerRegisters>();
    if (warp == 0) {
      schedule_and_load_queries(parameters, shared);
    } else if (warp == 1) {
      load_blocks<true>(parameters, shared);
    } else if (warp == 2) {
      load_blocks<false>(parameters, shared);
    }
  } else {
    if constexpr (kConsumerGroups > 1) vortex::grow_warpgroup_registers<kConsumerRegisters>();
    Consumer consumer{{parameters, shared, warp - 4}};
    shared.for_each_tile([&](const Tile& tile) { consumer.process(tile); });
    if (STAGED_OUTPUT) vortex::wait_for_stores();
  }
}

template <typename Element>
vortex::RowLayout rows_of(const vortex::View<Element, 4>& view, int box_heads, int box_tokens) {
  return {view.data,
          {view.size[1], view.size[2], view.size[0]},
          {view.stride[1], view.stride[2], view.stride[0]},
          {box_heads, box_tokens, 1}};
}

// Launches Kernel, which calls run_roles, once `parameters` has its problem and its keys.
template <auto Kernel, typename Keys>
cudaError_t launch_roles(Parameters<Keys>& parameters, const Input& q, cudaStream_t stream) {
  constexpr int kBytes = sizeof(Shared<Keys>) + STAGED_OUTPUT * kConsumerWarps * sizeof(OutputTile);
  static_assert(kBytes <= 227 * 1024, "these tiles do not fit in shared memory");
  const Problem& problem = parameters.problem;
  VORTEX_TRY(parameters.queries.init(rows_of(q, PACKED_HEADS, kTileQueries)));
  if (STAGED_OUTPUT) VORTEX_TRY(parameters.output.init(rows_of(problem.out, 1, 16)));
  const int workers = min(unit_count(problem), problem.multiprocessors);
  return vortex::launch<Kernel>({dim3(workers), kThreads, kBytes, /*overlap_previous=*/true},
                                stream, parameters);
}

}  // namespace attention
