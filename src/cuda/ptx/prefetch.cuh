// Loads that need no register.
#pragma once

namespace narrowbit::cuda::ptx {

/// Starts to bring an address of global memory into the L2 cache.
__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

/// Likewise the box of a four-dimensional tensor map, from sm_90.
__device__ __forceinline__ void prefetch_box(const void* map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
               "r"(x), "r"(y), "r"(z), "r"(w));
}

}  // namespace narrowbit::cuda::ptx
