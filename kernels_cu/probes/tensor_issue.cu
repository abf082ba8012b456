// Whether INT8 and FP8 mma.sync get in each other's way.
//
// Score warps run INT8 products and consumer warps FP8 ones, into CHAINS accumulators each. One
// chain shows latency, and several show throughput.

#include <vortex/barrier.cuh>
#include <vortex/mma.cuh>

#include "pipeline.cuh"

#ifndef VORTEX_JIT
constexpr int CHAINS = 1;
#endif

// fp16 counts exactly only up to 2,048, so the FP8 sum turns round after this many steps.
constexpr int kRun = 1024;

template <int Words>
struct Chains {
  uint32_t sums[CHAINS][Words];

  // `zero` hides from the compiler that the chains are alike.
  __device__ Chains(uint32_t start, uint32_t zero) {
#pragma unroll
    for (int i = 0; i < CHAINS * Words; ++i) sums[i / Words][i % Words] = start += zero;
  }

  // The word that every element holds, or -1 if they differ.
  __device__ int64_t common_word() const {
    bool alike = sums[0][0] == vortex::warp_uniform(sums[0][0]);
#pragma unroll
    for (int i = 0; i < CHAINS * Words; ++i) alike &= sums[i / Words][i % Words] == sums[0][0];
    return __all_sync(vortex::kWholeWarp, alike) ? int64_t{sums[0][0]} : -1;
  }
};

// Each step adds 32 products of 1 and 1.
__device__ inline int64_t count_in_int8(int iterations, uint32_t zero) {
  Chains<4> chains(0, zero);
#if __CUDA_ARCH__ >= 800
  const uint32_t ones = 0x01010101 + zero;
#pragma unroll 8
  for (int step = 0; step < iterations; ++step) {
#pragma unroll
    for (auto& sum : chains.sums) vortex::mma_int8(sum, {ones, ones, ones, ones}, {ones, ones});
  }
#endif
  return chains.common_word();
}

// From 1, each step adds or takes away 32 products of 1 and 1/32. Where FP8 is emulated, the
// compiler would hoist a product of unchanging operands, so B seems to change at each one.
__device__ inline int64_t count_in_e4m3(int iterations, uint32_t zero) {
  Chains<2> chains(0x3c003c00, zero);
#if __CUDA_ARCH__ >= 890
  uint32_t a[4], ones = 0x38383838;
  for (uint32_t& word : a) word = ones += zero;
  uint32_t b = 0x10101010;
  for (; iterations > 0; iterations -= kRun, b ^= 0x80808080) {
#pragma unroll 8
    for (int step = min(iterations, kRun); step > 0; --step) {
#pragma unroll
      for (auto& sum : chains.sums) {
        const uint32_t first = b += zero, second = b += zero;
        vortex::mma_e4m3(sum, a, {first, second});
      }
    }
  }
#endif
  return chains.common_word();
}

__global__ void __launch_bounds__(kThreads)
    tensor_issue(int64_t* values, int64_t* clocks, int iterations, bool int8, bool fp8,
                 uint32_t zero) {
  __syncthreads();
  const int64_t start = clock64();
  const int64_t value = is_scorer() && int8    ? count_in_int8(iterations, zero)
                        : is_consumer() && fp8 ? count_in_e4m3(iterations, zero)
                                               : 0;
  const int64_t end = clock64();
  if (vortex::lane_index() != 0) return;
  const int64_t warp = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32;
  values[warp] = value;
  clocks[2 * warp] = start;
  clocks[2 * warp + 1] = end;
}

VORTEX_ENTRY cudaError_t describe(int64_t* row, cudaStream_t stream) {
  return describe_kernel<tensor_issue>(row, 0, stream);
}
