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

/// Rounds to two bfloat16 or two float16 values.
template <DType kDType>
__device__ __forceinline__ uint32_t to_pair(float first, float second) {
  if constexpr (kDType == DType::kBfloat16) return to_bfloat16x2(first, second);
  uint32_t pair = 0;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ __forceinline__ float round_to_bfloat16(float value) {
  return float_of(to_bfloat16x2(0.0F, value));
}

__device__ __forceinline__ float2 from_float16x2(uint32_t pair) {
  return __half22float2(
      __half2_raw{static_cast<uint16_t>(pair), static_cast<uint16_t>(pair >> 16)});
}

__device__ __forceinline__ uint32_t truncate_to_float16x2(float first, float second) {
  uint32_t pair = 0;
  asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

/// Limits the magnitudes of two float16 values, and keeps their signs.
__device__ __forceinline__ uint32_t clamp_float16x2(uint32_t pair, uint32_t limits) {
#if __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(limits));
#else
  asm("min.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(limits));
  asm("max.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(limits | 0x80008000));
#endif
  return pair;
}

/// `fold_amax` in both halves of a word of 16-bit values, but with any sign.
template <DType kDType>
__device__ __forceinline__ uint32_t fold_amax_x2(uint32_t amax, uint32_t pair) {
#if __CUDA_ARCH__ >= 860
  if constexpr (kDType == DType::kBfloat16) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(amax) : "r"(pair));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(amax) : "r"(pair));
  }
  return amax;
#else
  return __vmaxu2(amax & 0x7FFF7FFF, pair & 0x7FFF7FFF);
#endif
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
