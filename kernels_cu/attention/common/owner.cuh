// Finds the sequence that something belongs to.
#pragma once

#include <cstdint>

namespace attention {

// The last of `sequences` whose `first(sequence)` is at most `index`. Those must not fall.
template <typename First>
__device__ int owner_of(int index, int sequences, const First& first) {
  int low = 0;
  for (int high = sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (first(middle) <= index ? low : high) = middle;
  }
  return low;
}

// The tokens that belong to no packed sequence: those before the first offset, and from the last.
struct SpareTokens {
  int before, end;
  int64_t count;

  __device__ SpareTokens(const int32_t* starts, int sequences, int tokens)
      : before(starts[0]), end(starts[sequences]) {
    count = 0 <= before && before <= end && end <= tokens ? tokens - (end - before) : 0;
  }
  __device__ int operator[](int i) const { return i < before ? i : end + (i - before); }
};

}  // namespace attention
