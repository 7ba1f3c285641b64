// Conversions between float32 and the narrow element types. They are branch-free, to vectorise.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/scalar.h"
#include "narrowbit/format.h"

namespace narrowbit {

template <Element kElement>
struct ElementTraits {
  static constexpr bool kIsFp4 = kElement == Element::kE2M1;
  static constexpr int kBits = kIsFp4 ? 4 : 8;
  static constexpr int kFp8MantissaBits = kElement == Element::kE4M3 ? 3 : 2;
  static constexpr int kMantissaBits = kIsFp4 ? 1 : kFp8MantissaBits;
  static constexpr int kBias = (1 << (kBits - kMantissaBits - 2)) - 1;
  static constexpr uint32_t kSignBit = 1U << (kBits - 1);
  /// The smallest normal value, as float32 bits.
  static constexpr uint32_t kMinNormal = uint32_t{128 - kBias} << 23;
};

/// The code of NaN in both FP8 types. E2M1 has none.
inline constexpr uint32_t kFp8Nan = 0x7F;

/// The resolution of stochastic rounding.
inline constexpr int kNoiseBits = 8;

/// Rounds |value|, clamped to the largest code, to `kKeptBits` bits of mantissa. Adding a power of
/// two whose last place is one step makes the adder do that, to nearest even.
template <Element kElement, int kKeptBits>
struct Rounding {
  uint32_t binade;  ///< The bits of the power of two that sets the step.
  float addend;
  float sum;

  NARROWBIT_INLINE explicit Rounding(float value) {
    constexpr uint32_t kMinNormal = ElementTraits<kElement>::kMinNormal;
    const float magnitude = at_most(float_of(bits_of(value) & kMagnitudeMask), max_value(kElement));
    const uint32_t exponent = bits_of(magnitude) & kExponentMask;
    binade = exponent > kMinNormal ? exponent : kMinNormal;
    addend = float_of(binade + ((23 - kKeptBits) << 23));
    sum = magnitude + addend;
  }
};

/// Where |value| lies among the codes: a fixed-point number with `kFractionBits` bits after the
/// point.
template <Element kElement, int kFractionBits>
NARROWBIT_INLINE uint32_t code_position(float value) {
  using Traits = ElementTraits<kElement>;
  constexpr int kKeptBits = Traits::kMantissaBits + kFractionBits;
  const Rounding<kElement, kKeptBits> rounding(value);
  const uint32_t steps = bits_of(rounding.sum) - bits_of(rounding.addend);
  return steps + ((rounding.binade - Traits::kMinNormal) >> (23 - kKeptBits));
}

/// `decode(encode(value))`, in far fewer instructions.
template <Element kElement>
NARROWBIT_INLINE float rounded_to_code(float value) {
  using Traits = ElementTraits<kElement>;
  const Rounding<kElement, Traits::kMantissaBits> rounding(value);
  const float result = std::copysign(rounding.sum - rounding.addend, value);
  return !Traits::kIsFp4 && std::isnan(value) ? value : result;
}

/// Adds the sign of `value` to the code of its magnitude, and keeps NaN where the type has one.
template <Element kElement>
NARROWBIT_INLINE uint32_t signed_code(uint32_t magnitude_code, float value) {
  using Traits = ElementTraits<kElement>;
  const uint32_t code = magnitude_code | (bits_of(value) >> 31 << (Traits::kBits - 1));
  const bool is_nan = (bits_of(value) & kMagnitudeMask) > kExponentMask;
  return !Traits::kIsFp4 && is_nan ? kFp8Nan : code;
}

/// Saturates, and rounds to nearest with ties to the even code.
template <Element kElement>
NARROWBIT_INLINE uint32_t encode(float value) {
  return signed_code<kElement>(code_position<kElement, 0>(value), value);
}

/// Saturates, and rounds away from zero with the probability that makes the result unbiased.
/// `noise` is a uniform random byte.
template <Element kElement>
NARROWBIT_INLINE uint32_t encode_stochastic(float value, uint32_t noise) {
  // Setting the last bit sends ties up, as truncating hardware does at no cost.
  const uint32_t position = code_position<kElement, kNoiseBits>(float_of(bits_of(value) | 1));
  return signed_code<kElement>((position + noise) >> kNoiseBits, value);
}

/// value * multiplier, but NaN for an infinite value, which would otherwise saturate into a
/// plausible number. A finite value whose product overflows still saturates.
NARROWBIT_INLINE float scale_for_fp8(float value, float multiplier) {
  return value * 0.0F + multiply(value, multiplier);
}

template <Element kElement>
NARROWBIT_INLINE float decode(uint32_t code) {
  using Traits = ElementTraits<kElement>;
  const uint32_t fields = (code & (Traits::kSignBit - 1)) << (23 - Traits::kMantissaBits);
  const float normal = float_of(fields + (Traits::kMinNormal - (1U << 23)));
  const float subnormal = float_of(fields + Traits::kMinNormal) - float_of(Traits::kMinNormal);
  uint32_t magnitude = bits_of(fields < (1U << 23) ? subnormal : normal);
  if constexpr (!Traits::kIsFp4) {
    const uint32_t special =
        kElement == Element::kE5M2 && (code & 0x7F) == 0x7C ? kExponentMask : kMagnitudeMask;
    magnitude = magnitude > bits_of(max_value(kElement)) ? special : magnitude;
  }
  return float_of(magnitude | (code & Traits::kSignBit) << (32 - Traits::kBits));
}

NARROWBIT_INLINE float decode_e8m0(uint32_t byte) {
  if (byte == 255) return quiet_nan();
  return float_of(byte == 0 ? 1U << 22 : byte << 23);
}

}  // namespace narrowbit
