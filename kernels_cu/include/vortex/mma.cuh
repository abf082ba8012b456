// Warp matrix products: d[16 x 8] += a * b, over 32 bytes of the inner axis. A thread holds the
// result as it does wgmma's.
#pragma once

#include <cstdint>
#include <type_traits>

struct __nv_bfloat16;

namespace vortex {

// Needs sm_80.
__device__ inline void mma_int8(uint32_t (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Accumulates in pairs of fp16. Needs sm_89. On sm_90 it becomes conversions and fp16 products.
__device__ inline void mma_e4m3(uint32_t (&d)[2], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.f16.e4m3.e4m3.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7},"
      " {%0, %1};"
      : "+r"(d[0]), "+r"(d[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Names e4m3 operands, accumulated in fp32. The same limits apply.
struct E4m3;

#define VORTEX_MMA(shape_and_types, constraint)                                         \
  asm volatile("mma.sync.aligned." shape_and_types                                      \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
               : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Element is bf16, fp16 or E4m3 with float sums, or int8_t with int sums.
template <typename Element, typename Sum>
__device__ void mma(Sum* d, const uint32_t (&a)[4], const uint32_t* b) {
  if constexpr (std::is_same_v<Element, int8_t>) {
    VORTEX_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else if constexpr (std::is_same_v<Element, E4m3>) {
    VORTEX_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  } else if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
    VORTEX_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else {
    VORTEX_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  }
}

#undef VORTEX_MMA

// Adds to the 16 columns of d from `column`, or to the 8 that it has there. `b` holds both
// fragments.
template <typename Element, typename Sum, int Count>
__device__ void mma_pair(Sum (&d)[Count], int column, const uint32_t (&a)[4],
                         const uint32_t (&b)[4]) {
  mma<Element>(d + column / 2, a, b);
  if (column / 2 + 4 < Count) mma<Element>(d + column / 2 + 4, a, b + 2);
}

}  // namespace vortex
