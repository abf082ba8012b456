// Joins attention results over disjoint key ranges: each is weighted by exp(its LSE - the total).
#pragma once

#include <vortex/numeric.cuh>

#include "../common/elements.cuh"
#include "../common/run.cuh"

namespace attention {

// One result: some neighbouring columns of a row, and its LSE.
template <typename Element>
struct Part {
  const Element* values;
  const float* lse;
};

// A merge waits for its loads. So a thread starts this many together, and where there are few runs
// of columns, several neighbouring threads share the parts of each.
constexpr int kPartsAtOnce = 4;

__host__ __device__ inline int threads_for_each_run(int64_t runs, int parts) {
  int threads = 1;
  while (threads < 16 && threads * kPartsAtOnce < parts && threads * runs <= 1 << 15) threads *= 2;
  return threads;
}

// Joins `part_at(n)` for each n below `parts`, in a fixed order, and returns the LSE. All `threads`
// of the run call this alike. With Remainders, each LSE is followed by what rounding took from it.
template <int Columns, bool Remainders, typename Element, typename Output, typename PartAt>
__device__ float merge_parts(Output* out, int parts, int threads, const PartAt& part_at) {
  float top = -vortex::kInfinity, total = 0, sums[Columns] = {};
  const auto raise_top = [&](float to) {
    const float factor = to == top ? 1 : vortex::fast_exp2((top - to) * vortex::kLog2E);
    top = to;
    total *= factor;
#pragma unroll
    for (float& sum : sums) sum *= factor;
  };

  const int own = threadIdx.x & (threads - 1);
#pragma unroll 1
  for (int first = own; first < parts; first += kPartsAtOnce * threads) {
    Run<Element, Columns> runs[kPartsAtOnce];
    float lses[kPartsAtOnce], remainders[kPartsAtOnce], highest = top;
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      lses[i] = -vortex::kInfinity;
      if (first + i * threads >= parts) continue;
      const Part<Element> part = part_at(first + i * threads);
      runs[i] = *reinterpret_cast<const Run<Element, Columns>*>(part.values);
      lses[i] = part.lse[0];
      remainders[i] = Remainders ? part.lse[1] : 0;
    }
#pragma unroll
    for (float lse : lses) highest = fmaxf(highest, lse);
    raise_top(highest);
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      if (lses[i] == -vortex::kInfinity) continue;  // It saw no key, whatever its output holds.
      const float weight = vortex::fast_exp2((lses[i] - top + remainders[i]) * vortex::kLog2E);
      total += weight;
#pragma unroll
      for (int j = 0; j < Columns; ++j) {
        sums[j] = fmaf(weight, static_cast<float>(runs[i].values[j]), sums[j]);
      }
    }
  }
  const unsigned lanes = ((1u << threads) - 1) << (threadIdx.x % 32 - own);
#pragma unroll 1
  for (int distance = 1; distance < threads; distance *= 2) {
    raise_top(fmaxf(top, __shfl_xor_sync(lanes, top, distance)));
    total += __shfl_xor_sync(lanes, total, distance);
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(lanes, sum, distance);
  }

  const float factor = total == 0 ? 0 : vortex::fast_reciprocal(total);
  Run<Output, Columns> result;
#pragma unroll
  for (int i = 0; i < Columns; ++i) {
    result.values[i] = Output(within_range<Output>(sums[i] * factor));
  }
  if (own == 0) *reinterpret_cast<Run<Output, Columns>*>(out) = result;
  return fmaf(vortex::fast_log2(total), vortex::kLn2, top);
}

}  // namespace attention
