// How each format derives its scales from an amax. docs/formats.md states the same rules in prose.
#pragma once

#include <cstdint>

#include "core/codes.h"
#include "core/scalar.h"

namespace narrowbit {

template <typename Stored>
struct Scale {
  float multiplier;  ///< Applied to a value before it is encoded.
  Stored stored;     ///< Decodes to about the reciprocal.
};

/// Scaling::kTensor, and each row of kRow. `margin` is at most 126 either way.
NARROWBIT_INLINE Scale<float> per_tensor_scale(float amax, Element element, int margin) {
  if (amax <= 0.0F || !is_finite(amax)) return {1.0F, 1.0F};
  const float headroom = float_of(static_cast<uint32_t>(127 - margin) << 23);
  const float multiplier = at_most(multiply(max_value(element) / amax, headroom), kFloatMax);
  return {multiplier, 1.0F / multiplier};
}

/// Scaling::kBlock1x128 and kBlock128x128.
NARROWBIT_INLINE Scale<float> block128_scale(float amax, Element element) {
  if (amax == 0.0F || !is_finite(amax)) return {1.0F, 1.0F};
  // The difference of two floats' bits has the exponent of their quotient, without a division.
  const uint32_t quotient = bits_of(max_value(element)) + bits_of(1.0F) - bits_of(amax);
  const uint32_t exponent = (quotient < kExponentMask ? quotient : bits_of(kFloatMax)) >> 23;
  return {float_of(exponent << 23), decode_e8m0(254 - exponent)};
}

/// Scaling::kMx: the least power of two that keeps the block from saturating.
template <Element kElement>
NARROWBIT_INLINE Scale<uint8_t> mx_scale(float amax) {
  // E2M1 has no NaN for its codes.
  if (!is_finite(amax)) return {kElement == Element::kE2M1 ? kFloatMax : quiet_nan(), 255};
  const uint32_t ratio = bits_of(multiply(amax, 1.0F / max_value(kElement)));
  const uint32_t exponent = ratio <= 1U << 22 ? 0 : (ratio + 0x7FFFFF) >> 23;
  return {float_of((254 - exponent) << 23), static_cast<uint8_t>(exponent)};
}

/// Scaling::kNv and kNv2d: the part that a whole tensor shares.
struct NvTensorScale {
  float to_block_scale;  ///< Takes a block's amax to its scale, before that is rounded to E4M3.
  float reciprocal;      ///< Of the tensor's multiplier.
  float stored;

  /// The multiplier of a block, given the value of its E4M3 scale.
  [[nodiscard]] NARROWBIT_INLINE float multiplier(float block_scale) const {
    return at_most(1.0F / multiply(block_scale, reciprocal), kFloatMax);
  }

  /// A block that is not finite gets the scale NaN, since E2M1 cannot say so.
  [[nodiscard]] NARROWBIT_INLINE Scale<uint8_t> block(float amax) const {
    const uint32_t code = encode<Element::kE4M3>(scale_for_fp8(amax, to_block_scale));
    return {multiplier(decode<Element::kE4M3>(code)), static_cast<uint8_t>(code)};
  }
};

NARROWBIT_INLINE NvTensorScale nv_tensor_scale(float amax) {
  constexpr float kRange = max_value(Element::kE2M1) * max_value(Element::kE4M3);
  const bool finite = is_finite(amax);
  const float multiplier = finite && amax != 0.0F ? at_most(kRange / amax, kFloatMax) : 1.0F;
  return {multiply(multiplier, 1.0F / max_value(Element::kE2M1)), 1.0F / multiplier,
          finite ? amax / kRange : quiet_nan()};
}

}  // namespace narrowbit
