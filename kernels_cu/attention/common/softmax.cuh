// The running softmax over a thread's two rows. Four neighbouring lanes share each row.
//
// Weights are exp(score - reference). The reference follows the row's maximum lazily: it moves only
// when a score exceeds it by kSlack, so most blocks need neither the exact maximum nor a rescaled
// output. Each row decides for itself, so its result does not depend on its neighbours.
#pragma once

#include <vortex/barrier.cuh>
#include <vortex/numeric.cuh>

#include "problem.cuh"

namespace attention {

// Over the four lanes that share a row of an accumulator.
__device__ inline float max_over_row(float value) {
  value = fmaxf(value, __shfl_xor_sync(vortex::kWholeWarp, value, 1));
  return fmaxf(value, __shfl_xor_sync(vortex::kWholeWarp, value, 2));
}

// Scores come out of one product in the order in which the next takes its left operand.
template <typename Element = Operand, int Steps>
__device__ void round_weights(uint32_t (&weights)[Steps][4], const float (&scores)[8 * Steps]) {
#pragma unroll
  for (int i = 0; i < 4 * Steps; ++i) {
    weights[i / 4][i % 4] = vortex::pack_pair<Element>(scores[2 * i], scores[2 * i + 1]);
  }
}

// What turns a row's accumulated output into its result.
struct RowTotal {
  float factor;
  float lse;
  float lse_remainder;  // what rounding took from it: all of log(sum), among huge scores
};

// For a row whose weights, exp(logit - top), add up to `sum`. `sink` is one more logit in the
// denominator. A row with no visible key gets a factor of 0, and a row that has met NaN keeps it.
__device__ inline RowTotal row_total(float top, float sum, float sink) {
  float share = 1;
  if (SINKS && sink != -vortex::kInfinity) {
    const float keys_top = top;
    if (sink == vortex::kInfinity) sink = 0x1.fffffep127f;  // It takes all the weight.
    top = fmaxf(top, sink);
    share = vortex::fast_exp2((keys_top - top) * vortex::kLog2E);
    sum = fmaf(sum, share, vortex::fast_exp2((sink - top) * vortex::kLog2E));
  }
  const float log_sum = vortex::fast_log2(sum) * vortex::kLn2, lse = top + log_sum;
  return {sum == 0 ? 0 : share * vortex::fast_reciprocal(sum), lse, (top - lse) + log_sum};
}

class Softmax {
 public:
  __device__ explicit Softmax(const BaseProblem& problem)
      : to_log2_((SCALE_FIRST ? 1.f : problem.scale) * vortex::kLog2E) {}

  // Replaces scores by weights. rescale() must be called before their product is accumulated.
  template <int Count>
  __device__ void update(float (&scores)[Count]) {
    moved_ = false;
#pragma unroll
    for (int i = 0; STATISTICS && i < Count; ++i) {
      largest_[half_of(i)] = fmaxf(largest_[half_of(i)], scores[i]);
    }
    if (needs_maximum_ || exceeds_limit(scores)) move_reference(scores);
    exponentiate(scores, 0, Count);
  }

  // The same in two steps, where no product with the output is under way: this, and then
  // exponentiate(). That has no branch, so parts of it can be scheduled among products.
  template <int Count, int Outputs>
  __device__ void admit(float (&scores)[Count], float (&output)[Outputs]) {
    if (needs_maximum_ || exceeds_limit(scores)) {
      move_reference(scores);
      rescale(output);
    }
  }

  // Replacing even one in 16 of these by a polynomial is 2% slower.
  template <int Count>
  __device__ void exponentiate(float (&scores)[Count], int begin, int end) {
#pragma unroll
    for (int i = begin; i < end; ++i) {
      scores[i] = vortex::fast_exp2(fmaf(scores[i], to_log2_, offset_[half_of(i)]));
      sum_[half_of(i)] += scores[i];
    }
  }

  template <int Count>
  __device__ void rescale(float (&output)[Count]) const {
    if (!moved_) return;
#pragma unroll
    for (int i = 0; i < Count; ++i) output[i] *= shrink_[half_of(i)];
  }

  // In place of rescale(): what a row's output is to be multiplied by.
  __device__ float take_shrink(int half) {
    const float shrink = shrink_[half];
    shrink_[half] = 1;
    return shrink;
  }

  // A thread's share of a row, over the keys so far.
  struct Row {
    float reference = -vortex::kInfinity, sum = 0;
  };
  __device__ Row row(int half) const { return {reference_[half], sum_[half]}; }

  // After the last update, takes in the same row over other keys. Returns what this row's output
  // and the other's are to be multiplied by.
  __device__ float2 join(int half, const Row& other) {
    const float top = fmaxf(reference_[half], other.reference);
    const auto factor = [&](float from) {
      return from == top ? 1 : vortex::fast_exp2((from - top) * to_log2_);
    };
    const float2 factors = {factor(reference_[half]), factor(other.reference)};
    reference_[half] = top;
    sum_[half] = sum_[half] * factors.x + other.sum * factors.y;
    return factors;
  }

  __device__ RowTotal finish(int half, float sink) const {
    float sum = sum_[half];
    sum += __shfl_xor_sync(vortex::kWholeWarp, sum, 1);
    sum += __shfl_xor_sync(vortex::kWholeWarp, sum, 2);
    return row_total(logit_of(reference_[half]), sum, sink);
  }

  // With STATISTICS, returns a row's largest logit.
  __device__ float largest(int half) const { return logit_of(max_over_row(largest_[half])); }

 private:
  static constexpr float kSlack = 4;  // weights stay below 2^kSlack
  // Beyond this, rounding reference * to_log2_ would show in the weights.
  static constexpr float kLargestOffset = 1024;

  __device__ float logit_of(float score) const {
    return score * (SCALE_FIRST ? 1.f : to_log2_ * vortex::kLn2);
  }

  // Floats order as their bits do, when compared with one that is not negative. That allows the
  // three-way integer maximum, which takes half the instructions.
  template <int Count>
  __device__ bool exceeds_limit(const float (&scores)[Count]) const {
    int top[2][2];
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      int& chain = top[half_of(i)][i / 4 % 2];
      const int a = __float_as_int(scores[i]), b = __float_as_int(scores[i + 1]);
      chain = i < 8 ? max(a, b) : __vimax3_s32(chain, a, b);
    }
    return __any_sync(vortex::kWholeWarp,
                      max(top[0][0], top[0][1]) > __float_as_int(limit_[0]) ||
                          max(top[1][0], top[1][1]) > __float_as_int(limit_[1]));
  }

  template <int Count>
  __device__ void move_reference(float (&scores)[Count]) {
    float top[2][2];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      float& chain = top[half_of(i)][i % 2];
      chain = i < 4 ? scores[i] : fmaxf(chain, scores[i]);
    }
    bool moved = false, negative = false, large[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float maximum = max_over_row(fmaxf(top[half][0], top[half][1]));
      shrink_[half] = 1;
      if (maximum > limit_[half]) {
        if (reference_[half] != -vortex::kInfinity) {
          shrink_[half] = vortex::fast_exp2((reference_[half] - maximum) * to_log2_);
          moved = true;
        }
        reference_[half] = maximum;
        // Rounded down: among huge scores, one step of rounding is far more than the slack.
        limit_[half] = __fmaf_rd(kSlack, vortex::fast_reciprocal(to_log2_), maximum);
      }
      sum_[half] *= shrink_[half];
      const float offset =
          reference_[half] == -vortex::kInfinity ? 0 : -reference_[half] * to_log2_;
      large[half] = fabsf(offset) > kLargestOffset;
      offset_[half] = large[half] ? 0 : offset;
      negative |= __float_as_int(limit_[half]) < 0;
    }
    moved_ = __any_sync(vortex::kWholeWarp, moved);
    needs_maximum_ = __any_sync(vortex::kWholeWarp, negative || large[0] || large[1]);
    if (__any_sync(vortex::kWholeWarp, large[0] || large[1])) {
#pragma unroll
      for (int i = 0; i < Count; ++i) scores[i] -= large[half_of(i)] ? reference_[half_of(i)] : 0;
    }
  }

  const float to_log2_;
  float reference_[2] = {-vortex::kInfinity, -vortex::kInfinity};
  float limit_[2] = {-vortex::kInfinity, -vortex::kInfinity};
  float largest_[2] = {-vortex::kInfinity, -vortex::kInfinity};
  float offset_[2] = {0, 0};
  float sum_[2] = {0, 0};
  float shrink_[2] = {1, 1};
  bool needs_maximum_ = true;  // exceeds_limit cannot judge some row of this warp
  bool moved_ = false;
};

}  // namespace attention
