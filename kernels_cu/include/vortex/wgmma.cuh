// Warpgroup matrix products: 64 x N results, from 16-bit or 8-bit operands.
//
// A thread holds two rows of the result, lane / 4 and 8 more, of its warp's 16. Its register i is
// row (i / 2) % 2 and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include <type_traits>

#include <vortex/tile.cuh>
#include <vortex/wgmma_shapes.cuh>

struct __nv_bfloat16;

namespace vortex {

// A tile in shared memory, from `row` and from a panel's first `column`, as an operand. Not for
// kernels with clusters, whose addresses have further bits set.
template <typename Tile>
class SharedOperand {
 public:
  __device__ explicit SharedOperand(const Tile& tile, int row = 0, unsigned column = 0)
      : low_((tile.address() >> 4) + row * (Tile::kRowBytes >> 4) +
             column / Tile::kPanelColumns * (Tile::kPanelBytes >> 4) +
             (Tile::kPanelBytes >> 4 << 16)) {}

  __device__ uint64_t descriptor(int row, int column) const {
    constexpr uint64_t kSwizzle = Tile::kRowBytes == 128 ? 1 : 2;
    constexpr uint64_t kEightRows = 8 * Tile::kRowBytes >> 4;
    return kSwizzle << 62 | kEightRows << 32 | (low_ + (Tile::offset(row, column) >> 4));
  }

 private:
  uint32_t low_;
};

// Starts d = a * b^T, or a * b with TransposeB, over 16 of the inner axis; `add` keeps what d held.
// `a` is a descriptor or a register fragment.
template <typename Element, bool TransposeB, int Registers, typename A>
__device__ void wgmma(float (&d)[Registers], const A& a, uint64_t b, bool add) {
  constexpr bool kBf16 = std::is_same_v<Element, __nv_bfloat16>;
  if (add) {
    detail::Wgmma<2 * Registers>::template run<kBf16, 1, TransposeB>(d, a, b);
  } else {
    detail::Wgmma<2 * Registers>::template run<kBf16, 0, TransposeB>(d, a, b);
  }
}

// The same for d = a^T * b, where the rows of both tiles are the inner axis.
template <typename Element, int Registers>
__device__ void wgmma_over_rows(float (&d)[Registers], uint64_t a, uint64_t b, bool add) {
  constexpr bool kBf16 = std::is_same_v<Element, __nv_bfloat16>;
  using Shape = detail::Wgmma<2 * Registers>;
  add ? Shape::template run<kBf16, 1, 1, 1>(d, a, b) : Shape::template run<kBf16, 0, 1, 1>(d, a, b);
}

// The 8-bit forms of d = a * b^T take 32 of the inner axis.
__device__ inline void wgmma_int8(int (&d)[64], uint64_t a, uint64_t b, bool add) {
  add ? detail::wgmma_int8<1>(d, a, b) : detail::wgmma_int8<0>(d, a, b);
}

// This one accumulates with fewer bits than fp32 has, so keep its sums short.
template <int Registers>
__device__ void wgmma_e4m3(float (&d)[Registers], const uint32_t (&a)[4], uint64_t b, bool add) {
  using Shape = detail::Wgmma<2 * Registers>;
  add ? Shape::template run_e4m3<1>(d, a, b) : Shape::template run_e4m3<0>(d, a, b);
}

// Orders earlier register accesses before the products that follow.
__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns when at most Pending committed groups are unfinished.
template <int Pending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Stops the compiler from moving a use of these registers across this point. It cannot see that a
// product is still writing them. With a range-based loop, nvcc can leave the array in memory.
template <int Count>
__device__ void pin(float (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int Count>
__device__ void pin(int (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

template <int Count>
__device__ void pin(uint32_t (&fragments)[Count][4]) {
#pragma unroll
  for (int i = 0; i < 4 * Count; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4])::"memory");
}

}  // namespace vortex
