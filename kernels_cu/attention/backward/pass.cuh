// One pass of the backward kernels: its operands, its order of work, and its results.
//
// A pass keeps a tile's rows of two operands on chip, and walks through blocks of two others:
//
//               tile     blocks    first gradient    second gradient
//   plain       Q, dO    K, V      dQ = dS K
//   TRANSPOSED  K, V     Q, dO     dK = dS^T Q       dV = P^T dO
//
// The first operands give the scores and so P, the second dP, and dS = P (dP - delta).
//
// A transposed pass is given the transposed Problem: its "queries" are keys, its band is mirrored
// and its mask has the last two axes swapped. So the forward pass's scheduler, masks and score step
// serve as they are. With SUMS_QUERIES it also adds each block's dS K to fp32 sums, and is then the
// only pass. Separate passes compute P again, but add in a fixed order and need fewer registers.
// short/backward.cu is a plain pass that also gives dK and dV.
#pragma once

#include "../common/epilogue.cuh"
#include "../schedule/scheduler.cuh"

namespace attention {

// What is kept for each query lies in slots of this many. Packed sequences have first_slot's.
constexpr int kSlotRows = 64;
static_assert(PACKED_HEADS == 1 && !SPLIT && ROPE_DIM == 0);
static_assert(!TRANSPOSED || TILE_KEYS % kSlotRows == 0);
static_assert(!SUMS_QUERIES || (TRANSPOSED && TILE_KEYS == kSlotRows));
constexpr bool kSumsOverRows = TRANSPOSED ? SUMS_QUERIES : SECOND_GRADIENT;

// For each query: what is added to its exponents, delta, and beside a bias what is added after
// that.
enum RowTerm { kOffset, kDelta, kRemainder };
constexpr bool kBiased = (MASK && !std::is_same_v<MASK_T, bool>) || Variant::kChangesScores;
constexpr int kSlotTerms = (2 + kBiased) * kSlotRows;

using Gradient = vortex::View<T, 4>;

// With TENDS_SUMS, how far the pass has come in clearing and rounding the sums of dQ; see
// tender.cuh. A group is the query heads that a tile sums over. Slots are numbered through all the
// groups.
struct Ledger {
  uint32_t* words;
  int workers;  // the thread blocks of the pass
  int groups;
  int group_slots;
  int group_tiles;
  int groups_ahead;  // So many are clear before the pass starts.

  __device__ uint32_t& next_to_clear() const { return words[0]; }
  __device__ uint32_t& next_to_round(int worker) const { return words[1 + worker]; }
  __device__ uint32_t& cleared_slots(int group) const { return words[1 + workers + 2 * group]; }
  __device__ uint32_t& finished_tiles(int group) const { return (&cleared_slots(group))[1]; }
};

struct Pass {
  Problem problem;                   // `out` takes the first gradient
  Gradient second_out;               // dV
  vortex::View<float, 4> row_terms;  // [batch, heads, slots, kSlotTerms], one RowTerm after another
  // [batch, heads, slots, kSlotRows * HEAD_DIM], as sums_of lays a slot out.
  vortex::OptionalView<float, 4> query_sums;
  vortex::OptionalView<float, 4> grad_mask;  // laid out as the problem's mask, and added to
  Gradient grad_q;                           // where those sums go, once they are rounded
  Ledger ledger;
  int summed_heads;  // the query heads that a transposed tile sums over
};

// q and k are the first operands of the tile and of the blocks, and `second` and v the second.
// `result` is the forward pass's output. Transposed, `out` and `second_out` may have several heads
// for each of K's, which Python adds up. With `clears_first`, the pass clears none of dQ's sums.
#define BACKWARD_PARAMETERS                                                                 \
  ATTENTION_PARAMETERS, Input second, Gradient second_out, Gradient grad_q, Input result,   \
      vortex::OptionalView<const float, 3> grad_lse, vortex::View<float, 4> row_terms,      \
      vortex::OptionalView<float, 4> query_sums, vortex::OptionalView<float, 4> sink_terms, \
      vortex::OptionalView<float, 4> grad_mask, vortex::OptionalView<uint32_t, 1> ledger,   \
      bool clears_first

#define BACKWARD_PASS                                                                              \
  pass_of(                                                                                         \
      {ATTENTION_PROBLEM, second_out, row_terms, query_sums, grad_mask, grad_q, {ledger.data}, 1}, \
      q, k, clears_first)

inline Pass pass_of(Pass pass, const Input& q, const Input& k, bool clears_first) {
  if (TRANSPOSED) {
    Problem& problem = pass.problem;
    problem.heads = problem.out.size[1];
    problem.heads_per_kv_head = problem.heads / q.size[1];
    pass.summed_heads = k.size[1] / problem.heads;
  }
  // Passes may run at the same time, so each has its own counter.
  if (!SECOND_GRADIENT && pass.problem.tile_counter) pass.problem.tile_counter += 1 + TRANSPOSED;
  if (TENDS_SUMS) {
    Ledger& ledger = pass.ledger;
    ledger.workers = min(pass.problem.units(), pass.problem.multiprocessors);
    ledger.groups = pass.problem.batch * pass.problem.heads;
    ledger.group_slots = pass.summed_heads * pass.row_terms.size[2];
    ledger.group_tiles = pass.problem.units() / ledger.groups;
    ledger.groups_ahead = min(ledger.groups, ceil_div(ledger.workers, ledger.group_tiles) + 1);
    if (clears_first) ledger.groups_ahead = ledger.groups;
  }
  return pass;
}

// A leg is one query head's part of a transposed tile, on some of its blocks. It is a Tile too,
// whose `split` has these bits.
enum Leg { kNotFirst = 1, kNotLast = 2 };

__device__ inline bool is_first_leg(const Tile& tile) {
  return !TRANSPOSED || !(tile.split & kNotFirst);
}
__device__ inline bool is_last_leg(const Tile& tile) {
  return !TRANSPOSED || !(tile.split & kNotLast);
}

// Cuts the scheduler's tiles into legs. All heads take one run of blocks, from the last run to the
// first. Causal tiles of any length so stay close together, and find their blocks in L2.
class Legs {
 public:
  __device__ explicit Legs(const Pass& pass) : heads_(pass.summed_heads) {}

  __device__ void next(const Problem& problem, Tile& tile) {
    if (!TRANSPOSED) return scheduler_.next(problem, tile);
    if (!previous_ || is_last_leg(*previous_)) {
      scheduler_.next(problem, tile);
      if (tile.batch < 0) return;
      tile.head *= heads_;
      heads_left_ = heads_;
      first_block_ = tile.first_block;
    } else {
      tile = *previous_;
      tile.split = kNotFirst;
      ++tile.head;
      if (--heads_left_ == 0) {
        tile.head -= heads_;
        heads_left_ = heads_;
        tile.end_block = tile.first_block;
      }
    }
    if (heads_ > 1) tile.first_block = max(first_block_, tile.end_block - LEG_BLOCKS);
    if (heads_left_ > 1 || tile.first_block > first_block_) tile.split |= kNotLast;
    set_dropout_key(problem, tile);
    previous_ = &tile;
  }

 private:
  int heads_;
  int heads_left_ = 0;  // in this run, with the present one
  int first_block_ = 0;
  const Tile* previous_ = nullptr;
  Scheduler scheduler_;
};

// The start of one slot of a tile's head and sequence.
__device__ inline float* slot_in(const vortex::View<float, 4>& slots, const Tile& tile, int slot) {
  if (VARLEN) {
    slot += first_slot<kSlotRows>(tile.sequence, TRANSPOSED ? tile.key_start : tile.query_start);
  }
  return &slots(tile.batch, tile.head, slot, 0);
}

// Sums lie as registers hold them: for each slab of 16 queries and each 8 columns, the four values
// of each lane. This gives the start of a slab.
__device__ inline float4* sums_of(float* slot, int slab) {
  return reinterpret_cast<float4*>(slot + slab * 16 * HEAD_DIM);
}

// Adds a slab's columns from `column`, a multiple of 8.
template <int Count>
__device__ void add_sums(float4* slab, const float (&values)[Count], int column) {
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    float4* to = slab + (column / 8 + i / 4) * 32 + vortex::lane_index();
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values[i]),
                 "f"(values[i + 1]), "f"(values[i + 2]), "f"(values[i + 3]));
#else
    for (int j = 0; j < 4; ++j) atomicAdd(&to->x + j, values[i + j]);
#endif
  }
}

// Writes a thread's two rows from the column `first`. The upper is `token`, and those from `end`
// are left out. An overflow becomes infinite, which a loss scaler relies on.
template <int Count>
__device__ void store_gradient(const Gradient& to, const float (&values)[Count], float factor,
                               int batch, int head, int token, int end, int first = 0,
                               int columns = 2 * Count) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own = token + 8 * half;
    store_row(
        &to(batch, head, own, 0) + first, values, half,
        [&](int column) { return own < end && column < columns; },
        [&](float low, float high) { return vortex::pack_pair<T>(low * factor, high * factor); });
  }
}

// Writes `columns` of a tile's first or second gradient, from `first`.
template <bool First, int Count>
__device__ void store_tile_gradient(const Pass& pass, const Tile& tile, int first_row,
                                    const float (&values)[Count], int first = 0,
                                    int columns = 2 * Count) {
  const Problem& problem = pass.problem;
  const int head = TRANSPOSED ? static_cast<unsigned>(tile.head) / pass.summed_heads : tile.head;
  const float factor = First ? problem.scale : DROPOUT ? problem.dropout_scale : 1;
  store_gradient(First ? problem.out : pass.second_out, values, factor, tile.batch, head,
                 tile.output_query(first_row), tile.query_start + tile.queries(), first, columns);
}

// A thread's share of the gradients of a tile's rows.
struct TileGradients {
  float first[HEAD_DIM / 2] = {};
  float second[VALUE_DIM / 2] = {};

  __device__ void store(const Pass& pass, const Tile& tile, int first_row) const {
    if (SECOND_GRADIENT) store_tile_gradient<false>(pass, tile, first_row, second);
    if (FIRST_GRADIENT) store_tile_gradient<true>(pass, tile, first_row, first);
  }
};

}  // namespace attention
