// out[t, h] = nope[t, h] ++ rope[t, h], for the keys and queries of DeepSeek's multi-head latent
// attention. For the keys, rope has a stride of 0 along the heads, and is read from cache.
//
// Each thread moves UNIT elements, and threads follow the order of the output, so that every write
// fills whole cache lines. Where FROM_T and TO_T differ, it divides by a scale and rounds to FP8.

#include <cassert>
#include <type_traits>

#include <vortex/launch.cuh>
#include <vortex/view.cuh>

#ifndef VORTEX_JIT  // The loader supplies these. The values here are for editors.
constexpr int HEADS = 128;
constexpr int NOPE_DIM = 128;
constexpr int ROPE_DIM = 64;
using FROM_T = uint8_t;  // A plain copy ignores these two, and takes any dtype of ELEMENT_BYTES.
using TO_T = uint8_t;
constexpr int ELEMENT_BYTES = 2;  // The output's elements have so many.
constexpr int UNIT = 8;           // Above 1 only where rows are contiguous and aligned.
#endif

constexpr bool kConverts = !std::is_same_v<FROM_T, TO_T>;
using From = std::conditional_t<kConverts, FROM_T, vortex::Bytes<ELEMENT_BYTES>>;
using To = std::conditional_t<kConverts, TO_T, From>;
using Source = vortex::View<const From, 3>;
using Target = vortex::View<To, 3>;

constexpr int kThreads = 256;
constexpr unsigned kUnitsPerHead = (NOPE_DIM + ROPE_DIM) / UNIT;
constexpr uint64_t kUnitsPerToken = uint64_t{HEADS} * kUnitsPerHead;

template <typename Element>
struct alignas(UNIT * sizeof(Element) < 16 ? UNIT * sizeof(Element) : 16) Unit {
  Element elements[UNIT];
};

template <typename View>
__device__ auto* unit_at(const View& view, int64_t token, int head, int column) {
  return &view(token, head, 0) + (UNIT > 1 ? column : column * view.stride[2]);
}

// A product with the reciprocal would round some ties the other way. One correction makes it the
// true quotient, in far fewer instructions than a division takes.
__device__ inline float quotient(float value, float scale, float reciprocal) {
  const float guess = value * reciprocal;
  constexpr float kSaturated = 0x1p17f;  // An infinity would be corrected to NaN.
  return fabsf(guess) < kSaturated ? fmaf(-fmaf(guess, scale, -value), reciprocal, guess) : guess;
}

// The FP8 constructors saturate.
template <typename Out, typename In>
__device__ Unit<Out> convert(const Unit<In>& from, float scale) {
  if constexpr (std::is_same_v<In, Out>) {
    return from;
  } else {
    Unit<Out> to;
    const auto fill = [&](const auto& divide) {
#pragma unroll
      for (int i = 0; i < UNIT; ++i) to.elements[i] = Out(divide(float(from.elements[i])));
    };
    if (scale > 0x1p-60f && scale < 0x1p60f) {
      fill([&, reciprocal = 1 / scale](float value) { return quotient(value, scale, reciprocal); });
    } else {
      fill([&](float value) { return value / scale; });
    }
    return to;
  }
}

static __global__ void __launch_bounds__(kThreads)
    concat_kernel(Target out, Source nope, Source rope, const float* device_scale, float scale) {
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t token = index / kUnitsPerToken;
  if (token >= out.size[0]) return;
  const unsigned within = index % kUnitsPerToken;
  const int head = within / kUnitsPerHead;
  const int column = within % kUnitsPerHead * UNIT;
  const From* from = column < NOPE_DIM ? unit_at(nope, token, head, column)
                                       : unit_at(rope, token, head, column - NOPE_DIM);
  const Unit<From> unit = *reinterpret_cast<const Unit<From>*>(from);
  if (kConverts && device_scale) {
    scale = *device_scale;
    assert((blockIdx.x || (fabsf(scale) >= 1e-37f && fabsf(scale) <= 1e38f)) &&
           "scale must be from 1e-37 to 1e38 in size");
  }
  *reinterpret_cast<Unit<To>*>(unit_at(out, token, head, column)) = convert<To>(unit, scale);
}

// `device_scale`, where there is one, takes the place of `scale`.
VORTEX_ENTRY cudaError_t concat(Target out, Source nope, Source rope,
                                vortex::OptionalView<const float, 1> device_scale, float scale,
                                cudaStream_t stream) {
  const uint64_t blocks = vortex::ceil_div<uint64_t>(out.size[0] * kUnitsPerToken, kThreads);
  if (blocks > INT32_MAX) return cudaErrorInvalidValue;
  return vortex::launch<concat_kernel>({dim3(blocks), kThreads}, stream, out, nope, rope,
                                       device_scale.data, scale);
}
