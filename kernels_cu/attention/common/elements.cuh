// bf16 and fp16, as far as these kernels need them: two bytes that convert to and from float.
//
// The toolkit's headers for them take a third of a kernel's compile. The loader's flags for these
// sources define those headers' include guards, so that they are skipped.
#pragma once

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
