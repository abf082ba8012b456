// bf16 and fp16, as far as these kernels need them: two bytes that convert to and from float.
//
// The toolkit's headers for them take a third of a kernel's compile. The loader's flags for these
// sources define those headers' include guards, so that they are skipped.
#pragma once

#include <type_traits>

#ifdef VORTEX_JIT
#include <vortex/numeric.cuh>

#define VORTEX_ELEMENT(Name)                                                                 \
  struct Name {                                                                              \
    Name() = default;                                                                        \
    __device__ explicit Name(float value) : bits(vortex::pack_pair<Name>(value, 0.f)) {}     \
    __device__ explicit operator float() const { return vortex::unpack_pair<Name>(bits).x; } \
    uint16_t bits;                                                                           \
  };
VORTEX_ELEMENT(__nv_bfloat16)
VORTEX_ELEMENT(__half)
#undef VORTEX_ELEMENT
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace attention {

// An output is an average of V's rows, but rounded weights can take it a little past the largest.
// In fp16 that may be infinity. A true infinity, or NaN, stays what it is.
template <typename Element>
__device__ float within_range(float output) {
  if constexpr (std::is_same_v<Element, __half>) {
    constexpr float kLargest = 65504;
    return fmaf(output, 0x1p-100f, fminf(fmaxf(output, -kLargest), kLargest));
  } else {
    return output;
  }
}

}  // namespace attention
