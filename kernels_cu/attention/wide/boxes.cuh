// How Hopper's loading warp brings one panel of a block of K or V to a wide kernel.
#pragma once

#include "../hopper/boxes.cuh"

namespace attention {

// On a cache, low tiles are for decoding, which reads most pages once. Saying so gains 9%.
constexpr vortex::Reuse kBlockReuse =
    PAGED && TILE_ROWS == 64 && !LATENT ? vortex::Reuse::kOnce : vortex::Reuse::kNormal;

// Keys in order take one box. In a cache, each run of a whole block has its own, and the other
// blocks are copied by the lanes, as in hopper/scattered/loads.cuh.
template <typename Panel, int Width>
class BlockPanels {
 public:
  cudaError_t init(const Input& from) {
    if (!Problem::kScattered) return encode(key_rows(from));
    cache_ = from;
    return kBoxed ? encode(rows_of(from, 1, Problem::kRunKeys)) : cudaSuccess;
  }

  // One thread calls this. `full` must be told to expect the panel's bytes.
  __device__ void load(Panel& to, int column, int3 at, vortex::Barrier& full, int row = 0) const {
    vortex::load_box(to.address() + row * Panel::kRowBytes, &map_, stored(column), at, full,
                     vortex::cache_policy<kBlockReuse>());
  }

  // A whole warp calls this. It returns the bytes that `full` must be told to expect.
  template <typename KeyBlock>
  __device__ int copy(Panel& to, int column, const KeyBlock& found, int head,
                      vortex::Barrier& full) const {
    if (kBoxed && vortex::warp_uniform(found.is_whole())) {
      found.for_each_run(
          [&](int row, int slot, int page) { load(to, column, {head, slot, page}, full, row); });
      return 2 * stored(Panel::kColumns) * TILE_KEYS;
    }
    const int columns = Width % Panel::kColumns ? Width - column : Panel::kColumns;
    found.template copy<32, 0, Panel::kColumns>(to, cache_, head, column, columns,
                                                vortex::lane_index());
    full.expect_copies();
    return 0;
  }

 private:
  static constexpr bool kBoxed = Problem::kRunKeys % 8 == 0;

  cudaError_t encode(const vortex::RowLayout& rows) {
    return vortex::encode_tensor_map(map_, rows, stored(Width), stored(Panel::kColumns),
                                     Panel::kRowBytes);
  }

  CUtensorMap map_;
  Input cache_;
};

}  // namespace attention
