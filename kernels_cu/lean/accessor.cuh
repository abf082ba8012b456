// Indexes a tensor's memory as a nested array: `accessor[row][column]`.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define C10_HOST __host__
#define C10_DEVICE __device__
#else
#define C10_HOST
#define C10_DEVICE
#endif
#define C10_HOST_DEVICE C10_HOST C10_DEVICE

namespace vortex_lean {

template <typename Element>
struct DefaultPtrTraits {
  using PtrType = Element*;
};
template <typename Element>
struct RestrictPtrTraits {
  using PtrType = Element* __restrict__;
};

// Points to sizes and strides that something else holds.
template <typename Element, size_t kRank, template <typename> class Traits = DefaultPtrTraits,
          typename Index = int64_t>
class TensorAccessor {
  using Pointer = typename Traits<Element>::PtrType;

 public:
  C10_HOST_DEVICE TensorAccessor(Pointer data, const Index* sizes, const Index* strides)
      : data_(data), sizes_(sizes), strides_(strides) {}
  C10_HOST_DEVICE Index size(Index axis) const { return sizes_[axis]; }
  C10_HOST_DEVICE Index stride(Index axis) const { return strides_[axis]; }
  C10_HOST_DEVICE Element* data() const { return data_; }

  C10_HOST_DEVICE decltype(auto) operator[](Index at) const {
    if constexpr (kRank == 1) {
      return data_[strides_[0] * at];
    } else {
      return TensorAccessor<Element, kRank - 1, Traits, Index>(data_ + strides_[0] * at, sizes_ + 1,
                                                               strides_ + 1);
    }
  }

 private:
  Pointer data_;
  const Index *sizes_, *strides_;
};

// Holds its sizes and strides, so it can be a kernel's argument.
template <typename Element, size_t kRank, template <typename> class Traits = DefaultPtrTraits,
          typename Index = int64_t>
class GenericPackedTensorAccessor {
  using Pointer = typename Traits<Element>::PtrType;

 public:
  GenericPackedTensorAccessor(Pointer data, const int64_t* sizes, const int64_t* strides)
      : data_(data) {
    for (size_t axis = 0; axis < kRank; ++axis) {
      sizes_[axis] = sizes[axis];
      strides_[axis] = strides[axis];
    }
  }
  C10_HOST_DEVICE Index size(Index axis) const { return sizes_[axis]; }
  C10_HOST_DEVICE Index stride(Index axis) const { return strides_[axis]; }
  C10_HOST_DEVICE Element* data() const { return data_; }
  C10_HOST_DEVICE decltype(auto) operator[](Index at) const {
    return TensorAccessor<Element, kRank, Traits, Index>(data_, sizes_, strides_)[at];
  }

 private:
  Pointer data_;
  Index sizes_[kRank], strides_[kRank];
};

template <typename Element, size_t kRank, template <typename> class Traits = DefaultPtrTraits>
using PackedTensorAccessor32 = GenericPackedTensorAccessor<Element, kRank, Traits, int32_t>;
template <typename Element, size_t kRank, template <typename> class Traits = DefaultPtrTraits>
using PackedTensorAccessor64 = GenericPackedTensorAccessor<Element, kRank, Traits, int64_t>;

}  // namespace vortex_lean
