// What every kernel does to Q K^T before the softmax: the scale, the cap, the bias and the mask.
#pragma once

#include <vortex/numeric.cuh>

#include "mask.cuh"
#include "problem.cuh"

namespace attention {

// tanh.approx is off by up to 2^-11, which a cap of 50 would turn into 2% of a weight.
__device__ inline float accurate_tanh(float x) {
  const float square = x * x;
  const float near_zero = fmaf(x * square, fmaf(square, 2.f / 15, -1.f / 3), x);
  const float grown = vortex::fast_exp2(x * (2 * vortex::kLog2E));
  return square < 0.01f ? near_zero : fmaf(-2.f, vortex::fast_reciprocal(1.f + grown), 1.f);
}

// What scores are in, when they come to the score step.
enum class Units {
  kProducts,  // Q K^T
  kLogits,    // the same times the scale
  kIntegers,  // see int8/softmax.cuh; these can only be hidden
};

// Where a thread's two rows of one block of scores lie. `next` stands at the following block.
struct ScorePlace {
  const Problem& problem;
  const Tile& tile;
  int row;
  const Block& block;
  const BlockWalk& next;
};

// A cap, a bias and a scale of zero or below all need the true logits before the maximum is taken.
// Without SCALE_FIRST, products stay products, and the softmax folds the scale into its exponent.
template <Units Given, typename Score, int Count>
__device__ void scale_and_cap(Score (&scores)[Count], const Problem& problem) {
  if constexpr (Given == Units::kProducts ? SCALE_FIRST : Given == Units::kLogits && SOFTCAP) {
    const float scale = Given == Units::kProducts ? problem.scale : 1;
    const float to_cap = SOFTCAP ? scale * vortex::fast_reciprocal(problem.softcap) : 0;
#pragma unroll
    for (float& score : scores) {
      score = SOFTCAP ? problem.softcap * accurate_tanh(score * to_cap) : score * scale;
    }
  }
}

template <Units Given, typename Score, int Count>
__device__ void bias_and_hide(Score (&scores)[Count], const ScorePlace& at) {
  const Problem& problem = at.problem;
  if constexpr (Given != Units::kIntegers || std::is_same_v<MASK_T, bool>) {
    if (at.block.needs_mask) apply_mask_tensor(scores, problem, at.tile, at.row, at.block.index);
  }
  if (at.block.on_edge) hide_outside_band(scores, problem, at.tile, at.row, at.block.index);
  if (at.next.needs_mask()) prefetch_mask(problem, at.tile, at.row, at.next.block());
}

template <Units Given = Units::kProducts, typename Score, int Count>
__device__ void score_step(Score (&scores)[Count], const ScorePlace& at) {
  scale_and_cap<Given>(scores, at.problem);
  bias_and_hide<Given>(scores, at);
}

// The same on products, with the derivative of each logit by its scaled product.
template <int Count>
__device__ void score_step(float (&scores)[Count], float (&slopes)[Count], const ScorePlace& at) {
  scale_and_cap<Units::kProducts>(scores, at.problem);
  const float per_cap = SOFTCAP ? vortex::fast_reciprocal(at.problem.softcap) : 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const float bent = scores[i] * per_cap;
    slopes[i] = SOFTCAP ? fmaf(-bent, bent, 1.f) : 1.f;
  }
  bias_and_hide<Units::kProducts>(scores, at);
}

}  // namespace attention
