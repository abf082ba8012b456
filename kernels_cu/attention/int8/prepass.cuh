// Quantises K and V in one pass over memory, after a glance at a sample of the rows.
//
// Softmax ignores any vector that is taken from all keys, and any factor that moves from a column
// of Q to that of K. So neither the mean nor the balance has to be exact, and 128 rows give both.
// A key that no query sees counts as zero, and enters no mean or scale.
#pragma once

#include "../common/mask.cuh"
#include "../keys/source.cuh"
#include "format.cuh"

namespace attention {

using LiveKeys = vortex::OptionalView<const bool, 3>;

struct Prepass {
  Problem problem;
  Workspace workspace;
  Input q, k, k_rope, v;
  LiveKeys live_keys;  // [sequence, kv head, key]: the mask shows it

  // The keys inside the band of some query.
  __device__ Range band(const Tile& tile) const {
    if (tile.queries() == 0) return {0, 0};
    return {band_of(problem, tile, 0).begin, band_of(problem, tile, tile.queries() - 1).end};
  }

  __device__ bool is_live(const Tile& tile, const Range& band, int key) const {
    return key >= band.begin && key < band.end &&
           (!MASK || live_keys(tile.sequence, tile.kv_head, key));
  }

  template <typename Word>
  __device__ static Word read(const Input& from, const Tile& tile, int head, int token,
                              int column) {
    return *reinterpret_cast<const Word*>(&from(tile.batch, head, token, 0) + column);
  }

  __device__ uint4 read_key(const Tile& tile, int key, int column) const {
    const int token = tile.key_start + key;
    return ROPE_DIM > 0 && column >= kOwnKeyColumns
               ? read<uint4>(k_rope, tile, 0, token, column - kOwnKeyColumns)
               : read<uint4>(k, tile, tile.kv_head, token, column);
  }
};

constexpr int kSamples = 128;
constexpr int kSamplingWarps = 16;
// Added to each column's relative peak, so that a quiet sample cannot unbalance it.
constexpr float kPeakFloor = 0.25f;
// Irregular, so that the rotation does not gather a row of equal values into one column.
constexpr uint32_t kColumnSigns = 0x4259f1ba;

// Each lane gives eight columns, and gets them combined over all warps.
template <typename Combine>
__device__ Octet over_warps(const Octet& own, const Combine& combine) {
  __shared__ float parts[kSamplingWarps][8][32], totals[8][32];
  const int warp = threadIdx.x / 32, lane = vortex::lane_index();
#pragma unroll
  for (int i = 0; i < 8; ++i) parts[warp][i][lane] = own.values[i];
  __syncthreads();
  if (warp < 8) {
    float total = 0;
#pragma unroll
    for (int other = 0; other < kSamplingWarps; ++other) {
      total = combine(total, parts[other][warp][lane]);
    }
    totals[warp][lane] = total;
  }
  __syncthreads();
  Octet result;
#pragma unroll
  for (int i = 0; i < 8; ++i) result.values[i] = totals[i][lane];
  return result;
}

// Each column's largest magnitude over that of the average column, plus the floor.
__device__ inline Octet relative_peaks(const Octet& own) {
  Octet peaks = over_warps(own, [](float a, float b) { return fmaxf(a, b); });
  float total = 0;
#pragma unroll
  for (const float value : peaks.values) total += value;
  total = vortex::sum_over_warp(total);
  const bool usable = total > 1e-30f && total < 1e30f;
#pragma unroll
  for (float& value : peaks.values) {
    value = (usable ? value * HEAD_DIM * vortex::fast_reciprocal(total) : 1) + kPeakFloor;
  }
  return peaks;
}

__device__ inline float finite_or_zero(float value) { return isfinite(value) ? value : 0; }

// The first live key in the sample's share of the band, or -1. An attention sink is usually one.
__device__ inline int sampled_key(const Prepass& p, const Tile& tile, const Range& band,
                                  int sample) {
  const int64_t keys = max(0, band.end - band.begin);
  const Range share = {band.begin + int(keys * sample / kSamples),
                       band.begin + int(keys * (sample + 1) / kSamples)};
  for (int first = share.begin; first < share.end; first += 32) {
    if (!MASK) return first;
    const bool live = p.is_live(tile, share, first + vortex::lane_index());
    if (const unsigned found = __ballot_sync(vortex::kWholeWarp, live))
      return first + __ffs(found) - 1;
  }
  return -1;
}

// One thread block for each K/V head of each sequence. A warp reads whole rows.
static __global__ void __launch_bounds__(32 * kSamplingWarps)
    measure_channels(const __grid_constant__ Prepass p) {
  constexpr int kRows = kSamples / kSamplingWarps;
  vortex::allow_next_kernel();
  Tile tile;
  p.problem.locate(blockIdx.x / p.workspace.kv_heads, tile);
  tile.kv_head = blockIdx.x % p.workspace.kv_heads;
  const Range band = p.band(tile);
  const int column = 8 * vortex::lane_index(), group = p.problem.heads_per_kv_head;

  uint4 keys[kRows] = {}, queries[kRows] = {};
  unsigned found = 0;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const int sample = threadIdx.x / 32 * kRows + row, key = sampled_key(p, tile, band, sample);
    found |= (key >= 0) << row;
    if (column >= HEAD_DIM || tile.queries() == 0) continue;
    if (key >= 0) keys[row] = p.read_key(tile, key, column);
    const int query = int64_t{tile.queries()} * (2 * sample + 1) / (2 * kSamples);
    queries[row] = p.read<uint4>(p.q, tile, tile.kv_head * group + sample % group,
                                 tile.query_start + query, column);
  }

  const float share = 1.f / max(1, __syncthreads_count(vortex::lane_index() < __popc(found)));
  Octet mean = {}, key_peaks = {}, query_peaks = {};
#pragma unroll
  for (int i = 0; i < 8 * kRows; ++i) {
    const float query = finite_or_zero(Octet::unpack(queries[i / 8]).values[i % 8]);
    query_peaks.values[i % 8] = fmaxf(query_peaks.values[i % 8], fabsf(query));
    mean.values[i % 8] += share * finite_or_zero(Octet::unpack(keys[i / 8]).values[i % 8]);
  }
  mean = over_warps(mean, [](float a, float b) { return a + b; });
#pragma unroll
  for (int i = 0; i < 8 * kRows; ++i) {
    const float key = finite_or_zero(Octet::unpack(keys[i / 8]).values[i % 8]) - mean.values[i % 8];
    if (found >> (i / 8) & 1) key_peaks.values[i % 8] = fmaxf(key_peaks.values[i % 8], fabsf(key));
  }
  key_peaks = relative_peaks(key_peaks);
  query_peaks = relative_peaks(query_peaks);
  if (threadIdx.x >= HEAD_DIM / 8) return;
  Channels& channels = p.workspace.channels_of(tile);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    channels.mean[column + i] = mean.values[i];
    const float ratio = query_peaks.values[i] * vortex::fast_reciprocal(key_peaks.values[i]);
    const float sign = kColumnSigns >> (column + i) % 32 & 1 ? -1 : 1;
    channels.balance[column + i] = sign * vortex::fast_exp2(0.5f * vortex::fast_log2(ratio));
  }
}

constexpr int kWidest = HEAD_DIM > VALUE_DIM ? HEAD_DIM : VALUE_DIM;
constexpr int kAcross = kWidest <= 64 ? 8 : kWidest <= 128 ? 16 : 32;  // octets in a row
constexpr int kKeysAtOnce = kScaledKeys / 8;
constexpr int kQuantisingThreads = kAcross * kKeysAtOnce;

// Magnitudes order as their bits do, with NaN on top.
__device__ inline float block_amplitude(float own) {
  __shared__ unsigned parts[kQuantisingThreads / 32];
  parts[threadIdx.x / 32] = __reduce_max_sync(vortex::kWholeWarp, __float_as_uint(own));
  __syncthreads();
  const unsigned part = parts[threadIdx.x % (kQuantisingThreads / 32)];
  return __uint_as_float(__reduce_max_sync(vortex::kWholeWarp, part));
}

// A thread takes eight columns of eight keys.
__device__ inline void quantise_keys(const Prepass& p, const Tile& tile, int block) {
  const int column = threadIdx.x % kAcross * 8, first_row = threadIdx.x / kAcross;
  const Range band = p.band(tile);
  uint4 raw[8] = {};
  bool live[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int key = block * kScaledKeys + first_row + kKeysAtOnce * i;
    live[i] = column < HEAD_DIM && p.is_live(tile, band, key);
    if (live[i]) raw[i] = p.read_key(tile, key, column);
  }
  vortex::wait_for_previous_kernel();
  const Channels& channels = p.workspace.channels_of(tile);
  const Octet mean = Octet::load(channels.mean + column % HEAD_DIM);
  const Octet balance = Octet::load(channels.balance + column % HEAD_DIM);
  float amplitude = kSmallestAmplitude;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    Octet row = Octet::unpack(raw[i]);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      row.values[j] = live[i] ? (row.values[j] - mean.values[j]) * balance.values[j] : 0;
    }
    row.rotate();
    amplitude = row.amplitude(amplitude);
    raw[i] = row.to_bf16();  // Kept as floats, the rows would halve the number of resident threads.
  }
  // That rounding adds at most 2^-8, so the largest still becomes 127.
  const float scale = block_amplitude(amplitude) * (1 / kLargestInt8);
  QuantisedBlock& to = p.workspace.block(tile, block);
  if (threadIdx.x == 0) to.scales.x = scale;
  if (column >= kPaddedDim) return;
  const float factor = vortex::fast_reciprocal(scale);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int offset = Int8KeyTile::swizzled_offset(first_row + kKeysAtOnce * i, column / 2);
    *reinterpret_cast<uint2*>(to.keys + offset) =
        Octet::unpack<__nv_bfloat16>(raw[i]).to_int8(factor);
  }
}

__device__ inline uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t packed;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(packed)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return packed;
}

// A thread takes four columns of 16 neighbouring keys, and so transposes in its registers.
__device__ inline void quantise_values(const Prepass& p, const Tile& tile, int block) {
  constexpr int kSixteens = kScaledKeys / 16;
  const int first_row = threadIdx.x % kSixteens * 16, column = threadIdx.x / kSixteens * 4;
  const Range band = p.band(tile);
  uint2 raw[16] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int key = block * kScaledKeys + first_row + i;
    if (column < VALUE_DIM && p.is_live(tile, band, key)) {
      raw[i] = p.read<uint2>(p.v, tile, tile.kv_head, tile.key_start + key, column);
    }
  }
  uint32_t pair = 0;  // The largest magnitudes among even and among odd columns.
#pragma unroll
  for (const uint2& row : raw) pair = __vimax3_u16x2(pair, row.x & 0x7fff7fff, row.y & 0x7fff7fff);
  const float2 largest = vortex::unpack_pair<T>(pair);
  const float own =
      vortex::max_or_nan(vortex::max_or_nan(largest.x, largest.y), kSmallestAmplitude);
  const float amplitude = block_amplitude(own);
  QuantisedBlock& to = p.workspace.block(tile, block);
  if (threadIdx.x == 0) to.scales.y = amplitude * (1 / kLargestE4m3);
  if (column >= VALUE_DIM) return;
  // A true division: a 16-bit value over the amplitude often falls on a tie.
  const float factor = kLargestE4m3 / amplitude;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const auto scaled = [&](int i) {
      const float2 values = vortex::unpack_pair<T>(j < 2 ? raw[i].x : raw[i].y);
      return (j % 2 ? values.y : values.x) * factor;
    };
    const auto word = [&](int t) {
      return pack_e4m3(scaled(2 * t), scaled(2 * t + 1), scaled(2 * t + 8), scaled(2 * t + 9));
    };
    const int offset = E4m3ValueTile::swizzled_offset(column + j, first_row / 2);
    *reinterpret_cast<uint4*>(to.values + offset) = {word(0), word(1), word(2), word(3)};
  }
}

constexpr int kQuantisedTensors = FP8_VALUES ? 2 : 1;

// For each block of keys, one thread block takes K and another V. The last go first, so that
// those which attention needs first are still in L2.
static __global__ void __launch_bounds__(kQuantisingThreads)
    quantise_blocks(const __grid_constant__ Prepass p) {
  vortex::allow_next_kernel();
  const unsigned index = (gridDim.x - 1 - blockIdx.x) / kQuantisedTensors;
  const Workspace& workspace = p.workspace;
  Tile tile;
  int block;
  if constexpr (VARLEN) {
    const int slot = index % workspace.slots;
    p.problem.locate(owner_of_slot<kScaledKeys>(slot, p.problem.key_starts, p.problem.batch), tile);
    tile.kv_head = index / workspace.slots;
    block = slot - first_slot<kScaledKeys>(tile.sequence, tile.key_start);
  } else {
    const unsigned head = index / workspace.slots_per_sequence;
    p.problem.locate(head / workspace.kv_heads, tile);
    tile.kv_head = head % workspace.kv_heads;
    block = index % workspace.slots_per_sequence;
  }
  if (block < 0 || block * int64_t{kScaledKeys} >= tile.keys()) {
    vortex::wait_for_previous_kernel();  // Attention waits for this kernel alone.
  } else if (!FP8_VALUES || blockIdx.x % 2) {
    quantise_keys(p, tile, block);
  } else {
    quantise_values(p, tile, block);
  }
}

inline cudaError_t launch_quantisers(const Prepass& p, cudaStream_t stream) {
  const int64_t heads = int64_t{p.problem.batch} * p.workspace.kv_heads;
  const int64_t blocks = kQuantisedTensors * int64_t{p.workspace.slots} * p.workspace.kv_heads;
  if (heads > INT32_MAX || blocks > INT32_MAX) return cudaErrorInvalidValue;
  VORTEX_TRY(vortex::launch<measure_channels>({dim3(heads), 32 * kSamplingWarps}, stream, p));
  return vortex::launch<quantise_blocks>(
      {dim3(blocks), kQuantisingThreads, 0, /*overlap_previous=*/true}, stream, p);
}

// Each sequence takes a whole block of the scratch, however short it is. So packed sequences go
// through it in rounds of `round_size`. The entry point `quantise` serves the first round.
#define INT8_PARAMETERS ATTENTION_PARAMETERS, Scratch scratch, LiveKeys live_keys, int round_size
#define INT8_ROUNDS \
  Rounds { {ATTENTION_PROBLEM, {}, q, k, k_rope, v, live_keys}, scratch, round_size }

struct Rounds {
  Prepass whole;
  Scratch scratch;
  int size;

  cudaError_t quantise(cudaStream_t stream) const {
    Prepass round;
    VORTEX_TRY(describe(round, 0));
    return launch_on_source(whole.problem, stream,
                            [&] { return launch_quantisers(round, stream); });
  }

  // `launch(round)` launches the attention kernel.
  template <typename Launch>
  cudaError_t attend(cudaStream_t stream, const Launch& launch) const {
    for (int first = 0; first < whole.problem.batch; first += size) {
      Prepass round;
      VORTEX_TRY(describe(round, first));
      if (first > 0) VORTEX_TRY(launch_quantisers(round, stream));
      VORTEX_TRY(launch(round));
    }
    return cudaSuccess;
  }

  cudaError_t describe(Prepass& round, int first) const {
    round = whole;
    if (Problem& problem = round.problem; VARLEN) {
      problem.batch = min(size, problem.batch - first);
      problem.query_starts += first;
      problem.key_starts += first;
      problem.mask.data += first * problem.mask.stride[0];
      problem.mask_summary.data += first * problem.mask_summary.stride[0];
      round.live_keys.data += first * round.live_keys.stride[0];
    }
    return round.workspace.init(round.problem, scratch);
  }
};

}  // namespace attention
