// Counters in global memory, by which thread blocks hand each other data.
#pragma once

#include <cstdint>

namespace narrowbit::cuda::ptx {

/// This thread then sees what those that counted had written.
__device__ __forceinline__ uint32_t read_count(const uint32_t* counter) {
  uint32_t count = 0;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

/// Likewise, but also adds one, and so publishes this thread's writes. Returns the earlier count.
// NOLINTNEXTLINE(readability-non-const-parameter): the assembly writes to it.
__device__ __forceinline__ uint32_t count_up(uint32_t* counter) {
  uint32_t count = 0;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(count)
               : "l"(counter)
               : "memory");
  return count;
}

}  // namespace narrowbit::cuda::ptx
