// Where the parts of a row lie in a page of DeepSeek's FP8 rows. docs/mla.md has the formats.
#pragma once

#include <cstdint>

namespace attention {

template <typename Byte>
struct RowParts {
  Byte *columns, *scales;
};

// A row of 656 or 584 Bytes has kNarrow columns in e4m3, in scaled groups, and then 64 in bf16.
template <int Bytes>
struct RowFormat {
  static constexpr bool kScalesApart = Bytes == 584;  // They are e8m0, and end the page.
  static constexpr int kNarrow = kScalesApart ? 448 : 512;
  static constexpr int kGroup = kScalesApart ? 64 : 128;

  template <typename Byte>
  __device__ static RowParts<Byte> parts(Byte* page, int64_t slot, int64_t slots) {
    if (kScalesApart) return {page + 576 * slot, page + 576 * slots + 8 * slot};
    return {page + Bytes * slot, page + Bytes * slot + kNarrow};
  }

  // Returns how many bytes into its row's `columns` one of the last 64 lies.
  __device__ static int wide_offset(int column) {
    return (kScalesApart ? 448 : 528) + 2 * (column - kNarrow);
  }

  __device__ static float scale(const unsigned char* scales, int column) {
    if (!kScalesApart) return reinterpret_cast<const float*>(scales)[column / kGroup];
    return __int_as_float(max(scales[column / kGroup] << 23, 1 << 22));
  }

  // `scale` is a power of two.
  __device__ static void set_scale(unsigned char* scales, int column, float scale) {
    if (kScalesApart) scales[column / kGroup] = __float_as_int(scale) >> 23;
    if (!kScalesApart) reinterpret_cast<float*>(scales)[column / kGroup] = scale;
  }
};

}  // namespace attention
