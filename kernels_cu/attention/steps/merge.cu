// Joins attention results over disjoint key ranges: each is weighted by exp(its LSE - the total).
//
// A thread owns RUN neighbouring columns of one row, and takes the parts in order, so the result is
// the same on every run. The first part has its own view, so that two parts need no stacking.

#include <vortex/launch.cuh>
#include <vortex/numeric.cuh>
#include <vortex/view.cuh>

#include "../common/output_range.cuh"

#ifndef VORTEX_JIT  // The loader supplies these. The values here are for editors.
using T = __nv_bfloat16;
using PART_T = float;
constexpr int RUN = 4;             // Above 1 only where rows are contiguous and aligned.
constexpr bool REMAINDERS = true;  // Each LSE is followed by what rounding took from it.
#endif

namespace attention {

constexpr int kThreads = 128;

struct Merge {
  vortex::View<T, 4> out;
  vortex::OptionalView<float, 3> lse;
  vortex::View<const PART_T, 4> first;
  vortex::View<const float, 3> first_lse;
  vortex::View<const PART_T, 5> rest;
  vortex::View<const float, 4> rest_lse;
};

template <typename Element>
struct alignas(RUN * sizeof(Element)) Run {
  Element values[RUN];
};

static __global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ Merge m) {
  vortex::Digits index = {uint64_t{blockIdx.x} * kThreads + threadIdx.x};
  const int column = index.take(m.out.size[3] / RUN) * RUN;
  const int64_t token = index.take(m.out.size[2]), head = index.take(m.out.size[1]);
  const int64_t batch = index.rest;
  if (batch >= m.out.size[0]) return;
  vortex::wait_for_previous_kernel();

  const int others = m.rest.size[0];
  const float* first_lse = &m.first_lse(batch, head, token);
  const float* other_lses = &m.rest_lse(0, batch, head, token);
  const PART_T* other_parts = &m.rest(0, batch, head, token, column);
  float top = *first_lse;
#pragma unroll 8
  for (int part = 0; part < others; ++part) {
    top = fmaxf(top, other_lses[part * m.rest_lse.stride[0]]);
  }

  float total = 0, sums[RUN] = {};
  const auto add = [&](const float* lse, const PART_T* part) {
    const Run<PART_T> run = *reinterpret_cast<const Run<PART_T>*>(part);
    // A part that saw no key counts for nothing, whatever its output holds.
    const bool empty = lse[0] == -vortex::kInfinity;
    const float below_top = (lse[0] - top) + (REMAINDERS ? lse[1] : 0);
    const float weight = empty ? 0 : vortex::fast_exp2(below_top * vortex::kLog2E);
    total += weight;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      sums[i] = fmaf(weight, empty ? 0 : static_cast<float>(run.values[i]), sums[i]);
    }
  };
  add(first_lse, &m.first(batch, head, token, column));
#pragma unroll 8
  for (int part = 0; part < others; ++part) {
    add(other_lses + part * m.rest_lse.stride[0], other_parts + part * m.rest.stride[0]);
  }

  const float factor = total == 0 ? 0 : vortex::fast_reciprocal(total);
  Run<T> result;
#pragma unroll
  for (int i = 0; i < RUN; ++i) result.values[i] = T(within_range<T>(sums[i] * factor));
  *reinterpret_cast<Run<T>*>(&m.out(batch, head, token, column)) = result;
  if (m.lse.data && column == 0) {
    m.lse(batch, head, token) = fmaf(vortex::fast_log2(total), vortex::kLn2, top);
  }
}

VORTEX_ENTRY cudaError_t merge(vortex::View<T, 4> out, vortex::OptionalView<float, 3> lse,
                               vortex::View<const PART_T, 4> first,
                               vortex::View<const float, 3> first_lse,
                               vortex::View<const PART_T, 5> rest,
                               vortex::View<const float, 4> rest_lse, cudaStream_t stream) {
  const int64_t runs = out.size[0] * out.size[1] * out.size[2] * (out.size[3] / RUN);
  const int64_t blocks = vortex::ceil_div<int64_t>(runs, kThreads);
  if (blocks > INT32_MAX) return cudaErrorInvalidValue;
  return vortex::launch<merge_kernel>({dim3(blocks), kThreads, 0, /*overlap_previous=*/true},
                                      stream, Merge{out, lse, first, first_lse, rest, rest_lse});
}

}  // namespace attention
