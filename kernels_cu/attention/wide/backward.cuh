// A backward pass of the wide kernels, in 16 bits. backward/pass.cuh says what a pass computes.
//
// Each pass gives one gradient, so all three add in a fixed order. A span's weights are P for dV,
// and otherwise dS. stages.cuh has the order of the loads.
#pragma once

#include "../backward/rows.cuh"
#include "stages.cuh"

namespace attention {

static_assert(kParts == 1 && FIRST_GRADIENT != SECOND_GRADIENT);

struct Job : RowWork {
  Parking parking;

  __host__ __device__ const Problem& problem() const { return pass.problem; }
  __device__ Legs order() const { return Legs(pass); }

  template <typename Launch>
  cudaError_t launch(cudaStream_t stream, const Launch& launch_kernel) const {
    if (!parking.has_room_for(problem())) return cudaErrorInvalidValue;
    return launch_with_rows(*this, stream, launch_kernel);
  }

  // One warp's 16 rows of one leg.
  template <typename Engine>
  __device__ void process(Engine& engine, const Tile& tile, int warp) const {
    const BlockWalk walk(problem(), tile);
    GroupWalk blocks = {walk, walk.end(), uniform(blocks_of(problem(), tile, 16 * warp, 16).inner)};
    const int row = 16 * warp + vortex::lane_index() / 4;
    const bool ends = vortex::warp_uniform(is_last_leg(tile));
    bool starts = vortex::warp_uniform(is_first_leg(tile));
    if (blocks.done() && !starts && !ends) return;
    do {
      WeightParts weights[SPAN];
      int count = 0;
#pragma unroll
      for (int at = 0; at < SPAN && !blocks.done(); ++at, ++count) {
        weigh(weights[at][0], engine, blocks, tile, row);
      }
#pragma unroll 1
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        Chunk sums = {};
        if (!starts) parking.fetch(sums, chunk, warp);
#pragma unroll
        for (int at = 0; at < SPAN && at < count; ++at) {
          Chunk product;
          engine.weigh_values(product, weights[at]);
#pragma unroll
          for (int i = 0; i < VALUE_CHUNK / 2; ++i) sums[i] += product[i];
        }
        if (ends && blocks.done()) {
          const int first = chunk * VALUE_CHUNK;
          store_tile_gradient<FIRST_GRADIENT>(pass, tile, row, sums, first, kResultDim - first);
        } else {
          parking.keep(sums, chunk, warp);
        }
      }
      starts = false;
    } while (!blocks.done());
  }

  template <typename Engine>
  __device__ void weigh(Rounded& result, Engine& engine, GroupWalk& blocks, const Tile& tile,
                        int row) const {
    using Terms = RowTerms<false>;
    Scores products;
    engine.template score<kPanels>(products);
    const Block block = blocks.take(problem(), tile);
    const ScorePlace place = {problem(), tile, row, block, blocks.walk};
    const Terms terms =
        TRANSPOSED ? Terms::of_block(pass, tile, block.index) : Terms(pass, tile, row);
    Weights<true, Terms> weights(products, place, terms, /*ragged=*/false);
    if constexpr (FIRST_GRADIENT) {
      engine.template score<kSecondPanels>(products);
      weights.differentiate(result, products, pass);
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) result[i / 4][i % 4] = weights.rounded[i / 4][i % 4];
    }
  }
};

#define WIDE_ENTRY differentiate
#define WIDE_PARAMETERS BACKWARD_PARAMETERS, vortex::OptionalView<float, 1> parking
#define WIDE_JOB                                  \
  Job {                                           \
    BACKWARD_ROW_WORK(BACKWARD_PASS), { parking } \
  }
#define WIDE_OPERANDS \
  Operands { q, k, second, v }

}  // namespace attention
