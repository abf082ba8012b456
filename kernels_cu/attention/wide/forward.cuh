// The forward pass of the wide kernels: head dims above 256, and fp32 at any head dim.
//
// Q and K give a span's weights, and each chunk of V's columns then joins the output. No score is
// computed twice. stages.cuh has the order of the loads.
//
// fp32 arrives as steps/fp32_parts.cu leaves it, and weights are cut as V is. Of the four
// products between parts, that of the two small ones is left out.
#pragma once

#include "../common/dropout.cuh"
#include "../common/epilogue.cuh"
#include "../common/score_step.cuh"
#include "../common/softmax.cuh"
#include "stages.cuh"

namespace attention {

constexpr bool kOutputInRegisters = VALUE_DIM <= 128;

// In fp32, what each row of Q and K was divided by, and whether any of that is not 1.
struct Factors {
  vortex::OptionalView<const float, 3> queries, keys;
  const bool* are_used;
};

// One warp's 16 rows of one tile.
template <typename Engine>
class WideRows {
 public:
  __device__ WideRows(Engine& engine, const Problem& problem, const Factors& factors,
                      const Parking& parking, const Tile& tile, int warp)
      : engine_(engine),
        problem_(problem),
        factors_(factors),
        parking_(parking),
        tile_(tile),
        warp_(warp),
        has_factors_(CUTS_QUERIES || (kParts == 2 && vortex::warp_uniform(*factors.are_used))),
        softmax_(problem) {}

  __device__ void attend() {
    const Range inner = blocks_of(problem_, tile_, 16 * warp_, 16).inner;
    const BlockWalk walk(problem_, tile_);
    GroupWalk blocks = {walk, walk.end(), uniform(inner)};
    [[maybe_unused]] const bool parks = !Problem::kScattered || tile_.has_row(row());
    [[maybe_unused]] Chunk held[kOutputInRegisters ? kChunks : 1] = {};
    for (bool first = true; first || !blocks.done(); first = false) {
      Span span = {};
      weigh(span, blocks);
      if (blocks.done()) finish_rows(span.factor, softmax_, problem_, tile_, row());
      if constexpr (kOutputInRegisters) {
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          add_products(held[chunk], span);
          if (blocks.done()) store(held[chunk], span, chunk);
        }
      } else {
#pragma unroll 1
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          Chunk output = {};
          if (!first && parks) parking_.fetch(output, chunk, warp_);
          add_products(output, span);
          if (blocks.done()) {
            store(output, span, chunk);
          } else if (parks) {
            parking_.keep(output, chunk, warp_);
          }
        }
      }
    }
  }

 private:
  struct Span {
    int blocks;
    WeightParts weights[SPAN];
    float shrink[SPAN][2];  // The output is multiplied by it before each block joins.
    float factor[2];        // In the last span, it normalises the output.
  };

  __device__ int row() const { return 16 * warp_ + vortex::lane_index() / 4; }

  __device__ float query_factor(int half) const {
    if constexpr (CUTS_QUERIES) return engine_.query_factor(half);
    const int own = row() + 8 * half, query = min(tile_.query_of(own), tile_.queries() - 1);
    return factors_.queries(tile_.batch, tile_.head_of(own), tile_.query_start + query);
  }

  __device__ float key_factor(int block, int column) const {
    const float* factors = &factors_.keys(tile_.batch, tile_.kv_head, tile_.key_start);
    const int key = min(block * TILE_KEYS + column, tile_.keys() - 1);
    return factors[key * int(factors_.keys.stride[2])];
  }

  __device__ void apply_factors(Scores& scores, int block) const {
    const float rows[2] = {query_factor(0), query_factor(1)};
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; ++i) {
      const float factor = rows[half_of(i)] * key_factor(block, first_column() + column_of(i));
      scores[i] *= fminf(factor, 0x1p127f);
    }
  }

  __device__ void weigh(Span& span, GroupWalk& blocks) {
#pragma unroll
    for (int at = 0; at < SPAN; ++at) {
      if (blocks.done()) return;
      Scores scores;
      engine_.template score<kPanels>(scores);
      const Block block = blocks.take(problem_, tile_);
      if (has_factors_) apply_factors(scores, block.index);
      const ScorePlace place = {problem_, tile_, row(), block, blocks.walk};
      score_step(scores, place);
      softmax_.update(scores);
      drop_out(scores, place);
      for (int half = 0; half < 2; ++half) span.shrink[at][half] = softmax_.take_shrink(half);
      WeightParts& weights = span.weights[at];
      round_weights(weights[0], scores);
#pragma unroll
      for (int i = 0; kParts == 2 && i < TILE_KEYS / 4; ++i) {
        weights[kParts - 1][i / 4][i % 4] = vortex::pack_remainders<Operand>(
            scores[2 * i], scores[2 * i + 1], weights[0][i / 4][i % 4]);
      }
      span.blocks = at + 1;
    }
  }

  // Each product starts from zero. Left in the tensor cores, a long sum would drift towards zero.
  __device__ void add_products(Chunk& output, Span& span) {
#pragma unroll
    for (int at = 0; at < SPAN; ++at) {
      if (at >= span.blocks) return;
      Chunk product;
      engine_.weigh_values(product, span.weights[at]);
#pragma unroll
      for (int i = 0; i < VALUE_CHUNK / 2; ++i) {
        output[i] = fmaf(output[i], span.shrink[at][half_of(i)], product[i]);
      }
    }
  }

  __device__ void store(Chunk& output, const Span& span, int chunk) const {
#pragma unroll
    for (int i = 0; i < VALUE_CHUNK / 2; ++i) output[i] *= span.factor[half_of(i)];
    store_from_registers(output, problem_, tile_, row(), chunk * VALUE_CHUNK);
  }

  Engine& engine_;
  const Problem& problem_;
  const Factors& factors_;
  const Parking& parking_;
  const Tile& tile_;
  const int warp_;
  const bool has_factors_;
  Softmax softmax_;
};

struct Job {
  Problem forward;
  Factors factors;
  Parking parking;

  __host__ __device__ const Problem& problem() const { return forward; }
  __device__ Scheduler order() const { return {}; }

  template <typename Engine>
  __device__ void process(Engine& engine, const Tile& tile, int warp) const {
    WideRows(engine, forward, factors, parking, tile, warp).attend();
  }

  template <typename Launch>
  cudaError_t launch(cudaStream_t stream, const Launch& launch_kernel) const {
    const bool parks = !kOutputInRegisters && forward.key_len > SPAN * TILE_KEYS;
    if (parks && !parking.has_room_for(forward)) return cudaErrorInvalidValue;
    return launch_on_source(forward, stream, launch_kernel);
  }
};

#define WIDE_ENTRY attend
#define WIDE_PARAMETERS                                         \
  ATTENTION_PARAMETERS, vortex::OptionalView<float, 1> parking, \
      vortex::OptionalView<const float, 3> query_factors,       \
      vortex::OptionalView<const float, 3> key_factors,         \
      vortex::OptionalView<const bool, 1> has_factors
#define WIDE_JOB                                                                   \
  Job {                                                                            \
    ATTENTION_PROBLEM, {query_factors, key_factors, has_factors.data}, { parking } \
  }
#define WIDE_OPERANDS \
  Operands { q, k, q, v }

}  // namespace attention
