// The softmax of the 8-bit kernel, with no exponential for each score.
//
// An e4m3 byte is nearly 8 * log2(value) plus a constant. So a weight's byte is a linear function
// of its score, rounded: 126 for the block's largest, and 8 less for each halving. Each block has
// its own maximum, which keeps the tail behind an attention sink. Its product with V joins the
// output in fp32, weighted by exp(that maximum - the row's reference).
#pragma once

#include <cfloat>

#include "int8_format.cuh"
#include "mask.cuh"
#include "softmax.cuh"

namespace attention {

using ByteWeights = uint32_t[TILE_KEYS / 32][4];

class ByteSoftmax {
 public:
  // A row's logit is score * query_scale * key scale + mean_logit.
  float query_scale[2] = {0, 0};
  float mean_logit[2] = {0, 0};

  // Denormal floats are integers times 2^-149. So an integer's bits can go straight into an FMA,
  // whose result is a rounded integer again. A small negative one reads as NaN, and saturates to 0.
  __device__ void weigh(ByteWeights& weights, int (&scores)[TILE_KEYS / 2], float key_scale) {
    int chains[2][2];
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; i += 2) {
      int& chain = chains[half_of(i)][i / 4 % 2];
      chain = i < 8 ? max(scores[i], scores[i + 1]) : __vimax3_s32(chain, scores[i], scores[i + 1]);
    }
    float slope[2], intercept[2];
    int shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float step = query_scale[half] * key_scale;
      // Below these bounds all scores round alike. Above, one step is far inside their noise.
      slope[half] = fminf(fmaxf(step * kBytesPerNat, 0x1p-23f), 0.5f);
      // The maximum is moved to where slope * score + intercept is 126. The intercept is 0 unless
      // the scores are so flat that this place would be out of reach.
      const float top_byte = __int_as_float(kTopByte);
      intercept[half] = __saturatef(__fmaf_ru(slope[half], -__int_as_float(kReach), top_byte));
      const float place =
          __fmul_rz(top_byte - intercept[half], vortex::fast_reciprocal(slope[half]));
      int maximum = max(chains[half][0], chains[half][1]);
      maximum = max(maximum, __shfl_xor_sync(vortex::kWholeWarp, maximum, 1));
      maximum = max(maximum, __shfl_xor_sync(vortex::kWholeWarp, maximum, 2));
      shift[half] = __float_as_int(place) - maximum;
      block_top_[half] = maximum == kHiddenScore<int> ? -vortex::kInfinity : maximum * step;
    }
    pack(weights, [&](int i) {
      const int half = half_of(i);
      return __saturatef(
          fmaf(__int_as_float(scores[i] + shift[half]), slope[half], intercept[half]));
    });
  }

  // A bias or a cap needs the scores as floats. Only a cap needs the mean's part in them.
  __device__ void to_logits(float (&logits)[TILE_KEYS / 2], const int (&scores)[TILE_KEYS / 2],
                            float key_scale, const Problem& problem) const {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; ++i) {
      logits[i] = scores[i] * (query_scale[half_of(i)] * key_scale);
      if constexpr (SOFTCAP) {
        const float uncapped = logits[i] + mean_logit[half_of(i)];
        logits[i] =
            problem.softcap * accurate_tanh(uncapped * vortex::fast_reciprocal(problem.softcap));
      }
    }
  }

  __device__ void weigh(ByteWeights& weights, float (&logits)[TILE_KEYS / 2]) {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; ++i) {
      float& top = block_top_[half_of(i)];
      top = i == 0 || i == 2 ? logits[i] : vortex::max_or_nan(top, logits[i]);
    }
#pragma unroll
    for (float& top : block_top_) {
      top = vortex::max_or_nan(top, __shfl_xor_sync(vortex::kWholeWarp, top, 1));
      top = vortex::max_or_nan(top, __shfl_xor_sync(vortex::kWholeWarp, top, 2));
    }
    pack(weights, [&](int i) {
      const float byte = fmaf(logits[i] - block_top_[half_of(i)], kBytesPerNat, kTopByte);
      return __saturatef(byte * __int_as_float(1));
    });
  }

  // Sets what each row's product with the block is to be multiplied by. The reference moves, and
  // the output shrinks, only when the block's maximum is far above it.
  template <int Count>
  __device__ void block_shares(float (&share)[2], float (&output)[Count]) {
    const bool moves[2] = {block_top_[0] > reference_[0] + kSlack,
                           block_top_[1] > reference_[1] + kSlack};
    if (__any_sync(vortex::kWholeWarp, moves[0] || moves[1])) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float moved = moves[half] ? block_top_[half] : reference_[half];
        share[half] = vortex::fast_exp2((reference_[half] - moved) * vortex::kLog2E);
        reference_[half] = moved;
        sum_[half] *= share[half];
      }
#pragma unroll
      for (int i = 0; i < Count; ++i) output[i] *= share[half_of(i)];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float below = block_top_[half] - reference_[half];
      share[half] = vortex::fast_exp2(fmaf(below, vortex::kLog2E, -kLog2OfTopByte));
    }
  }

  // `weight_sum` is that of the very bytes that were multiplied, so their bias cancels.
  __device__ void add_to_sum(int half, float share, float weight_sum) {
    sum_[half] = fmaf(share, weight_sum, sum_[half]);
  }

  __device__ RowTotal finish(int half, float sink) const {
    return row_total(reference_[half] + (SOFTCAP ? 0 : mean_logit[half]), sum_[half], sink);
  }

 private:
  static constexpr int kTopByte = 126;  // 127 is NaN
  static constexpr float kLog2OfTopByte = 8.80735492f;
  static constexpr float kBytesPerNat = 8 * vortex::kLog2E;
  // Floats are evenly spaced up to 2^24 of the smallest. Half of that exceeds the scores' range.
  static constexpr int kReach = (1 << 24) - 256;
  // In nats. Among huge logits, rounding can at most double it.
  static constexpr float kSlack = 8;

  // `byte(i)` returns register i's byte as a denormal. See int8_format.cuh for the order.
  template <typename Byte>
  __device__ static void pack(ByteWeights& weights, const Byte& byte) {
    const auto bits = [&](int i) { return __float_as_int(byte(i)); };
#pragma unroll
    for (int word = 0; word < TILE_KEYS / 8; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      asm("{ .reg .b32 high; cvt.pack.sat.u8.s32.b32 high, %4, %3, 0;"
          "  cvt.pack.sat.u8.s32.b32 %0, %2, %1, high; }"
          : "=r"(weights[word / 4][word % 4])
          : "r"(bits(i)), "r"(bits(i + 1)), "r"(bits(i + 4)), "r"(bits(i + 5)));
    }
  }

  float block_top_[2];
  float reference_[2] = {-FLT_MAX, -FLT_MAX};
  float sum_[2] = {0, 0};
};

}  // namespace attention
