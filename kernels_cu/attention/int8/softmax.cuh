// The softmax of the 8-bit kernel, with no exponential for each score.
//
// An e4m3 byte is nearly 8 * log2(value) plus a constant. So a weight's byte is a linear function
// of its score, rounded: 126 for the block's largest, and 8 less for each halving. Each block has
// its own maximum, which keeps the tail behind an attention sink. Its product with V joins the
// output in fp32, weighted by exp(that maximum - the row's reference).
#pragma once

#include <cfloat>

#include "../common/score_step.cuh"
#include "../common/softmax.cuh"
#include "queries.cuh"

namespace attention {

using ByteWeights = uint32_t[TILE_KEYS / 32][4];

// Integer scores arrive negated, and only count in units of 256: their low byte is mostly the noise
// of rounding Q and K. The top score is then the least, and each one's distance from it fits 15
// bits.
//
// A denormal float is an integer times the smallest one. So a distance's bits go straight into an
// FMA, whose result is a rounded integer again, and saturation stops it at 0.
class ByteSoftmax {
 public:
  using Scores = int[TILE_KEYS / 2];

  // The sign goes into the integers, so that the least of them is the largest logit.
  __device__ static float query_sign(const Problem& problem) { return -problem.scale; }

  __device__ void set_queries(const QueryScales& queries, const Problem& problem) {
    for (int half = 0; half < 2; ++half) {
      query_scale_[half] = queries.step[half] * (256.f / kRotatedColumns * fabsf(problem.scale));
      mean_logit_[half] = queries.with_mean[half] * problem.scale;
    }
  }

  // Follows set_queries, where pairs are to be weighed. That is in fp16, which is evenly spaced
  // only up to 2,048 of its smallest, so the byte must reach 0 by then.
  __device__ void allow_pairs() {
    constexpr float kFlattest = kTopByte / 2040.f / kBytesPerNat;
    const float own = kFlattest * vortex::fast_reciprocal(fminf(query_scale_[0], query_scale_[1]));
    least_key_scale_ = __uint_as_float(__reduce_max_sync(vortex::kWholeWarp, __float_as_uint(own)));
  }

  __device__ void begin_block(float key_scale) {
    for (int half = 0; half < 2; ++half) nats_per_unit_[half] = query_scale_[half] * key_scale;
  }

  // The same in all lanes.
  __device__ bool can_weigh_pairs(float key_scale) const { return key_scale >= least_key_scale_; }

  __device__ void weigh_block(ByteWeights& weights, Scores& scores, const ScorePlace& at,
                              bool in_pairs) {
    // An integer score can be hidden, but it can take no bias and cannot be NaN.
    constexpr bool kMaskNeedsFloats = !std::is_same_v<MASK_T, bool> || Variant::kMaskMayFail;
    if (kBendsScores || (kMaskNeedsFloats && at.block.needs_mask)) {
      float logits[TILE_KEYS / 2];
      to_logits(logits, scores);
      score_step<Units::kLogits>(logits, at);
      weigh(weights, logits);
    } else if (in_pairs) {
      weigh_pairs(weights, scores);
    } else {
      score_step<Units::kIntegers>(scores, at);
      weigh(weights, scores);
    }
  }

  // Two scores to a register, in two thirds of the instructions of weigh(). None may be hidden.
  // Needs sm_90.
  __device__ void weigh_pairs(ByteWeights& weights, const Scores& scores) {
    uint32_t pairs[TILE_KEYS / 4], least[2];
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; ++i) {
      pairs[i] = __byte_perm(scores[2 * i], scores[2 * i + 1], 0x6521);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      least[half] = pairs[half];
#pragma unroll
      for (int i = 2 + half; i < TILE_KEYS / 4; i += 4) {
        least[half] =
            __vimin3_s16x2(least[half], pairs[i], pairs[min(i + 2, TILE_KEYS / 4 - 2 + half)]);
      }
    }
    // Both rows in one register.
    uint32_t both =
        __vmins2(__byte_perm(least[0], least[1], 0x5410), __byte_perm(least[0], least[1], 0x7632));
    both = __vmins2(both, __shfl_xor_sync(vortex::kWholeWarp, both, 1));
    both = __vmins2(both, __shfl_xor_sync(vortex::kWholeWarp, both, 2));
    uint32_t shift[2], slope[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int units = half ? static_cast<int>(both) >> 16 : static_cast<int16_t>(both);
      shift[half] = __byte_perm(-units, 0, 0x1010);
      slope[half] = vortex::pack_pair<__half>(slope_of(half), slope_of(half));
      block_top_[half] = logit_of(units, half);
    }
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; ++i) {
      asm("{ .reg .b32 distances; add.s16x2 distances, %0, %1;"
          "  fma.rn.sat.f16x2 %0, distances, %2, %3; }"
          : "+r"(pairs[i])
          : "r"(shift[i % 2]), "r"(slope[i % 2]), "r"(kTopByte * 0x10001));
    }
#pragma unroll
    for (int word = 0; word < TILE_KEYS / 8; ++word) {
      const int i = word / 2 * 4 + word % 2;
      weights[word / 4][word % 4] = __byte_perm(pairs[i], pairs[i + 2], 0x6420);
    }
  }

  __device__ void weigh(ByteWeights& weights, const Scores& scores) {
    int least[2];
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; i += 2) {
      int& chain = least[half_of(i)];
      chain = __vimin3_s32(i < 4 ? scores[i] : chain, scores[i], scores[i + 1]);
    }
    float slope[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int& top = least[half];
      top = min(top, __shfl_xor_sync(vortex::kWholeWarp, top, 1));
      top = min(top, __shfl_xor_sync(vortex::kWholeWarp, top, 2));
      block_top_[half] = top == kHiddenScore<int> ? -vortex::kInfinity : logit_of(top >> 8, half);
      top &= ~255;
      // Too little to move any visible score, and enough to take a hidden one to 0.
      slope[half] = fminf(slope_of(half) / 256, -0x1p-40f);
    }
    pack(weights, [&](int i) {
      const float distance = __int_as_float((scores[i] & ~255) - least[half_of(i)]);
      return __saturatef(fmaf(distance, slope[half_of(i)], __int_as_float(kTopByte)));
    });
  }

  // For a bias, a cap or a score function. A bias alone does without the mean's part.
  __device__ void to_logits(float (&logits)[TILE_KEYS / 2], const Scores& scores) const {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; ++i) {
      logits[i] = logit_of(scores[i] >> 8, half_of(i));
      if constexpr (kBendsScores) logits[i] += mean_logit_[half_of(i)];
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
    return row_total(reference_[half] + (kBendsScores ? 0 : mean_logit_[half]), sum_[half], sink);
  }

 private:
  static constexpr int kTopByte = 126;  // 127 is NaN
  static constexpr float kLog2OfTopByte = 8.80735492f;
  static constexpr float kBytesPerNat = 8 * vortex::kLog2E;
  // In nats. Among huge logits, rounding can at most double it.
  static constexpr float kSlack = 8;

  __device__ float logit_of(int units, int half) const {
    return (-0.5f - units) * nats_per_unit_[half];
  }

  // In bytes for each unit. Steeper than this would change no byte, and could overflow fp16.
  __device__ float slope_of(int half) const {
    return fmaxf(-kBytesPerNat * nats_per_unit_[half], -256.f);
  }

  // `byte(i)` returns register i's byte as a denormal. See int8/format.cuh for the order.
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

  // A row's logit is mean_logit_ - (units + 0.5) * query_scale_ * key scale.
  float query_scale_[2] = {0, 0};
  float mean_logit_[2] = {0, 0};
  float least_key_scale_ = 0;
  float nats_per_unit_[2];  // They hold for the current block.
  float block_top_[2];
  float reference_[2] = {-FLT_MAX, -FLT_MAX};
  float sum_[2] = {0, 0};
};

}  // namespace attention
