// What every kernel does to Q K^T before the softmax: the scale, the cap or the score function, the
// bias and the mask.
#pragma once

#include <vortex/numeric.cuh>

#include "mask.cuh"
#include "problem.cuh"

namespace attention {

// Replaces each score by cap * tanh(score * factor). tanh.approx is off by up to 2^-11, which a cap
// of 50 would turn into 2% of a weight. Most scores lie well below the cap, where a polynomial is
// within 7e-7 and leaves the unit for exponentials to the softmax.
//
// With more than one score, a whole warp calls it. Each result depends on its own score alone.
template <int Count>
__device__ void apply_cap(float (&scores)[Count], float factor, float cap) {
  constexpr float kReach = 0.75f;
  const auto polynomial = [](float x) {
    const float square = x * x;
    const float high = fmaf(fmaf(0.01310563f, square, -0.05027776f), square, 0.13268232f);
    return x * fmaf(fmaf(high, square, -0.33329667f), square, 1.f);
  };
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    scores[i] *= factor;
    largest[i % 2] = fmaxf(largest[i % 2], fabsf(scores[i]));
  }
  if (Count > 1 && __all_sync(vortex::kWholeWarp, fmaxf(largest[0], largest[1]) < kReach)) {
#pragma unroll
    for (float& x : scores) x = cap * polynomial(x);
    return;
  }
#pragma unroll
  for (float& x : scores) {
    const float rest = vortex::fast_reciprocal(1.f + vortex::fast_exp2(x * (2 * vortex::kLog2E)));
    x = cap * (fabsf(x) < kReach ? polynomial(x) : fmaf(-2.f, rest, 1.f));
  }
}

// What scores are in, when they come to the score step.
enum class Units {
  kProducts,  // Q K^T
  kLogits,    // the same times the scale
  kIntegers,  // see int8/softmax.cuh; these can only be hidden
};

// Where a thread's two rows of one block of scores lie. `next` stands at the following block.
struct ScorePlace {
  const BaseProblem& problem;
  const BaseTile& tile;
  int row;
  const Block& block;
  const BlockWalk& next;
  const BiasSlab* staged_bias;
  const float& scale;

  template <typename Problem>
  __device__ ScorePlace(const Problem& problem, const typename Problem::Tile& tile, int row,
                        const Block& block, const BlockWalk& next, const BiasSlab* bias = nullptr)
      : problem(problem),
        tile(tile),
        row(row),
        block(block),
        next(next),
        staged_bias(bias),
        scale(problem.scale_of(tile)) {}

  // Returns the place of the score in register i.
  __device__ Place of(int i) const {
    const int own = row + 8 * half_of(i), down = tile.query_of(own);
    const int across = block.first_key() + column_of(i);
    return {tile.sequence, tile.head_of(own), TRANSPOSED ? across : down,
            TRANSPOSED ? down : across};
  }
};

// Whether the step needs whole logits, and not only their differences along a row.
constexpr bool kBendsScores = SOFTCAP || Variant::kChangesScores;

template <typename Score, int Count>
__device__ void apply_mask_function(Score (&scores)[Count], const ScorePlace& at) {
  constexpr int kRows = TRANSPOSED ? Variant::kBlockKeys : Variant::kBlockQueries;
  constexpr int kColumns = TRANSPOSED ? Variant::kBlockQueries : Variant::kBlockKeys;
  // Then all these scores lie in one of the BlockMask's blocks, which must be a partial one.
  constexpr bool kNested = PACKED_HEADS == 1 && kRows % TILE_ROWS == 0 && kColumns % TILE_KEYS == 0;
  const Variant& variant = at.problem.variant;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const Place place = at.of(i);
    scores[i] = masked(scores[i], kNested ? variant.shows(place) : is_visible(variant, place));
    if constexpr (Variant::kMaskMayFail && std::is_same_v<Score, float>) {
      const bool asked = kNested || variant.kind_at(place) == block_kind(true, true);
      if (asked & variant.mask_fails(place)) scores[i] = __builtin_nanf("");
    }
  }
}

// A cap, a bias and a scale of zero or below all need the true logits before the maximum is taken.
// Without SCALE_FIRST, products stay products, and the softmax folds the scale into its exponent.
template <Units Given, typename Score, int Count>
__device__ void scale_and_cap(Score (&scores)[Count], float of_products, float cap) {
  const float scale = Given == Units::kProducts ? of_products : 1;
  if constexpr (SOFTCAP && Given != Units::kIntegers) {
    apply_cap(scores, scale * vortex::fast_reciprocal(cap), cap);
  } else if constexpr (SCALE_FIRST && Given == Units::kProducts) {
#pragma unroll
    for (float& score : scores) score *= scale;
  }
}

// A distance from the diagonal is the same with keys and queries transposed.
template <int Count>
__device__ void apply_alibi(float (&scores)[Count], const ScorePlace& at) {
  const int first_key = at.block.first_key() - at.tile.diagonal;
  float slopes[2], ahead[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = at.row + 8 * half;
    slopes[half] = __ldg(&at.problem.alibi_slopes(at.tile.sequence, at.tile.head_of(row)));
    ahead[half] = first_key - at.tile.query_of(row);
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    scores[i] = fmaf(-slopes[half_of(i)], fabsf(ahead[half_of(i)] + column_of(i)), scores[i]);
  }
}

template <Units Given, typename Score, int Count>
__device__ void bias_and_hide(Score (&scores)[Count], const ScorePlace& at) {
  const BaseProblem& problem = at.problem;
  if constexpr (ALIBI && Given != Units::kIntegers) apply_alibi(scores, at);
  if constexpr (Variant::kChangesScores && Given != Units::kIntegers) {
#pragma unroll
    for (int i = 0; i < Count; ++i) scores[i] = problem.variant.new_score(scores[i], at.of(i));
  }
  if constexpr (Variant::kBlockKeys > 0) {
    if (at.block.needs_mask) apply_mask_function(scores, at);
  } else if constexpr (STAGED_BIAS && Given == Units::kProducts) {
    if (at.block.needs_mask) apply_staged_bias(scores, *at.staged_bias);
  } else if constexpr (Given != Units::kIntegers || std::is_same_v<MASK_T, bool>) {
    if (at.block.needs_mask) apply_mask_tensor(scores, problem, at.tile, at.row, at.block);
  }
  if (at.block.on_edge) hide_outside_band(scores, problem, at.tile, at.row, at.block);
  if constexpr (NEW_MASK) {
    if (at.block.on_edge) hide_new_tokens(scores, problem, at.tile, at.row, at.block);
  }
  if (!STAGED_BIAS && at.next.needs_mask())
    prefetch_mask(problem, at.tile, at.row, at.next.block());
}

template <Units Given = Units::kProducts, typename Score, int Count>
__device__ void score_step(Score (&scores)[Count], const ScorePlace& at) {
  scale_and_cap<Given>(scores, at.scale, at.problem.softcap);
  bias_and_hide<Given>(scores, at);
}

// The same on products, with the derivative of each logit by its scaled product.
template <int Count>
__device__ void score_step(float (&scores)[Count], float (&slopes)[Count], const ScorePlace& at) {
  scale_and_cap<Units::kProducts>(scores, at.scale, at.problem.softcap);
  const float per_cap = SOFTCAP ? vortex::fast_reciprocal(at.problem.softcap) : 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const float bent = scores[i] * per_cap;
    slopes[i] = SOFTCAP ? fmaf(-bent, bent, 1.f) : at.problem.variant.slope(scores[i], at.of(i));
  }
  bias_and_hide<Units::kProducts>(scores, at);
}

}  // namespace attention
