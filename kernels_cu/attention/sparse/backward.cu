// The gradients of attention to chosen rows of a latent cache.
//
// Roles. A thread block takes one query's heads, TILE_ROWS at a time, in two groups of warps. For
// each block of keys the first works out P and the second dS. Each then adds to half of dQ's
// columns, which stay in registers. The rows' gradient, dS^T Q + P^T dO, is added to fp32 sums in
// global memory a panel at a time, while the next block arrives. Those additions bound the kernel.
//
// Layout. Q, dO, one block of rows, P and dS lie in shared memory. With WARPGROUPS, each 16 columns
// of the sums are in the order in which four lanes hold them, so that each adds 16 bytes.
//
// Barriers. All threads meet when the block has arrived, when P and dS are written, and when the
// block has been read.

#ifndef VORTEX_JIT                    // The loader supplies these. The values here are for editors.
constexpr bool WARPGROUPS = true;     // Products are Hopper's.
constexpr bool ROWS_GRADIENT = true;  // Some cache needs its gradient.
#endif

#include "../common/epilogue.cuh"
#include "../common/run.cuh"
#include "../keys/source.cuh"
#include "products.cuh"

namespace attention {

constexpr int kThreads = 64 * kGroupWarps, kHalf = VALUE_DIM / 2;
constexpr bool kHasRope = HEAD_DIM > VALUE_DIM;

struct Parameters {
  ChosenRows chosen;
  vortex::View<const T, 3> q, out, grad_out;
  vortex::View<const float, 2> lse;
  vortex::OptionalView<const float, 2> grad_lse;
  vortex::View<T, 3> grad_q;
  vortex::View<float, 2> shifts;  // The sum of dO * O in each row, less the LSE's gradient.
  float* sums;
  int first_sums[2];  // Each cache's first row in the sums, or -1 if it needs no gradient.
  // If given, each thread block has its own row of sums for each entry, and notes here where that
  // belongs. The caller then adds them in a fixed order.
  vortex::OptionalView<int32_t, 2> owners;
  float scale;
};

struct Shared {
  vortex::SwizzledTile<TILE_ROWS, HEAD_DIM> q;
  vortex::SwizzledTile<TILE_ROWS, VALUE_DIM> grad_out;
  vortex::SwizzledTile<TILE_KEYS, HEAD_DIM> rows;
  vortex::SwizzledTile<TILE_ROWS, TILE_KEYS> weights, grad_scores;
};
static_assert(sizeof(Shared) <= vortex::kMostSharedBytes);

extern __shared__ __align__(1024) unsigned char shared_memory[];

class GradientTile {
 public:
  __device__ GradientTile(const Parameters& parameters, Shared& shared)
      : p_(parameters),
        shared_(shared),
        token_(blockIdx.x / ceil_div<int>(p_.q.size[1], TILE_ROWS)),
        first_head_(blockIdx.x % ceil_div<int>(p_.q.size[1], TILE_ROWS) * TILE_ROWS),
        length_(p_.chosen.length(token_)),
        group_(vortex::warp_uniform(threadIdx.x / (32 * kGroupWarps))) {}

  __device__ void differentiate() {
    load_heads(shared_.q, p_.q);
    load_heads(shared_.grad_out, p_.grad_out);
    const int blocks = ceil_div(length_, TILE_KEYS);
    if (blocks > 0) load(block_of(0));
    const float terms[2] = {row_term(0), row_term(1)};
    float grad_q[kHalf / 2] = {}, grad_rope[32] = {};
    for (int block = 0; block < blocks; ++block) {
      const GatheredBlock next = block_of(block + 1);
      vortex::wait_for_copies();
      sync();
      write_scores(block, terms);
      begin();
      add(grad_q, shared_.grad_scores, shared_.rows, kHalf * group_);
      if (kHasRope) add(grad_rope, shared_.grad_scores, shared_.rows, VALUE_DIM);
      finish(grad_q, grad_rope);
      __syncthreads();
      if (block + 1 < blocks) load(next);
      if (ROWS_GRADIENT) add_to_sums(block);
    }
    vortex::wait_for_copies();
    store(grad_q, kHalf * group_);
    if (kHasRope && group_ == 0) store(grad_rope, VALUE_DIM);
  }

 private:
  __device__ static void sync() {
    publish();
    __syncthreads();
  }

  __device__ int head(int half) const {
    return first_head_ + first_warp_row() + vortex::lane_index() / 4 + 8 * half;
  }

  __device__ GatheredBlock block_of(int block) const { return {p_.chosen, token_, length_, block}; }

  __device__ void load(const GatheredBlock& block) {
    block.copy<kThreads, 0, HEAD_DIM>(shared_.rows, {}, 0, 0, HEAD_DIM, threadIdx.x);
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
      for (int i = 0; i < TILE_KEYS / 16; ++i)
        to.store_fragment(rounded[i], first_warp_row(), 16 * i);
    };
    if (group_ == 0) {
      multiply(values, shared_.q, shared_.rows);
      finish(values);
      const int present = length_ - block * TILE_KEYS - first_column();
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 2; ++i) {
        const float exponent = fmaf(values[i], p_.scale, -terms[half_of(i)]) * vortex::kLog2E;
        values[i] = column_of(i) < present ? vortex::fast_exp2(exponent) : 0;
      }
      write(shared_.weights);
      vortex::named_barrier_arrive(1, kThreads);
    } else {
      multiply(values, shared_.grad_out, shared_.rows);
      finish(values);
      vortex::named_barrier_sync(1, kThreads);
      const auto weights =
          vortex::fragments_of<vortex::Side::kA>(shared_.weights, first_warp_row());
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
    sync();
  }

  // Returns where a key's gradient is summed, or null.
  __device__ float* sums_of(int key) const {
    if (key >= length_) return nullptr;
    const uint32_t entry = __ldg(p_.chosen.entries(token_) + key);
    const int first = p_.first_sums[EXTRA_CACHE && entry >= kInExtra];
    if (first < 0) return nullptr;
    int64_t row = first + entry % kInExtra;
    if (p_.owners.data) {
      p_.owners(blockIdx.x, key) = row;
      row = blockIdx.x * p_.owners.size[1] + key;
    }
    return p_.sums + row * HEAD_DIM + (WARPGROUPS ? 2 : 1) * first_column();
  }

  __device__ void add_to_sums(int block) const {
    const int key =
        block * TILE_KEYS + threadIdx.x % kTeamThreads / 32 * 16 + vortex::lane_index() / 4;
    float* const rows[2] = {sums_of(key), sums_of(key + 8)};
    const auto add_panel = [&](int column, bool of_values) {
      float panel[32];
      begin();
      add_over_rows(panel, shared_.grad_scores, shared_.q, column, /*keep=*/false);
      if (of_values) add_over_rows(panel, shared_.weights, shared_.grad_out, column, /*keep=*/true);
      finish(panel);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (rows[half]) add_row(rows[half] + column, panel, half);
      }
    };
    const int team = vortex::warp_uniform(threadIdx.x / kTeamThreads);
#pragma unroll 1
    for (int column = 64 * team; column < VALUE_DIM; column += 64 * kThreads / kTeamThreads) {
      add_panel(column, true);
    }
    if (kHasRope && team == 0) add_panel(VALUE_DIM, false);
  }

  __device__ static void add_row(float* to, const float (&panel)[32], int half) {
#pragma unroll
    for (int column = 0; column < 64; column += 16) {
      const float* own = panel + column / 2 + 2 * half;
#if WARPGROUPS
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + column), "f"(own[0]),
                   "f"(own[1]), "f"(own[4]), "f"(own[5]));
#else
#pragma unroll
      for (int i : {0, 1, 4, 5}) atomicAdd(to + column + column_of(i), own[i]);
#endif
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
};

static __global__ void __launch_bounds__(kThreads, 1)
    sparse_attention_gradients(const __grid_constant__ Parameters parameters) {
  GradientTile(parameters, *reinterpret_cast<Shared*>(shared_memory)).differentiate();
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
  const Parameters parameters = {
      CHOSEN_ROWS, q,      out,    grad_out,  lse,
      grad_lse,    grad_q, shifts, sums.data, {first_sum, first_extra_sum},
      owners,      scale};
  VORTEX_TRY(list_rows(parameters.chosen, stream));
  const dim3 grid(q.size[0] * ceil_div<int64_t>(q.size[1], TILE_ROWS));
  return vortex::launch<sparse_attention_gradients>({grid, kThreads, sizeof(Shared)}, stream,
                                                    parameters);
}

}  // namespace attention
