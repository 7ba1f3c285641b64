// From a run of values to its packed codes: the rules of core/codes.h in fewer instructions.
#pragma once

#include <cstdint>

#include "core/codes.h"
#include "core/random.h"
#include "cuda/ptx/convert.cuh"
#include "cuda/values.cuh"

namespace narrowbit::cuda {

/// The multiplier of an MXFP8 block that holds an infinity is NaN already. So is an infinity of a
/// 1x128 block, after `screen`.
template <Scaling kScaling>
__device__ __forceinline__ float scale_value(float value, float multiplier) {
  constexpr bool kIsSafe = kScaling == Scaling::kMx || kScaling == Scaling::kBlock1x128;
  return kIsSafe ? multiply(value, multiplier) : scale_for_fp8(value, multiplier);
}

/// `finite_amax`, which also turns the run's infinities into NaN. Where the amax is at hand, that
/// is cheaper than `scale_for_fp8`.
__device__ __forceinline__ float screen(Run& run, float amax) {
  if (__builtin_expect(amax < INFINITY, 1)) return amax;  // NOLINT(*-implicit-bool-conversion)
#pragma unroll
  for (float& value : run) value = scale_for_fp8(value, 1.0F);
  return finite_amax(run, amax);
}

template <Element kElement, Scaling kScaling>
__device__ __forceinline__ uint4 encode_fp8(const Run& run, float multiplier) {
  const auto pair = [&](int i) {
    return ptx::to_fp8x2<kElement>(scale_value<kScaling>(run[i], multiplier),
                                   scale_value<kScaling>(run[i + 1], multiplier));
  };
  const auto word = [&](int i) { return __byte_perm(pair(i), pair(i + 2), 0x5410); };
  return {word(0), word(4), word(8), word(12)};
}

template <Element kElement, Scaling kScaling>
__device__ __forceinline__ uint4 encode_fp8(const Run& run, float multiplier,
                                            const RandomWords& noise) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    const int shift = i % 4 * 8;
    words[i / 4] |= encode_stochastic<kElement>(scale_value<kScaling>(run[i], multiplier),
                                                noise.word[i / 4] >> shift & 0xFF)
                    << shift;
  }
  return {words[0], words[1], words[2], words[3]};
}

/// The codes of a chunk of bfloat16 values without infinities.
template <Element kElement>
__device__ __forceinline__ uint2 encode_chunk(uint4 chunk, float multiplier) {
  const auto pair = [&](uint32_t word) {
    return ptx::to_fp8x2<kElement>(multiply(widen<DType::kBfloat16>(&word, 0), multiplier),
                                   multiply(widen<DType::kBfloat16>(&word, 1), multiplier));
  };
  return {pair(chunk.x) | pair(chunk.y) << 16, pair(chunk.z) | pair(chunk.w) << 16};
}

// Hopper has no FP4 conversion, so E2M1 goes through float16, two values an instruction. Scaled by
// 2^-14, the two types' subnormals line up, and a truncated float16 reads `s000 eemf ffff ffff`:
// the sign, the code below the value, and nine bits of the way to the next code.
inline constexpr float kFp4InFloat16 = 0x1p-14F;

__device__ __forceinline__ uint32_t fp4_positions(float first, float second) {
  constexpr uint32_t kLargestCodes = 0x0E000E00;
  return ptx::clamp_float16x2(ptx::truncate_to_float16x2(first, second), kLargestCodes);
}

/// Packs eight codes, from `pair(i)`, the positions of elements i and i + 2. `kHalfSteps` adds half
/// a step to each on the way.
template <bool kHalfSteps, typename Pair>
__device__ __forceinline__ uint32_t pack_fp4(int first, const Pair& pair) {
  const auto blend = [](uint32_t mask, uint32_t set, uint32_t clear) {
    return (set & mask) | (clear & ~mask);
  };
  const auto high_nibbles = [&](int i) {
    const uint32_t bytes = __byte_perm(pair(i), pair(i + 4), 0x7531);
    return blend(0x80808080, bytes, bytes * 8 + (kHalfSteps ? 0x08080808 : 0));
  };
  return blend(0xF0F0F0F0, high_nibbles(first + 1), high_nibbles(first) >> 4);
}

/// Adding half a step rounds ties up. That is right for the ties at 0.75, 1.75 and 3.5; those at
/// 0.25, 1.25, 2.5 and 5 must go down, and are the ones whose significand is below 1.4. So every
/// value loses its last place, after those with a larger significand have gained one.
__device__ __forceinline__ uint2 encode_fp4(const Run& run, float multiplier) {
  const auto nudged = [&](int i) {
    const float value = multiply(run[i], multiplier);
    return __fmul_rz(fmaf(value, 0x1p-24F / 1.4F, value), 0x1.FFFFFEp-1F * kFp4InFloat16);
  };
  const auto pair = [&](int i) { return fp4_positions(nudged(i), nudged(i + 2)); };
  return {pack_fp4<true>(0, pair), pack_fp4<true>(8, pair)};
}

/// May change `run`.
__device__ __forceinline__ uint2 encode_fp4(Run& run, float multiplier, const RandomWords& noise) {
  // The multiplier takes the factor for float16, unless it would become subnormal and lose bits.
  float factor = multiplier * kFp4InFloat16;
  if (factor < 0x1p-125F) {
    factor = multiplier;
#pragma unroll
    for (float& value : run) value *= kFp4InFloat16;
  }
  const auto scaled = [&](int i) { return multiply(run[i], factor); };
  const auto pair = [&](int i) {
    // Twice each byte plus one: the one rounds the nine fraction bits to eight.
    const uint32_t addends =
        __byte_perm(0x80, noise.word[i / 4], i % 2 == 0 ? 0x6040 : 0x7050) >> 7;
    return fp4_positions(scaled(i), scaled(i + 2)) + addends;
  };
  return {pack_fp4<false>(0, pair), pack_fp4<false>(8, pair)};
}

/// Rounds to nearest without `noise`, and stochastically with it.
template <Element kElement, Scaling kScaling, typename... Noise>
__device__ __forceinline__ auto encode_run(Run& run, float multiplier, const Noise&... noise) {
  if constexpr (kElement == Element::kE2M1) {
    return encode_fp4(run, multiplier, noise...);
  } else {
    return encode_fp8<kElement, kScaling>(run, multiplier, noise...);
  }
}

}  // namespace narrowbit::cuda
