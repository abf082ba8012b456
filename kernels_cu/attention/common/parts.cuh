// Cuts floats into two 16-bit parts: each float rounded, and what the rounding took.
//
// Two bf16 keep 16 bits at any magnitude, and serve for V. The softmax magnifies errors in Q and K,
// so those take two fp16. They keep 22 bits in a narrow range, into which each row is first scaled.
#pragma once

#include <vortex/numeric.cuh>

#include "elements.cuh"

namespace attention {

// The parts of two neighbouring floats.
struct PairOfParts {
  uint32_t large, small;
};

template <typename Part>
__device__ PairOfParts cut_pair(float low, float high) {
  // Rounding must not overflow. Infinity and NaN live on in the small part.
  uint32_t large;
  if constexpr (std::is_same_v<Part, __half>) {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(large) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(large) : "f"(high), "f"(low));
  }
  return {large, vortex::pack_remainders<Part>(low, high, large)};
}

}  // namespace attention
