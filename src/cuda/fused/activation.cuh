// An activation and its gradient, on a thread's chunks.
#pragma once

#include <numbers>
#include <variant>

#include "core/elementwise.h"
#include "cuda/fused/chunk.cuh"
#include "cuda/ptx/math.cuh"
#include "narrowbit/fused.h"

namespace narrowbit::cuda {

struct Sigmoid {
  static __device__ __forceinline__ float of(float x) {
    return ptx::reciprocal(1.0F + ptx::exp2(x * -std::numbers::log2e_v<float>));
  }
};

/// Plain SwiGLU. As a constant, it drops the instructions of the settings that it does not use.
NARROWBIT_INLINE constexpr Activation swiglu() {
  return {.function = Nonlinearity::kSilu, .gated = true};
}

/// Whether all but the function and the gate are left at their defaults.
NARROWBIT_INLINE constexpr bool is_plain(const Activation& activation) {
  constexpr Activation kDefault{};
  return activation.alpha == kDefault.alpha && activation.limit == kDefault.limit &&
         activation.offset == kDefault.offset;
}

NARROWBIT_INLINE constexpr bool is_swiglu(const Activation& activation) {
  return activation.function == Nonlinearity::kSilu && activation.gated && is_plain(activation);
}

/// The activation that a source is, or is the gradient of; null for other sources.
inline const Activated* activation_of(const Source& source) {
  const auto* grad = std::get_if<ActivationGrad>(&source);
  return grad == nullptr ? std::get_if<Activated>(&source) : &grad->of;
}

template <DType kDType>
__device__ __forceinline__ void weigh(Chunk<kDType>& chunk, float weight) {
#pragma unroll
  for (float& value : chunk.values) value *= weight;
}

template <DType kDType>
__device__ __forceinline__ void replace_by_activation(const Activation& activation, float weight,
                                                      Chunk<kDType>& x, const Chunk<kDType>& up) {
  Activator<Chunk<kDType>::kLength, Sigmoid>(activation, x.values).forward(x.values, up.values);
  weigh(x, weight);
}

/// For an activation that `weight` multiplies. Returns this chunk's share of the weight's gradient.
template <DType kDType>
__device__ __forceinline__ float replace_by_gradients(const Activation& activation, float weight,
                                                      Chunk<kDType> dy, Chunk<kDType>& x,
                                                      Chunk<kDType>& up) {
  constexpr int kLength = Chunk<kDType>::kLength;
  const Activator<kLength, Sigmoid> activator(activation, x.values);
  float activated[kLength];
  activator.forward(activated, up.values);
  float share = 0.0F;
#pragma unroll
  for (int i = 0; i < kLength; ++i) share = fmaf(activated[i], dy.values[i], share);
  weigh(dy, weight);
  activator.backward(x.values, up.values, dy.values);
  return share;
}

/// The lanes whose chunks make up `kWeightGradColumns`.
NARROWBIT_INLINE constexpr int lanes_per_term(DType dtype) {
  return kWeightGradColumns * size_of(dtype) / kChunkBytes;
}

/// The sum of those lanes' shares.
template <DType kDType>
__device__ __forceinline__ float weight_grad_term(float share) {
#pragma unroll
  for (int bit = 1; bit < lanes_per_term(kDType); bit *= 2) {
    share += __shfl_xor_sync(kAllLanes, share, bit);
  }
  return share;
}

}  // namespace narrowbit::cuda
