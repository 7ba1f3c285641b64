// exp and tanh without branches or tables, so that loops over them vectorise. NaN stays NaN.
#pragma once

#include <cmath>
#include <numbers>

#include "core/scalar.h"

namespace narrowbit::cpu {

/// exp(x) = power * (1 + excess)
struct Exponential {
  float power;
  float excess;

  /// Below this it is zero: nothing beside a term of 1, and subnormal products would be slow.
  static constexpr float kLowest = -64.0F;

  /// For x up to 88.
  NARROWBIT_INLINE static Exponential of(float x) {
    // Adding this rounds to an integer, and leaves that integer's exponent field in the low bits.
    constexpr float kRounder = 0x1.8p23F + 127;
    // ln 2 in two parts, the first so short that its multiples are exact.
    constexpr float kLn2High = static_cast<int>(std::numbers::ln2 * 0x1p16) * 0x1p-16F;
    constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
    const float rounded = x * std::numbers::log2e_v<float> + kRounder;
    const float exponent = rounded - kRounder;
    const float rest = x - exponent * kLn2High - exponent * kLn2Low;
    float series = 1.0F / 5040;
    series = series * rest + 1.0F / 720;
    series = series * rest + 1.0F / 120;
    series = series * rest + 1.0F / 24;
    series = series * rest + 1.0F / 6;
    series = series * rest + 1.0F / 2;
    return {float_of(bits_of(rounded) << 23), series * (rest * rest) + rest};
  }
};

/// For x up to 88.
NARROWBIT_INLINE float vector_exp(float x) {
  const auto [power, excess] = Exponential::of(x);
  return x < Exponential::kLowest ? 0.0F : power * excess + power;
}

NARROWBIT_INLINE float vector_tanh(float x) {
  const float argument = -2.0F * std::abs(x);
  const auto [power, excess] = Exponential::of(argument);
  // exp(argument) - 1, which keeps its precision near zero.
  const float change = argument < Exponential::kLowest ? -1.0F : power * excess + (power - 1.0F);
  return std::copysign(change / (change + 2.0F), x);
}

}  // namespace narrowbit::cpu
