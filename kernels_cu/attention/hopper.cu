// Exact attention on Hopper: a persistent, warp-specialised kernel.
//
// Roles. In warpgroup 0, one warp schedules tiles and loads Q, one loads K and one loads V, all by
// TMA. Each further warpgroup consumes 64 rows of the tile with wgmma: S = Q K^T, the running
// softmax, O += P V.
//
// Layout. Q, K and V lie in shared memory as swizzled panels of columns, zero-filled past the end
// of the sequence. S, P and O stay in registers.
//
// Barriers. Tiles, Q, K and V each pass through a ring with a full and an empty mbarrier for each
// stage. The K warp tells the scheduler when to claim the next tile. Named barriers 1 and up order
// the consumers' products.

#include "hopper_consumer.cuh"
#include "hopper_producer.cuh"
#include "varlen.cuh"

namespace attention {

// The roles share out the registers that the block is launched with. Walking a mask takes the
// loaders more than the minimum.
constexpr int kProducerRegisters = kConsumerGroups > 2 ? 32 : MASK ? 40 : 24;
constexpr int kBlockRegisters = 65536 / kThreads / 8 * 8 * (1 + kConsumerGroups);
constexpr int kConsumerRegisters = (kBlockRegisters - kProducerRegisters) / kConsumerGroups;

static __global__ void __launch_bounds__(kThreads, 1)
    hopper_attention(const __grid_constant__ Parameters parameters) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const int warp = vortex::warp_uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) shared.init_barriers();
  if (threadIdx.x == 32) {
    parameters.queries.prefetch();
    parameters.keys.prefetch();
    parameters.values.prefetch();
  }
  shared.clear_spare_columns();
  __syncthreads();
  vortex::wait_for_previous_kernel();
  if (SPLIT) vortex::allow_next_kernel();

  if (warp < 4) {
    if constexpr (kConsumerGroups > 1) vortex::shrink_warpgroup_registers<kProducerRegisters>();
    const Problem& problem = parameters.problem;
    if (warp == 0) {
      schedule_and_load_queries(parameters, shared);
    } else if (warp == 1) {
      load_blocks<true>(shared.keys, shared.key_ring, parameters.keys, problem, shared);
    } else if (warp == 2) {
      load_blocks<false>(shared.values, shared.value_ring, parameters.values, problem, shared);
    }
  } else {
    if constexpr (kConsumerGroups > 1) vortex::grow_warpgroup_registers<kConsumerRegisters>();
    Consumer consumer(parameters, shared, warp - 4);
    for_each_tile(shared, [&](const Tile& tile) { consumer.process(tile); });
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

inline vortex::RowLayout key_blocks_of(const vortex::View<const T, 4>& view) {
  const vortex::RowLayout rows = rows_of(view, 1, TILE_KEYS);
  return VARLEN ? sliding_window(rows) : rows;
}

// q, k and v are [batch, heads, tokens, width] with contiguous, 16-byte-aligned rows.
VORTEX_ENTRY cudaError_t attend(vortex::View<const T, 4> q, vortex::View<const T, 4> k,
                                vortex::View<const T, 4> v, vortex::View<Output, 4> out,
                                vortex::OptionalView<float, 3> lse,
                                vortex::OptionalView<const SINK_T, 1> sinks,
                                vortex::OptionalView<const MASK_T, 4> mask,
                                vortex::OptionalView<const uint8_t, 4> mask_summary,
                                vortex::OptionalView<const int32_t, 1> query_starts,
                                vortex::OptionalView<const int32_t, 1> key_starts,
                                vortex::OptionalView<int32_t, 1> tile_counter, int left, int right,
                                bool top_left, float scale, float softcap, int splits,
                                int heads_per_section, int heads_in_last_section,
                                int multiprocessors, cudaStream_t stream) {
  Parameters parameters = {};
  Problem& problem = parameters.problem;
  problem = {out, lse, sinks, mask, mask_summary, query_starts.data, key_starts.data};
  problem.batch = VARLEN ? query_starts.size[0] - 1 : q.size[0];
  problem.heads = q.size[1];
  problem.heads_per_kv_head = q.size[1] / k.size[1];
  problem.query_len = q.size[2];
  problem.key_len = k.size[2];
  problem.left = left;
  problem.right = right;
  problem.top_left = top_left;
  problem.scale = scale;
  problem.softcap = softcap;
  problem.splits = splits;
  problem.heads_per_section = heads_per_section;
  problem.heads_in_last_section = heads_in_last_section;
  problem.tile_counter = reinterpret_cast<unsigned*>(tile_counter.data);

  VORTEX_TRY(parameters.queries.init(rows_of(q, PACKED_HEADS, kTileQueries)));
  if (problem.key_len > 0) {  // Otherwise no block is loaded, and the driver refuses an empty map.
    VORTEX_TRY(parameters.keys.init(key_blocks_of(k)));
    VORTEX_TRY(parameters.values.init(key_blocks_of(v)));
  }
  if (STAGED_OUTPUT) VORTEX_TRY(parameters.output.init(rows_of(out, 1, 16)));
  if constexpr (VARLEN) {
    VORTEX_TRY(vortex::launch<check_offsets>({dim3(multiprocessors), 256}, stream, problem));
  }
  const int workers = min(unit_count(problem), multiprocessors);
  return vortex::launch<hopper_attention>(
      {dim3(workers), kThreads, kSharedBytes, /*overlap_previous=*/true}, stream, parameters);
}

}  // namespace attention
