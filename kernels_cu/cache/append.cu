// Writes new keys and values to a cache of pages: into given slots, or each sequence's last ones.
//
// A thread block takes one token, and each thread eight columns at a time. With SCALED it divides
// them by a scale, and FP8 saturates. With ROW_BYTES it finds a scale for each group of columns.

#include <cassert>

#include <vortex/launch.cuh>
#include <vortex/numeric.cuh>
#include <vortex/view.cuh>

#include "../attention/common/run.cuh"
#include "../attention/keys/owner.cuh"
#include "../attention/keys/row_format.cuh"

#ifndef VORTEX_JIT  // The loader supplies these. The values here are for editors.
using T = __nv_bfloat16;
using STORED_T = __nv_fp8_e4m3;
constexpr bool SCALED = true;
constexpr int ROW_BYTES = 0;
#endif

constexpr int kThreads = 128, kRun = 8;

template <typename Element>
using Run = attention::Run<Element, kRun>;

// K or V. Rows are contiguous and aligned, and an absent side has sizes of 0.
struct Side {
  vortex::View<STORED_T, 4> cache;  // [pages, slots, heads, width]
  vortex::View<const T, 3> tokens;
  vortex::OptionalView<const float, 1> scales;  // for each head, and multiplied by the number
  float scale;
};

struct Append {
  Side sides[2];
  vortex::OptionalView<const int32_t, 2> table;
  vortex::OptionalView<const int32_t, 1> lengths, slots;  // One of the two is given.
  const int32_t* starts;
  bool zero_pads;  // A length of 0 marks a sequence that only pads the batch, even with a page.
};

__device__ inline void write_row(const Side& side, int token, int page, int slot) {
  const unsigned in_head = side.tokens.size[2] / kRun, runs = side.tokens.size[1] * in_head;
  for (unsigned i = threadIdx.x; i < runs; i += kThreads) {
    const int head = i / in_head, column = i % in_head * kRun;
    const auto given = *reinterpret_cast<const Run<T>*>(&side.tokens(token, head, 0) + column);
    auto* to = reinterpret_cast<Run<STORED_T>*>(&side.cache(page, slot, head, 0) + column);
    const float scale = side.scale * (side.scales.data ? side.scales(head) : 1);
    assert(fabsf(scale) >= 1e-30f && fabsf(scale) <= 1e30f &&
           "k_scale and v_scale must be from 1e-30 to 1e30 in size");
    Run<STORED_T> stored;
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      stored.values[j] =
          SCALED ? STORED_T(float(given.values[j]) / scale) : STORED_T(given.values[j]);
    }
    *to = stored;
  }
}

// A group's scale is the least power of two that lets its finite values fit e4m3.
__device__ inline void write_row_with_scales(const Side& side, int token, int page, int slot) {
  using Format = attention::RowFormat<ROW_BYTES>;
  const int column = threadIdx.x * kRun;
  const bool exists = column < side.tokens.size[2];
  const auto given = *reinterpret_cast<const Run<T>*>(&side.tokens(token, 0, 0) + exists * column);
  float values[kRun], largest = 0;
#pragma unroll
  for (int j = 0; j < kRun; ++j) {
    values[j] = float(given.values[j]);
    if (fabsf(values[j]) < vortex::kInfinity) largest = fmaxf(largest, fabsf(values[j]));
  }
  for (int distance = 1; distance < Format::kGroup / kRun; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(0xffffffff, largest, distance));
  }
  auto* start = reinterpret_cast<unsigned char*>(&side.cache(page, 0, 0, 0));
  const auto to = Format::parts(start, slot, side.cache.size[1]);
  if (column < Format::kNarrow) {
    const int least = __float_as_int(fmaxf(largest / 448, 0x1p-126f));
    const float scale = __int_as_float((least + 0x7fffff) & 0x7f800000);
    Run<STORED_T> stored;
#pragma unroll
    for (int j = 0; j < kRun; ++j) stored.values[j] = STORED_T(values[j] / scale);
    *reinterpret_cast<Run<STORED_T>*>(to.columns + column) = stored;
    if (column % Format::kGroup == 0) Format::set_scale(to.scales, column, scale);
  } else if (exists) {
    auto* pairs = reinterpret_cast<uint32_t*>(to.columns + Format::wide_offset(column));
#pragma unroll
    for (int j = 0; j < kRun; j += 2) {
      pairs[j / 2] = vortex::pack_pair<__nv_bfloat16>(values[j], values[j + 1]);
    }
  }
}

// A token's place in the cache. With a negative page, it is not written.
struct Place {
  int page, slot;
};

__device__ inline Place given_place(const Append& a, int token) {
  const vortex::View<STORED_T, 4>& cache = a.sides[0].cache;
  const int slot = a.slots(token), slots = cache.size[1];
  if (slot < 0) return {-1};
  assert(slot < INT32_MAX && slot / slots < cache.size[0] && "slots must be inside the cache");
  return {slot / slots, slot % slots};
}

__device__ inline Place place_in_sequence(const Append& a, int token) {
  const int tokens = gridDim.x, sequences = a.lengths.size[0];
  const auto start = [&](int s) { return a.starts ? a.starts[s] : tokens / sequences * s; };
  for (int64_t s = int64_t{token} * kThreads + threadIdx.x; s <= sequences;
       s += int64_t{tokens} * kThreads) {
    assert(start(s) >= (s ? start(s - 1) : 0) && start(s) <= tokens &&
           "cu_seqlens must rise, between 0 and the number of tokens");
  }
  if (token < start(0) || token >= start(sequences)) return {-1};
  const int sequence = attention::owner_of(token, sequences, start), length = a.lengths(sequence);
  if (length == 0 && (a.zero_pads || (a.table.data && a.table(sequence, 0) < 0))) return {-1};

  const vortex::View<STORED_T, 4>& cache = a.sides[0].cache;
  const int slots = cache.size[1];
  const int64_t position = int64_t{length} - (start(sequence + 1) - token);
  assert((position >= 0 || a.zero_pads) && "cache_seqlens must not be negative");
  assert(position >= 0 && "key_lengths must count the new tokens, or be 0");
  assert(length <= slots * (a.table.size[0] ? a.table.size[1] : 1) &&
         "key_lengths must be at most the number of slots that a sequence can have");
  const int page = a.table.data ? a.table(sequence, int(position) / slots) : sequence;
  assert(page >= 0 && page < cache.size[0] &&
         "page_table must hold page numbers of the cache, as far as key_lengths reach");
  return {page, int(position) % slots};
}

static __global__ void __launch_bounds__(kThreads) append_kernel(const __grid_constant__ Append a) {
  const int token = blockIdx.x;
  const auto [page, slot] = a.slots.data ? given_place(a, token) : place_in_sequence(a, token);
  if (page < 0) return;
  if constexpr (ROW_BYTES != 0) {
    write_row_with_scales(a.sides[0], token, page, slot);
  } else {
    for (const Side& side : a.sides) write_row(side, token, page, slot);
  }
}

VORTEX_ENTRY cudaError_t
append(vortex::View<STORED_T, 4> k_cache, vortex::View<const T, 3> k,
       vortex::OptionalView<const float, 1> key_scales, float key_scale,
       vortex::OptionalView<STORED_T, 4> v_cache, vortex::OptionalView<const T, 3> v,
       vortex::OptionalView<const float, 1> value_scales, float value_scale,
       vortex::OptionalView<const int32_t, 2> page_table,
       vortex::OptionalView<const int32_t, 1> lengths, vortex::OptionalView<const int32_t, 1> slots,
       vortex::OptionalView<const int32_t, 1> starts, bool zero_pads, cudaStream_t stream) {
  const Append arguments = {
      {{k_cache, k, key_scales, key_scale}, {v_cache, v, value_scales, value_scale}},
      page_table,
      lengths,
      slots,
      starts.data,
      zero_pads};
  return vortex::launch<append_kernel>({dim3(k.size[0]), kThreads}, stream, arguments);
}
