// From a run of values to its packed codes: the rules of core/codes.h in fewer instructions.
#pragma once

#include <cstdint>

#include "core/codes.h"
#include "core/random.h"
#include "cuda/ptx/convert.cuh"
#include "cuda/quantize/values.cuh"

namespace narrowbit::cuda {

template <Element kElement>
__device__ __forceinline__ uint4 encode_fp8(const Run& run, float multiplier) {
  const auto pair = [&](int i) {
    return ptx::to_fp8x2<kElement>(scale_for_fp8(run[i], multiplier),
                                   scale_for_fp8(run[i + 1], multiplier));
  };
  const auto word = [&](int i) { return __byte_perm(pair(i), pair(i + 2), 0x5410); };
  return {word(0), word(4), word(8), word(12)};
}

template <Element kElement>
__device__ __forceinline__ uint4 encode_fp8(const Run& run, float multiplier,
                                            const RandomWords& noise) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    const int shift = i % 4 * 8;
    words[i / 4] |= encode_stochastic<kElement>(scale_for_fp8(run[i], multiplier),
                                                noise.word[i / 4] >> shift & 0xFF)
                    << shift;
  }
  return {words[0], words[1], words[2], words[3]};
}

/// The float whose last place is 2^-kFractionBits.
template <int kFractionBits>
inline constexpr float kRounder = 1 << (23 - kFractionBits);

/// `code_position<kE2M1>` of value * multiplier, plus the bits of `kRounder`.
///
/// The position is a concave function of the magnitude m, min(2m, m + 2, m/2 + 4, 7), so it takes
/// no comparison of exponents; and each piece is rounded just once, by the addition of `kRounder`.
/// That moves the work from the integer unit, which is the bottleneck, to the faster float unit.
template <int kFractionBits>
__device__ __forceinline__ uint32_t fp4_position(float value, float multiplier) {
  constexpr float kZero = kRounder<kFractionBits>;
  const float magnitude = multiply(fabsf(value), multiplier);
  const float below_two = fmaf(magnitude, 2.0F, kZero);
  const float below_four = magnitude + (kZero + 2.0F);
  const float above_four = __saturatef(fmaf(magnitude, 0.5F, -2.0F)) + (kZero + 6.0F);
  return __vimin3_u32(bits_of(below_two), bits_of(below_four), bits_of(above_four));
}

/// The sign bits of eight values, in their places among packed E2M1 codes.
__device__ __forceinline__ uint32_t fp4_signs(const float* values) {
  uint32_t top_bits = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) top_bits = __funnelshift_l(bits_of(values[i]), top_bits, 4);
  return top_bits & 0x88888888;
}

__device__ __forceinline__ uint2 encode_fp4(const Run& run, float multiplier) {
  const auto word = [&](int first) {
    uint32_t sum = 0;
#pragma unroll
    for (int i = 7; i >= 0; --i) sum = sum * 16 + fp4_position<0>(run[first + i], multiplier);
    return (sum - bits_of(kRounder<0>) * 0x11111111) | fp4_signs(run + first);
  };
  return {word(0), word(8)};
}

__device__ __forceinline__ uint2 encode_fp4(const Run& run, float multiplier,
                                            const RandomWords& noise) {
  // Elements i and i + 2 take their noise in one addition, which leaves codes in bytes 1 and 3.
  const auto pair = [&](int i) {
    const uint32_t positions =
        __byte_perm(fp4_position<kNoiseBits>(run[i], multiplier),
                    fp4_position<kNoiseBits>(run[i + 2], multiplier), 0x5410);
    return positions + __byte_perm(noise.word[i / 4], 0, i % 2 == 0 ? 0x4240 : 0x4341);
  };
  const auto word = [&](int first) {
    const uint32_t even = __byte_perm(pair(first), pair(first + 4), 0x7531);
    const uint32_t odd = __byte_perm(pair(first + 1), pair(first + 5), 0x7531);
    return (odd * 16 + even) | fp4_signs(run + first);
  };
  return {word(0), word(8)};
}

/// Rounds to nearest without `noise`, and stochastically with it.
template <Element kElement, typename... Noise>
__device__ __forceinline__ auto encode_run(const Run& run, float multiplier,
                                           const Noise&... noise) {
  if constexpr (kElement == Element::kE2M1) {
    return encode_fp4(run, multiplier, noise...);
  } else {
    return encode_fp8<kElement>(run, multiplier, noise...);
  }
}

}  // namespace narrowbit::cuda
