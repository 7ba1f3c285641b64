// Instructions between the thread blocks of a cluster. Addresses are in shared memory.
#pragma once

#include <cstdint>

namespace narrowbit::cuda::ptx {

/// Waits for every thread of the cluster that has not exited.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// The same place as `address`, in the thread block `rank`.
__device__ __forceinline__ uint32_t in_block(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// Unlike the toolkit's, this arrival orders no stores across the cluster, and so needs no fence.
__device__ __forceinline__ void arrive_remotely_if(bool wanted, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%1]; }" ::
          "r"(static_cast<int>(wanted)),
      "r"(barrier)
      : "memory");
}

/// Stores a word, and counts its bytes at a barrier of the same thread block.
__device__ __forceinline__ void send(uint32_t address, uint32_t word, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
          address),
      "r"(word), "r"(barrier)
      : "memory");
}

/// True in one lane of a converged warp. Unlike `lane() == 0`, it takes no register or slow read,
/// and spares each TMA instruction under it a loop over the lanes.
__device__ __forceinline__ bool elect() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

}  // namespace narrowbit::cuda::ptx
