// The bandwidth of device memory. The grid covers the buffers exactly.

#include <cstdint>

constexpr int kThreads = 256;
constexpr int kReadsPerThread = 4;

// 16 bytes for each thread.
__global__ void __launch_bounds__(kThreads) copy_memory(int32_t* to, const int32_t* from) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
}

// Each warp sums 2 KiB, modulo 2^32.
__global__ void __launch_bounds__(kThreads) read_memory(int32_t* sums, const int32_t* from) {
  const int64_t warp = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32;
  const uint4* first = reinterpret_cast<const uint4*>(from) + warp * 32 * kReadsPerThread;
  uint32_t sum = 0;
#pragma unroll
  for (int i = 0; i < kReadsPerThread; ++i) {
    const uint4 words = first[32 * i + threadIdx.x % 32];
    sum += words.x + words.y + words.z + words.w;
  }
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (threadIdx.x % 32 == 0) sums[warp] = sum;
}
