// 8-bit attention on any GPU from sm_80: Q K^T in int8, and P V in e4m3 or in 16 bits.
// portable/kernel.cuh has the roles and the barriers, and int8/format.cuh the layout of K and V.
//
// Q arrives in 16 bits, and each warp quantises its rows in place.

#include "../portable/kernel.cuh"
#include "prepass.cuh"
#include "softmax.cuh"

namespace attention {

using KeyTile = vortex::SwizzledTile<TILE_KEYS, kPaddedDim / 2>;
using IntegerScores = int[kSlabs][TILE_KEYS / 2];

// What both forms share: Q and K.
template <typename Values>
class Int8Scorer {
 public:
  using Memory = Shared<KeyTile, Values>;

  __device__ Int8Scorer(const Prepass& parameters, Memory& shared)
      : parameters_(parameters),
        shared_(shared),
        blocks_(first_block(parameters.workspace, shared.tile)) {}

  // A block may be a part of a quantised one: the same rows of each panel.
  __device__ void load_keys(int block) {
    const unsigned char* from =
        quantised(block).keys + Int8KeyTile::offset(block % kBlocksToAScale * TILE_KEYS, 0);
#pragma unroll
    for (int panel = 0; panel < KeyTile::kPanels; ++panel) {
      vortex::copy_bytes<kThreads, KeyTile::kPanelBytes>(
          shared_.keys.address() + panel * KeyTile::kPanelBytes,
          from + panel * Int8KeyTile::kPanelBytes);
    }
  }

 protected:
  static constexpr unsigned kBlocksToAScale = kScaledKeys / TILE_KEYS;

  __device__ const QuantisedBlock& quantised(int block) const {
    return blocks_[block / kBlocksToAScale];
  }

  __device__ static const QuantisedBlock* first_block(const Workspace& workspace, Tile tile) {
    tile.sequence = warp_uniform(tile.sequence);
    tile.kv_head = warp_uniform(tile.kv_head);
    tile.key_start = warp_uniform(tile.key_start);
    return &workspace.block(tile, 0);
  }

  __device__ void quantise_rows(float sign) {
    const Channels& channels = parameters_.workspace.channels_of(shared_.tile);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const QueryScales scales =
          quantise_queries(shared_.queries, first_thread_row() + 16 * slab, channels, sign);
      for (int half = 0; half < 2 && first_column() == 0; ++half) {
        kept_scales(slab, half) = {scales.step[half], scales.with_mean[half]};
      }
    }
    __syncwarp();
  }

  __device__ QueryScales scales_of(int slab) const {
    const float2 first = kept_scales(slab, 0), second = kept_scales(slab, 1);
    return {{first.x, second.x}, {first.y, second.y}};
  }

  // Registers are short, so a row's scales lie in the half of it that quantising has freed.
  __device__ float2& kept_scales(int slab, int half) const {
    const int row = first_thread_row() + 16 * slab + 8 * half;
    return shared_.queries.template at<float2>(row, kPaddedDim / 2);
  }

  __device__ void multiply(IntegerScores& scores, int start) const {
    fill(scores, start);
    multiply_keys<int8_t, kPaddedDim / 2>(scores, shared_);
  }

  const Prepass& parameters_;
  Memory& shared_;
  const QuantisedBlock* const blocks_;
};

// The scores become floats, and all that follows is the exact kernel's.
class Values16Warp : public Int8Scorer<ValueTile> {
 public:
  using Scores = WarpRows::Scores;

  __device__ Values16Warp(const Prepass& parameters, Memory& shared)
      : Int8Scorer(parameters, shared),
        values_(parameters.v, shared.tile, shared.tile.kv_head),
        band_(uniform(parameters.band(shared.tile))),
        rows_(parameters.problem) {}

  __device__ void load_values(const Block& block) {
    load_rows(shared_.values,
              LiveRows{values_.of(block.index), *this, block, block.index * TILE_KEYS});
  }

  __device__ void begin() { quantise_rows(1); }

  // Summed on top of this float's bits, a score can be read as a float. sm_80 converts slowly.
  __device__ void score(Scores& scores, const Block& block) {
    constexpr float kBase = 0x1.8p23f;
    static_assert(kLargestInt8 * kLargestInt8 * kPaddedDim < 0x1p22f);
    const float key_step = quantised(block.index).scales.x * (1.f / kRotatedColumns);
    IntegerScores sums;
    multiply(sums, __float_as_int(kBase));
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const QueryScales queries = scales_of(slab);
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 2; ++i) {
        const float step = queries.step[half_of(i)] * key_step;
        const float offset = fmaf(-kBase, step, queries.with_mean[half_of(i)]);
        scores[slab][i] = fmaf(__int_as_float(sums[slab][i]), step, offset);
      }
    }
  }

  __device__ void attend(Scores& scores, const Block& block, const BlockWalk& next) {
    rows_.attend(scores, shared_.values, shared_.tile, block, next);
  }

  __device__ void finish() { rows_.finish(shared_.tile); }

 private:
  // As in the pre-pass, a key that no query sees counts as zero, whatever it holds.
  struct LiveRows : vortex::StridedRows {
    const Values16Warp& warp;
    const Block& block;
    int key;

    __device__ bool present() const {
      if (block.needs_mask) return warp.parameters_.is_live(warp.shared_.tile, warp.band_, key);
      return key < warp.band_.end && (!LEFT_BOUND || key >= warp.band_.begin);
    }

    __device__ void advance(int rows) {
      StridedRows::advance(rows);
      key += rows;
    }
  };

  const KeyRows values_;
  const Range band_;
  WarpRows rows_;
};

// The Hopper kernel's scheme, on one slab.
class Values8Warp : public Int8Scorer<E4m3ValueTile> {
 public:
  using Scores = IntegerScores;
  using Int8Scorer::Int8Scorer;

  __device__ void load_values(const Block& block) {
    vortex::copy_bytes<kThreads, sizeof(E4m3ValueTile)>(shared_.values.address(),
                                                        quantised(block.index).values);
  }

  __device__ void begin() {
    quantise_rows(ByteSoftmax::query_sign(parameters_.problem));
    has_begun_ = true;
  }

  __device__ void score(Scores& scores, const Block& block) {
    const float4 scales = quantised(block.index).scales;
    multiply(scores, 0);
    softmax_.set_queries(scales_of(0), parameters_.problem);
    softmax_.begin_block(scales.x);
    value_scale_ = scales.y;
  }

  __device__ void attend(Scores& scores, const Block& block, const BlockWalk& next) {
    const Problem& problem = parameters_.problem;
    ByteWeights weights;
    softmax_.weigh_block(weights, scores[0],
                         {problem, shared_.tile, first_thread_row(), block, next},
                         /*in_pairs=*/false);
    float share[2];
    softmax_.block_shares(share, output_);

    const uint32_t ones[2] = {kFourOnes, kFourOnes};
    float sums[4] = {};
#pragma unroll
    for (const auto& step : weights) vortex::mma<vortex::E4m3>(sums, step, ones);
    softmax_.add_to_sum(0, share[0], sums[0]);
    softmax_.add_to_sum(1, share[1], sums[2]);
    add_product(weights, {share[0] * value_scale_, share[1] * value_scale_});
  }

  __device__ void finish() {
    softmax_.set_queries(has_begun_ ? scales_of(0) : QueryScales{}, parameters_.problem);
    normalise(output_, softmax_, parameters_.problem, shared_.tile, first_thread_row());
    store_from_registers(output_, parameters_.problem, shared_.tile, first_thread_row());
  }

 private:
  // Each starts from zero: the tensor cores keep only 14 bits of an FP8 product's sum. Eight rows
  // may be read past V, where the tile lies, and are not used.
  __device__ void add_product(const ByteWeights& weights, const float (&factor)[2]) {
    const auto values = fragments_of<Side::kB>(shared_.values);
#pragma unroll
    for (int column = 0; column < VALUE_DIM; column += 16) {
      float product[8] = {};
#pragma unroll
      for (int step = 0; step < TILE_KEYS / 32; ++step) {
        uint32_t b[4];
        values.read(b, column, 16 * step);
        vortex::mma_pair<vortex::E4m3>(product, 0, weights[step], b);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (column + column_of(i) < VALUE_DIM) {
          output_[column / 2 + i] += product[i] * factor[half_of(i)];
        }
      }
    }
  }

  ByteSoftmax softmax_;
  bool has_begun_ = false;
  float value_scale_;
  Accumulator output_ = {};
};

static_assert(!FP8_VALUES || kSlabs == 1);
using Int8Warp = std::conditional_t<FP8_VALUES, Values8Warp, Values16Warp>;

static __global__ void __launch_bounds__(kThreads, RESIDENT_BLOCKS)
    portable_int8_attention(const __grid_constant__ Prepass parameters) {
  run_tile<Int8Warp>(parameters);
}

// The pre-pass. Of Q it reads only a sample.
VORTEX_ENTRY cudaError_t quantise(INT8_PARAMETERS, cudaStream_t stream) {
  return INT8_ROUNDS.quantise(stream);
}

// Follows quantise, with the same arguments.
VORTEX_ENTRY cudaError_t attend(INT8_PARAMETERS, cudaStream_t stream) {
  return INT8_ROUNDS.attend(stream, [&](const Prepass& round) {
    return launch_tiles<portable_int8_attention, Int8Warp>(round, stream);
  });
}

}  // namespace attention
