// Finds the sequence that something belongs to.
#pragma once

#include <cstdint>

namespace attention {

// Returns the last of `sequences` whose `first(sequence)` is at most `index`. Those must not fall.
template <typename First>
__device__ int owner_of(int index, int sequences, const First& first) {
  int low = 0;
  for (int high = sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (first(middle) <= index ? low : high) = middle;
  }
  return low;
}

// Packed sequences are cut into runs of Tokens. Each owns the slots from its first_slot to the next
// one's: never too few, at most one of them empty, and found with no prefix sum.
template <int Tokens>
__host__ __device__ int first_slot(int sequence, unsigned start) {
  return start / Tokens + sequence;
}

template <int Tokens>
__device__ int owner_of_slot(int slot, const int32_t* starts, int sequences) {
  return owner_of(slot, sequences, [&](int s) { return first_slot<Tokens>(s, starts[s]); });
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
