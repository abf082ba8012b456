// The wgmma instruction at every width from 8 to 256. Use it through wgmma.cuh.
//
// Inline PTX must spell out each accumulator register, so VORTEX_ACCUMULATORS_N lists those that a
// width of N has beyond the first four.
#pragma once

#include <cstdint>

namespace vortex::detail {

template <int N>
struct Wgmma;

// clang-format off
#define VORTEX_ACCUMULATORS_8(X)
#define VORTEX_ACCUMULATORS_16(X) VORTEX_ACCUMULATORS_8(X) X(4) X(5) X(6) X(7)
#define VORTEX_ACCUMULATORS_24(X) VORTEX_ACCUMULATORS_16(X) X(8) X(9) X(10) X(11)
#define VORTEX_ACCUMULATORS_32(X) VORTEX_ACCUMULATORS_24(X) X(12) X(13) X(14) X(15)
#define VORTEX_ACCUMULATORS_40(X) VORTEX_ACCUMULATORS_32(X) X(16) X(17) X(18) X(19)
#define VORTEX_ACCUMULATORS_48(X) VORTEX_ACCUMULATORS_40(X) X(20) X(21) X(22) X(23)
#define VORTEX_ACCUMULATORS_56(X) VORTEX_ACCUMULATORS_48(X) X(24) X(25) X(26) X(27)
#define VORTEX_ACCUMULATORS_64(X) VORTEX_ACCUMULATORS_56(X) X(28) X(29) X(30) X(31)
#define VORTEX_ACCUMULATORS_72(X) VORTEX_ACCUMULATORS_64(X) X(32) X(33) X(34) X(35)
#define VORTEX_ACCUMULATORS_80(X) VORTEX_ACCUMULATORS_72(X) X(36) X(37) X(38) X(39)
#define VORTEX_ACCUMULATORS_88(X) VORTEX_ACCUMULATORS_80(X) X(40) X(41) X(42) X(43)
#define VORTEX_ACCUMULATORS_96(X) VORTEX_ACCUMULATORS_88(X) X(44) X(45) X(46) X(47)
#define VORTEX_ACCUMULATORS_104(X) VORTEX_ACCUMULATORS_96(X) X(48) X(49) X(50) X(51)
#define VORTEX_ACCUMULATORS_112(X) VORTEX_ACCUMULATORS_104(X) X(52) X(53) X(54) X(55)
#define VORTEX_ACCUMULATORS_120(X) VORTEX_ACCUMULATORS_112(X) X(56) X(57) X(58) X(59)
#define VORTEX_ACCUMULATORS_128(X) VORTEX_ACCUMULATORS_120(X) X(60) X(61) X(62) X(63)
#define VORTEX_ACCUMULATORS_136(X) VORTEX_ACCUMULATORS_128(X) X(64) X(65) X(66) X(67)
#define VORTEX_ACCUMULATORS_144(X) VORTEX_ACCUMULATORS_136(X) X(68) X(69) X(70) X(71)
#define VORTEX_ACCUMULATORS_152(X) VORTEX_ACCUMULATORS_144(X) X(72) X(73) X(74) X(75)
#define VORTEX_ACCUMULATORS_160(X) VORTEX_ACCUMULATORS_152(X) X(76) X(77) X(78) X(79)
#define VORTEX_ACCUMULATORS_168(X) VORTEX_ACCUMULATORS_160(X) X(80) X(81) X(82) X(83)
#define VORTEX_ACCUMULATORS_176(X) VORTEX_ACCUMULATORS_168(X) X(84) X(85) X(86) X(87)
#define VORTEX_ACCUMULATORS_184(X) VORTEX_ACCUMULATORS_176(X) X(88) X(89) X(90) X(91)
#define VORTEX_ACCUMULATORS_192(X) VORTEX_ACCUMULATORS_184(X) X(92) X(93) X(94) X(95)
#define VORTEX_ACCUMULATORS_200(X) VORTEX_ACCUMULATORS_192(X) X(96) X(97) X(98) X(99)
#define VORTEX_ACCUMULATORS_208(X) VORTEX_ACCUMULATORS_200(X) X(100) X(101) X(102) X(103)
#define VORTEX_ACCUMULATORS_216(X) VORTEX_ACCUMULATORS_208(X) X(104) X(105) X(106) X(107)
#define VORTEX_ACCUMULATORS_224(X) VORTEX_ACCUMULATORS_216(X) X(108) X(109) X(110) X(111)
#define VORTEX_ACCUMULATORS_232(X) VORTEX_ACCUMULATORS_224(X) X(112) X(113) X(114) X(115)
#define VORTEX_ACCUMULATORS_240(X) VORTEX_ACCUMULATORS_232(X) X(116) X(117) X(118) X(119)
#define VORTEX_ACCUMULATORS_248(X) VORTEX_ACCUMULATORS_240(X) X(120) X(121) X(122) X(123)
#define VORTEX_ACCUMULATORS_256(X) VORTEX_ACCUMULATORS_248(X) X(124) X(125) X(126) X(127)

#define VORTEX_REGISTER_NAME(i) ", %" #i
#define VORTEX_REGISTER_OPERAND(i) , "+f"(d[i])
#define VORTEX_WGMMA_ASM(N, depth_and_types, rest, ...)                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N depth_and_types                           \
               " {%0, %1, %2, %3" VORTEX_ACCUMULATORS_##N(VORTEX_REGISTER_NAME) "}, " rest ";"  \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                 \
                 VORTEX_ACCUMULATORS_##N(VORTEX_REGISTER_OPERAND)                               \
               : __VA_ARGS__)
#define VORTEX_WGMMA_EITHER_TYPE(N, ...)                    \
  if constexpr (Bf16) {                                     \
    VORTEX_WGMMA_ASM(N, "k16.f32.bf16.bf16", __VA_ARGS__);  \
  } else {                                                  \
    VORTEX_WGMMA_ASM(N, "k16.f32.f16.f16", __VA_ARGS__);    \
  }

// i0 to i6 are the operand numbers that follow the accumulators.
#define VORTEX_WGMMA(N, i0, i1, i2, i3, i4, i5, i6)                                             \
  template <>                                                                                   \
  struct Wgmma<N> {                                                                             \
    template <bool Bf16, int Add, int TransposeB, int TransposeA = 0>                           \
    __device__ static void run(float (&d)[N / 2], uint64_t a, uint64_t b) {                     \
      VORTEX_WGMMA_EITHER_TYPE(N, "%" #i0 ", %" #i1 ", %" #i2 ", 1, 1, %" #i3 ", %" #i4,        \
                               "l"(a), "l"(b), "n"(Add), "n"(TransposeA), "n"(TransposeB))      \
    }                                                                                           \
    template <bool Bf16, int Add, int TransposeB>                                               \
    __device__ static void run(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b) {         \
      VORTEX_WGMMA_EITHER_TYPE(N, "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", %" #i5   \
                               ", 1, 1, %" #i6, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),     \
                               "l"(b), "n"(Add), "n"(TransposeB))                               \
    }                                                                                           \
    template <int Add>                                                                          \
    __device__ static void run_e4m3(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b) {    \
      VORTEX_WGMMA_ASM(N, "k32.f32.e4m3.e4m3", "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %"    \
                       #i4 ", %" #i5 ", 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),      \
                       "l"(b), "n"(Add));                                                       \
    }                                                                                           \
  };

VORTEX_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
VORTEX_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
VORTEX_WGMMA(24, 12, 13, 14, 15, 16, 17, 18)
VORTEX_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
VORTEX_WGMMA(40, 20, 21, 22, 23, 24, 25, 26)
VORTEX_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
VORTEX_WGMMA(56, 28, 29, 30, 31, 32, 33, 34)
VORTEX_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
VORTEX_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
VORTEX_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
VORTEX_WGMMA(88, 44, 45, 46, 47, 48, 49, 50)
VORTEX_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
VORTEX_WGMMA(104, 52, 53, 54, 55, 56, 57, 58)
VORTEX_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
VORTEX_WGMMA(120, 60, 61, 62, 63, 64, 65, 66)
VORTEX_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
VORTEX_WGMMA(136, 68, 69, 70, 71, 72, 73, 74)
VORTEX_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
VORTEX_WGMMA(152, 76, 77, 78, 79, 80, 81, 82)
VORTEX_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
VORTEX_WGMMA(168, 84, 85, 86, 87, 88, 89, 90)
VORTEX_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
VORTEX_WGMMA(184, 92, 93, 94, 95, 96, 97, 98)
VORTEX_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
VORTEX_WGMMA(200, 100, 101, 102, 103, 104, 105, 106)
VORTEX_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
VORTEX_WGMMA(216, 108, 109, 110, 111, 112, 113, 114)
VORTEX_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
VORTEX_WGMMA(232, 116, 117, 118, 119, 120, 121, 122)
VORTEX_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
VORTEX_WGMMA(248, 124, 125, 126, 127, 128, 129, 130)
VORTEX_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

#define VORTEX_INTEGER_OPERAND(i) , "+r"(d[i])
template <int Add>
__device__ void wgmma_int8(int (&d)[64], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8"
               " {%0, %1, %2, %3" VORTEX_ACCUMULATORS_128(VORTEX_REGISTER_NAME) "}, %64, %65, %66;"
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
                 VORTEX_ACCUMULATORS_128(VORTEX_INTEGER_OPERAND)
               : "l"(a), "l"(b), "n"(Add));
}
// clang-format on

}  // namespace vortex::detail
