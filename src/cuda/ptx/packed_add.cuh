// Sums of values that stay packed in their words.
#pragma once

#include <cstdint>

#include "narrowbit/format.h"

namespace narrowbit::cuda::ptx {

template <DType kDType>
__device__ __forceinline__ uint32_t add_packed(uint32_t a, uint32_t b) {
  uint32_t sum = 0;
  if constexpr (kDType == DType::kFloat32) {
    sum = __float_as_uint(__uint_as_float(a) + __uint_as_float(b));
  } else if constexpr (kDType == DType::kFloat16) {
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  } else {
    constexpr uint32_t kOnes = 0x3F803F80;  // Before sm_90, bfloat16 has no plain addition.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(kOnes), "r"(b));
  }
  return sum;
}

template <DType kDType>
__device__ __forceinline__ uint4 add_packed(uint4 a, uint4 b) {
  return {add_packed<kDType>(a.x, b.x), add_packed<kDType>(a.y, b.y), add_packed<kDType>(a.z, b.z),
          add_packed<kDType>(a.w, b.w)};
}

}  // namespace narrowbit::cuda::ptx
