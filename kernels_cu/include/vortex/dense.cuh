// A pointer parameter for a kernel that treats every element alike.
#pragma once

namespace vortex {

// Takes a tensor whose elements fill their memory with no gaps, in any order of axes, such as a
// transposed or a channels-last one. Those of one shape in a call must have the same order.
template <typename Element>
struct Dense {
  Element* data;
  __host__ __device__ operator Element*() const { return data; }
};

}  // namespace vortex
