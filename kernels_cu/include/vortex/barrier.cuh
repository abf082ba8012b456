// Shared-memory barriers, rings of them, and the other ways in which Hopper's warps wait.
#pragma once

#include <cstdint>

namespace vortex {

constexpr unsigned kWholeWarp = 0xffffffffu;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that all lanes hold one value, so that it can use the uniform registers from
// which wgmma and TMA take their operands.
__device__ inline int warp_uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// Every lane gets the result.
template <typename Combine>
__device__ float over_warp(float value, const Combine& combine) {
  for (int distance = 1; distance < 32; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

__device__ inline float sum_over_warp(float value) {
  return over_warp(value, [](float a, float b) { return a + b; });
}

// True in one lane of a converged warp.
__device__ inline bool elect_one() {
#if __CUDA_ARCH__ < 900
  return lane_index() == 0;
#else
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
#endif
}

class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives, and holds the phase open until copies have delivered `bytes`.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // The same for further bytes, before the arrival.
  __device__ void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Holds the phase open until this thread's earlier cp.async copies are done. It is no arrival.
  __device__ void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Returns when the phase of this parity has ended. A new barrier counts phase 1 as ended.
  __device__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
#if __CUDA_ARCH__ >= 900
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#else
        "retry: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#endif
        "@!done bra.uni retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// One warp's place in a Ring.
template <int Stages>
struct RingPosition {
  int stage = 0;
  int parity = 0;

  __device__ void advance() {
    if (++stage == Stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// The barriers of a ring of buffers that writers fill and readers drain in order.
template <int Stages>
struct Ring {
  Barrier full[Stages];
  Barrier empty[Stages];

  __device__ void init(int readers, int writers = 1) {
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(readers);
    }
  }

  __device__ void wait_full(RingPosition<Stages> at) { full[at.stage].wait(at.parity); }
  __device__ void wait_empty(RingPosition<Stages> at) { empty[at.stage].wait(at.parity ^ 1); }

  // A whole warp calls this, as one reader, and moves on.
  __device__ void release(RingPosition<Stages>& at) {
    if (elect_one()) empty[at.stage].arrive();
    at.advance();
  }
};

// Makes newly initialised barriers visible to the copy engine.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int Registers>
__device__ void shrink_warpgroup_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ void grow_warpgroup_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace vortex
