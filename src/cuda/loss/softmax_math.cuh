// What `cross_entropy` shares with its source in `fused`.
#pragma once

#include <numbers>

#include "core/scalar.h"
#include "cuda/ptx/math.cuh"

namespace narrowbit::cuda {

struct SoftmaxMath {
  static __device__ __forceinline__ float exp(float x) {
    return ptx::exp2(multiply(x, std::numbers::log2e_v<float>));
  }
  /// The one instruction for it errs by 2^-11, which a cap of 30 would make 1.5% of a probability.
  static __device__ __forceinline__ float tanh(float x) { return tanhf(x); }
};

}  // namespace narrowbit::cuda
