// 8-bit attention on Hopper: Q K^T in int8, and P V in e4m3. hopper_kernel.cuh has the roles and
// the barriers, and int8_format.cuh the layout of K and V, which a pre-pass quantises.
//
// Q arrives in 16 bits, and each consumer quantises its rows in place. In shared memory, eight rows
// of ones follow each block of V, so that the product with P also gives the sums of P's rows.

#include <vortex/wgmma.cuh>

#include "entry.cuh"
#include "hopper_kernel.cuh"
#include "int8_prepass.cuh"
#include "int8_softmax.cuh"

namespace attention {

struct Int8Keys {
  struct Buffers {
    Int8KeyTile keys[STAGES];
    vortex::SwizzledTile<VALUE_DIM + 8, TILE_KEYS / 2> values[STAGES];
  };

  __device__ void prefetch() const {}

  template <typename Memory>
  __device__ static void prepare(Memory& shared) {
    constexpr uint32_t kFourOnes = 0x38383838;
    for (int i = threadIdx.x; i < STAGES * 256; i += kThreads) {
      shared.blocks.values[i / 256].template at<uint32_t>(VALUE_DIM + i / 32 % 8, i % 32 * 2) =
          kFourOnes;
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

struct Int8Consumer {
  ConsumerGroup<Int8Keys> group;

  // One step at a time. The other warpgroups keep the tensor cores busy during the softmax.
  __device__ void process(const Tile& tile) {
    GroupWalk blocks = group.begin(tile);
    ByteSoftmax softmax;
    if (!blocks.done()) quantise_queries(softmax, tile);
    Accumulator output = {};
    while (!blocks.done()) {
      ByteWeights weights;
      const int stage = weigh_block(weights, softmax, blocks, tile);
      add_values(output, softmax, weights, stage, blocks);
    }
    group.finish(output, softmax, blocks, tile);
  }

  // Each row gets its own scale. Four lanes share it, as they will share its scores.
  __device__ void quantise_queries(ByteSoftmax& softmax, const Tile& tile) {
    constexpr int kOctets = kPaddedDim / 32;
    const Channels& channels = group.parameters.keys.workspace.channels_of(tile);
    QueryTile& queries = group.queries();
    const int first = 4 * first_column();
    Octet rows[2][kOctets] = {};
    float amplitude[2] = {kSmallestAmplitude, kSmallestAmplitude}, with_mean[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const int column = first + 32 * i;
      if (column >= HEAD_DIM) continue;
      const Octet mean = Octet::load(channels.mean + column);
      const Octet balance = Octet::load(channels.balance + column);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Octet& row = rows[half][i];
        row = Octet::unpack(queries.at<uint4>(group.first_row() + 8 * half, column));
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          with_mean[half] = fmaf(row.values[j], mean.values[j], with_mean[half]);
          row.values[j] *= vortex::fast_reciprocal(balance.values[j]);
        }
        amplitude[half] = row.amplitude(amplitude[half]);
      }
    }
    __syncwarp();
    const float scale = group.problem.scale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int distance = 1; distance <= 2; distance *= 2) {
        const float other = __shfl_xor_sync(vortex::kWholeWarp, amplitude[half], distance);
        amplitude[half] = vortex::max_or_nan(amplitude[half], other);
        with_mean[half] += __shfl_xor_sync(vortex::kWholeWarp, with_mean[half], distance);
      }
      const float step = amplitude[half] * (1 / kLargestInt8);
      softmax.query_scale[half] = step * fabsf(scale);
      softmax.mean_logit[half] = with_mean[half] * scale;
      // The sign goes into the integers, so that the largest of them is the largest logit.
      const float factor = copysignf(vortex::fast_reciprocal(step), scale);
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        queries.at<uint2>(group.first_row() + 8 * half, (first + 32 * i) / 2) =
            rows[half][i].to_int8(factor);
      }
    }
    vortex::publish_shared_writes();
    group.sync();
  }

  // Returns the stage that holds the block's scales.
  __device__ int weigh_block(ByteWeights& weights, ByteSoftmax& softmax, GroupWalk& blocks,
                             const Tile& tile) {
    const int stage = group.wait_keys();
    const vortex::SharedOperand queries(group.queries(), 64 * group.index());
    const vortex::SharedOperand keys(group.shared.blocks.keys[stage]);
    int scores[TILE_KEYS / 2];
    group.wait_turn();
    vortex::wgmma_begin();
#pragma unroll
    for (int pair = 0; pair < kPaddedDim / 2; pair += 16) {
      vortex::wgmma_int8(scores, queries.descriptor(0, pair), keys.descriptor(0, pair), pair > 0);
    }
    vortex::wgmma_commit();
    group.pass_turn();
    const Block block = blocks.take(group.problem, tile);
    const float key_scale = group.shared.block_scales[stage].x;
    vortex::wgmma_wait<0>();
    vortex::pin(scores);

    if (SOFTCAP || (!std::is_same_v<MASK_T, bool> && block.needs_mask)) {
      float logits[TILE_KEYS / 2];
      softmax.to_logits(logits, scores, key_scale, group.problem);
      group.mask(logits, block, blocks, tile);
      softmax.weigh(weights, logits);
    } else {
      group.mask(scores, block, blocks, tile);
      softmax.weigh(weights, scores, key_scale);
    }
    return stage;
  }

  __device__ void add_values(Accumulator& output, ByteSoftmax& softmax, ByteWeights& weights,
                             int key_stage, const GroupWalk& rest) {
    float share[2], value_scale;
    add_chunks<0>(output, softmax, weights, group.wait_values(), share, value_scale, [&] {
      value_scale = group.shared.block_scales[key_stage].y;
      __syncwarp();
      group.release_keys(rest);
      softmax.block_shares(share, output);
    });
  }

  // Each product starts from zero: left in the tensor cores, a long sum would lose 4%. Registers
  // hold VALUE_CHUNK columns of one at a time, and the last also takes the ones.
  template <int First, typename Meanwhile>
  __device__ void add_chunks(Accumulator& output, ByteSoftmax& softmax, ByteWeights& weights,
                             int stage, float (&share)[2], const float& value_scale,
                             const Meanwhile& meanwhile) {
    constexpr bool kLast = First + VALUE_CHUNK >= VALUE_DIM;
    constexpr int kColumns = kLast ? VALUE_DIM - First : VALUE_CHUNK;
    const vortex::SharedOperand values(group.shared.blocks.values[stage]);
    float product[kColumns / 2 + 4 * kLast];
    vortex::pin(weights);
    vortex::wgmma_begin();
#pragma unroll
    for (int step = 0; step < TILE_KEYS / 32; ++step) {
      vortex::wgmma_e4m3(product, weights[step], values.descriptor(First, 16 * step), step > 0);
    }
    vortex::wgmma_commit();
    if constexpr (First == 0) meanwhile();
    vortex::wgmma_wait<0>();
    vortex::pin(product);
    if constexpr (kLast) {
      group.release_values();
      softmax.add_to_sum(0, share[0], product[kColumns / 2]);
      softmax.add_to_sum(1, share[1], product[kColumns / 2 + 2]);
    }
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      output[First / 2 + i] += product[i] * (share[half_of(i)] * value_scale);
    }
    if constexpr (!kLast) {
      vortex::pin(output);
      add_chunks<First + VALUE_CHUNK>(output, softmax, weights, stage, share, value_scale,
                                      meanwhile);
    }
  }
};

static __global__ void __launch_bounds__(kThreads, 1)
    int8_attention(const __grid_constant__ Parameters<Int8Keys> parameters) {
  run_roles<Int8Keys, Int8Consumer>(parameters);
}

VORTEX_ENTRY cudaError_t attend(ATTENTION_PARAMETERS, vortex::View<uint8_t, 1> scratch,
                                vortex::OptionalView<const bool, 3> live_keys,
                                cudaStream_t stream) {
  Parameters<Int8Keys> parameters = {};
  const Problem& problem = parameters.problem = ATTENTION_PROBLEM;
  Workspace& workspace = parameters.keys.workspace;
  workspace.kv_heads = k.size[1];
  workspace.slots_per_sequence = ceil_div(problem.key_len, TILE_KEYS);
  workspace.slots = VARLEN ? first_slot<TILE_KEYS>(problem.batch, problem.key_len)
                           : problem.batch * workspace.slots_per_sequence;
  workspace.blocks = reinterpret_cast<QuantisedBlock*>(scratch.data);
  workspace.channels = reinterpret_cast<Channels*>(workspace.blocks + k.size[1] * workspace.slots);
  const void* end = workspace.channels + k.size[1] * problem.batch;
  if (end != scratch.data + scratch.size[0]) return cudaErrorInvalidValue;

  VORTEX_TRY(launch_offset_check(problem, stream));
  VORTEX_TRY(launch_prepass({problem, workspace, q, k, v, live_keys}, stream));
  return launch_roles<int8_attention>(parameters, q, stream);
}

}  // namespace attention
