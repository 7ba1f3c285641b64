// Small floating-point types from their definitions, sharing nothing with the library's bit tricks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "narrowbit/format.h"

namespace narrowbit::test {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Minifloat {
  int exponent_bits;
  int mantissa_bits;
  uint32_t largest_code;  ///< Of the largest finite value.
  bool has_infinity;      ///< As the next code. Any further codes are NaN.

  [[nodiscard]] uint32_t sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }

  [[nodiscard]] float value(uint32_t code) const {
    const float sign = (code & sign_bit()) != 0 ? -1.0F : 1.0F;
    const uint32_t fields = code % sign_bit();
    if (fields > largest_code) {
      return has_infinity && fields == largest_code + 1 ? sign * kInfinity : kNan;
    }
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const int exponent = static_cast<int>(fields >> mantissa_bits);
    const uint32_t one = 1U << mantissa_bits;
    const auto significand = static_cast<float>(fields % one + (exponent > 0 ? one : 0));
    return sign * std::ldexp(significand, std::max(exponent, 1) - bias - mantissa_bits);
  }

  /// The code of the nearest finite value, with ties to the even code.
  [[nodiscard]] uint32_t nearest(float target) const {
    const double magnitude = std::abs(target);
    uint32_t code = 0;
    for (uint32_t bit = sign_bit() / 2; bit > 0; bit /= 2) {
      if (code + bit <= largest_code && value(code + bit) <= magnitude) code += bit;
    }
    if (code < largest_code) {
      const double middle = (double{value(code)} + value(code + 1)) / 2;
      if (magnitude > middle || (magnitude == middle && code % 2 == 1)) ++code;
    }
    return code + (std::signbit(target) ? sign_bit() : 0);
  }
};

inline Minifloat minifloat(Element element) {
  if (element == Element::kE2M1) return {2, 1, 0x7, false};
  return element == Element::kE4M3 ? Minifloat{4, 3, 0x7E, false} : Minifloat{5, 2, 0x7B, true};
}

inline constexpr Minifloat kBfloat16{8, 7, 0x7F7F, true};
inline constexpr Minifloat kFloat16{5, 10, 0x7BFF, true};

}  // namespace narrowbit::test
