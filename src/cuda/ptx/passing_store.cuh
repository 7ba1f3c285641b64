// A store whose lines the L2 cache drops first, which leaves it to data that is read again.
#pragma once

#include <cstdint>

namespace narrowbit::cuda::ptx {

/// Otherwise like `store_if`.
__device__ __forceinline__ void store_in_passing_if(bool wanted, void* global, uint2 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.cs.v2.u32 [%1], {%2, %3}; }"
               :
               : "r"(static_cast<int>(wanted)), "l"(global), "r"(value.x), "r"(value.y));
}

}  // namespace narrowbit::cuda::ptx
