// With CUTS_QUERIES, fp32 Q arrives as it is, and is cut into its parts in registers. That saves a
// pass over memory. 32 floats take the room of their 64 parts, so the loads are the same. Cutting V
// in shared memory costs more than its pass does.
#pragma once

#include "../common/parts.cuh"
#include "../common/softmax.cuh"
#include "stages.cuh"

namespace attention {

// Cuts a thread's two rows of Q, a panel at a time, into the left operands of products. A row is
// scaled by a power of two that follows its largest magnitude so far, as the softmax's reference
// does.
class QueryCutter {
 public:
  using Parts = uint32_t[2][kPanelDims / 16][4];

  // `scores` has the sums over the earlier panels, which are brought to the new scale.
  __device__ void cut(Parts& parts, QueryPanel& panel, int row, Scores& scores) {
    float2 pairs[kPanelDims / 4];
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kPanelDims / 4; ++i) {
      pairs[i] = panel.at<float2>(row + i % 2 * 8, 2 * (i / 2 * 8 + first_column()));
      largest[i % 2] = fmaxf(largest[i % 2], fmaxf(fabsf(pairs[i].x), fabsf(pairs[i].y)));
    }
    if (__any_sync(vortex::kWholeWarp,
                   exponent_of(largest[0]) > top_[0] || exponent_of(largest[1]) > top_[1])) {
      const float shrink[2] = {follow(0, largest[0]), follow(1, largest[1])};
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 2; ++i) scores[i] *= shrink[half_of(i)];
    }
#pragma unroll
    for (int i = 0; i < kPanelDims / 4; ++i) {
      const float gain = power_of_two(kScaledTop - top_[i % 2]);
      const PairOfParts own = cut_pair<__half>(gain * pairs[i].x, gain * pairs[i].y);
      parts[0][i / 4][i % 4] = own.large;
      parts[1][i / 4][i % 4] = own.small;
    }
  }

  // What a row has been divided by.
  __device__ float factor(int half) const { return power_of_two(top_[half] - kScaledTop); }

 private:
  static constexpr int kScaledTop = 14;  // fp16 holds up to 2^16.
  static constexpr int kLowestTop = kScaledTop - 126;

  __device__ static int exponent_of(float magnitude) {
    return (__float_as_int(magnitude) >> 23) - 127;
  }
  __device__ static float power_of_two(int exponent) {
    return __int_as_float((exponent + 127) << 23);
  }

  // Returns the new scale over the old one.
  __device__ float follow(int half, float largest) {
    largest = max_over_row(largest);
    const float old_factor = factor(half);
    top_[half] = max(top_[half], exponent_of(largest));
    return old_factor * power_of_two(kScaledTop - top_[half]);
  }

  int top_[2] = {kLowestTop, kLowestTop};
};

}  // namespace attention
