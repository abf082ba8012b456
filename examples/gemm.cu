// out = a * b^T on Hopper, for T of bf16 or fp16. One warp loads tiles with TMA, while two
// warpgroups multiply them with wgmma. docs/headers.md describes the parts.
#include <stdexcept>

#include <vortex/tma.cuh>
#include <vortex/wgmma.cuh>

constexpr int kRows = 128, kColumns = 128, kDepth = 64, kStages = 3, kConsumerWarps = 8;
using Tile = vortex::SwizzledTile<kRows, kDepth>;  // of a, and as many rows of b

struct Shared {
  Tile a[kStages], b[kStages];
  vortex::Ring<kStages> ring;
};

struct Maps {
  vortex::PanelMap<Tile> a, b;
};

__global__ void __launch_bounds__(32 * kConsumerWarps + 32)
    multiply(vortex::View<T, 2> out, const __grid_constant__ Maps maps, int steps) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = vortex::warp_uniform(threadIdx.x / 32);
  const int first_row = blockIdx.x * kRows, first_column = blockIdx.y * kColumns;
  if (threadIdx.x == 0) {
    shared.ring.init(kConsumerWarps);
    vortex::publish_barriers();
  }
  __syncthreads();

  vortex::RingPosition<kStages> at;
  if (warp == kConsumerWarps) {
    // One thread runs ahead of the products by up to kStages. TMA reads zeros past any edge.
    if (!vortex::elect_one()) return;
    for (int step = 0; step < steps; ++step, at.advance()) {
      shared.ring.wait_empty(at);
      vortex::Barrier& full = shared.ring.full[at.stage];
      full.arrive_expecting(2 * sizeof(Tile));
      maps.a.load(shared.a[at.stage], step * kDepth, {first_row, 0, 0}, full);
      maps.b.load(shared.b[at.stage], step * kDepth, {first_column, 0, 0}, full);
    }
    return;
  }

  // Each warpgroup has 64 rows of the result, spread over its threads' registers.
  float sums[kColumns / 2] = {};
  for (int step = 0; step < steps; ++step) {
    shared.ring.wait_full(at);
    const vortex::SharedOperand a(shared.a[at.stage], warp / 4 * 64), b(shared.b[at.stage]);
    vortex::pin(sums);
    vortex::wgmma_begin();
#pragma unroll
    for (int depth = 0; depth < kDepth; depth += 16)
      vortex::wgmma<T, false>(sums, a.descriptor(0, depth), b.descriptor(0, depth), true);
    vortex::wgmma_commit();
    vortex::wgmma_wait<0>();
    vortex::pin(sums);
    shared.ring.release(at);
  }

  const int lane = vortex::lane_index();
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    const int row = first_row + 16 * warp + lane / 4 + i / 2 % 2 * 8;
    const int column = first_column + i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row < out.size[0] && column < out.size[1]) out(row, column) = T(sums[i]);
  }
}

using Input = vortex::View<const T, 2>;

static cudaError_t describe(vortex::PanelMap<Tile>& map, const Input& matrix) {
  if (matrix.stride[1] != 1 || (matrix.stride[0] * 2 | uintptr_t(matrix.data)) % 16)
    throw std::invalid_argument("TMA needs contiguous rows that start at multiples of 16 bytes");
  return map.init({matrix.data, {matrix.size[0], 1, 1}, {matrix.stride[0]}, {kRows, 1, 1}},
                  matrix.size[1]);
}

VORTEX_ENTRY cudaError_t gemm(vortex::View<T, 2> out, Input a, Input b, cudaStream_t stream) {
  Maps maps;
  VORTEX_TRY(describe(maps.a, a));
  VORTEX_TRY(describe(maps.b, b));
  if (a.size[1] != b.size[1] || out.size[0] != a.size[0] || out.size[1] != b.size[0])
    throw std::invalid_argument("the shapes must be [m, n], [m, k] and [n, k]");
  const dim3 grid(vortex::ceil_div<int>(a.size[0], kRows),
                  vortex::ceil_div<int>(b.size[0], kColumns));
  return vortex::launch<multiply>({grid, 32 * kConsumerWarps + 32, sizeof(Shared)}, stream, out,
                                  maps, vortex::ceil_div<int>(a.size[1], kDepth));
}
