// How many registers each role needs, alone and in one kernel with the other.
//
// A score thread keeps 32 ints and 16 floats live, and a consumer 128 floats. Element i starts at
// block + thread + i * i, and each step adds its successor to it, modulo a prime. That is exact in
// fp32, and never settles.

#include "pipeline.cuh"

constexpr int kPrime = 251;

template <typename Number, int Count>
struct State {
  Number values[Count];

  __device__ State() {
    const int offset = (blockIdx.x + threadIdx.x) % kPrime;
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = reduced(Number(offset) + i * i % kPrime);
  }

  __device__ void step() {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = reduced(values[i] + values[(i + 1) % Count]);
  }

  __device__ float sum() const {
    Number total = 0;
#pragma unroll
    for (const Number value : values) total += value;
    return total;
  }

  __device__ static Number reduced(Number value) { return value < kPrime ? value : value - kPrime; }
};

template <typename... States>
__device__ float evolve(int iterations, States... states) {
#pragma unroll 1
  for (int i = 0; i < iterations; ++i) (states.step(), ...);
  return (states.sum() + ...);
}

template <bool Scores, bool Consumes>
__device__ void hold_state(float* result, int iterations) {
  float sum = 0;
  if (Scores && is_scorer()) sum = evolve(iterations, State<int, 32>(), State<float, 16>());
  if (Consumes && is_consumer()) sum = evolve(iterations, State<float, 128>());
  result[int64_t{blockIdx.x} * kThreads + threadIdx.x] = sum;
}

__global__ void __launch_bounds__(kThreads) score_role(float* result, int iterations) {
  hold_state<true, false>(result, iterations);
}

__global__ void __launch_bounds__(kThreads) consumer_role(float* result, int iterations) {
  hold_state<false, true>(result, iterations);
}

__global__ void __launch_bounds__(kThreads) both_roles(float* result, int iterations) {
  hold_state<true, true>(result, iterations);
}

VORTEX_ENTRY cudaError_t describe(int64_t* rows, cudaStream_t stream) {
  VORTEX_TRY(describe_kernel<score_role>(rows, 0, stream));
  VORTEX_TRY(describe_kernel<consumer_role>(rows + 8, 0, stream));
  return describe_kernel<both_roles>(rows + 16, 0, stream);
}
