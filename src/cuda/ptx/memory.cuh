// Accesses to global memory.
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

// Stores under a predicate. For `if (wanted) *global = value` the compiler emits a branch, and a
// generic store where it cannot see that the pointer is global.

#define NARROWBIT_STORE_IF(instruction, ...)                           \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p " instruction \
               "; }" ::"r"(static_cast<int>(wanted)),                  \
               "l"(global), __VA_ARGS__)

__device__ __forceinline__ void store_if(bool wanted, void* global, uint8_t value) {
  NARROWBIT_STORE_IF("st.global.u8 [%1], %2", "r"(uint32_t{value}));
}

__device__ __forceinline__ void store_if(bool wanted, void* global, uint16_t value) {
  NARROWBIT_STORE_IF("st.global.u16 [%1], %2", "h"(value));
}

__device__ __forceinline__ void store_if(bool wanted, void* global, float value) {
  NARROWBIT_STORE_IF("st.global.f32 [%1], %2", "f"(value));
}

__device__ __forceinline__ void store_if(bool wanted, void* global, uint2 value) {
  NARROWBIT_STORE_IF("st.global.v2.u32 [%1], {%2, %3}", "r"(value.x), "r"(value.y));
}

__device__ __forceinline__ void store_if(bool wanted, void* global, uint4 value) {
  NARROWBIT_STORE_IF("st.global.v4.u32 [%1], {%2, %3, %4, %5}", "r"(value.x), "r"(value.y),
                     "r"(value.z), "r"(value.w));
}

#undef NARROWBIT_STORE_IF

}  // namespace narrowbit::cuda::ptx
