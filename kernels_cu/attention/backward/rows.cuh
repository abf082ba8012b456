// The small kernels around the passes. One works out each query's terms and clears the sums of dQ,
// and the other rounds those sums. They leave out the sums that the pass tends itself. The pass for
// dV, which goes first, launches them.
//
// A thread block takes one slot, and each warp a slab of it. They go from the last head to the
// first, against the passes, so that each kernel starts on what the one before has left in L2.
#pragma once

#include "remainder.cuh"
#include "weights.cuh"

namespace attention {

constexpr int kSlotThreads = 32 * kSlotRows / 16;

struct RowWork {
  Pass pass;
  Input q, k, result, grad_result;
  vortex::OptionalView<const float, 3> grad_lse;
  vortex::OptionalView<float, 4> sink_terms;  // [batch, heads, slots, slabs], for Python to add up
};

#define BACKWARD_ROW_WORK(pass)                                      \
  (TRANSPOSED ? RowWork{pass, k, q, result, v, grad_lse, sink_terms} \
              : RowWork{pass, q, k, result, second, grad_lse, sink_terms})

// Where a slot lies. Packed sequences only come here transposed.
struct Slot {
  uint32_t number;  // through all the heads
  int batch, sequence, head, index;
  int first_token, end_token;  // the end is that of its sequence

  __device__ Slot(const Pass& pass, uint32_t number) : number(number) {
    vortex::Digits digits = {number};
    index = digits.take(pass.row_terms.size[2]);
    head = digits.take(pass.row_terms.size[1]);
    batch = sequence = digits.rest;
    first_token = index * kSlotRows;
    end_token = TRANSPOSED ? pass.problem.key_len : pass.problem.query_len;
    if constexpr (VARLEN) {
      const int32_t* starts = pass.problem.key_starts;
      sequence = owner_of_slot<kSlotRows>(index, starts, pass.problem.batch);
      const int start = starts[sequence];
      first_token = start + (index - first_slot<kSlotRows>(sequence, start)) * kSlotRows;
      end_token = first_token < start ? first_token : starts[sequence + 1];
    }
  }

  __device__ bool is_empty() const { return first_token >= end_token; }
  __device__ float* in(const vortex::View<float, 4>& slots) const {
    return &slots(batch, head, index, 0);
  }
};

__device__ inline int slab_index() { return threadIdx.x / 32; }
__device__ inline int row_in_slot() { return 16 * slab_index() + vortex::lane_index() / 4; }

// Zeroes the gradient of the tokens outside all packed sequences. The whole grid calls this.
__device__ inline void clear_spare(const Gradient& gradient, const int32_t* starts, int sequences) {
  const SpareTokens spare(starts, sequences, gradient.size[2]);
  for (int64_t row = blockIdx.x; row < spare.count * gradient.size[1]; row += gridDim.x) {
    T* to = &gradient(0, row % gradient.size[1], spare[row / gradient.size[1]], 0);
    for (int i = threadIdx.x; 8 * i < gradient.size[3]; i += kSlotThreads) {
      reinterpret_cast<uint4*>(to)[i] = {};
    }
  }
}

// This lane's part of the product of two rows, which four neighbouring lanes share.
__device__ inline float part_of_product(const T* first, const T* second) {
  float sum = 0;
#pragma unroll
  for (int column = 0; column < VALUE_DIM; column += 32) {
    const int own = column + 4 * first_column();
    if (VALUE_DIM % 32 && own >= VALUE_DIM) break;
    const uint4 a = __ldcs(reinterpret_cast<const uint4*>(first + own));
    const uint4 b = __ldg(reinterpret_cast<const uint4*>(second + own));
    const uint32_t pairs[4][2] = {{a.x, b.x}, {a.y, b.y}, {a.z, b.z}, {a.w, b.w}};
#pragma unroll
    for (const auto& pair : pairs) {
      const float2 x = vortex::unpack_pair<T>(pair[0]), y = vortex::unpack_pair<T>(pair[1]);
      sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
    }
  }
  return sum;
}

// Sets a slot's part of the ledger. Returns whether its sums must be clear before the pass starts.
__device__ inline bool open_ledger(const Ledger& ledger, uint32_t slot) {
  const int group = slot / ledger.group_slots;
  if (threadIdx.x == 0 && slot == group * ledger.group_slots) {
    ledger.cleared_slots(group) = group < ledger.groups_ahead ? ledger.group_slots : 0;
    ledger.finished_tiles(group) = 0;
    if (slot == 0) ledger.next_to_clear() = ledger.groups_ahead * ledger.group_slots;
  }
  return group < ledger.groups_ahead;
}

// A warp rounds a slot's sums, from a slab on. Each step takes 16 columns, and leaves a lane with
// eight of them in one row.
class Rounder {
 public:
  __device__ Rounder(const Pass& pass, const Slot& slot, int slab)
      : pass_(pass),
        from_(sums_of(slot.in(pass.query_sums), slab) + vortex::lane_index()),
        rows_(slot.end_token - slot.first_token - 16 * slab - own_row()),
        to_(&pass.grad_q(slot.batch, slot.head, slot.end_token - rows_, own_column())) {}

  // Rounds the next slab, with the sums of so many steps in registers at a time.
  template <int Steps>
  __device__ void round_slab() {
#pragma unroll 1
    for (int first = 0; first < HEAD_DIM; first += 16 * Steps) {
      const auto exists = [&](int column) {
        return HEAD_DIM % (16 * Steps) == 0 || first + column < HEAD_DIM;
      };
      float4 sums[2 * Steps] = {};
#pragma unroll
      for (int i = 0; i < 2 * Steps; ++i) {
        if (exists(8 * i)) sums[i] = __ldcs(from_ + 4 * first + 32 * i);
      }
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        const float4 &left = sums[2 * step], &right = sums[2 * step + 1];
        uint32_t words[4] = {pack(left.x, left.y), pack(left.z, left.w), pack(right.x, right.y),
                             pack(right.z, right.w)};
        transpose_among_four_lanes(words);
        if (rows_ > 0 && exists(16 * step + own_column())) {
          reinterpret_cast<uint4&>(to_[first + 16 * step]) = {words[0], words[1], words[2],
                                                              words[3]};
        }
      }
    }
    from_ += 4 * HEAD_DIM;
    to_ += 16 * pass_.grad_q.stride[2];
    rows_ -= 16;
  }

 private:
  __device__ static int own_row() {
    return vortex::lane_index() / 4 + vortex::lane_index() % 2 * 8;
  }
  __device__ static int own_column() { return vortex::lane_index() / 2 % 2 * 8; }

  __device__ uint32_t pack(float low, float high) const {
    return vortex::pack_pair<T>(low * pass_.problem.scale, high * pass_.problem.scale);
  }

  const Pass& pass_;
  const float4* from_;
  int rows_;  // those from this lane's to the end of the sequence
  T* to_;
};

static __global__ void __launch_bounds__(kSlotThreads)
    prepare_rows(const __grid_constant__ RowWork work) {
  if (!SECOND_GRADIENT) return;  // Keeps the body out of the other passes.
  vortex::allow_next_kernel();
  const Problem& problem = work.pass.problem;
  if (problem.tile_counter && blockIdx.x == 0 && threadIdx.x < 3)
    problem.tile_counter[threadIdx.x] = 0;
  if constexpr (VARLEN) {
    clear_spare(work.pass.grad_q, problem.key_starts, problem.batch);
    clear_spare(problem.out, problem.query_starts, problem.batch);
    clear_spare(work.pass.second_out, problem.query_starts, problem.batch);
  }
  const Slot slot(work.pass, gridDim.x - 1 - blockIdx.x);
  float delta[2] = {}, lse[2] = {}, remainder[2] = {}, sink_term = 0;
#pragma unroll
  for (int half = 0; half < 2 && !slot.is_empty(); ++half) {
    const int token = min(slot.first_token + row_in_slot() + 8 * half, slot.end_token - 1);
    lse[half] = problem.lse(slot.batch, slot.head, token);
    delta[half] = part_of_product(&work.result(slot.batch, slot.head, token, 0),
                                  &work.grad_result(slot.batch, slot.head, token, 0));
    if (work.grad_lse.data && first_column() == 0) {
      delta[half] -= work.grad_lse(slot.batch, slot.head, token);
    }
  }
  if (kBiased && __any_sync(vortex::kWholeWarp, is_coarse(lse[0]) || is_coarse(lse[1]))) {
    const SlabOfQueries slab(problem, work.q, work.k, slot.sequence, slot.head,
                             slot.first_token + 16 * slab_index());
    slab.find_remainders(remainder, lse);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = row_in_slot() + 8 * half;
    const bool counts = slot.first_token + row < slot.end_token && lse[half] != -vortex::kInfinity;
    delta[half] += __shfl_xor_sync(vortex::kWholeWarp, delta[half], 1);
    delta[half] += __shfl_xor_sync(vortex::kWholeWarp, delta[half], 2);
    if (first_column() == 0) {
      float* terms = slot.in(work.pass.row_terms) + row;
      terms[kOffset * kSlotRows] = counts ? offset_for(lse[half]) : -vortex::kInfinity;
      terms[kDelta * kSlotRows] = counts ? delta[half] : 0;
      if (kBiased) terms[kRemainder * kSlotRows] = counts ? remainder[half] : 0;
    }
    if (work.sink_terms.data && counts) {
      const float sink = static_cast<float>(problem.sinks(slot.head));
      sink_term -= vortex::fast_exp2((sink - lse[half]) * vortex::kLog2E) * delta[half];
    }
  }
  if (work.sink_terms.data) {
    for (int distance = 4; distance < 32; distance *= 2) {
      sink_term += __shfl_xor_sync(vortex::kWholeWarp, sink_term, distance);
    }
    if (vortex::lane_index() == 0) slot.in(work.sink_terms)[slab_index()] = sink_term;
  }
  if (TENDS_SUMS && !open_ledger(work.pass.ledger, slot.number)) return;
  if (SUMS_QUERIES && !slot.is_empty()) {
    float4* sums = sums_of(slot.in(work.pass.query_sums), slab_index()) + vortex::lane_index();
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 8; ++i) sums[32 * i] = {};
  }
}

static __global__ void __launch_bounds__(kSlotThreads)
    round_sums(const __grid_constant__ RowWork work) {
  if constexpr (SUMS_QUERIES) {
    const Slot slot(work.pass, gridDim.x - 1 - blockIdx.x);
    const Ledger& ledger = work.pass.ledger;
    vortex::wait_for_previous_kernel();
    if (TENDS_SUMS && slot.number < ledger.next_to_round(slot.number % ledger.workers)) return;
    if (slot.first_token + 16 * slab_index() >= slot.end_token) return;
    Rounder(work.pass, slot, slab_index()).round_slab<4>();
  }
}

// `launch_pass()` launches the pass itself.
template <typename Launch>
cudaError_t launch_with_rows(const RowWork& work, cudaStream_t stream, const Launch& launch_pass) {
  const int64_t* size = work.pass.row_terms.size;
  if (size[0] * size[1] * size[2] > INT32_MAX) return cudaErrorInvalidValue;
  const dim3 slots(size[0] * size[1] * size[2]);
  if (SECOND_GRADIENT)
    VORTEX_TRY(vortex::launch<prepare_rows>({slots, kSlotThreads}, stream, work));
  VORTEX_TRY(launch_pass());
  if (!SUMS_QUERIES) return cudaSuccess;
  return vortex::launch<round_sums>({slots, kSlotThreads, 0, /*overlap_previous=*/true}, stream,
                                    work);
}

}  // namespace attention
