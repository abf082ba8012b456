// The rotary embedding of new queries and keys, on their way to a cache.
//
// A thread takes one pair of columns. Those past the table's width are copied as they are.

#include <algorithm>
#include <cassert>

#include <vortex/launch.cuh>
#include <vortex/view.cuh>

#ifndef VORTEX_JIT  // The loader supplies these. The values here are for editors.
using T = __nv_bfloat16;
using TABLE_T = float;
#endif

constexpr int kThreads = 256;

// The queries or the keys, as [batch, tokens, heads, width]. The width is even.
struct Side {
  vortex::View<const T, 4> in;
  vortex::View<T, 4> out;
  bool advances;  // Otherwise all of a sequence's tokens are at its first position.

  int64_t pairs() const { return in.size[0] * in.size[1] * in.size[2] * in.size[3] / 2; }
};

struct Rotation {
  Side sides[2];
  vortex::View<const TABLE_T, 2> cos, sin;  // [positions, pairs]
  vortex::View<const int32_t, 1> first_positions;
  bool interleaved;
};

static __global__ void __launch_bounds__(kThreads)
    rotary_kernel(const __grid_constant__ Rotation r) {
  const auto& [in, out, advances] = r.sides[blockIdx.y];
  if (in.size[1] == 0) return;
  vortex::Digits digits = {uint64_t{blockIdx.x} * kThreads + threadIdx.x};
  const int pair = digits.take(in.size[3] / 2), head = digits.take(in.size[2]);
  const int token = digits.take(in.size[1]);
  const int64_t sequence = digits.rest;
  if (sequence >= in.size[0]) return;

  const int turning = r.cos.size[1];
  const bool apart = pair < turning && !r.interleaved;
  const int first = apart ? pair : 2 * pair, second = first + (apart ? turning : 1);
  T x = in(sequence, token, head, first), y = in(sequence, token, head, second);
  if (pair < turning) {
    const int64_t position = int64_t{r.first_positions(sequence)} + (advances ? token : 0);
    assert(position >= 0 && position < r.cos.size[0] &&
           "rotary_cos and rotary_sin must have a row for each position");
    const float cos = float(r.cos(position, pair)), sin = float(r.sin(position, pair));
    const float along = float(x), across = float(y);
    x = T(along * cos - across * sin);
    y = T(along * sin + across * cos);
  }
  out(sequence, token, head, first) = x;
  out(sequence, token, head, second) = y;
}

VORTEX_ENTRY cudaError_t rotate(vortex::View<const T, 4> q, vortex::View<const T, 4> k,
                                vortex::View<T, 4> turned_q, vortex::View<T, 4> turned_k,
                                vortex::View<const TABLE_T, 2> cos,
                                vortex::View<const TABLE_T, 2> sin,
                                vortex::View<const int32_t, 1> first_positions, bool interleaved,
                                bool queries_advance, cudaStream_t stream) {
  const Side queries = {q, turned_q, queries_advance}, keys = {k, turned_k, true};
  const int64_t blocks =
      vortex::ceil_div<int64_t>(std::max(queries.pairs(), keys.pairs()), kThreads);
  return vortex::launch<rotary_kernel>(
      {dim3(blocks, 2), kThreads}, stream,
      Rotation{{queries, keys}, cos, sin, first_positions, interleaved});
}
