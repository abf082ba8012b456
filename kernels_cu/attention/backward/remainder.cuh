// Recovers what rounding took from a row's LSE.
//
// Beside a huge bias, such as a fill of -1e6 on all of a padded row, a float has few bits left for
// the logarithm of the row's sum, or none. The weights exp(logit - lse) would then not add up to 1.
// So they are added up again for such rows, with the products on the tensor cores.
#pragma once

#include <vortex/mma.cuh>

#include "weights.cuh"

namespace attention {

// From here up, a float's steps are 1 / 64 or more.
__device__ inline bool is_coarse(float lse) {
  return fabsf(lse) >= 0x1p17f && lse != -vortex::kInfinity;
}

// The 16 queries of one warp. Four neighbouring lanes share two of them, 8 rows apart. The problem
// may be a transposed one, but queries and keys here are the true ones.
class SlabOfQueries {
 public:
  __device__ SlabOfQueries(const Problem& problem, const Input& q, const Input& k, int sequence,
                           int head, int first_token)
      : problem_(problem), head_(head), key_stride_(k.stride[2]) {
    problem.locate(sequence, tile_);
    const int query_start = TRANSPOSED ? tile_.key_start : tile_.query_start;
    const int queries = TRANSPOSED ? tile_.keys() : tile_.queries();
    const int key_start = TRANSPOSED ? tile_.query_start : tile_.key_start;
    keys_ = &k(tile_.batch, head / int(q.size[1] / k.size[1]), key_start, 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = vortex::lane_index() / 4 + 8 * half;
      query_[half] = min(first_token - query_start + row, queries - 1);
      rows_[half] = &q(tile_.batch, head, query_start + query_[half], 0);
      band_[half] = keys_seen_by(query_[half]);
    }
  }

  // Sets what each coarse row's exponents lack, in base 2. The whole warp calls this.
  __device__ void find_remainders(float (&remainders)[2], const float (&lse)[2]) const {
    const int begin = __shfl_sync(vortex::kWholeWarp, band_[0].begin, 0) / kKeys * kKeys;
    const int end = __shfl_sync(vortex::kWholeWarp, band_[1].end, 31);
    float sums[2] = {};
    for (int first = begin; first < end; first += kKeys) {
      float scores[kKeys / 2] = {};
      multiply(scores, first, end - 1);
      scale_and_cap<Units::kProducts>(scores, problem_.scale, problem_.softcap);
      const int own = first + 4 * first_column();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Biases biases = read_biases(query_[half], own, end - 1);
#pragma unroll
        for (int j = 0; j < kOwnKeys; ++j) {
          const Place place = {tile_.sequence, head_, query_[half], min(own + j, end - 1)};
          const float score = scores[j / 2 * 4 + 2 * half + j % 2];
          const float weight = __expf(logit(score, place, biases.values[j]) - lse[half]);
          sums[half] += own + j >= band_[half].begin && own + j < band_[half].end ? weight : 0;
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = sums[half];
      sum += __shfl_xor_sync(vortex::kWholeWarp, sum, 1);
      sum += __shfl_xor_sync(vortex::kWholeWarp, sum, 2);
      if (problem_.sinks.data) sum += __expf(float(problem_.sinks(head_)) - lse[half]);
      // The LSE is at most one step too large. A smaller sum is over only some of the keys.
      const float least = __expf(-fminf(fabsf(lse[half]) * 0x1p-23f, 30));
      if (is_coarse(lse[half])) remainders[half] = -vortex::fast_log2(fmaxf(sum, least));
    }
  }

 private:
  static constexpr int kKeys = 32, kOwnKeys = kKeys / 4;  // at a time, in a warp and in a lane
  using Biases = Run<MASK_T, kOwnKeys>;

  __device__ Range keys_seen_by(int query) const {
    if (!TRANSPOSED) return band_of(problem_, tile_, query);
    const int centre = query - tile_.diagonal, keys = tile_.queries();
    return {RIGHT_BOUND ? max(0, centre - problem_.right) : 0,
            LEFT_BOUND ? min(keys, centre + problem_.left + 1) : keys};
  }

  // Q K^T, straight from global memory. A product does not depend on the order of its columns, so
  // each lane reads eight neighbouring ones of both operands, whatever mma.sync takes them for.
  // The keys go in such an order that each lane gets the scores of neighbouring ones.
  __device__ void multiply(float (&scores)[kKeys / 2], int first_key, int last_key) const {
#pragma unroll(HEAD_DIM <= 256 ? 8 : 2)
    for (int first = 0; first < HEAD_DIM; first += 32) {
      const int column = first + 4 * first_column();
      const auto read = [&](const T* row) {
        const bool present = first + 32 <= HEAD_DIM || column < HEAD_DIM;
        return present ? __ldg(reinterpret_cast<const uint4*>(row + column)) : uint4{};
      };
      const uint4 top = read(rows_[0]), bottom = read(rows_[1]);
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        const int across = vortex::lane_index() / 4;
        const int own = first_key + across / 2 * kOwnKeys + across % 2 + key / 4;
        const uint4 low = read(keys_ + min(own, last_key) * key_stride_);
        const uint4 high = read(keys_ + min(own + 2, last_key) * key_stride_);
        vortex::mma_pair<T>(scores, key, {top.x, bottom.x, top.y, bottom.y},
                            {low.x, low.y, high.x, high.y});
        vortex::mma_pair<T>(scores, key, {top.z, bottom.z, top.w, bottom.w},
                            {low.z, low.w, high.z, high.w});
      }
    }
  }

  __device__ Biases read_biases(int query, int key, int last_key) const {
    Biases biases = {};
    if (Variant::kChangesScores) return biases;
    const MASK_T* row =
        &problem_.mask(tile_.sequence, head_, TRANSPOSED ? 0 : query, TRANSPOSED ? query : 0);
    const int64_t step = problem_.mask.stride[TRANSPOSED ? 2 : 3];
    const bool aligned = reinterpret_cast<uintptr_t>(row + key) % sizeof(Biases) == 0;
    if (step == 1 && aligned && key + kOwnKeys - 1 <= last_key) {
      return *reinterpret_cast<const Biases*>(row + key);
    }
#pragma unroll
    for (int j = 0; j < kOwnKeys; ++j) biases.values[j] = row[min(key + j, last_key) * step];
    return biases;
  }

  __device__ float logit(float score, const Place& place, MASK_T bias) const {
    if (!Variant::kChangesScores) return masked(score, bias);
    return masked(problem_.variant.new_score(score, place), is_visible(problem_.variant, place));
  }

  const Problem& problem_;
  Tile tile_;
  int head_, query_[2];
  Range band_[2];
  const T *rows_[2], *keys_;
  int64_t key_stride_;
};

}  // namespace attention
