// The rate of Hopper's wgmma, and the precision of its FP8 accumulator.
//
// The rate kernels repeat one product, a[64 x 512 bytes] * b[128 x 512 bytes]^T, in each of three
// warpgroups, so that two are running while one reads its result. As in attention, b is in shared
// memory, and so is a, except in FP8.

#include <type_traits>

#include <vortex/tma.cuh>
#include <vortex/wgmma.cuh>

constexpr int kGroups = 3;
constexpr int kRowBytes = 512;
constexpr int kSteps = kRowBytes / 32;

struct Operands {
  vortex::SwizzledTile<64, kRowBytes / 2> a;
  vortex::SwizzledTile<128, kRowBytes / 2> b;
};

template <typename Tile>
__device__ void load_tile(Tile& tile, const uint8_t* from, int64_t row_bytes) {
  constexpr int kChunks = Tile::kColumns / 8;
  for (int i = threadIdx.x; i < Tile::kRows * kChunks; i += blockDim.x) {
    tile.template at<uint4>(i / kChunks, i % kChunks * 8) =
        reinterpret_cast<const uint4*>(from + i / kChunks * row_bytes)[i % kChunks];
  }
  vortex::publish_shared_writes();
  __syncthreads();
}

// The row of a product that holds this thread's first register.
__device__ inline int first_row() { return threadIdx.x % 128 / 32 * 16 + vortex::lane_index() / 4; }

template <int Steps>
__device__ void load_fragments(uint32_t (&fragments)[Steps][4], const uint8_t* a,
                               int64_t row_bytes) {
#pragma unroll
  for (int i = 0; i < 4 * Steps; ++i) {
    const uint8_t* row = a + (first_row() + i % 2 * 8) * row_bytes;
    fragments[i / 4][i % 4] = reinterpret_cast<const uint32_t*>(row)[i / 2 * 4 + threadIdx.x % 4];
  }
  vortex::pin(fragments);
}

// Where register i belongs in a row-major product.
template <int Columns>
__device__ int place_of(int i) {
  return (first_row() + i / 2 % 2 * 8) * Columns + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
}

enum class Type { kBf16, kInt8, kE4m3 };

// `counts` is [block, 2]: the clocks taken, and the sum over all rounds of the first element.
template <Type Input>
__device__ void repeat_product(float* product, double* counts, const uint8_t* a, const uint8_t* b,
                               int rounds) {
  extern __shared__ __align__(1024) unsigned char shared_memory[];
  Operands& tiles = *reinterpret_cast<Operands*>(shared_memory);
  load_tile(tiles.a, a, kRowBytes);
  load_tile(tiles.b, b, kRowBytes);
  uint32_t fragments[kSteps][4];
  if (Input == Type::kE4m3) load_fragments(fragments, a, kRowBytes);
  const vortex::SharedOperand left(tiles.a);
  const vortex::SharedOperand right(tiles.b);

  std::conditional_t<Input == Type::kInt8, int, float> sums[64];
  double total = 0;
  const int64_t start = clock64();
#pragma unroll 1
  do {
    vortex::wgmma_begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t from_a = left.descriptor(0, 16 * step),
                     from_b = right.descriptor(0, 16 * step);
      if constexpr (Input == Type::kBf16) {
        vortex::wgmma<__nv_bfloat16, false>(sums, from_a, from_b, step > 0);
      } else if constexpr (Input == Type::kInt8) {
        vortex::wgmma_int8(sums, from_a, from_b, step > 0);
      } else {
        vortex::wgmma_e4m3(sums, fragments[step], from_b, step > 0);
      }
    }
    vortex::wgmma_commit();
    vortex::wgmma_wait<0>();
    vortex::pin(sums);
    total += sums[0];
  } while (--rounds > 0);
  __syncthreads();
  if (threadIdx.x == 0) {
    counts[2 * blockIdx.x] = clock64() - start;
    counts[2 * blockIdx.x + 1] = total;
  }
  product += (blockIdx.x * kGroups + threadIdx.x / 128) * 64 * 128;
#pragma unroll
  for (int i = 0; i < 64; ++i) product[place_of<128>(i)] = sums[i];
}

__global__ void __launch_bounds__(128 * kGroups)
    wgmma_bf16(float* product, double* counts, const uint8_t* a, const uint8_t* b, int rounds) {
  repeat_product<Type::kBf16>(product, counts, a, b, rounds);
}

__global__ void __launch_bounds__(128 * kGroups)
    wgmma_int8(float* product, double* counts, const uint8_t* a, const uint8_t* b, int rounds) {
  repeat_product<Type::kInt8>(product, counts, a, b, rounds);
}

__global__ void __launch_bounds__(128 * kGroups)
    wgmma_fp8(float* product, double* counts, const uint8_t* a, const uint8_t* b, int rounds) {
  repeat_product<Type::kE4m3>(product, counts, a, b, rounds);
}

// sums[64 x 8] += a[64 x terms] * b[8 x terms]^T, never leaving the tensor core's accumulator.
// `terms` is a multiple of 128.
__global__ void __launch_bounds__(128)
    accumulate_fp8(float* sums, const uint8_t* a, const uint8_t* b, int terms) {
  __shared__ vortex::SwizzledTile<8, 64> tile;
  const vortex::SharedOperand right(tile);
  float own[4];
  for (int i = 0; i < 4; ++i) own[i] = sums[place_of<8>(i)];
  for (int first = 0; first < terms; first += 128) {
    uint32_t fragments[4][4];
    load_fragments(fragments, a + first, terms);
    load_tile(tile, b + first, terms);
    vortex::pin(own);
    vortex::wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      vortex::wgmma_e4m3(own, fragments[step], right.descriptor(0, 16 * step), true);
    }
    vortex::wgmma_commit();
    vortex::wgmma_wait<0>();
    vortex::pin(own);
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i) sums[place_of<8>(i)] = own[i];
}
