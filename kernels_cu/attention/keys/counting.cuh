// The integer arithmetic of finding keys.
#pragma once

#include <vortex/barrier.cuh>

namespace attention {

// Returns the sum of `own` over the lanes and the calls before this one, and adds all to `total`.
__device__ inline int running_sum(int own, int& total) {
  int sum = own;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(vortex::kWholeWarp, sum, distance);
    if (vortex::lane_index() >= distance) sum += below;
  }
  const int before = total + sum - own;
  total += __shfl_sync(vortex::kWholeWarp, sum, 31);
  return before;
}

// Divides numbers below 2^31 by one that the host knows, with a multiplication and a shift.
struct Divisor {
  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(divisor < 1 ? 1 : divisor), shift(31) {
    while (uint64_t{1} << (shift - 31) < value) ++shift;
    factor = ((uint64_t{1} << shift) + value - 1) / value;
  }

  __device__ uint32_t quotient(uint32_t number) const { return uint64_t{number} * factor >> shift; }

  uint32_t value, shift, factor;
};

}  // namespace attention
