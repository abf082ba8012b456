// The gradients of attention to chosen rows of a latent cache.
//
// Roles. A thread block takes one query's heads, TILE_ROWS at a time, in two groups of warps. For
// each block of keys the first works out P and the second dS. Each then adds to half of dQ's
// columns, which stay in registers. The additions of row_sums.cuh bound the kernel, so on Hopper a
// third warpgroup makes them while the two go on. Elsewhere the two make them as a block arrives.
//
// Order. The sums are larger than L2. So lists are sorted, and a thread block starts its own where
// the others are in theirs, and goes round. With `owners`, it keeps the order of the indices.
//
// Layout. Q, dO, one block of rows, P and dS lie in shared memory.
//
// Barriers. A named one for each of: the block has arrived, P is written, dS is written, and all
// three have been read.

// The loader supplies these. The values here are for editors.
#ifndef VORTEX_JIT
constexpr bool WARPGROUPS = true;     // Products are Hopper's.
constexpr bool ROWS_GRADIENT = true;  // Some cache needs its gradient.
#endif

#include "../common/epilogue.cuh"
#include "../common/run.cuh"
#include "row_sums.cuh"

namespace attention {

constexpr int kThreads = 64 * kGroupWarps, kHalf = VALUE_DIM / 2;
constexpr bool kHasRope = HEAD_DIM > VALUE_DIM, kThirdGroup = WARPGROUPS && ROWS_GRADIENT;
constexpr int kAllThreads = kThreads + 128 * kThirdGroup;
constexpr int kArrived = 1, kWeighed = 2, kWritten = 3, kRead = 4;

struct Parameters {
  ChosenRows chosen;
  vortex::View<const T, 3> q, out, grad_out;
  vortex::View<const float, 2> lse;
  vortex::OptionalView<const float, 2> grad_lse;
  vortex::View<T, 3> grad_q;
  vortex::View<float, 2> shifts;  // The sum of dO * O in each row, less the LSE's gradient.
  RowSums sums;
  float scale;

  __host__ __device__ bool is_sorted() const { return ROWS_GRADIENT && !sums.owners.data; }
};

struct Shared {
  vortex::SwizzledTile<TILE_ROWS, HEAD_DIM> q;
  vortex::SwizzledTile<TILE_ROWS, VALUE_DIM> grad_out;
  vortex::SwizzledTile<TILE_KEYS, HEAD_DIM> rows;
  vortex::SwizzledTile<TILE_ROWS, TILE_KEYS> weights, grad_scores;
  float start;
};
static_assert(sizeof(Shared) <= vortex::kMostSharedBytes);

extern __shared__ __align__(1024) unsigned char shared_memory[];

// How far through its list the first SM is, from 0 to 1. Any value gives a right result.
static __device__ volatile float progress;

class GradientTile {
 public:
  __device__ GradientTile(const Parameters& parameters, Shared& shared)
      : p_(parameters),
        shared_(shared),
        token_(blockIdx.x / ceil_div<int>(p_.q.size[1], TILE_ROWS)),
        first_head_(blockIdx.x % ceil_div<int>(p_.q.size[1], TILE_ROWS) * TILE_ROWS),
        length_(p_.chosen.length(token_)),
        group_(vortex::warp_uniform(threadIdx.x / (32 * kGroupWarps))) {
    if (threadIdx.x == 0) shared.start = p_.is_sorted() ? progress : 0;
    __syncthreads();
    first_block_ = vortex::warp_uniform(min(int(shared.start * blocks()), blocks() - 1));
  }

  __device__ void differentiate() {
    load_heads(shared_.q, p_.q);
    load_heads(shared_.grad_out, p_.grad_out);
    if (blocks() > 0) load(block_of(first_block_));
    const float terms[2] = {row_term(0), row_term(1)};
    float grad_q[kHalf / 2] = {}, grad_rope[16] = {};
    for (int i = 0; i < blocks(); ++i) {
      const int block = block_at(i);
      const GatheredBlock next = block_of(block_at(i + 1));
      if (threadIdx.x == 0 && is_first_sm())
        progress = __fdividef(block_at(i + 1) + 0.5f, blocks());
      vortex::wait_for_copies();
      publish();
      vortex::named_barrier_sync(kArrived, kThreads);
      write_scores(block, terms);
      publish();
      vortex::named_barrier_sync(kWritten, kAllThreads);
      begin();
      add(grad_q, shared_.grad_scores, shared_.rows, kHalf * group_);
      if (kHasRope) add(grad_rope, shared_.grad_scores, shared_.rows, VALUE_DIM + 32 * group_);
      commit();
      finish(grad_q, grad_rope);
      vortex::named_barrier_sync(kRead, kAllThreads);
      if (i + 1 < blocks()) load(next);
      if (ROWS_GRADIENT && !kThirdGroup) add_to_sums(block, 0);
    }
    vortex::wait_for_copies();
    store(grad_q, kHalf * group_);
    if (kHasRope) store(grad_rope, VALUE_DIM + 32 * group_);
  }

  // A warp adds the gradient of a block's 16 keys from `first`.
  __device__ void add_to_sums(int block, int first) const {
    const KeyGradients keys(p_.sums, p_.chosen.entries(token_), length_, block * TILE_KEYS + first);
    if (kThirdGroup) vortex::named_barrier_sync(kWritten, kAllThreads);
    const Transposed grad_scores(shared_.grad_scores, first), weights(shared_.weights, first);
    if (kThirdGroup) vortex::named_barrier_arrive(kRead, kAllThreads);
    keys.add_all(grad_scores, shared_.q, weights, shared_.grad_out);
  }

  __device__ int blocks() const { return ceil_div(length_, TILE_KEYS); }
  __device__ int block_at(int i) const {
    return first_block_ + i - (first_block_ + i < blocks() ? 0 : blocks());
  }

 private:
  __device__ static bool is_first_sm() {
    int sm;
    asm("mov.u32 %0, %%smid;" : "=r"(sm));
    return sm == 0;
  }

  __device__ int head(int half) const {
    return first_head_ + first_warp_row() + vortex::lane_index() / 4 + 8 * half;
  }

  __device__ GatheredBlock block_of(int block) const { return {p_.chosen, token_, length_, block}; }

  __device__ void load(const GatheredBlock& block) {
    block.copy_latent<kThreads>(shared_.rows, Panels<0, HEAD_DIM>(), {}, 0, threadIdx.x);
  }

  template <typename To>
  __device__ void load_heads(To& to, const vortex::View<const T, 3>& from) const {
    const vortex::StridedRows heads = {
        reinterpret_cast<const unsigned char*>(&from(token_, first_head_, 0)), 2 * from.stride[1],
        int(from.size[1]) - first_head_};
    vortex::copy_rows<kThreads, 0, To::kColumns>(to, heads, To::kColumns);
  }

  // Returns a row's LSE to the first group, and its shift to the second.
  __device__ float row_term(int half) const {
    const int own = min(head(half), int(p_.q.size[1]) - 1);
    if (group_ == 0) return own == head(half) ? p_.lse(token_, own) : vortex::kInfinity;
    const T *out = &p_.out(token_, own, 0), *grad_out = &p_.grad_out(token_, own, 0);
    float sum = 0;
#pragma unroll
    for (int column = 0; column < VALUE_DIM; column += 32) {
      const auto a = *reinterpret_cast<const Run<T, 8>*>(out + column + 4 * first_column());
      const auto b = *reinterpret_cast<const Run<T, 8>*>(grad_out + column + 4 * first_column());
#pragma unroll
      for (int i = 0; i < 8; ++i) sum = fmaf(float(a.values[i]), float(b.values[i]), sum);
    }
    sum += __shfl_xor_sync(vortex::kWholeWarp, sum, 1);
    sum += __shfl_xor_sync(vortex::kWholeWarp, sum, 2);
    if (p_.grad_lse.data) sum -= p_.grad_lse(token_, own);
    if (first_column() == 0) p_.shifts(token_, own) = sum;
    return sum;
  }

  // Writes P, and dS with the scale in it.
  __device__ void write_scores(int block, const float (&terms)[2]) {
    float values[TILE_KEYS / 2];
    const auto write = [&](auto& to) {
      uint32_t rounded[TILE_KEYS / 16][4];
      round_weights(rounded, values);
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 16; ++i) store_fragment(to, rounded[i], 16 * i);
    };
    if (group_ == 0) {
      multiply(values, shared_.q, shared_.rows);
      finish(values);
      const int present = length_ - block * TILE_KEYS - first_column();
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 2; ++i) {
        // Among huge logits, rounding can leave one above the LSE.
        const float below = vortex::max_or_nan(fmaf(values[i], -p_.scale, terms[half_of(i)]), 0);
        values[i] = column_of(i) < present ? vortex::fast_exp2(below * -vortex::kLog2E) : 0;
      }
      write(shared_.weights);
      vortex::named_barrier_arrive(kWeighed, kThreads);
    } else {
      multiply(values, shared_.grad_out, shared_.rows);
      finish(values);
      vortex::named_barrier_sync(kWeighed, kThreads);
      const auto weights = fragments_of<Side::kA>(shared_.weights, first_warp_row());
#pragma unroll
      for (int first = 0; first < TILE_KEYS / 2; first += 8) {
        uint32_t pairs[4];
        weights.read(pairs, 0, 2 * first);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float2 pair = vortex::unpack_pair<T>(pairs[i / 2]);
          float& value = values[first + i];
          value = (value - terms[half_of(i)]) * p_.scale * (i % 2 ? pair.y : pair.x);
        }
      }
      write(shared_.grad_scores);
    }
  }

  template <int Count>
  __device__ void store(const float (&values)[Count], int column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_row(
          &p_.grad_q(token_, head(half), column), values, half,
          [&](int) { return head(half) < p_.q.size[1]; },
          [](float a, float b) { return vortex::pack_pair<T>(a, b); });
    }
  }

  const Parameters& p_;
  Shared& shared_;
  const int token_, first_head_, length_, group_;
  int first_block_;
};

static __global__ void __launch_bounds__(kAllThreads, 1)
    sparse_attention_gradients(const __grid_constant__ Parameters parameters) {
  GradientTile tile(parameters, *reinterpret_cast<Shared*>(shared_memory));
  if (!kThirdGroup || vortex::warp_uniform(threadIdx.x / kThreads) == 0) {
    if constexpr (kThirdGroup) vortex::grow_warpgroup_registers<208>();
    tile.differentiate();
  } else if constexpr (kThirdGroup) {
    vortex::shrink_warpgroup_registers<88>();
#pragma unroll 1
    for (int i = 0; i < tile.blocks(); ++i) tile.add_to_sums(tile.block_at(i), first_warp_row());
  }
}

VORTEX_ENTRY cudaError_t differentiate(Input k, CHOSEN_PARAMETERS, vortex::View<const T, 3> q,
                                       vortex::View<const T, 3> out,
                                       vortex::View<const T, 3> grad_out,
                                       vortex::View<const float, 2> lse,
                                       vortex::OptionalView<const float, 2> grad_lse,
                                       vortex::View<T, 3> grad_q, vortex::View<float, 2> shifts,
                                       vortex::OptionalView<float, 2> sums, int first_sum,
                                       int first_extra_sum, vortex::OptionalView<int32_t, 2> owners,
                                       float scale, cudaStream_t stream) {
  const RowSums row_sums = {sums.data, {first_sum, first_extra_sum}, owners};
  const Parameters parameters = {CHOSEN_ROWS, q,      out,    grad_out, lse,
                                 grad_lse,    grad_q, shifts, row_sums, scale};
  VORTEX_TRY(list_rows(parameters.chosen, parameters.is_sorted(), stream));
  const dim3 grid(q.size[0] * ceil_div<int64_t>(q.size[1], TILE_ROWS));
  return vortex::launch<sparse_attention_gradients>({grid, kAllThreads, sizeof(Shared)}, stream,
                                                    parameters);
}

}  // namespace attention
