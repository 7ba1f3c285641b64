// Conversions between four FP8 codes and four float16 values, from sm_89.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "narrowbit/format.h"

namespace narrowbit::cuda::ptx {

struct FourHalves {
  __half2 pairs[2];
};

/// Exact.
template <Element kElement>
__device__ __forceinline__ FourHalves codes_to_halves(uint32_t codes) {
  // E5M2 is the high byte of a float16.
  uint2 words{__byte_perm(codes, 0, 0x1404), __byte_perm(codes, 0, 0x3424)};
  if constexpr (kElement == Element::kE4M3) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(words.x), "=r"(words.y)
        : "r"(codes));
  }
  return {{reinterpret_cast<const __half2&>(words.x), reinterpret_cast<const __half2&>(words.y)}};
}

#define NARROWBIT_HALVES_TO(type)                                            \
  asm("{ .reg .b16 low, high; cvt.rn.satfinite." type                        \
      ".f16x2 low, %1;"                                                      \
      "cvt.rn.satfinite." type ".f16x2 high, %2; mov.b32 %0, {low, high}; }" \
      : "=r"(codes)                                                          \
      : "r"(reinterpret_cast<const uint32_t&>(values.pairs[0])),             \
        "r"(reinterpret_cast<const uint32_t&>(values.pairs[1])))

/// Saturates, and rounds to nearest.
template <Element kElement>
__device__ __forceinline__ uint32_t halves_to_codes(const FourHalves& values) {
  uint32_t codes = 0;
  if constexpr (kElement == Element::kE4M3) {
    NARROWBIT_HALVES_TO("e4m3x2");
  } else {
    NARROWBIT_HALVES_TO("e5m2x2");
  }
  return codes;
}

#undef NARROWBIT_HALVES_TO

}  // namespace narrowbit::cuda::ptx
