// Conversions of two values at once. The first value lies in the low bits.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "core/codes.h"

namespace narrowbit::cuda::ptx {

__device__ __forceinline__ uint32_t to_bfloat16x2(float first, float second) {
  uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ __forceinline__ float round_to_bfloat16(float value) {
  return float_of(to_bfloat16x2(0.0F, value));
}

__device__ __forceinline__ float2 from_float16x2(uint32_t pair) {
  return __half22float2(
      __half2_raw{static_cast<uint16_t>(pair), static_cast<uint16_t>(pair >> 16)});
}

/// `encode` of two values, by the hardware where it can.
template <Element kElement>
__device__ __forceinline__ uint32_t to_fp8x2(float first, float second) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair = 0;
  if constexpr (kElement == Element::kE4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  }
  return pair;
#else
  return encode<kElement>(first) | encode<kElement>(second) << 8;
#endif
}

/// `decode` of two codes, by the hardware where it can.
template <Element kElement>
__device__ __forceinline__ float2 from_fp8x2(uint16_t pair) {
  uint32_t halves = 0;
  if constexpr (kElement == Element::kE5M2) {
    halves = __byte_perm(pair, 0, 0x1404);  // E5M2 is the high byte of a float16.
  } else {
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
#else
    return {decode<kElement>(pair & 0xFF), decode<kElement>(pair >> 8)};
#endif
  }
  return from_float16x2(halves);
}

}  // namespace narrowbit::cuda::ptx
