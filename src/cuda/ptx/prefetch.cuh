// Loads that need no register.
#pragma once

namespace narrowbit::cuda::ptx {

/// Starts to bring an address of global memory into the L2 cache.
__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

}  // namespace narrowbit::cuda::ptx
