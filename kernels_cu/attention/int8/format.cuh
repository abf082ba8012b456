// The quantised K and V: what the pre-pass writes, and the 8-bit kernel reads.
//
// Each block of 128 keys, or of 64 under a mask with such blocks, is stored as shared memory wants
// it, so that a plain copy loads it:
// - K in int8: rotated((k - mean) * balance) / key scale, padded to a multiple of 32 columns.
// - V in e4m3: v / value scale, transposed. Within each 16 keys, position 4t + i holds key
//   8 * (i / 2) + 2t + i % 2, which is the order in which a thread holds its scores.
// - One scale for K and one for V.
// Without FP8_VALUES, V is left out, and the kernel reads it where it lies.
#pragma once

#include <vortex/numeric.cuh>
#include <vortex/tile.cuh>

#include "../keys/source.cuh"

namespace attention {

constexpr int kScaledKeys = FP8_VALUES ? TILE_KEYS : 128;
static_assert(kScaledKeys % TILE_KEYS == 0 && (kScaledKeys == 64 || kScaledKeys == 128));
constexpr int kRotatedColumns = 32;
constexpr int kPaddedDim = ceil_div(HEAD_DIM, kRotatedColumns) * kRotatedColumns;
constexpr float kLargestInt8 = 127;
constexpr float kLargestE4m3 = 448;
constexpr uint32_t kFourOnes = 0x38383838;  // in e4m3
// Stands in for a smaller amplitude, so that no scale divides by zero.
constexpr float kSmallestAmplitude = 0x1p-118f;

using Int8KeyTile = vortex::SwizzledTile<kScaledKeys, kPaddedDim / 2>;
using E4m3ValueTile = vortex::SwizzledTile<VALUE_DIM, kScaledKeys / 2>;

struct alignas(128) QuantisedBlock {
  unsigned char keys[sizeof(Int8KeyTile)];
  unsigned char values[FP8_VALUES ? sizeof(E4m3ValueTile) : 1];
  float4 scales;  // x for K, y for V
};

// For one K/V head of one sequence. K is multiplied by `balance`, and Q divided by it.
struct alignas(16) Channels {
  float mean[HEAD_DIM];
  float balance[HEAD_DIM];
};

using Scratch = vortex::View<uint8_t, 1>;

struct Workspace {
  QuantisedBlock* blocks;  // [kv head, slot]
  Channels* channels;      // [sequence, kv head]
  int kv_heads;
  int slots;
  int slots_per_sequence;  // unless they are packed

  cudaError_t init(const Problem& problem, const Scratch& scratch) {
    kv_heads = problem.heads / problem.heads_per_kv_head;
    slots_per_sequence = ceil_div(problem.key_len, kScaledKeys);
    slots = VARLEN ? first_slot<kScaledKeys>(problem.batch, problem.key_len)
                   : problem.batch * slots_per_sequence;
    blocks = reinterpret_cast<QuantisedBlock*>(scratch.data);
    channels = reinterpret_cast<Channels*>(blocks + int64_t{kv_heads} * slots);
    const void* end = channels + int64_t{kv_heads} * problem.batch;
    return end <= scratch.data + scratch.size[0] ? cudaSuccess : cudaErrorInvalidValue;
  }

  __device__ QuantisedBlock& block(const Tile& tile, int index) const {
    const int first = VARLEN ? first_slot<kScaledKeys>(tile.sequence, tile.key_start)
                             : tile.sequence * slots_per_sequence;
    return blocks[int64_t{tile.kv_head} * slots + first + index];
  }

  __device__ Channels& channels_of(const Tile& tile) const {
    return channels[int64_t{tile.sequence} * kv_heads + tile.kv_head];
  }
};

// Eight neighbouring columns of a row.
struct Octet {
  float values[8];

  template <typename Element = T>
  __device__ static Octet unpack(uint4 raw) {
    const float2 a = vortex::unpack_pair<Element>(raw.x), b = vortex::unpack_pair<Element>(raw.y),
                 c = vortex::unpack_pair<Element>(raw.z), d = vortex::unpack_pair<Element>(raw.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  __device__ uint4 to_bf16() const {
    const auto pair = [&](int i) {
      return vortex::pack_pair<__nv_bfloat16>(values[i], values[i + 1]);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  __device__ static Octet load(const float* from) {
    const float4 a = reinterpret_cast<const float4*>(from)[0];
    const float4 b = reinterpret_cast<const float4*>(from)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  __device__ float amplitude(float at_least) const {
#pragma unroll
    for (const float value : values) at_least = vortex::max_or_nan(at_least, fabsf(value));
    return at_least;
  }

  // A Hadamard transform of the 32 columns that four neighbouring lanes hold. It spreads outliers
  // over them all. Done to both Q and K, it multiplies their product by kRotatedColumns.
  __device__ void rotate() {
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i & distance) continue;
        const float low = values[i], high = values[i + distance];
        values[i] = low + high;
        values[i + distance] = low - high;
      }
    }
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      const float sign = threadIdx.x & distance ? -1 : 1;
#pragma unroll
      for (float& value : values) {
        value = fmaf(sign, value, __shfl_xor_sync(vortex::kWholeWarp, value, distance));
      }
    }
  }

  // Adding 1.5 * 2^23 leaves the rounded integer in the low bits, which is faster than converting.
  __device__ uint2 to_int8(float factor) const {
    uint32_t bits[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) bits[i] = __float_as_uint(fmaf(values[i], factor, 0x1.8p23f));
    const auto low_bytes = [&](int i) {
      return __byte_perm(__byte_perm(bits[i], bits[i + 1], 0x40),
                         __byte_perm(bits[i + 2], bits[i + 3], 0x40), 0x5410);
    };
    return {low_bytes(0), low_bytes(4)};
  }
};

}  // namespace attention
