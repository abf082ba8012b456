// Hopper's tensor copy engine, between four-axis tensors of 16-bit elements and SwizzledTiles.
#pragma once

#include <cuda.h>

#include <vortex/barrier.cuh>
#include <vortex/launch.cuh>

namespace vortex {

// Rows of contiguous elements, along three outer axes. Strides count elements, and `box` is how
// many rows one copy takes along each axis.
struct RowLayout {
  const void* data;
  int64_t size[3];
  int64_t stride[3];
  int box[3];
};

inline cudaError_t encode_tensor_map(CUtensorMap& map, const RowLayout& rows, int columns,
                                     int box_columns, int swizzle_bytes) {
  // Looked up through the runtime, so that nothing links against the driver.
  static const auto driver_encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!driver_encode) return cudaErrorInsufficientDriver;

  cuuint64_t size[4] = {static_cast<cuuint64_t>(columns)}, stride_bytes[3];
  cuuint32_t box[4] = {static_cast<cuuint32_t>(box_columns)}, step[4] = {1, 1, 1, 1};
  for (int axis = 0; axis < 3; ++axis) {
    size[axis + 1] = rows.size[axis];
    box[axis + 1] = rows.box[axis];
    // torch leaves any stride on an axis of size 1, and the driver wants a multiple of 16.
    stride_bytes[axis] = rows.size[axis] == 1 ? 16 : 2 * rows.stride[axis];
  }
  const auto swizzle =
      swizzle_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  const auto encode = [&] {
    return driver_encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(rows.data),
                         size, stride_bytes, box, step, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  if (encode() == CUDA_SUCCESS) return cudaSuccess;
  // A new thread has no context until the runtime gives it one.
  int device;
  VORTEX_TRY(cudaGetDevice(&device));
  VORTEX_TRY(cudaSetDevice(device));
  return encode() == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// How long L2 should keep what a copy reads.
enum class Reuse { kNormal, kOnce };

template <Reuse Expected>
__device__ uint64_t cache_policy() {
  uint64_t policy;
  if constexpr (Expected == Reuse::kOnce) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

__device__ inline void load_box(uint32_t to, const CUtensorMap* map, int column, int3 at,
                                Barrier& full, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(map), "r"(column), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address()), "l"(policy)
      : "memory");
}

// Loads a tile of one panel from any column of wider rows. Whatever is past an edge is read as
// zero.
template <typename Tile>
class PanelMap {
  static_assert(Tile::kColumns == Tile::kPanelColumns);

 public:
  cudaError_t init(const RowLayout& rows, int columns) {
    return encode_tensor_map(map_, rows, columns, Tile::kColumns, Tile::kRowBytes);
  }

  // Called by one thread. `full` must be told to expect the bytes of the box.
  __device__ void load(Tile& tile, int column, int3 at, Barrier& full) const {
    load_box(tile.address(), &map_, column, at, full, cache_policy<Reuse::kNormal>());
  }

 private:
  CUtensorMap map_;
};

// Copies boxes of rows to and from a Tile. Rows past an edge are read as zero, and not written.
// Pass it to a kernel inside a __grid_constant__ parameter.
//
// A partly used last panel has a map of its own, with a narrower box, and its spare columns are
// left alone. Letting TMA fill them with zeros makes attention up to 30% slower.
//
// Several tensors can share a tile. Each then has a map for its Columns, from the start of a panel.
template <typename Tile, int FirstColumn = 0, int Columns = Tile::kColumns - FirstColumn>
class TileMap {
  static_assert(FirstColumn % Tile::kPanelColumns == 0 && FirstColumn + Columns <= Tile::kColumns);

 public:
  cudaError_t init(const RowLayout& rows) {
    for (int i = 0; i < kMaps; ++i) {
      const int box_columns = i == kMaps - 1 ? kLastColumns : Tile::kPanelColumns;
      VORTEX_TRY(encode_tensor_map(maps_[i], rows, Columns, box_columns, Tile::kRowBytes));
    }
    return cudaSuccess;
  }

  __device__ void prefetch() const {
    for (const CUtensorMap& map : maps_) asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
  }

  // Called by one thread. `rows` is the size of the box. The map of column 0 goes first, and gives
  // `full` one arrival for the whole tile. Without `Arrives`, a later load gives it.
  template <Reuse Expected, bool Arrives = true>
  __device__ void load(Tile& tile, int rows, int3 at, Barrier& full) const {
    const int bytes = rows * Tile::kColumns * 2;
    if (FirstColumn == 0) Arrives ? full.arrive_expecting(bytes) : full.expect(bytes);
    load_rows<Expected>(tile, 0, at, full);
  }

  // The same from a `row` of the tile, a multiple of 8. `full` must be told to expect the bytes.
  template <Reuse Expected>
  __device__ void load_rows(Tile& tile, int row, int3 at, Barrier& full) const {
    const uint64_t policy = cache_policy<Expected>();
#pragma unroll
    for (int column = 0; column < Columns; column += Tile::kPanelColumns) {
      load_box(panel_of(tile, column) + row * Tile::kRowBytes, map_for(column), column, at, full,
               policy);
    }
  }

  // Brings a box into L2.
  __device__ void prefetch_box(int3 at) const {
#pragma unroll
    for (int column = 0; column < Columns; column += Tile::kPanelColumns) {
      asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(
                       map_for(column)),
                   "r"(column), "r"(at.x), "r"(at.y), "r"(at.z));
    }
  }

  // Called by one thread, which must wait_for_stores before the tile is reused or the block ends.
  // The box starts at a `row` of the tile, a multiple of 8.
  __device__ void store(const Tile& tile, int3 at, int row = 0) const {
#pragma unroll
    for (int column = 0; column < Columns; column += Tile::kPanelColumns) {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::
              "l"(map_for(column)),
          "r"(column), "r"(at.x), "r"(at.y), "r"(at.z),
          "r"(panel_of(tile, column) + row * Tile::kRowBytes)
          : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;");
  }

 private:
  static constexpr int kLastColumns = (Columns - 1) % Tile::kPanelColumns + 1;
  static constexpr int kMaps = kLastColumns < Columns && kLastColumns < Tile::kPanelColumns ? 2 : 1;

  __device__ static uint32_t panel_of(const Tile& tile, int column) {
    return tile.address() + Tile::offset(0, FirstColumn + column);
  }

  __device__ const CUtensorMap* map_for(int column) const {
    return &maps_[column + kLastColumns == Columns ? kMaps - 1 : 0];
  }

  CUtensorMap maps_[kMaps];
};

// Copies contiguous bytes, in multiples of 16. `full` must be told to expect them.
__device__ inline void bulk_load(void* to, const void* from, int bytes, Barrier& full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(full.address())
      : "memory");
}

// Adds floats in shared memory to those in global memory, atomically. It counts as a store.
__device__ inline void bulk_add(void* to, const void* from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;");
}

// Returns when this thread's stores have finished reading shared memory.
__device__ inline void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// A thread that wrote shared memory calls this before TMA or wgmma may read it.
__device__ inline void publish_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace vortex
