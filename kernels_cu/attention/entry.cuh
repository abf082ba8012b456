// The parameters that every attention entry point begins with, and the Problem that they make.
#pragma once

#include "problem.cuh"

// q, k and v are [batch, heads, tokens, width] with contiguous, 16-byte-aligned rows. So is k_rope,
// with one head, and k then has only the columns before it. In fp32 they are wider, as halves.cu
// leaves them. For the others, see Problem.
#define ATTENTION_PARAMETERS                                                                      \
  Input q, Input k, Input v, vortex::View<Output, 4> out, vortex::OptionalView<float, 3> lse,     \
      vortex::OptionalView<const Operand, 4> k_rope, vortex::OptionalView<const SINK_T, 1> sinks, \
      vortex::OptionalView<const MASK_T, 4> mask,                                                 \
      vortex::OptionalView<const uint8_t, 4> mask_summary,                                        \
      vortex::OptionalView<const int32_t, 1> query_starts,                                        \
      vortex::OptionalView<const int32_t, 1> key_starts,                                          \
      vortex::OptionalView<uint32_t, 1> tile_counter, int left, int right, bool top_left,         \
      float scale, float softcap, int splits, int heads_per_section, int heads_in_last_section,   \
      int multiprocessors

// In the order of Problem's fields.
#define ATTENTION_PROBLEM                                                                       \
  Problem {                                                                                     \
    out, lse, sinks, mask, mask_summary, query_starts.data, key_starts.data,                    \
        /*batch=*/int(VARLEN ? query_starts.size[0] - 1 : q.size[0]), /*heads=*/int(q.size[1]), \
        /*heads_per_kv_head=*/int(q.size[1] / k.size[1]), /*query_len=*/int(q.size[2]),         \
        /*key_len=*/int(k.size[2]), left, right, top_left, scale, softcap, splits,              \
        heads_per_section, heads_in_last_section, multiprocessors, tile_counter.data            \
  }
