// The source of keys for a batch whose sequences have equal lengths.
#pragma once

#include "../common/problem.cuh"

namespace attention {

struct DenseProblem : BaseProblem {
  __host__ __device__ int row_tiles() const {
    return ceil_div(QUERY_LEN ? QUERY_LEN : query_len, kTileQueries);
  }
  __host__ __device__ int units() const {
    return batch * (heads / PACKED_HEADS) * row_tiles() * (SPLIT ? splits : 1);
  }

  __device__ void locate(int sequence, Tile& tile) const {
    place(tile, sequence, {0, query_len}, {0, key_len});
  }
  __device__ Grid enter(unsigned index, Tile& tile) const {
    return {take_split(index, splits, tile), unsigned(row_tiles()),
            unsigned(batch * (heads / PACKED_HEADS))};
  }
  __device__ void settle(int sequence, Tile& tile) const { locate(sequence, tile); }
};

template <typename Launch>
cudaError_t launch_on_source(const DenseProblem&, cudaStream_t, const Launch& launch) {
  return launch();
}

}  // namespace attention
