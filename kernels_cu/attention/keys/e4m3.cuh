// Widens FP8 e4m3 in registers. Nothing is rounded.
#pragma once

#include <vortex/launch.cuh>
#include <vortex/numeric.cuh>

#include "../common/elements.cuh"

namespace attention {

// Turns the low or the high two e4m3 of `four` into bf16 or fp16. The Native conversion needs
// sm_89.
template <typename Element, bool Native = vortex::kTarget >= 890>
__device__ uint32_t widen_pair(uint32_t four, bool high) {
  uint32_t halves;
  if constexpr (Native) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(four >> 16 * high)));
  } else {
    const uint32_t bytes = __byte_perm(four, 0, high ? 0x3424 : 0x1404);
    const uint32_t size = (bytes & 0x7f007f00) >> 1, nan = (size + 0x00800080) & 0x40004000;
    asm("mul.rn.f16x2 %0, %1, %2;"  // by 256, for the exponents' biases
        : "=r"(halves)
        : "r"((bytes & 0x80008000) | size | nan), "r"(0x5c005c00));
  }
  if constexpr (!std::is_same_v<Element, __nv_bfloat16>) return halves;
  const float2 pair = vortex::unpack_pair<__half>(halves);
  return __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
}

}  // namespace attention
