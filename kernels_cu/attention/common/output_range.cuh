// Keeps an average of finite values finite.
#pragma once

#include <type_traits>

#include "elements.cuh"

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
