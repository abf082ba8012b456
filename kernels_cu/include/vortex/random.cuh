// Random bits as a function of a counter and a key.
#pragma once

#include <cstdint>

namespace vortex {

// Philox 2x32, with seven rounds.
__device__ inline uint2 philox(uint2 counter, uint32_t key) {
#pragma unroll
  for (int round = 0; round < 7; ++round, key += 0x9e3779b9) {
    const uint64_t product = uint64_t{counter.x} * 0xd256d193;
    counter = {static_cast<uint32_t>(product >> 32) ^ key ^ counter.y,
               static_cast<uint32_t>(product)};
  }
  return counter;
}

}  // namespace vortex
