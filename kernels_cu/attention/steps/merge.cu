// Merges the results of split keys, or those that a user gives. merge.cuh has the arithmetic.
//
// A run is RUN neighbouring columns of one row. The first part has its own view, so that two
// parts need no stacking.

#include <vortex/launch.cuh>
#include <vortex/view.cuh>

#include "merge.cuh"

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
  int threads;  // for each run
};

static __global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ Merge m) {
  vortex::Digits index = {uint64_t{blockIdx.x} * kThreads + threadIdx.x};
  index.take(m.threads);
  const int column = index.take(m.out.size[3] / RUN) * RUN;
  const int64_t token = index.take(m.out.size[2]), head = index.take(m.out.size[1]);
  const int64_t batch = index.rest;
  if (batch >= m.out.size[0]) return;
  vortex::wait_for_previous_kernel();

  const auto part = [&](int n) -> Part<PART_T> {
    if (n == 0) return {&m.first(batch, head, token, column), &m.first_lse(batch, head, token)};
    return {&m.rest(n - 1, batch, head, token, column), &m.rest_lse(n - 1, batch, head, token)};
  };
  const float lse = merge_parts<RUN, REMAINDERS, PART_T>(&m.out(batch, head, token, column),
                                                         1 + m.rest.size[0], m.threads, part);
  if (m.lse.data && column == 0) m.lse(batch, head, token) = lse;
}

VORTEX_ENTRY cudaError_t merge(vortex::View<T, 4> out, vortex::OptionalView<float, 3> lse,
                               vortex::View<const PART_T, 4> first,
                               vortex::View<const float, 3> first_lse,
                               vortex::View<const PART_T, 5> rest,
                               vortex::View<const float, 4> rest_lse, cudaStream_t stream) {
  const int64_t runs = out.size[0] * out.size[1] * out.size[2] * (out.size[3] / RUN);
  const int threads = threads_for_each_run(runs, 1 + rest.size[0]);
  const int64_t blocks = vortex::ceil_div<int64_t>(runs * threads, kThreads);
  if (blocks > INT32_MAX) return cudaErrorInvalidValue;
  return vortex::launch<merge_kernel>({dim3(blocks), kThreads, 0, /*overlap_previous=*/true},
                                      stream,
                                      Merge{out, lse, first, first_lse, rest, rest_lse, threads});
}

}  // namespace attention
