// Cuts a tensor of floats into the parts of common/parts.cuh.
//
// Rows of Q and K are multiplied by GAIN. One that is then out of fp16's range is also divided by a
// power of two, which is its `factor`.
// V goes first and clears `has_factors`, and such a row sets it.
//
// Each GROUP columns become 2 * GROUP, the large parts and then the small ones. A last group is
// padded with zeros. Neighbouring lanes share a row, and take eight columns at a time.

#include <vortex/barrier.cuh>
#include <vortex/launch.cuh>
#include <vortex/numeric.cuh>
#include <vortex/view.cuh>

#include "../common/parts.cuh"

#ifndef VORTEX_JIT  // The loader supplies these. The values here are for editors.
using PART_T = __half;
constexpr int GROUP = 32;
constexpr int GAIN = 64;
#endif

namespace attention {

constexpr int kThreads = 256;
constexpr bool kHalves = std::is_same_v<PART_T, __half>;

using Parts = vortex::View<__nv_bfloat16, 4>;  // or the bits of fp16
using Floats = vortex::View<const float, 4>;
using Factors = vortex::OptionalView<float, 3>;

// Cuts eight floats, times `gain`, and returns the largest magnitude among them as they came.
__device__ float cut_eight(__nv_bfloat16* to, const float* from, bool present, float gain) {
  alignas(16) float values[8] = {};
  for (int i = 0; i < 2 && present; ++i) {
    reinterpret_cast<float4*>(values)[i] = __ldg(reinterpret_cast<const float4*>(from) + i);
  }
  uint32_t large[4], small[4];
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    largest = fmaxf(largest, fmaxf(fabsf(values[2 * i]), fabsf(values[2 * i + 1])));
    const PairOfParts parts = cut_pair<PART_T>(gain * values[2 * i], gain * values[2 * i + 1]);
    large[i] = parts.large;
    small[i] = parts.small;
  }
  *reinterpret_cast<uint4*>(to) = {large[0], large[1], large[2], large[3]};
  *reinterpret_cast<uint4*>(to + GROUP) = {small[0], small[1], small[2], small[3]};
  return largest;
}

// fp16 holds up to 2^16 in steps of 2^-24, so a row keeps 22 bits if its largest is 2^-3 to 2^15.
__device__ float factor_for(float largest) {
  const bool fits = GAIN * largest >= 0x1p-3f && GAIN * largest < 0x1p15f;
  if (fits || largest == 0 || largest == vortex::kInfinity) return 1;
  const float power_of_two = __uint_as_float(__float_as_uint(largest) & 0x7f800000);
  return fmaxf(power_of_two * (GAIN * 0x1p-14f), GAIN * 0x1p-127f);
}

// Left to itself, ptxas 13.2 spills on sm_100 and sm_120 to fit more thread blocks.
static __global__ void __launch_bounds__(kThreads, vortex::kTarget >= 1000 ? 3 : 0)
    cut_kernel(Parts out, Factors factors, bool* has_factors, Floats in, int lanes) {
  vortex::allow_next_kernel();
  vortex::Digits index = {uint64_t{blockIdx.x} * kThreads + threadIdx.x};
  const int lane = index.take(lanes);
  const int64_t inner = index.take(out.size[2]), middle = index.take(out.size[1]);
  const int64_t outer = index.rest;
  const int width = outer < out.size[0] ? out.size[3] / 2 : 0;
  const auto cut_row = [&](float gain) {
    float largest = 0;
    for (int column = 8 * lane; column < width; column += 8 * lanes) {
      __nv_bfloat16* to = &out(outer, middle, inner, column / GROUP * GROUP + column);
      const float* from = &in(outer, middle, inner, column);
      largest = fmaxf(largest, cut_eight(to, from, column < in.size[3], gain));
    }
    return largest;
  };
  float largest = cut_row(GAIN);
  if constexpr (kHalves) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(vortex::kWholeWarp, largest, distance));
    }
    const float factor = factor_for(largest);
    if (factor != 1) {
      cut_row(GAIN / factor);
      *has_factors = true;
    }
    if (lane == 0 && width > 0) factors(outer, middle, inner) = factor;
  } else if (blockIdx.x == 0) {
    *has_factors = false;
  }
}

// Rows are contiguous and 16-byte aligned, and those of `floats` are a multiple of 8 long.
VORTEX_ENTRY cudaError_t cut(Parts out, Factors factors, bool* has_factors, Floats floats,
                             cudaStream_t stream) {
  int lanes = 1;
  while (lanes < 32 && 16 * lanes < out.size[3]) lanes *= 2;
  const int64_t threads = out.size[0] * out.size[1] * out.size[2] * lanes;
  const int64_t blocks = vortex::ceil_div<int64_t>(threads, kThreads);
  if (blocks > INT32_MAX) return cudaErrorInvalidValue;
  if (blocks == 0) return kHalves ? cudaSuccess : cudaMemsetAsync(has_factors, 0, 1, stream);
  return vortex::launch<cut_kernel>({dim3(blocks), kThreads}, stream, out, factors, has_factors,
                                    floats, lanes);
}

}  // namespace attention
