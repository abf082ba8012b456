// at::Half and at::BFloat16. They compute in float, and round where torch's do.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <limits>

#include "accessor.cuh"
#include "values.cuh"

namespace vortex_lean {

template <typename Self>
struct alignas(2) Reduced {
  struct from_bits_t {};
  static constexpr C10_HOST_DEVICE from_bits_t from_bits() { return {}; }
  Reduced() = default;
  constexpr C10_HOST_DEVICE Reduced(uint16_t bits, from_bits_t) : x(bits) {}

  uint16_t x;

  friend C10_HOST_DEVICE Self operator-(const Self& value) { return -float(value); }
  // An integer is rounded to this type first. A float or a double keeps the result in its own.
#define VORTEX_MIXED(sign, Other, Result)                               \
  friend C10_HOST_DEVICE Result operator sign(Self left, Other right) { \
    return Result(left) sign Result(right);                             \
  }                                                                     \
  friend C10_HOST_DEVICE Result operator sign(Other left, Self right) { \
    return Result(left) sign Result(right);                             \
  }
#define VORTEX_EACH(sign)                                                            \
  friend C10_HOST_DEVICE Self operator sign(const Self& left, const Self& right) {   \
    return float(left) sign float(right);                                            \
  }                                                                                  \
  friend C10_HOST_DEVICE Self& operator sign## = (Self & left, const Self& right) {  \
    return left = left sign right;                                                   \
  }                                                                                  \
  friend C10_HOST_DEVICE float& operator sign## = (float& left, const Self& right) { \
    return left sign## = float(right);                                               \
  }                                                                                  \
  VORTEX_MIXED(sign, float, float)                                                   \
  VORTEX_MIXED(sign, double, double)                                                 \
  VORTEX_MIXED(sign, int, Self)                                                      \
  VORTEX_MIXED(sign, int64_t, Self)
  VORTEX_EACH(+)
  VORTEX_EACH(-)
  VORTEX_EACH(*)
  VORTEX_EACH(/)
#undef VORTEX_EACH
#undef VORTEX_MIXED
};

struct Half : Reduced<Half> {
  using Reduced::Reduced;
  Half() = default;
  C10_HOST_DEVICE Half(float value) { x = __half_raw(__float2half(value)).x; }
  C10_HOST_DEVICE operator float() const { return __half2float(__half_raw{x}); }
#ifdef __CUDACC__
  C10_HOST_DEVICE Half(const __half& value) { x = __half_raw(value).x; }
  C10_HOST_DEVICE operator __half() const { return __half_raw{x}; }
#endif
};

struct BFloat16 : Reduced<BFloat16> {
  using Reduced::Reduced;
  BFloat16() = default;
  C10_HOST_DEVICE BFloat16(float value) { x = __nv_bfloat16_raw(__float2bfloat16(value)).x; }
  C10_HOST_DEVICE operator float() const { return __bfloat162float(__nv_bfloat16_raw{x}); }
#ifdef __CUDACC__
  C10_HOST_DEVICE BFloat16(const __nv_bfloat16& value) { x = __nv_bfloat16_raw(value).x; }
  explicit C10_HOST_DEVICE operator __nv_bfloat16() const { return __nv_bfloat16_raw{x}; }
#endif
};

#ifdef __CUDACC__
inline __device__ Half __ldg(const Half* at) { return {::__ldg(&at->x), Half::from_bits()}; }
inline __device__ BFloat16 __ldg(const BFloat16* at) {
  return {::__ldg(&at->x), BFloat16::from_bits()};
}
#endif

template <typename Number, int kMantissaBits>
struct LimitsOf {
  static constexpr Number min() { return with_bits(kExponentStep); }
  static constexpr Number max() { return with_bits(kInfinity - 1); }
  static constexpr Number lowest() { return with_bits(0x8000 | (kInfinity - 1)); }
  static constexpr Number epsilon() { return with_bits(kOne - kMantissaBits * kExponentStep); }
  static constexpr Number infinity() { return with_bits(kInfinity); }
  static constexpr Number quiet_NaN() { return with_bits(kInfinity | kExponentStep / 2); }

 private:
  static constexpr int kExponentStep = 1 << kMantissaBits;
  static constexpr int kOne = 0x4000 - kExponentStep, kInfinity = 0x8000 - kExponentStep;
  static constexpr Number with_bits(uint16_t bits) { return {bits, Number::from_bits()}; }
};

}  // namespace vortex_lean

template <>
struct std::numeric_limits<vortex_lean::Half> : vortex_lean::LimitsOf<vortex_lean::Half, 10> {};
template <>
struct std::numeric_limits<vortex_lean::BFloat16>
    : vortex_lean::LimitsOf<vortex_lean::BFloat16, 7> {};
