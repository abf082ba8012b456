// Attention on rows too wide to stay on the chip: head dims above 256, and fp32 at any head dim.
//
// Keys are taken a span of blocks at a time. Q and K stream past in panels of columns, to give the
// span's weights, which stay in registers. V then streams past in chunks of columns, and each
// chunk's product joins the output. No score is computed twice. Between spans, an output too wide
// for the registers waits in global memory that belongs to the thread block.
//
// fp32 arrives as steps/fp32_parts.cu leaves it, and weights are cut as V is. Of the four
// products between parts, that of the two small ones is left out.
#pragma once

#include <vortex/tile.cuh>

#include "../common/dropout.cuh"
#include "../common/epilogue.cuh"
#include "../common/score_step.cuh"
#include "../common/softmax.cuh"
#include "../keys/source.cuh"
#include "../schedule/scheduler.cuh"

namespace attention {

static_assert(ROPE_DIM == 0);

constexpr int kParts = std::is_same_v<T, float> ? 2 : 1;
using ScoreOperand = std::conditional_t<kParts == 2, __half, T>;  // Q's and K's element
constexpr int kPanelWidth = 64;
constexpr int kPanelDims = kPanelWidth / kParts;
constexpr int kPanels = ceil_div(HEAD_DIM, kPanelDims);
constexpr int kChunks = ceil_div(VALUE_DIM, VALUE_CHUNK);
// The widths of the rows in memory, in 16-bit elements.
constexpr int kKeyWidth = kParts == 1 ? HEAD_DIM : kPanels * kPanelWidth;
constexpr int kQueryWidth = CUTS_QUERIES ? 2 * HEAD_DIM : kKeyWidth;
constexpr int kValueWidth = kParts == 1 ? VALUE_DIM : kChunks * kParts * VALUE_CHUNK;
constexpr bool kOutputInRegisters = VALUE_DIM <= 128;

using QueryPanel = vortex::SwizzledTile<TILE_ROWS, kPanelWidth>;
using KeyPanel = vortex::SwizzledTile<TILE_KEYS, kPanelWidth>;
using ValueChunk = vortex::SwizzledTile<TILE_KEYS, VALUE_CHUNK>;

union Stage {
  struct {
    QueryPanel queries;
    KeyPanel keys;
  } panels;
  ValueChunk values[kParts];
};

using Scores = float[TILE_KEYS / 2];
using Weights = uint32_t[kParts][TILE_KEYS / 16][4];
using Chunk = float[VALUE_CHUNK / 2];

// Calls `product(part of a, part of b)` for each term. The tensor cores truncate their sums, which
// costs least when the small terms come first.
template <typename Product>
__device__ void for_each_term(const Product& product) {
  if constexpr (kParts == 2) {
    product(1, 0);
    product(0, 1);
  }
  product(0, 0);
}

// What the stages are filled with for one tile, in order. A whole warp steps through it together.
class LoadWalk {
 public:
  __device__ LoadWalk(const Problem& problem, const Tile& tile)
      : walk_(problem, tile), span_start_(walk_) {}

  __device__ bool done() const { return walk_.done(); }
  __device__ bool at_values() const { return at_values_; }
  __device__ int block() const { return walk_.block(); }
  __device__ int column() const {
    return step_ * (at_values_ ? kParts * VALUE_CHUNK : kPanelWidth);
  }

  __device__ void advance(const Problem& problem, const Tile& tile) {
    if (!at_values_) {
      if (++step_ < kPanels) return;
      step_ = 0;
    }
    walk_.advance(problem, tile);
    if (++in_span_ < SPAN && !walk_.done()) return;
    in_span_ = 0;
    if (at_values_ && ++step_ == kChunks) {
      step_ = 0;
      at_values_ = false;
      span_start_ = walk_;
    } else {
      at_values_ = true;
      walk_ = span_start_;
    }
  }

 private:
  BlockWalk walk_;
  BlockWalk span_start_;
  int step_ = 0;  // a panel or a chunk
  int in_span_ = 0;
  bool at_values_ = false;
};

// What a wide kernel is given beside its Problem.
struct Extras {
  // [thread block, chunk, four registers, thread]. Absent where the keys make one span at most.
  vortex::OptionalView<float, 1> parking;
  // In fp32, what each row of Q and K was divided by, and whether any of that is not 1.
  vortex::OptionalView<const float, 3> query_factors, key_factors;
  const bool* has_factors;
};

#define WIDE_PARAMETERS                                         \
  ATTENTION_PARAMETERS, vortex::OptionalView<float, 1> parking, \
      vortex::OptionalView<const float, 3> query_factors,       \
      vortex::OptionalView<const float, 3> key_factors,         \
      vortex::OptionalView<const bool, 1> has_factors

constexpr int kRowThreads = 2 * TILE_ROWS;

// Launches Kernel with at most one thread block for each SM. `Parameters` has a problem and
// extras.
template <auto Kernel, typename Shared, typename Parameters>
cudaError_t launch_wide(const Parameters& parameters, int threads, bool overlap_previous,
                        cudaStream_t stream) {
  static_assert(sizeof(Shared) <= vortex::kMostSharedBytes, "these tiles do not fit");
  const Problem& problem = parameters.problem;
  const int workers = min(problem.units(), problem.multiprocessors);
  const bool parks = !kOutputInRegisters && problem.key_len > SPAN * TILE_KEYS;
  if (parks &&
      parameters.extras.parking.size[0] < int64_t{workers} * TILE_ROWS * kChunks * VALUE_CHUNK) {
    return cudaErrorInvalidValue;
  }
  const vortex::LaunchShape shape = {dim3(workers), dim3(threads), sizeof(Shared),
                                     overlap_previous};
  return launch_on_source(problem, stream,
                          [&] { return vortex::launch<Kernel>(shape, stream, parameters); });
}

// One warp's 16 rows of one tile. `Engine` takes the stages in LoadWalk's order: kPanels of them in
// score(scores), and one in weigh_values(product, weights).
template <typename Engine>
class WideRows {
 public:
  __device__ WideRows(Engine& engine, const Problem& problem, const Extras& extras,
                      const Tile& tile, int warp)
      : engine_(engine),
        problem_(problem),
        extras_(extras),
        tile_(tile),
        warp_(warp),
        has_factors_(CUTS_QUERIES || (kParts == 2 && vortex::warp_uniform(*extras.has_factors))),
        softmax_(problem) {}

  __device__ void attend() {
    const Range inner = blocks_of(problem_, tile_, 16 * warp_, 16).inner;
    const BlockWalk walk(problem_, tile_);
    GroupWalk blocks = {walk, walk.end(), uniform(inner)};
    Chunk held[kOutputInRegisters ? kChunks : 1] = {};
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
          if (!first) unpark(output, chunk);
          add_products(output, span);
          blocks.done() ? store(output, span, chunk) : park(output, chunk);
        }
      }
    }
  }

 private:
  struct Span {
    int blocks;
    Weights weights[SPAN];
    float shrink[SPAN][2];  // The output is multiplied by it before each block joins.
    float factor[2];        // In the last span, it normalises the output.
  };

  __device__ int row() const { return 16 * warp_ + vortex::lane_index() / 4; }

  __device__ float query_factor(int half) const {
    if constexpr (CUTS_QUERIES) return engine_.query_factor(half);
    const int own = row() + 8 * half, query = min(tile_.query_of(own), tile_.queries() - 1);
    return extras_.query_factors(tile_.batch, tile_.head_of(own), tile_.query_start + query);
  }

  __device__ float key_factor(int block, int column) const {
    const float* factors = &extras_.key_factors(tile_.batch, tile_.kv_head, tile_.key_start);
    const int key = min(block * TILE_KEYS + column, tile_.keys() - 1);
    return factors[key * int(extras_.key_factors.stride[2])];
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
      engine_.score(scores);
      const Block block = blocks.take(problem_, tile_);
      if (has_factors_) apply_factors(scores, block.index);
      const ScorePlace place = {problem_, tile_, row(), block, blocks.walk};
      score_step(scores, place);
      softmax_.update(scores);
      drop_out(scores, place);
      for (int half = 0; half < 2; ++half) span.shrink[at][half] = softmax_.take_shrink(half);
      Weights& weights = span.weights[at];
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

  __device__ float4* parked(int chunk) const {
    const int first = (blockIdx.x * kChunks + chunk) * (VALUE_CHUNK / 8) * kRowThreads;
    return reinterpret_cast<float4*>(extras_.parking.data) + first + 32 * warp_ +
           vortex::lane_index();
  }

  __device__ void park(const Chunk& output, int chunk) const {
    float4* to = parked(chunk);
#pragma unroll
    for (int i = 0; i < VALUE_CHUNK / 2; i += 4, to += kRowThreads) {
      __stcg(to, {output[i], output[i + 1], output[i + 2], output[i + 3]});
    }
  }

  __device__ void unpark(Chunk& output, int chunk) const {
    const float4* from = parked(chunk);
#pragma unroll
    for (int i = 0; i < VALUE_CHUNK / 2; i += 4, from += kRowThreads) {
      const float4 four = __ldcg(from);
      output[i] = four.x, output[i + 1] = four.y, output[i + 2] = four.z, output[i + 3] = four.w;
    }
  }

  Engine& engine_;
  const Problem& problem_;
  const Extras& extras_;
  const Tile& tile_;
  const int warp_;
  const bool has_factors_;
  Softmax softmax_;
};

}  // namespace attention
