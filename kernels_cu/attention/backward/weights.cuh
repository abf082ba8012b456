// From a block's products to its weights P, and from their gradient dP to dS.
#pragma once

#include <vortex/wgmma.cuh>

#include "../common/dropout.cuh"
#include "pass.cuh"

namespace attention {

constexpr int kSteps = TILE_KEYS / 16;
using Scores = float[TILE_KEYS / 2];
using Rounded = uint32_t[kSteps][4];  // the same as the left operand of a product

// The terms for each of a thread's registers. Transposed, they belong to the columns, and are read
// from the block's slots where they are used. HoldsOffsets reads the offsets at once.
template <bool HoldsOffsets>
class RowTerms {
 public:
  __device__ explicit RowTerms(const float* slot) : slot_(slot + first_column()) {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4 && HoldsOffsets; ++i) {
      offsets_[i] = read(kOffset, i / 2 * 4 + i % 2);
    }
    if constexpr (HoldsOffsets) vortex::pin(offsets_);
  }

  // From global memory. Where the sequence ends before a second slot, the first serves for both.
  __device__ static RowTerms of_block(const Pass& pass, const Tile& tile, int block) {
    static_assert(!TRANSPOSED || (TILE_KEYS <= 2 * kSlotRows && !HoldsOffsets));
    RowTerms terms(slot_in(pass.row_terms, tile, block * (TILE_KEYS / kSlotRows)));
    terms.to_second_ = block * TILE_KEYS + kSlotRows < tile.keys() ? kSlotTerms : 0;
    return terms;
  }

  __device__ RowTerms(const Pass& pass, const Tile& tile, int first_row) {
#pragma unroll
    for (int half = 0; half < 2 && !TRANSPOSED; ++half) {
      const int query = min(tile.query_of(first_row + 8 * half), tile.queries() - 1);
      const float* terms = slot_in(pass.row_terms, tile, query / kSlotRows) + query % kSlotRows;
      for (int term = 0; term < 2 + kBiased; ++term) own_[term][half] = terms[term * kSlotRows];
    }
  }

  __device__ float operator()(RowTerm term, int i) const {
    if (!TRANSPOSED) return own_[term][half_of(i)];
    return HoldsOffsets && term == kOffset ? offsets_[i / 4 * 2 + i % 2] : read(term, i);
  }

 private:
  __device__ float read(RowTerm term, int i) const {
    const int column = i / 4 * 8;
    const float* slot = column < kSlotRows ? slot_ : slot_ + to_second_ - kSlotRows;
    const float2 pair = *reinterpret_cast<const float2*>(slot + term * kSlotRows + column);
    return i % 2 ? pair.y : pair.x;
  }

  const float* slot_ = nullptr;
  int to_second_ = 0;
  float own_[3][2] = {};
  float offsets_[TILE_KEYS / 4];
};

// A bias near the smallest float would overflow on its way to base 2, so logits stay natural.
__device__ inline float offset_for(float lse) {
  return lse == -vortex::kInfinity ? lse : -lse * (SCALE_FIRST ? 1.f : vortex::kLog2E);
}

// A thread's share of the weights that the forward pass had. `Narrow` keeps them in 16 bits alone,
// to save registers.
template <bool Narrow, typename Terms>
class Weights {
 public:
  // `ragged` says that the tile lacks some of this warp's rows.
  __device__ Weights(Scores& products, const ScorePlace& at, const Terms& terms, int ragged)
      : at_(at), terms_(terms) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) old_scores_[i] = products[i] * at.problem.scale;
    score_step(products, sloped_, at);
    // A short branch would become selections, which every block would pay for.
#pragma unroll 1
    for (int turns = kSumsOverRows ? ragged : 0; turns > 0; --turns) {
      const bool present[2] = {at.tile.has_row(at.row), at.tile.has_row(at.row + 8)};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (!present[half_of(i)]) products[i] = kHiddenScore<float>;
      }
    }
    const float to_log2 = at.problem.scale * vortex::kLog2E;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float offset = terms(kOffset, i), remainder = kBiased ? terms(kRemainder, i) : -0.f;
      plain_[i] =
          vortex::fast_exp2(SCALE_FIRST ? fmaf(products[i] + offset, vortex::kLog2E, remainder)
                                        : fmaf(products[i], to_log2, offset));
      // A function may have no derivative where a key is hidden.
      sloped_[i] = Variant::kSloped && plain_[i] == 0 ? 0 : sloped_[i] * plain_[i];
      products[i] = plain_[i];
    }
    if constexpr (DROPOUT) {
      for_each_draw(at, 0, kCount, [&](int i, bool kept) {
        products[i] = kept ? products[i] : 0;
        sloped_[i] = kept ? fabsf(sloped_[i]) : -fabsf(sloped_[i]);
      });
    }
    round_weights(rounded, products);
    if (Narrow && kSlopedDiffers) round_weights(rounded_sloped_, sloped_);
  }

  // `gradients` is dP, and less delta if it is Centred. The result is dS without the scale.
  template <bool Centred = false, bool AddsToMask = MASK_GRADIENT>
  __device__ void differentiate(Rounded& result, Scores& gradients, const Pass& pass) {
    if (Narrow) widen(sloped_, kSlopedDiffers ? rounded_sloped_ : rounded);
    if (Narrow && !DROPOUT) widen(plain_, rounded);
#pragma unroll
    for (int i = 0; i < kCount && !Centred; ++i) {
      const float kept = !DROPOUT                         ? 1
                         : __float_as_int(sloped_[i]) < 0 ? 0
                                                          : pass.problem.dropout_scale;
      gradients[i] = fmaf(gradients[i], kept, -terms_(kDelta, i));
    }
    if constexpr (AddsToMask) add_to_mask(gradients, pass.grad_mask);
#pragma unroll
    for (int which = 0; which < Variant::kContributions; ++which) add_to_captured(gradients, which);
#pragma unroll
    for (int i = 0; i < kCount; ++i) gradients[i] *= DROPOUT ? fabsf(sloped_[i]) : sloped_[i];
    round_weights(result, gradients);
  }

  Rounded rounded;  // zero where it is dropped

 private:
  static constexpr int kCount = TILE_KEYS / 2;
  static constexpr bool kSlopedDiffers = SOFTCAP || DROPOUT || Variant::kSloped;

  __device__ static void widen(Scores& values, const Rounded& pairs) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 pair = vortex::unpack_pair<T>(pairs[i / 8][i / 2 % 4]);
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  }

  __device__ void add_to_mask(const Scores& centred, const vortex::View<float, 4>& sums) const {
    const Tile& tile = at_.tile;
    const int first = at_.block.first_key();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = at_.row + 8 * half, columns = tile.has_row(row) ? tile.keys() - first : 0;
      float* to = &sums(tile.sequence, tile.head, tile.query_of(row), first);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (half_of(i) != half || column_of(i) >= columns) continue;
        atomicAdd(to + column_of(i) * sums.stride[3], plain_[i] * centred[i]);
      }
    }
  }

  // Many scores often read the same element, so a thread sums each run of them first. If a warp's
  // last runs are all for one element, it sums those too.
  __device__ void add_to_captured(const Scores& centred, int which) const {
    float *sum = nullptr, run = 0;
#pragma unroll
    for (int step = 0; step < kCount; ++step) {
      const int along = step % (kCount / 2),
                i = along / 2 * 4 + step / (kCount / 2) * 2 + along % 2;
      const Contribution own = at_.problem.variant.contribution(which, old_scores_[i], at_.of(i));
      if (step > 0 && own.sum != sum) {
        if (run != 0) atomicAdd(sum, run);
        run = 0;
      }
      sum = own.sum;
      const bool counts = plain_[i] != 0 && at_.tile.has_row(at_.row + 8 * half_of(i));
      run += counts ? plain_[i] * centred[i] * own.slope : 0;
    }
    int shared;
    __match_all_sync(vortex::kWholeWarp, reinterpret_cast<uint64_t>(sum), &shared);
    if (shared) run = vortex::sum_over_warp(run);
    if (run != 0 && (!shared || vortex::lane_index() == 0)) atomicAdd(sum, run);
  }

  const ScorePlace& at_;
  const Terms& terms_;
  Scores old_scores_;  // as the score function got them
  Scores plain_;
  Scores sloped_;  // times the slope of the score step, and negative where it is dropped
  Rounded rounded_sloped_;
};

}  // namespace attention
