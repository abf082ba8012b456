// Finds the sequence that something belongs to.
#pragma once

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

}  // namespace attention
