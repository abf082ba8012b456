// Decoding from an FP8 cache: a tile of at most 16 rows, whose K and V are widened in registers.
//
// Widening in shared memory, as wgmma needs, is slower than memory. So here each of the consumer's
// warps takes all the rows against a quarter of each block, with mma.sync and a softmax of its own.
// The four results are joined at the end of the tile, in its last block of V.
//
// The products are in fp16, which FP8 reaches in a quarter of the instructions that bf16 takes.
// Powers of two bring each row of Q, and the weights, to the top of its range.
//
// ldmatrix moves FP8 in pairs, so a thread gets four neighbouring columns of each 16, and not the
// usual two and two. It reads Q to match, and the join puts the output's columns in order.
#pragma once

#include <vortex/fragments.cuh>
#include <vortex/mma.cuh>

#include "../group.cuh"

namespace attention {

// A result here has other bits than in a taller tile, so BATCH_INVARIANT does without.
constexpr bool kMayHaveFewRows =
    FP8_CACHE && TILE_ROWS == 64 && TILE_KEYS % 64 == 0 && PACKED_HEADS <= 16 && !BATCH_INVARIANT;
static_assert(!kMayHaveFewRows || !(DROPOUT || STATISTICS));

// A whole warp calls this.
__device__ inline bool has_few_rows(const Tile& tile) {
  return kMayHaveFewRows && !vortex::warp_uniform(tile.has_row(16));
}

template <typename Keys, int OwnKeys>
struct FewRows {
  static constexpr float kWeightScale = 1024;  // The softmax keeps weights below 16.
  using Scores = float[OwnKeys / 2];

  struct Queries {
    uint32_t fragments[HEAD_DIM / 16][4];
    float scales[2];  // What each row's products are to be multiplied by.
  };

  // What a warp hands to the next.
  struct Handover {
    Softmax::Row rows[2][32];
    alignas(16) float output[16][VALUE_DIM + 16];
  };

  ConsumerGroup<Keys>& group;
  Accumulator& output;
  Softmax& softmax;
  const int warp = group.first_row() / 16, row = vortex::lane_index() / 4;

  // Leaves the result with the first warp, as wgmma would.
  __device__ void attend(GroupWalk& blocks, const Tile& tile) {
    const Queries queries = read_queries();
    group.release_queries();
    do {
      Block block = blocks.take(group.problem, tile);
      block.skipped = warp * OwnKeys;
      Scores scores = {};
      add_scores(scores, queries, group.shared.blocks.keys[group.wait_keys()]);
      group.release_keys();
      score_step(scores, {group.problem, tile, row, block, blocks.walk});
      softmax.update(scores);
      softmax.rescale(output);
      auto& values = group.shared.blocks.values[group.wait_values()];
      add_values(scores, values);
      static_assert(sizeof(Handover) <= sizeof(values));
      if (blocks.done()) join(reinterpret_cast<Handover&>(values));
      group.release_values();
    } while (!blocks.done());
  }

 private:
  __device__ Queries read_queries() const {
    Queries queries;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float2 pairs[HEAD_DIM / 8];
      float largest = 0x1p-100f;
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 8; ++i) {
        const int column = i / 2 * 16 + 2 * first_column() + i % 2 * 2;
        pairs[i] =
            vortex::unpack_pair<T>(group.queries().template at<uint32_t>(row + 8 * half, column));
        largest = fmaxf(largest, fmaxf(fabsf(pairs[i].x), fabsf(pairs[i].y)));
      }
      const int exponent = (__float_as_int(max_over_row(largest)) >> 23) - 14;
      const float factor = __int_as_float((254 - exponent) << 23);
      queries.scales[half] = __int_as_float(exponent << 23);
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 8; ++i) {
        queries.fragments[i / 2][i % 2 * 2 + half] =
            vortex::pack_pair<__half>(pairs[i].x * factor, pairs[i].y * factor);
      }
    }
    return queries;
  }

  template <typename Stored>
  __device__ void add_scores(Scores& scores, const Queries& queries, const Stored& keys) const {
    const auto fragments = vortex::fragments_of<vortex::Side::kB>(keys, warp * OwnKeys);
#pragma unroll
    for (int key = 0; key < OwnKeys; key += 16) {
      uint32_t fours[4], wide[4];
#pragma unroll
      for (int column = 0; column < HEAD_DIM; column += 16) {
        if (column % 32 == 0) fragments.read(fours, key, column / 2);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          wide[i] = widen_pair<__half>(fours[i / 2 * 2 + column / 16 % 2], i % 2);
        }
        vortex::mma_pair<__half>(scores, key, queries.fragments[column / 16], wide);
      }
    }
#pragma unroll
    for (int i = 0; i < OwnKeys / 2; ++i) scores[i] *= queries.scales[half_of(i)];
  }

  // Of each 16 columns, one product takes the even ones and another the odd.
  template <typename Stored>
  __device__ void add_values(Scores& weights, const Stored& values) {
    const auto fragments = vortex::fragments_of<vortex::Side::kBTransposed>(values, warp * OwnKeys);
#pragma unroll
    for (float& weight : weights) weight *= kWeightScale;
    uint32_t rounded[OwnKeys / 16][4];
    round_weights<__half>(rounded, weights);
#pragma unroll
    for (int key = 0; key < OwnKeys; key += 16) {
      uint32_t fours[4], wide[4];  // Each four has two columns of two keys.
#pragma unroll
      for (int column = 0; column < VALUE_DIM; column += 16) {
        if (column % 32 == 0) fragments.read(fours, key, column / 2);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          wide[i] =
              widen_pair<__half>(__byte_perm(fours[column % 32 / 8 + i % 2], 0, 0x3120), i / 2);
        }
        vortex::mma_pair<__half>(output, column, rounded[key / 16], wide);
      }
    }
  }

  __device__ void join(Handover& handover) {
#pragma unroll 1
    for (int turn = 3; turn >= 0; --turn) {
      group.sync();
      if (warp == turn) hand_on(handover, /*first=*/turn == 3);
    }
    __syncwarp();
    if (warp == 0) {
#pragma unroll
      for (int i = 0; i < VALUE_DIM / 2; ++i) {
        output[i] = handover.output[row + 8 * half_of(i)][first_column() + column_of(i)];
      }
    }
    vortex::publish_shared_writes();
    __syncwarp();
  }

  // Adds this warp's result to what the earlier ones have left.
  __device__ void hand_on(Handover& handover, bool first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Softmax::Row& state = handover.rows[half][vortex::lane_index()];
      const float2 factors = softmax.join(half, first ? Softmax::Row() : state);
      const float own = factors.x / kWeightScale, other = factors.y;
      state = softmax.row(half);
#pragma unroll
      for (int column = 0; column < VALUE_DIM; column += 16) {
        auto& sums = *reinterpret_cast<float4*>(
            &handover.output[row + 8 * half][column + 2 * first_column()]);
        const float4 before = first ? float4{} : sums;
        const float *even = output + column / 2 + 2 * half, *odd = even + 4;
        sums = {own * even[0] + other * before.x, own * odd[0] + other * before.y,
                own * even[1] + other * before.z, own * odd[1] + other * before.w};
      }
    }
  }
};

// Only a template can leave this uncompiled, where the tiles do not suit it.
template <typename Keys>
__device__ void attend_with_few_rows(ConsumerGroup<Keys>& group, Accumulator& output,
                                     Softmax& softmax, GroupWalk& blocks, const Tile& tile) {
  if constexpr (kMayHaveFewRows)
    FewRows<Keys, TILE_KEYS / 4>{group, output, softmax}.attend(blocks, tile);
}

}  // namespace attention
