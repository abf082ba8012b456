// Quantises the rows of Q in shared memory, in place, to match the K of int8/format.cuh.
#pragma once

#include "format.cuh"

namespace attention {

// For a thread's two rows: q . k = sign * integer score * step * key scale / kRotatedColumns
// + with_mean.
struct QueryScales {
  float step[2];
  float with_mean[2];
};

// A warp takes 16 rows. Each gets its own scale. Four lanes share it, as they will share its
// scores.
template <typename QueryTile>
__device__ QueryScales quantise_queries(QueryTile& queries, int first_row, const Channels& channels,
                                        float sign) {
  constexpr int kOctets = kPaddedDim / 32;
  const int first = 4 * first_column();
  Octet rows[2][kOctets] = {};
  float amplitude[2] = {kSmallestAmplitude, kSmallestAmplitude};
  QueryScales scales = {};
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    const int column = first + 32 * i;
    if (column >= HEAD_DIM) continue;
    const Octet mean = Octet::load(channels.mean + column);
    const Octet balance = Octet::load(channels.balance + column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Octet& row = rows[half][i];
      row = Octet::unpack(queries.template at<uint4>(first_row + 8 * half, column));
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        scales.with_mean[half] = fmaf(row.values[j], mean.values[j], scales.with_mean[half]);
        row.values[j] *= vortex::fast_reciprocal(balance.values[j]);
      }
    }
  }
  __syncwarp();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (Octet& octet : rows[half]) {
      octet.rotate();
      amplitude[half] = octet.amplitude(amplitude[half]);
    }
    float& with_mean = scales.with_mean[half];
#pragma unroll
    for (int distance = 1; distance <= 2; distance *= 2) {
      const float other = __shfl_xor_sync(vortex::kWholeWarp, amplitude[half], distance);
      amplitude[half] = vortex::max_or_nan(amplitude[half], other);
      with_mean += __shfl_xor_sync(vortex::kWholeWarp, with_mean, distance);
    }
    scales.step[half] = amplitude[half] * (1 / kLargestInt8);
    const float factor = copysignf(vortex::fast_reciprocal(scales.step[half]), sign);
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      queries.template at<uint2>(first_row + 8 * half, (first + 32 * i) / 2) =
          rows[half][i].to_int8(factor);
    }
  }
  return scales;
}

}  // namespace attention
