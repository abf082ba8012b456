// Cuts each float into two bf16: itself rounded, and what the rounding took. Their sum keeps 16
// bits.
//
// Each GROUP columns become 2 * GROUP, the large parts and then the small ones. A last group is
// padded with zeros. A thread takes eight columns.

#include <vortex/launch.cuh>
#include <vortex/numeric.cuh>
#include <vortex/view.cuh>

#include "../common/elements.cuh"

#ifndef VORTEX_JIT  // The loader supplies this. The value here is for editors.
constexpr int GROUP = 32;
#endif

namespace attention {

constexpr int kThreads = 256;
constexpr float kLargestBf16 = 0x1.fep127f;

using Parts = vortex::View<__nv_bfloat16, 4>;
using Floats = vortex::View<const float, 4>;

static __global__ void __launch_bounds__(kThreads) cut_kernel(Parts out, Floats in) {
  vortex::allow_next_kernel();
  vortex::Digits index = {uint64_t{blockIdx.x} * kThreads + threadIdx.x};
  const int column = 8 * index.take(out.size[3] / 16);
  const int64_t inner = index.take(out.size[2]), middle = index.take(out.size[1]);
  const int64_t outer = index.rest;
  if (outer >= out.size[0]) return;

  alignas(16) float values[8] = {};
  if (column < in.size[3]) {
    const auto* from = reinterpret_cast<const float4*>(&in(outer, middle, inner, column));
    for (int i = 0; i < 2; ++i) reinterpret_cast<float4*>(values)[i] = from[i];
  }
  // Rounding must not overflow. Infinity and NaN live on in the small part.
  const auto bounded = [](float x) { return fminf(fmaxf(x, -kLargestBf16), kLargestBf16); };
  uint32_t large[4], small[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float low = values[2 * i], high = values[2 * i + 1];
    large[i] = vortex::pack_pair<__nv_bfloat16>(bounded(low), bounded(high));
    small[i] = vortex::pack_remainders<__nv_bfloat16>(low, high, large[i]);
  }
  __nv_bfloat16* to = &out(outer, middle, inner, column / GROUP * GROUP + column);
  *reinterpret_cast<uint4*>(to) = {large[0], large[1], large[2], large[3]};
  *reinterpret_cast<uint4*>(to + GROUP) = {small[0], small[1], small[2], small[3]};
}

// Rows are contiguous and 16-byte aligned, and those of `floats` are a multiple of 8 long.
VORTEX_ENTRY cudaError_t cut(Parts out, Floats floats, cudaStream_t stream) {
  const int64_t threads = out.size[0] * out.size[1] * out.size[2] * (out.size[3] / 16);
  const int64_t blocks = vortex::ceil_div<int64_t>(threads, kThreads);
  if (blocks > INT32_MAX) return cudaErrorInvalidValue;
  return vortex::launch<cut_kernel>({dim3(blocks), kThreads}, stream, out, floats);
}

}  // namespace attention
