// What it costs to pass a slot of shared memory from producers to consumers.
//
// Roles. Loaders fill K and V, score threads fill a row each, and consumers check them.
//
// Layout. The slots are used in turn. In epoch e, byte i of K is e + 3i, of V e + 5i, and of score
// row r e + 17r + i, all modulo 256.
//
// Barriers. Each slot has a "ready" and a "free" signal. The three kernels differ only in those.

#include <vortex/barrier.cuh>

#include "pipeline.cuh"

#ifndef VORTEX_JIT
constexpr int SLOTS = 2;
constexpr int KEY_BYTES = 8192;
constexpr int VALUE_BYTES = 8192;
constexpr int SCORE_BYTES = 64;  // in each row
#endif

struct Slot {
  uint4 keys[KEY_BYTES / 16];
  uint4 values[VALUE_BYTES / 16];
  uint4 scores[SCORE_BYTES / 16][kScorers];  // This order has no bank conflicts.
};

struct Shared {
  Slot slots[SLOTS];
  vortex::Barrier signals[2 * SLOTS];
  unsigned long long mismatches, finished;
};

// Signal i is slot i's "ready", and signal SLOTS + i its "free".
struct NamedBarriers {
  __device__ static void init(Shared&) {}
  __device__ static void send(Shared&, int signal) {
    vortex::named_barrier_arrive(1 + signal, kThreads);
  }
  __device__ static void wait(Shared&, int signal, int) {
    vortex::named_barrier_sync(1 + signal, kThreads);
  }
};

// An arrival releases the thread's earlier accesses, and those of a warp that it has just synced.
template <int ThreadsPerArrival>
struct Mbarriers {
  __device__ static void init(Shared& shared) {
    for (int signal = 0; signal < 2 * SLOTS; ++signal) {
      shared.signals[signal].init((signal < SLOTS ? kProducers : kConsumers) / ThreadsPerArrival);
    }
  }
  __device__ static void send(Shared& shared, int signal) {
    if (ThreadsPerArrival > 1) __syncwarp();
    if (ThreadsPerArrival == 1 || vortex::elect_one()) shared.signals[signal].arrive();
  }
  __device__ static void wait(Shared& shared, int signal, int round) {
    shared.signals[signal].wait(round & 1);
  }
};

// Bytes first, first + Step, and so on.
template <unsigned Step>
__device__ uint4 ramp(unsigned first) {
  const unsigned word = __vadd4(__byte_perm(first, 0, 0), Step * 0x03020100);
  constexpr unsigned kNextWord = Step * 0x04040404;
  return {word, __vadd4(word, kNextWord), __vadd4(word, 2 * kNextWord),
          __vadd4(word, 3 * kNextWord)};
}

template <unsigned Step, int Count>
__device__ void load(uint4 (&chunks)[Count], int epoch) {
  for (int i = threadIdx.x; i < Count; i += kLoaders) chunks[i] = ramp<Step>(epoch + 16 * Step * i);
}

__device__ inline void fill(Slot& slot, int epoch) {
  if (is_scorer()) {
    const int row = threadIdx.x - kLoaders;
    for (int i = 0; i < SCORE_BYTES / 16; ++i) {
      slot.scores[i][row] = ramp<1>(epoch + 17 * row + 16 * i);
    }
  } else {
    load<3>(slot.keys, epoch);
    load<5>(slot.values, epoch);
  }
}

struct Tally {
  int64_t sum = 0, mismatches = 0;

  __device__ void check(const Slot& slot, int epoch) {
    const int consumer = threadIdx.x - kProducers, row = consumer % kScorers;
    unsigned total = 0, wrong = 0;
    const auto add = [&](unsigned found, unsigned expected) {
      total = __dp4a(found, 0x01010101u, total);
      wrong = __dp4a(__vsetne4(found, expected), 0x01010101u, wrong);
    };
    for (int i = 0; i < SCORE_BYTES / 16; ++i) {
      const uint4 found = slot.scores[i][row], expected = ramp<1>(epoch + 17 * row + 16 * i);
      add(found.x, expected.x);
      add(found.y, expected.y);
      add(found.z, expected.z);
      add(found.w, expected.w);
    }
    const int key = consumer % KEY_BYTES, value = consumer % VALUE_BYTES;
    add(reinterpret_cast<const uint8_t*>(slot.keys)[key], uint8_t(epoch + 3 * key));
    add(reinterpret_cast<const uint8_t*>(slot.values)[value], uint8_t(epoch + 5 * value));
    sum += total;
    mismatches += wrong;
  }
};

// Unrolled over the slots, so that each barrier's name is a constant.
template <typename Step>
__device__ void for_each_epoch(int epochs, const Step& step) {
  for (int round = 0; round * SLOTS < epochs; ++round) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      if (round * SLOTS + slot < epochs) step(round * SLOTS + slot, round, slot);
    }
  }
}

template <typename Signals>
__device__ void hand_off(int64_t* result, int epochs, bool payload) {
  extern __shared__ uint4 shared_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  if (threadIdx.x == 0) {
    Signals::init(shared);
    shared.mismatches = shared.finished = 0;
  }
  __syncthreads();

  Tally tally;
  int completed = 0;
  if (is_consumer()) {
    for_each_epoch(epochs, [&](int epoch, int round, int slot) {
      Signals::wait(shared, slot, round);
      if (payload) tally.check(shared.slots[slot], epoch);
      Signals::send(shared, SLOTS + slot);
      ++completed;
    });
    atomicAdd(&shared.mismatches, tally.mismatches);
    atomicAdd(&shared.finished, 1);
  } else {
    // One more round drains the slots.
    for_each_epoch(epochs + SLOTS, [&](int epoch, int round, int slot) {
      if (round > 0) Signals::wait(shared, SLOTS + slot, round - 1);
      if (epoch >= epochs) return;
      if (payload) fill(shared.slots[slot], epoch);
      Signals::send(shared, slot);
    });
  }
  __syncthreads();
  if (threadIdx.x != kProducers) return;
  int64_t* row = result + 4 * int64_t{blockIdx.x};
  row[0] = completed;
  row[1] = tally.sum;
  row[2] = shared.mismatches;
  row[3] = shared.finished;
}

__global__ void __launch_bounds__(kThreads)
    named_handoff(int64_t* result, int epochs, bool payload) {
  hand_off<NamedBarriers>(result, epochs, payload);
}

__global__ void __launch_bounds__(kThreads)
    mbarrier_handoff(int64_t* result, int epochs, bool payload) {
#if __CUDA_ARCH__ >= 800
  hand_off<Mbarriers<1>>(result, epochs, payload);
#endif
}

__global__ void __launch_bounds__(kThreads)
    per_warp_handoff(int64_t* result, int epochs, bool payload) {
#if __CUDA_ARCH__ >= 800
  hand_off<Mbarriers<32>>(result, epochs, payload);
#endif
}

// Occupancy is only reported within the opt-in. Raising that to the device's limit can fail no
// later launch, and makes the answer the same whatever ran before.
VORTEX_ENTRY cudaError_t describe(int64_t* rows, int shared_bytes, int limit, cudaStream_t stream) {
  VORTEX_TRY(vortex::allow_shared_memory<named_handoff>(limit));
  VORTEX_TRY(vortex::allow_shared_memory<mbarrier_handoff>(limit));
  VORTEX_TRY(describe_kernel<named_handoff>(rows, shared_bytes, stream));
  return describe_kernel<mbarrier_handoff>(rows + 8, shared_bytes, stream);
}
