// The operations of score and mask functions that C++ lacks, each with torch's meaning.
#pragma once

#include "../common/elements.cuh"
#include "../common/variant.cuh"

namespace attention::flex {

template <typename Number>
constexpr bool kIsWhole = std::is_integral_v<Number>;

// Captured tensors do not change, so the compiler may merge these reads and move them.
template <typename Element, int Rank, typename... Index>
__device__ auto load(const vortex::View<const Element, Rank>& tensor, Index... index) {
  const Element* from = element_of(tensor, index...);
  if constexpr (std::is_same_v<Element, bool>) {
    return __ldg(reinterpret_cast<const uint8_t*>(from)) != 0;
  } else if constexpr (std::is_class_v<Element>) {
    return vortex::unpack_pair<Element>(__ldg(reinterpret_cast<const uint16_t*>(from))).x;
  } else {
    return __ldg(from);
  }
}

template <typename Element, int Rank, typename... Index>
__device__ bool outside(const vortex::View<const Element, Rank>& tensor, Index... index) {
  int axis = 0;
  bool found = false;
  ((found |= from_start(index, tensor.size[axis]) != within(index, tensor.size[axis]), ++axis),
   ...);
  return found;
}

template <typename Number>
__device__ Number fmod(Number a, Number b) {
  if constexpr (kIsWhole<Number>) {
    return a % b;
  } else {
    return ::fmod(a, b);
  }
}

// Whether division has rounded up, as it does for a negative quotient.
template <typename Number>
__device__ bool overshoots(Number rest, Number divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0);
}

template <typename Number>
__device__ Number remainder(Number a, Number b) {
  const Number rest = fmod(a, b);
  return overshoots(rest, b) ? rest + b : rest;
}

template <typename Number>
__device__ Number floor_divide(Number a, Number b) {
  const Number rest = fmod(a, b);
  if constexpr (kIsWhole<Number>) {
    return a / b - overshoots(rest, b);
  } else {
    return b == 0 ? a / b : ::rint((a - rest) / b) - overshoots(rest, b);
  }
}

// NaN wins over any number.
template <typename Number>
__device__ Number minimum(Number a, Number b) {
  return a < b || (!kIsWhole<Number> && a != a) ? a : b;
}

template <typename Number>
__device__ Number maximum(Number a, Number b) {
  return a > b || (!kIsWhole<Number> && a != a) ? a : b;
}

template <typename Number>
__device__ Number sign(Number a) {
  return (a > 0) - (a < 0);
}

template <typename Number>
__device__ Number sigmoid(Number a) {
  return 1 / (1 + ::exp(-a));
}

template <typename Number>
__device__ Number pow(Number base, Number exponent) {
  if constexpr (kIsWhole<Number>) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    std::make_unsigned_t<Number> result = 1, square = base;
    for (; exponent; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
    return result;
  } else {
    return ::pow(base, exponent);
  }
}

// A shift by less than nothing, or by the whole width, leaves no bit of the number.
template <typename Number>
__device__ Number bitwise_left_shift(Number a, Number bits) {
  using Unsigned = std::make_unsigned_t<Number>;
  return Unsigned(bits) < 8 * sizeof(Number) ? Unsigned(a) << bits : 0;
}

template <typename Number>
__device__ Number bitwise_right_shift(Number a, Number bits) {
  constexpr Number kMost = 8 * sizeof(Number) - 1;
  return a >> (bits < 0 || bits > kMost ? kMost : bits);
}

}  // namespace attention::flex
