// The unquantized types in memory, and their conversions to and from float32.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/scalar.h"
#include "narrowbit/tensor.h"

namespace narrowbit::cpu {

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

NARROWBIT_INLINE float widen(float value) { return value; }

NARROWBIT_INLINE float widen(Bfloat16 value) {
  return float_of(static_cast<uint32_t>(value) << 16);
}

NARROWBIT_INLINE float widen(Float16 value) {
  constexpr uint32_t kMinNormal = uint32_t{127 - 14} << 23;
  const auto bits = static_cast<uint32_t>(value);
  const uint32_t fields = (bits & 0x7FFF) << 13;
  const uint32_t exponent = fields >> 23;
  const uint32_t normal =
      exponent == 31 ? fields | kExponentMask : fields + kMinNormal - (1U << 23);
  const uint32_t subnormal = bits_of(float_of(fields + kMinNormal) - float_of(kMinNormal));
  return float_of((exponent == 0 ? subnormal : normal) | (bits & 0x8000) << 16);
}

NARROWBIT_INLINE void store(float value, float& out) { out = value; }

NARROWBIT_INLINE void store(float value, Bfloat16& out) {
  out = static_cast<Bfloat16>(bfloat16_bits(value));
}

/// `fold_amax` over an array. It stays in integers, the only form that vectorises as a reduction.
template <typename Value>
NARROWBIT_INLINE float amax_of(const Value* values, int count) {
  uint32_t largest = 0;
  for (int i = 0; i < count; ++i) {
    largest = std::max(largest, bits_of(widen(values[i])) & kMagnitudeMask);
  }
  return float_of(largest);
}

/// Calls `visit` with the view's data as a pointer to its type.
template <typename Visit>
auto visit_data(const ConstView& view, const Visit& visit) {
  if (view.dtype == DType::kBfloat16) return visit(static_cast<const Bfloat16*>(view.data));
  if (view.dtype == DType::kFloat16) return visit(static_cast<const Float16*>(view.data));
  return visit(static_cast<const float*>(view.data));
}

}  // namespace narrowbit::cpu
