// 8-bit attention on Hopper: Q K^T in int8, and P V in e4m3. hopper/kernel.cuh has the roles and
// the barriers, and int8/format.cuh the layout of K and V, which a pre-pass quantises.
//
// Q arrives in 16 bits, and each consumer quantises its rows in place. In shared memory, eight rows
// of ones follow each block of V, so that the product with P also gives the sums of P's rows.

#include <vortex/wgmma.cuh>

#include "../hopper/kernel.cuh"
#include "prepass.cuh"
#include "softmax.cuh"

namespace attention {

static_assert(!TAKE_TURNS && !OVERLAP, "neither makes this kernel faster");

struct Int8Keys {
  struct Buffers {
    Int8KeyTile keys[STAGES];
    // A tile fills whole kilobytes, and so may have more rows than the ones.
    vortex::SwizzledTile<VALUE_DIM + 1024 / TILE_KEYS, TILE_KEYS / 2> values[STAGES];
  };

  __device__ void prefetch() const {}

  template <typename Memory>
  __device__ static void prepare(Memory& shared) {
    constexpr int kWords = TILE_KEYS / 4;  // in a row
    for (int i = threadIdx.x; i < STAGES * 8 * kWords; i += kThreads) {
      auto& values = shared.blocks.values[i / kWords / 8];
      values.template at<uint32_t>(VALUE_DIM + i / kWords % 8, i % kWords * 2) = kFourOnes;
    }
    vortex::publish_shared_writes();
  }

  template <bool IsKeys, typename Memory>
  __device__ void load(Memory& shared, int stage, const Tile& tile, int index,
                       vortex::Barrier& full) const {
    const QuantisedBlock& block = workspace.block(tile, index);
    if constexpr (IsKeys) {
      full.arrive_expecting(sizeof(block.keys) + sizeof(block.scales));
      vortex::bulk_load(&shared.blocks.keys[stage], block.keys, sizeof(block.keys), full);
      vortex::bulk_load(&shared.block_scales[stage], &block.scales, sizeof(block.scales), full);
    } else {
      full.arrive_expecting(sizeof(block.values));
      vortex::bulk_load(&shared.blocks.values[stage], block.values, sizeof(block.values), full);
    }
  }

  Workspace workspace;
};

// Registers hold VALUE_CHUNK columns of P V at a time, from First. The last also takes the ones.
// Written out as the array's bound, this crashes nvcc 12.
template <int First>
constexpr int kProductColumns =
    First + VALUE_CHUNK < VALUE_DIM ? VALUE_CHUNK : VALUE_DIM - First + 8;

using vortex::wgmma_int8;

// The same on 64 keys.
// clang-format off
__device__ inline void wgmma_int8(int (&d)[32], uint64_t a, uint64_t b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0;"
               "  wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8"
               "  {%0, %1, %2, %3" VORTEX_ACCUMULATORS_64(VORTEX_REGISTER_NAME) "}, %32, %33, add; }"
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
                 VORTEX_ACCUMULATORS_64(VORTEX_INTEGER_OPERAND)
               : "l"(a), "l"(b), "r"(int{add}));
}
// clang-format on

struct Int8Consumer {
  template <int First>
  using Product = float[kProductColumns<First> / 2];

  ConsumerGroup<Int8Keys> group;

  __device__ void process(const Tile& tile) {
    GroupWalk blocks = group.begin(tile);
    ByteSoftmax softmax;
    if (!blocks.done()) prepare_queries(softmax, tile);
    Accumulator output = {};
    while (!blocks.done()) attend_block(output, softmax, blocks, tile);
    group.finish(output, softmax, blocks, tile);
  }

  __device__ void prepare_queries(ByteSoftmax& softmax, const Tile& tile) {
    const Channels& channels = group.parameters.keys.workspace.channels_of(tile);
    const float sign = ByteSoftmax::query_sign(group.problem);
    softmax.set_queries(quantise_queries(group.queries(), group.first_row(), channels, sign),
                        group.problem);
    softmax.allow_pairs();
    vortex::publish_shared_writes();
    group.sync();
  }

  // One step at a time. The other warpgroups keep the tensor cores busy during the softmax, and
  // whatever needs neither product is done while one of them runs.
  __device__ void attend_block(Accumulator& output, ByteSoftmax& softmax, GroupWalk& blocks,
                               const Tile& tile) {
    const int key_stage = group.wait_keys();
    int scores[TILE_KEYS / 2];
    start_scores(scores, key_stage);
    const Block block = blocks.take(group.problem, tile);
    const int value_stage = group.wait_values();
    // Read any earlier, this is scheduled among the products, and holds up the last of them.
    const float key_scale = group.shared.block_scales[key_stage].x;
    softmax.begin_block(key_scale);
    const bool in_pairs = !block.needs_mask && !block.on_edge && softmax.can_weigh_pairs(key_scale);
    vortex::wgmma_wait<0>();
    vortex::pin(scores);

    ByteWeights weights;
    softmax.weigh_block(weights, scores, group.place_of(block, blocks, tile), in_pairs);

    Product<0> product;
    start_product<0>(product, weights, value_stage);
    float share[2];
    softmax.block_shares(share, output);
    const float value_scale = group.shared.block_scales[key_stage].y;
    float factor[2] = {share[0] * value_scale, share[1] * value_scale};
    vortex::pin(factor);
    __syncwarp();
    group.release_keys(blocks);
    add_product<0>(output, softmax, product, share, factor, weights, value_stage);
  }

  __device__ void start_scores(int (&scores)[TILE_KEYS / 2], int stage) {
    const vortex::SharedOperand queries(group.queries(), 64 * group.index());
    const vortex::SharedOperand keys(group.shared.blocks.keys[stage]);
    vortex::wgmma_begin();
#pragma unroll
    for (int pair = 0; pair < kPaddedDim / 2; pair += 16) {
      wgmma_int8(scores, queries.descriptor(0, pair), keys.descriptor(0, pair), pair > 0);
    }
    vortex::wgmma_commit();
  }

  // Each starts from zero: the tensor cores keep only 14 bits of an FP8 product's sum.
  template <int First>
  __device__ void start_product(Product<First>& product, ByteWeights& weights, int stage) {
    const vortex::SharedOperand values(group.shared.blocks.values[stage]);
    if (First == 0) vortex::pin(weights);
    vortex::wgmma_begin();
#pragma unroll
    for (int step = 0; step < TILE_KEYS / 32; ++step) {
      vortex::wgmma_e4m3(product, weights[step], values.descriptor(First, 16 * step), step > 0);
    }
    vortex::wgmma_commit();
  }

  // Adds a chunk to the output, and then goes through any that remain.
  template <int First>
  __device__ void add_product(Accumulator& output, ByteSoftmax& softmax, Product<First>& product,
                              const float (&share)[2], const float (&factor)[2],
                              ByteWeights& weights, int stage) {
    constexpr int kNext = First + VALUE_CHUNK;
    constexpr int kCount = (kNext < VALUE_DIM ? VALUE_CHUNK : VALUE_DIM - First) / 2;
    vortex::wgmma_wait<0>();
    vortex::pin(product);
#pragma unroll
    for (int i = 0; i < kCount; ++i) output[First / 2 + i] += product[i] * factor[half_of(i)];
    if constexpr (kNext < VALUE_DIM) {
      vortex::pin(output);
      Product<kNext> next;
      start_product<kNext>(next, weights, stage);
      add_product<kNext>(output, softmax, next, share, factor, weights, stage);
    } else {
      group.release_values();
      softmax.add_to_sum(0, share[0], product[kCount]);
      softmax.add_to_sum(1, share[1], product[kCount + 2]);
    }
  }
};

static __global__ void __launch_bounds__(kThreads, RESIDENT_BLOCKS)
    int8_attention(const __grid_constant__ Parameters<Int8Keys> parameters) {
  // Hidden from the compiler, the address stays in a register, and is not derived anew for each
  // block. The exact kernel is slower that way.
  const uint32_t address = vortex::warp_uniform(vortex::shared_address(shared_memory));
  run_roles<Int8Keys, Int8Consumer>(parameters, __cvta_shared_to_generic(address));
}

// The pre-pass. Of Q it reads only a sample.
VORTEX_ENTRY cudaError_t quantise(INT8_PARAMETERS, cudaStream_t stream) {
  return INT8_ROUNDS.quantise(stream);
}

// Follows quantise with the same parameters, once for each range of the queries.
VORTEX_ENTRY cudaError_t attend(INT8_PARAMETERS, cudaStream_t stream) {
  return INT8_ROUNDS.attend(stream, [&](const Prepass& round) {
    Parameters<Int8Keys> parameters = {};
    parameters.problem = round.problem;
    parameters.keys.workspace = round.workspace;
    return launch_roles<int8_attention>(parameters, q, stream);
  });
}

}  // namespace attention
