// Copies from global to shared memory that bypass the registers.
#pragma once

#include <cstdint>

namespace narrowbit::cuda::ptx {

/// Starts to copy 16 bytes; or, unless `valid`, reads nothing and writes zeros.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool valid) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
}

/// Waits for this thread's copies.
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace narrowbit::cuda::ptx
