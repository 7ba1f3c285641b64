// The arithmetic of norms and activations, in one copy for host and device.
#pragma once

#include <cmath>
#include <numbers>

#include "core/scalar.h"
#include "narrowbit/fused.h"

// A GPU keeps the arrays in registers only if it unrolls; a CPU vectorises only if it does not.
#ifdef __CUDACC__
#define NARROWBIT_EACH NARROWBIT_UNROLL
#else
#define NARROWBIT_EACH _Pragma("omp simd")
#endif

namespace narrowbit {

/// A row's statistics. Two kernels apply them and must agree, so every rounding is spelled out.
struct RowStatistics {
  float mean;
  float inverse_deviation;

  [[nodiscard]] NARROWBIT_INLINE float standardized(float x) const {
    return multiply(x - mean, inverse_deviation);
  }

  [[nodiscard]] NARROWBIT_INLINE float normalized(float x, float scale, float bias) const {
#ifdef __CUDA_ARCH__
    return fmaf(standardized(x), scale, bias);
#else
    return standardized(x) * scale + bias;
#endif
  }

  /// `scaled` is dy * scale. The means are the row's: of that, and of that times `standardized`.
  [[nodiscard]] NARROWBIT_INLINE float gradient(float x, float scaled, float mean_of_scaled,
                                                float mean_of_product) const {
    return (scaled - mean_of_scaled - standardized(x) * mean_of_product) * inverse_deviation;
  }
};

NARROWBIT_INLINE RowStatistics statistics_of(const Normalized& norm, int64_t row) {
  return {norm.mean == nullptr ? 0.0F : norm.mean[row], norm.inverse_deviation[row]};
}

/// An activation of `kCount` values at once, so that its settings cost a branch for all of them.
/// `Sigmoid::of` is the back end's fastest.
template <int kCount, typename Sigmoid>
class Activator {
 public:
  using Values = float[kCount];

  NARROWBIT_INLINE Activator(const Activation& activation, const Values& x)
      : activation_(activation) {
    NARROWBIT_EACH
    for (int i = 0; i < kCount; ++i) value_[i] = x[i];
    if (is_clamped()) {
      NARROWBIT_EACH
      for (int i = 0; i < kCount; ++i) value_[i] = below_limit(x[i]);
    }
    switch (activation.function) {
      case Nonlinearity::kGelu: apply<Nonlinearity::kGelu>(); break;
      case Nonlinearity::kSilu: apply<Nonlinearity::kSilu>(); break;
      case Nonlinearity::kRelu: apply<Nonlinearity::kRelu>(); break;
      case Nonlinearity::kSquaredRelu: apply<Nonlinearity::kSquaredRelu>(); break;
      default: apply<Nonlinearity::kSigmoid>();
    }
  }

  /// Replaces `x` by the activation. `up` is read only if it is gated.
  NARROWBIT_INLINE void forward(Values& x, const Values& up) const {
    NARROWBIT_EACH
    for (int i = 0; i < kCount; ++i) x[i] = value_[i];
    if (activation_.gated) multiply_by_gate(x, up);
  }

  /// Replaces `x`, and `up` if it is gated, by their gradients.
  NARROWBIT_INLINE void backward(Values& x, Values& up, const Values& dy) const {
    NARROWBIT_EACH
    for (int i = 0; i < kCount; ++i) x[i] = x[i] > activation_.limit ? 0.0F : dy[i] * slope_[i];
    if (!activation_.gated) return;
    multiply_by_gate(x, up);
    NARROWBIT_EACH
    for (int i = 0; i < kCount; ++i) {
      up[i] = fabsf(up[i]) > activation_.limit ? 0.0F : dy[i] * value_[i];
    }
  }

 private:
  [[nodiscard]] NARROWBIT_INLINE bool is_clamped() const { return activation_.limit <= kFloatMax; }

  /// Unlike a minimum, it keeps a NaN.
  [[nodiscard]] NARROWBIT_INLINE float below_limit(float x) const {
    return x > activation_.limit ? activation_.limit : x;
  }

  NARROWBIT_INLINE void multiply_by_gate(Values& x, const Values& up) const {
    if (is_clamped()) {
      NARROWBIT_EACH
      for (int i = 0; i < kCount; ++i) {
        x[i] *= copysignf(below_limit(fabsf(up[i])), up[i]) + activation_.offset;
      }
      return;
    }
    NARROWBIT_EACH
    for (int i = 0; i < kCount; ++i) x[i] *= up[i] + activation_.offset;
  }

  template <Nonlinearity kFunction>
  NARROWBIT_INLINE void apply() {
    // (1 + tanh(z)) / 2 is sigmoid(2 z), so GELU too is x times a sigmoid.
    constexpr auto kLinear = static_cast<float>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
    constexpr float kCubic = kLinear * 0.044715F;
    NARROWBIT_EACH
    for (int i = 0; i < kCount; ++i) {
      const float x = value_[i];
      if constexpr (kFunction == Nonlinearity::kRelu) {
        value_[i] = x <= 0.0F ? 0.0F : x;
        slope_[i] = x > 0.0F ? 1.0F : 0.0F;
      } else if constexpr (kFunction == Nonlinearity::kSquaredRelu) {
        const float positive = x <= 0.0F ? 0.0F : x;
        value_[i] = positive * positive;
        slope_[i] = 2.0F * positive;
      } else if constexpr (kFunction == Nonlinearity::kSigmoid) {
        value_[i] = Sigmoid::of(x);
        slope_[i] = value_[i] * (1.0F - value_[i]);
      } else {
        constexpr bool kIsGelu = kFunction == Nonlinearity::kGelu;
        const float weight =
            Sigmoid::of(x * (kIsGelu ? kLinear + kCubic * (x * x) : activation_.alpha));
        const float steepness = kIsGelu ? kLinear + 3 * kCubic * (x * x) : activation_.alpha;
        value_[i] = x * weight;
        // Spelled out, so that it rounds alike where the steepness is a constant 1.
        slope_[i] = weight + multiply(value_[i], 1.0F - weight) * steepness;
      }
    }
  }

  Activation activation_;
  Values value_;
  Values slope_;
};

}  // namespace narrowbit
