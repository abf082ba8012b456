// What a score function and a mask function are to the kernels.
//
// ops/attention/variants/cuda.py writes them as a struct Variant, which goes before a kernel's
// source. It derives from one of the two structs here, and hides what it has its own version of.
#pragma once

#include <type_traits>

#include <vortex/view.cuh>

#include "block_kind.cuh"

namespace attention {

// The place of one score. In the padding of a tile, it lies past the end of the sequence.
struct Place {
  int batch, head, query, key;
};

// Where the gradient of a captured element is summed, and the new score's derivative by it.
struct Contribution {
  float* sum;
  float slope;
};

template <typename Number>
__device__ bool is_negative(Number number) {
  if constexpr (std::is_signed_v<Number>) return number < 0;
  return false;
}

// Returns an index as a count from the start. A negative one counts from the end.
template <typename Index>
__device__ auto from_start(Index index, int64_t size) {
  using Unsigned = std::make_unsigned_t<Index>;
  return Unsigned(index) + (is_negative(index) ? Unsigned(size) : 0);
}

// Returns the index, or if it is out of range that of the last element, so that any read is safe.
template <typename Index>
__device__ auto within(Index index, int64_t size) {
  return min(from_start(index, size), std::make_unsigned_t<Index>(size - 1));
}

template <typename Element, int Rank, typename... Index>
__device__ Element* element_of(const vortex::View<Element, Rank>& tensor, Index... index) {
  int axis = 0;
  int64_t offset = 0;
  ((offset += within(index, tensor.size[axis]) * tensor.stride[axis], ++axis), ...);
  return tensor.data + offset;
}

// Returns where a captured element's gradient is summed. The first axis counts copies of the sums,
// as additions to one line of L2 wait for each other.
template <int Rank, typename... Index>
__device__ float* sum_of(const vortex::View<float, Rank>& sums, Index... index) {
  return element_of(sums, blockIdx.x % unsigned(sums.size[0]), index...);
}

struct NoVariant {
  static constexpr bool kChangesScores = false;
  static constexpr bool kSloped = false;       // It does more than add something to the score.
  static constexpr bool kMaskMayFail = false;  // It reads a tensor, which may be too short.
  static constexpr int kContributions = 0;
  static constexpr int kBlockQueries = 0, kBlockKeys = 0;

  __device__ float new_score(float score, const Place&) const { return score; }
  __device__ float slope(float, const Place&) const { return 1; }
  __device__ Contribution contribution(int, float, const Place&) const { return {}; }
  __device__ bool shows(const Place&) const { return true; }
  __device__ bool mask_fails(const Place&) const { return false; }
  __device__ int kind_at(const Place&) const { return kHasVisible; }
};

// A variant with a BlockMask, whose blocks have this size.
template <int Queries, int Keys>
struct BlockVariant : NoVariant {
  static constexpr int kBlockQueries = Queries, kBlockKeys = Keys;

  vortex::View<const uint8_t, 4> block_kinds;

  __device__ int kind_at(const Place& at) const {
    return __ldg(element_of(block_kinds, unsigned(at.batch), unsigned(at.head),
                            unsigned(at.query) / Queries, unsigned(at.key) / Keys));
  }
};

// Returns whether a score is shown. The mask function only counts in the blocks that are listed as
// partial.
template <typename AnyVariant>
__device__ bool is_visible(const AnyVariant& variant, const Place& at) {
  const int kind = variant.kind_at(at);
  return (kind == kHasVisible) | ((kind != kHidden) & variant.shows(at));
}

}  // namespace attention
