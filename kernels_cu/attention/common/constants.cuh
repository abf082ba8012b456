// What the loader bakes into an attention kernel, beside the constants of keys/source.cuh. The
// values here are for editors.
#pragma once

#ifndef VORTEX_JIT
#include "elements.cuh"

// The problem.
using T = __nv_bfloat16;        // or fp16; or, in the wide kernels, float
constexpr int HEAD_DIM = 128;   // the width of Q and K; a multiple of 8
constexpr int VALUE_DIM = 128;  // the width of V and the output; a multiple of 8
constexpr int ROPE_DIM = 0;  // the last columns of K, where they lie apart and all heads share them
constexpr int QUERY_LEN = 0;  // 0: known at run time
constexpr int KEY_LEN = 0;
constexpr bool VARLEN = false;       // the sequences' queries are packed end to end
constexpr bool LATENT = false;       // V is the first columns of K
constexpr bool LEFT_BOUND = false;   // a window hides keys far behind the diagonal
constexpr bool RIGHT_BOUND = false;  // causality or a window hides keys ahead of it
constexpr bool SOFTCAP = false;
constexpr bool ALIBI = false;        // each score falls with its distance from the diagonal
constexpr bool SCALE_FIRST = false;  // scores are scaled before their maximum is taken
constexpr bool DROPOUT = false;
constexpr bool SINKS = false;
using SINK_T = float;
constexpr bool STATISTICS = false;  // the source keeps the largest logits, and LSEs without sinks
constexpr bool MASK = false;
using MASK_T = bool;
constexpr bool MASK_PER_ROW = false;  // the rows of a tile may differ in their mask
constexpr int MASK_RUN = 1;  // keys read at once: 2 or 1, or 0 where one value serves every key
constexpr bool STAGED_BIAS = false;  // the mask comes through shared memory; see hopper/bias.cuh
constexpr bool NEW_MASK = false;     // in place of MASK: a mask among the new tokens in a cache
constexpr bool BACKWARD = false;
constexpr bool TRANSPOSED = false;  // keys and queries have changed places; see backward/pass.cuh

// The division of work.
constexpr int TILE_ROWS = 128;
constexpr int TILE_KEYS = 128;
constexpr int RESIDENT_BLOCKS = 1;  // thread blocks that share an SM
constexpr int TILE_RUN = 1;         // neighbouring tiles of one head that are scheduled together
constexpr int PACKED_HEADS = 1;     // query heads of one GQA group that share a tile
constexpr bool SPLIT = false;     // a tile may cover part of the keys, with an fp32 partial result
constexpr bool DECODING = false;  // with MASK: the mask may also be absent
constexpr bool OVERLAP = true;    // exponentials run under a product with V

// The Hopper pipeline.
constexpr int STAGES = 2;  // buffers for K, and as many for V; the wide kernels have one ring
constexpr int QUERY_STAGES = 1;
constexpr bool TAKE_TURNS = true;      // warpgroups start their products in a fixed order
constexpr bool STAGED_OUTPUT = false;  // the output leaves through shared memory and TMA

// The portable kernels.
constexpr int WARP_ROWS = 32;

// The 8-bit and the wide kernels.
constexpr int VALUE_CHUNK = 128;      // the columns of V in one product
constexpr bool FP8_VALUES = true;     // 8-bit only: otherwise P and V stay in 16 bits
constexpr int SPAN = 2;               // wide only: the key blocks whose weights are held at once
constexpr bool CUTS_QUERIES = false;  // wide only: see wide/cutting.cuh

// One pass of the backward kernels. STAGES is for its first operand; see backward/pass.cuh.
constexpr bool FIRST_GRADIENT = true;    // it computes dQ, or transposed dK
constexpr bool SECOND_GRADIENT = false;  // it computes dV
constexpr bool SUMS_QUERIES = false;     // transposed, it also adds to dQ in fp32
constexpr bool TENDS_SUMS = false;       // it also clears and rounds most of those sums
constexpr bool MASK_GRADIENT = false;
constexpr int LEG_BLOCKS = 16;  // the most in one leg
constexpr int SECOND_STAGES = 2;
#endif
