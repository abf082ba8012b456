// How many times a clock an SM can run each of the instructions that a softmax is made of.
//
// One block fills an SM. Each thread keeps eight words, and a step replaces each by a function of
// itself and its successor, so that no step can be left out and most do not wait for each other.

#include <cstdint>

constexpr int kThreads = 1024;
constexpr int kWords = 8;

template <typename Instruction>
__device__ void repeat(uint32_t* state, int64_t* clocks, int steps,
                       const Instruction& instruction) {
  state += (blockIdx.x * kThreads + threadIdx.x) * kWords;
  uint32_t words[kWords];
  for (int i = 0; i < kWords; ++i) words[i] = state[i];
  __syncthreads();
  const int64_t start = clock64();
#pragma unroll 16
  for (int step = 0; step < steps; ++step) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) instruction(words[i], words[(i + 1) % kWords]);
  }
  for (int i = 0; i < kWords; ++i) state[i] = words[i];
  __syncthreads();
  if (threadIdx.x == 0) clocks[blockIdx.x] = clock64() - start;
}

// In `ptx`, %0 is the word and %1 its successor.
#define REPEAT(ptx) \
  repeat(state, clocks, steps, [](uint32_t& x, uint32_t y) { asm(ptx : "+r"(x) : "r"(y)); })

__global__ void __launch_bounds__(kThreads) fma_f32(uint32_t* state, int64_t* clocks, int steps) {
  REPEAT("fma.rn.f32 %0, %0, 0f3f000000, %1;");
}

__global__ void __launch_bounds__(kThreads) ex2_f32(uint32_t* state, int64_t* clocks, int steps) {
  REPEAT("{ neg.f32 %0, %0; ex2.approx.ftz.f32 %0, %0; }");
}

__global__ void __launch_bounds__(kThreads) ex2_f16x2(uint32_t* state, int64_t* clocks, int steps) {
  REPEAT("{ neg.f16x2 %0, %0; ex2.approx.f16x2 %0, %0; }");
}

__global__ void __launch_bounds__(kThreads)
    cvt_f32_s32(uint32_t* state, int64_t* clocks, int steps) {
  REPEAT("cvt.rn.f32.s32 %0, %0;");
}

__global__ void __launch_bounds__(kThreads)
    cvt_pack_u8(uint32_t* state, int64_t* clocks, int steps) {
  REPEAT("cvt.pack.sat.u8.s32.b32 %0, %0, %1, %1;");
}

__global__ void __launch_bounds__(kThreads)
    cvt_bf16x2(uint32_t* state, int64_t* clocks, int steps) {
#if __CUDA_ARCH__ >= 800
  REPEAT("cvt.rn.bf16x2.f32 %0, %0, %1;");
#endif
}

// It takes two of these to fill a word.
__global__ void __launch_bounds__(kThreads)
    cvt_e4m3x2(uint32_t* state, int64_t* clocks, int steps) {
#if __CUDA_ARCH__ >= 890
  REPEAT(
      "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 high, %0, %1;"
      "  cvt.rn.satfinite.e4m3x2.f32 low, %1, %0; mov.b32 %0, {low, high}; }");
#endif
}
