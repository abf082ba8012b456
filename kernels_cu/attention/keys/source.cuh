// Picks where K and V come from, and gives kernels its Problem, its Tile and its parameters.
//
// A source derives from BaseProblem and, if it keeps more for each tile, from BaseTile. It has:
//   units()                 the units of work, or on the host a bound. A unit is a tile or empty.
//   enter(index, tile)      returns the Grid that a unit lies in, and fills in what that fixes.
//   settle(sequence, tile)  fills in the rest, once the scheduler has chosen a row and a head.
//   launch_on_source(...)   launches the kernel, and whatever must run around it.
// If its keys are scattered, its `block_of(tile, block)` returns what copies one block of them.
#pragma once

#ifndef VORTEX_JIT
constexpr bool PAGED = false;            // K and V are in a cache. VARLEN and SPLIT are then set.
constexpr int PAGE_SIZE = 0;             // With 0 there is no table, and sequence i is page i.
constexpr bool FP8_CACHE = false;        // K and V are stored as e4m3.
constexpr bool BATCH_INVARIANT = false;  // A cache's keys are split at fixed places.
constexpr bool GATHERED = false;         // Each query has chosen its own rows of a latent cache.
constexpr int ROW_BYTES = 0;             // Or 656 or 584, for the FP8 rows of row_format.cuh.
#endif

#include "fp8.cuh"
#include "owner.cuh"

#if PAGED
#include "paged/launch.cuh"
#define SOURCE PagedProblem
#elif GATHERED
#include "gathered/problem.cuh"
#define SOURCE GatheredProblem
#elif VARLEN
#include "packed.cuh"
#define SOURCE PackedProblem
#else
#include "dense.cuh"
#define SOURCE DenseProblem
#endif

#ifndef SOURCE_PARAMETERS  // A source that has its own also says how they make its Problem.
#define SOURCE_PARAMETERS
#define SOURCE_PROBLEM(base) \
  Problem { base }
#endif

namespace attention {

using Problem = SOURCE;
using Tile = Problem::Tile;

// The parameters that every attention entry point begins with. Python gives them by these names.
// q, k and v are [batch, heads, tokens, width] with contiguous, 16-byte-aligned rows. So is k_rope,
// with one head, and k then has only the columns before it. In fp32 they are wider, as
// steps/fp32_parts.cu leaves them. In an FP8 cache, a pair of values counts as one element.
#define ATTENTION_PARAMETERS                                                                    \
  Input q, Input k, Input v, vortex::View<T, 4> out, vortex::OptionalView<float, 3> lse,        \
      vortex::OptionalView<float, 4> partial, vortex::OptionalView<const Operand, 4> k_rope,    \
      vortex::OptionalView<const SINK_T, 1> sinks, vortex::OptionalView<const MASK_T, 4> mask,  \
      vortex::OptionalView<const uint8_t, 4> mask_summary,                                      \
      vortex::OptionalView<const int32_t, 3> tile_order,                                        \
      vortex::OptionalView<const int32_t, 1> query_starts,                                      \
      vortex::OptionalView<const int32_t, 1> key_starts,                                        \
      vortex::OptionalView<uint32_t, 1> tile_counter, int left, int right, bool top_left,       \
      float scale, float softcap, int splits, int heads_per_section, int heads_in_last_section, \
      int multiprocessors, vortex::OptionalView<const int64_t, 1> seed,                         \
      vortex::OptionalView<const float, 2> alibi_slopes,                                        \
      SOURCE_PARAMETERS VARIANT_PARAMETERS uint32_t dropout_threshold, float dropout_scale

// clang-format off
#define ATTENTION_PROBLEM SOURCE_PROBLEM((BaseProblem{                                            \
    .out = out, .lse = lse, .sinks = sinks, .mask = mask, .mask_summary = mask_summary,           \
    .tile_order = tile_order, .query_starts = query_starts.data, .key_starts = key_starts.data,   \
    .batch = int(VARLEN ? query_starts.size[0] - 1 : q.size[0]), .heads = int(q.size[1]),         \
    .heads_per_kv_head = int(q.size[1] / k.size[1]), .query_len = int(q.size[2]),                 \
    .key_len = int(k.size[2]), .left = left, .right = right, .top_left = top_left,                \
    .scale = scale, .softcap = softcap, .splits = splits, .heads_per_section = heads_per_section, \
    .heads_in_last_section = heads_in_last_section, .multiprocessors = multiprocessors,           \
    .tile_counter = tile_counter.data, .partial = partial, .seed = seed.data,                     \
    .dropout_threshold = dropout_threshold, .dropout_scale = dropout_scale,                       \
    .alibi_slopes = alibi_slopes, .variant = VARIANT}))
// clang-format on

}  // namespace attention
