// Parameter types that carry a tensor's shape and strides across from Python.
#pragma once

#include <cstdint>

// Marks a host function as callable from Python. It returns cudaError_t, and its last parameter is
// the cudaStream_t to launch on.
#define VORTEX_ENTRY

namespace vortex {

// A tensor with any strides. Strides count elements.
template <typename Element, int Rank>
struct View {
  static_assert(Rank >= 1, "a tensor with no axes is passed as a pointer");

  Element* data;
  int64_t size[Rank];
  int64_t stride[Rank];

  template <typename... Index>
  __host__ __device__ Element& operator()(Index... index) const {
    static_assert(sizeof...(Index) == Rank, "give one index for each axis");
    int axis = 0;
    int64_t offset = 0;
    ((offset += static_cast<int64_t>(index) * stride[axis++]), ...);
    return data[offset];
  }
};

// A View that also accepts None, which arrives as a null `data` with sizes of zero.
template <typename Element, int Rank>
struct OptionalView : View<Element, Rank> {};

// Takes a flat index apart, innermost axis first.
struct Digits {
  uint64_t rest;

  // Without hardware for it, 64-bit division costs more than the whole of a simple kernel.
  __device__ uint32_t take(uint32_t size) {
    const uint64_t quotient = rest >> 32 ? rest / size : static_cast<uint32_t>(rest) / size;
    const uint32_t digit = rest - quotient * size;
    rest = quotient;
    return digit;
  }
};

// Stands for any dtype of Size bytes, in kernels that move data without reading it.
template <int Size>
struct alignas(Size) Bytes {
  unsigned char bytes[Size];
};

}  // namespace vortex
