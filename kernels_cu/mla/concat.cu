// k[t, h] = k_nope[t, h] ++ k_rope[t, 0], the key of DeepSeek's multi-head latent attention.
//
// Each thread moves one unit of UNIT_BYTES, and threads follow the order of the output, so that
// every write fills whole cache lines. k_rope is read once from memory and then from cache.

#include <vortex/launch.cuh>
#include <vortex/view.cuh>

#ifndef VORTEX_JIT  // The loader supplies these. The values here are for editors.
constexpr int HEADS = 128;
constexpr int NOPE_DIM = 128;
constexpr int ROPE_DIM = 64;
constexpr int ELEMENT_BYTES = 2;
constexpr int UNIT_BYTES = 16;  // Above ELEMENT_BYTES only where rows are contiguous and aligned.
#endif

using Element = vortex::Bytes<ELEMENT_BYTES>;
using Source = vortex::View<const Element, 3>;
using Target = vortex::View<Element, 3>;

constexpr int kThreads = 256;
constexpr int kUnit = UNIT_BYTES / ELEMENT_BYTES;
constexpr unsigned kUnitsPerHead = (NOPE_DIM + ROPE_DIM) / kUnit;
constexpr uint64_t kUnitsPerToken = uint64_t{HEADS} * kUnitsPerHead;

template <typename View>
__device__ auto* unit_at(const View& view, int64_t token, int head, int column) {
  return &view(token, head, 0) + (kUnit > 1 ? column : column * view.stride[2]);
}

static __global__ void __launch_bounds__(kThreads)
    concat_kernel(Target k, Source k_nope, Source k_rope) {
  using Unit = vortex::Bytes<UNIT_BYTES>;
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t token = index / kUnitsPerToken;
  if (token >= k.size[0]) return;
  const unsigned within = index % kUnitsPerToken;
  const int head = within / kUnitsPerHead;
  const int column = within % kUnitsPerHead * kUnit;
  const Element* from = column < NOPE_DIM ? unit_at(k_nope, token, head, column)
                                          : unit_at(k_rope, token, 0, column - NOPE_DIM);
  *reinterpret_cast<Unit*>(unit_at(k, token, head, column)) = *reinterpret_cast<const Unit*>(from);
}

VORTEX_ENTRY cudaError_t concat(Target k, Source k_nope, Source k_rope, cudaStream_t stream) {
  const uint64_t blocks = vortex::ceil_div<uint64_t>(k.size[0] * kUnitsPerToken, kThreads);
  if (blocks > INT32_MAX) return cudaErrorInvalidValue;
  return vortex::launch<concat_kernel>({dim3(blocks), kThreads}, stream, k, k_nope, k_rope);
}
