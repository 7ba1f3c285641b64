// The roles of a thread block's warps, and the rings of shared memory between them.
//
// A producer warp loads tiles with the TMA. Two or three consumer warpgroups each keep 64 rows of
// the block's results in registers.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "cuda/ptx/warpgroup.cuh"
#include "cuda/values.cuh"

namespace narrowbit::hopper {

namespace ptx = cuda::ptx;
using cuda::kAllLanes;
using cuda::kWarpSize;

inline constexpr int kConsumerThreads = 2 * ptx::kWarpgroupThreads;
inline constexpr int kConsumerWarps = kConsumerThreads / kWarpSize;
/// Of a thread block with `kWarpgroups` of consumers, and one of producers.
template <int kWarpgroups>
inline constexpr int kThreadsWith = (kWarpgroups + 1) * ptx::kWarpgroupThreads;
inline constexpr int kBlockThreads = kThreadsWith<2>;

/// The rows that a warpgroup, and a thread block, keeps.
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kKeptRows = 2 * kWarpgroupRows;

inline constexpr int kMaxSharedBytes = 227 * 1024;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

/// Tells the compiler that a value is the same across the warp, so that it uses uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename Shared>
__device__ __forceinline__ Shared& shared_memory() {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  extern __shared__ __align__(1024) char swizzle_aligned_bytes[];
  return *reinterpret_cast<Shared*>(swizzle_aligned_bytes);
}

/// Makes ordinary stores to shared memory visible to the tensor cores and the TMA.
__device__ __forceinline__ void publish_to_async() {
  ::cuda::ptx::fence_proxy_async(::cuda::ptx::space_shared);
}

/// Runs `produce(warp)` in the four warps of one warpgroup, and `consume(warpgroup)` in the
/// others, which get its registers.
template <int kProducerRegisters, int kWarpgroups = 2, typename Produce, typename Consume>
__device__ __forceinline__ void take_roles(const Produce& produce, const Consume& consume) {
  constexpr int kRegisters = 65536 / kThreadsWith<kWarpgroups> / 8 * 8 * (kWarpgroups + 1);
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp >= 4 * kWarpgroups) {
    ptx::lower_registers<kProducerRegisters>();
    produce(warp - 4 * kWarpgroups);
  } else {
    ptx::raise_registers<(kRegisters - kProducerRegisters) / kWarpgroups>();
    consume(warp / 4);
  }
}

/// Initialises `shared`, then takes the roles, with a single producer warp.
template <int kProducerRegisters = 40, int kWarpgroups = 2, typename Shared, typename Produce,
          typename Consume>
__device__ __forceinline__ void specialize(Shared& shared, const Produce& produce,
                                           const Consume& consume) {
  if (threadIdx.x == 0) {
    shared.initialize();
    publish_to_async();
  }
  __syncthreads();
  take_roles<kProducerRegisters, kWarpgroups>(
      [&](int warp) {
        if (warp == 0) produce();
      },
      consume);
}

/// Every thread arrives for itself. One lane could speak for its warp, but that is no faster, and
/// compute-sanitizer cannot follow it.
struct Barrier {
  uint64_t state;

  __device__ __forceinline__ void initialize(int arrivals) {
    ::cuda::ptx::mbarrier_init(&state, arrivals);
  }

  __device__ __forceinline__ void wait(uint32_t parity) {
    while (!::cuda::ptx::mbarrier_try_wait_parity(&state, parity)) {
    }
  }

  __device__ __forceinline__ void arrive() {
    static_cast<void>(::cuda::ptx::mbarrier_arrive(&state));
  }

  /// An arrival that completes when `bytes` have been copied.
  __device__ __forceinline__ void expect(uint32_t bytes) {
    namespace toolkit = ::cuda::ptx;
    static_cast<void>(toolkit::mbarrier_arrive_expect_tx(toolkit::sem_release, toolkit::scope_cta,
                                                         toolkit::space_shared, &state, bytes));
  }
};

/// A place in a ring.
template <int kStages>
struct Cursor {
  uint32_t stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

/// The barriers of `kStages` buffers, which writers fill and the consumers then drain.
template <int kStages>
struct Ring {
  Barrier full[kStages];
  Barrier empty[kStages];

  __device__ __forceinline__ void initialize(int writers = kWarpSize,
                                             int readers = kConsumerThreads) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].initialize(writers);
      empty[stage].initialize(readers);
    }
  }

  __device__ __forceinline__ void wait_empty(Cursor<kStages> at) {
    empty[at.stage].wait(at.parity ^ 1);
  }
  __device__ __forceinline__ void wait_full(Cursor<kStages> at) { full[at.stage].wait(at.parity); }
  __device__ __forceinline__ void release(Cursor<kStages> at) { empty[at.stage].arrive(); }
};

/// Makes the consumer warpgroups pass a stretch of code in turn, so that one's softmax runs
/// while the tensor cores work for another. All must take the same number of turns.
template <bool kEnabled = true, int kWarpgroups = 2>
class Turns {
 public:
  __device__ __forceinline__ explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass();
  }

  __device__ __forceinline__ void take() const {
    if (kEnabled) ptx::barrier_sync<kPair>(barrier(warpgroup_));
  }
  __device__ __forceinline__ void pass() const {
    if (kEnabled) ptx::barrier_arrive<kPair>(barrier(next()));
  }

 private:
  /// The threads of a warpgroup and of the one before it.
  static constexpr int kPair = 2 * ptx::kWarpgroupThreads;

  static __device__ __forceinline__ int barrier(int warpgroup) { return 1 + warpgroup; }
  [[nodiscard]] __device__ __forceinline__ int next() const {
    if (kWarpgroups == 2) return 1 - warpgroup_;
    return warpgroup_ == kWarpgroups - 1 ? 0 : warpgroup_ + 1;
  }

  int warpgroup_;
};

}  // namespace narrowbit::hopper
