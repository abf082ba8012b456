// How the wide kernels stream rows that are too wide to stay on the chip, in either direction.
//
// Blocks are taken a span at a time. For each, the tile's rows and the block's stream past in
// panels of columns, and leave weights in registers. The span's blocks then stream past in chunks
// of columns, and each chunk's product joins the result. Between spans, a result that is too wide
// for the registers is parked in global memory that belongs to the thread block.
//
// forward.cuh and backward.cuh each define a Job, which says what is computed, and macros for its
// entry point. hopper.cu and portable.cu each give a Job an Engine. That takes the stages in
// LoadWalk's order: so many in score<Panels>(scores), and one in weigh_values(product, weights).
#pragma once

#include <vortex/tile.cuh>

#include "../keys/source.cuh"
#include "../schedule/scheduler.cuh"

namespace attention {

static_assert(ROPE_DIM == 0);

constexpr int kParts = std::is_same_v<T, float> ? 2 : 1;
using ScoreOperand = std::conditional_t<kParts == 2, __half, T>;  // Q's and K's element
constexpr int kPanelWidth = 64;
constexpr int kPanelDims = kPanelWidth / kParts;
constexpr int kPanels = ceil_div(HEAD_DIM, kPanelDims);
#if BACKWARD
constexpr bool kSumsKeys = FIRST_GRADIENT;  // The chunks are of `k`, and dP needs panels too.
#else
constexpr bool kSumsKeys = false;
#endif
constexpr int kSecondPanels = kSumsKeys * ceil_div(VALUE_DIM, kPanelDims);
constexpr int kResultDim = kSumsKeys ? HEAD_DIM : VALUE_DIM;
constexpr int kChunks = ceil_div(kResultDim, VALUE_CHUNK);
// The widths of the rows in memory, in 16-bit elements.
constexpr int kKeyWidth = kParts == 1 ? HEAD_DIM : kPanels * kPanelWidth;
constexpr int kQueryWidth = CUTS_QUERIES ? 2 * HEAD_DIM : kKeyWidth;
constexpr int kValueWidth = kParts == 1 ? kResultDim : kChunks * kParts * VALUE_CHUNK;

// The tile's rows come from `q` and `second`, and the blocks from `k` and `v`.
struct Operands {
  Input q, k, second, v;

  __host__ __device__ const Input& summed() const { return kSumsKeys ? k : v; }
};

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
using WeightParts = uint32_t[kParts][TILE_KEYS / 16][4];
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
  // Whether panels are of `second` and `v`, and not of `q` and `k`.
  __device__ bool at_second() const { return kSecondPanels && step_ >= kPanels; }
  __device__ int block() const { return walk_.block(); }
  __device__ int column() const {
    return at_values_ ? step_ * kParts * VALUE_CHUNK
                      : (step_ - at_second() * kPanels) * kPanelWidth;
  }

  __device__ void advance(const Problem& problem, const Tile& tile) {
    if (!at_values_) {
      if (++step_ < kPanels + kSecondPanels) return;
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

inline int workers_for(const Problem& problem) {
  return min(problem.units(), problem.multiprocessors);
}

// Where results wait between spans.
struct Parking {
  static constexpr int kRowThreads = 2 * TILE_ROWS;

  vortex::OptionalView<float, 1> room;  // [thread block, chunk, four registers, thread]

  bool has_room_for(const Problem& problem) const {
    return room.size[0] >= int64_t{workers_for(problem)} * TILE_ROWS * kChunks * VALUE_CHUNK;
  }

  __device__ void keep(const Chunk& result, int chunk, int warp) const {
    float4* to = place_of(chunk, warp);
#pragma unroll
    for (int i = 0; i < VALUE_CHUNK / 2; i += 4, to += kRowThreads) {
      __stcg(to, {result[i], result[i + 1], result[i + 2], result[i + 3]});
    }
  }

  __device__ void fetch(Chunk& result, int chunk, int warp) const {
    const float4* from = place_of(chunk, warp);
#pragma unroll
    for (int i = 0; i < VALUE_CHUNK / 2; i += 4, from += kRowThreads) {
      const float4 four = __ldcg(from);
      result[i] = four.x, result[i + 1] = four.y, result[i + 2] = four.z, result[i + 3] = four.w;
    }
  }

  __device__ float4* place_of(int chunk, int warp) const {
    const int first = (blockIdx.x * kChunks + chunk) * (VALUE_CHUNK / 8) * kRowThreads;
    return reinterpret_cast<float4*>(room.data) + first + 32 * warp + vortex::lane_index();
  }
};

}  // namespace attention
