// Chooses each query's keys for sparse attention. indexer.cuh describes the two kernels.

#include "logits.cuh"
#include "top_k.cuh"

namespace attention {

// `ranks` has room for the rows of one tile at least. A row is of whole blocks of keys.
VORTEX_ENTRY cudaError_t select_keys(
    vortex::View<const unsigned char, 3> q, vortex::View<const unsigned char, 3> k,
    vortex::View<const WEIGHT_T, 2> weights, vortex::OptionalView<const unsigned char, 3> scales,
    vortex::OptionalView<const int32_t, 2> page_table,
    vortex::OptionalView<const int32_t, 1> starts, vortex::OptionalView<const int32_t, 1> ends,
    vortex::View<int32_t, 2> chosen, vortex::View<uint32_t, 2> ranks, int multiprocessors,
    cudaStream_t stream) {
  const int sequences = page_table.data ? page_table.size[0] : 1;
  const int room = k.size[1] * (page_table.data ? page_table.size[1] : k.size[0]);
  Selection selection = {q,
                         k,
                         weights,
                         scales,
                         page_table,
                         starts.data,
                         ends.data,
                         chosen,
                         ranks.data,
                         ranks.stride[0],
                         Divisor(k.size[1]),
                         room,
                         int(q.size[0] / sequences)};
  const int tiles = sequences * selection.tiles_in_sequence();
  const int at_once = min(int(ranks.size[0] / kTileQueries), kMostTiles);
  if (at_once == 0) return cudaErrorInvalidValue;
  for (; selection.first_tile < tiles; selection.first_tile += at_once) {
    selection.tiles = min(at_once, tiles - selection.first_tile);
    const vortex::LaunchShape logits = {dim3(RESIDENT_BLOCKS * multiprocessors), kLogitThreads,
                                        sizeof(LogitShared), /*overlap_previous=*/true};
    VORTEX_TRY(vortex::launch<rank_attention_keys>(logits, stream, selection));
    const vortex::LaunchShape top = {dim3(selection.tiles * kTileQueries), kTopThreads, 0,
                                     /*overlap_previous=*/true};
    VORTEX_TRY(vortex::launch<choose_attention_keys>(top, stream, selection));
  }
  return cudaSuccess;
}

}  // namespace attention
