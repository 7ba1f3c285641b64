// LayerNorm and RMSNorm along rows: y = (x - mean) * inverse_deviation * scale + bias.
#pragma once

#include "narrowbit/executor.h"
#include "narrowbit/status.h"
#include "narrowbit/tensor.h"

namespace narrowbit {

/// A norm's input, parameters and statistics.
struct Normalized {
  ConstView x;
  const void* scale = nullptr;         ///< [tensors, columns]
  const void* bias = nullptr;          ///< Likewise, or null.
  float* mean = nullptr;               ///< One per row. Null makes it RMSNorm.
  float* inverse_deviation = nullptr;  ///< One per row.
  DType parameter_dtype = DType::kFloat32;
};

/// Writes the statistics of `norm`, and each other result that is not null.
struct NormArgs {
  Normalized norm;
  float epsilon = 0.0F;    ///< Added to the variance.
  void* values = nullptr;  ///< y, with the shape and dtype of x.
  float* amax = nullptr;   ///< That of the rounded y, one per tensor.
};

/// The rows whose share of a parameter's gradient is summed in one place.
inline constexpr int kNormBandRows = 16;

/// Reads the statistics that `norm` wrote.
struct NormGradArgs {
  Normalized norm;
  const void* dy = nullptr;  ///< With the shape and dtype of x, as is `dx`.
  void* dx = nullptr;
  /// [matrices, ceil(rows / kNormBandRows), columns]. The bands add up to the gradient.
  float* scale_sums = nullptr;
  float* bias_sums = nullptr;  ///< Likewise, or null.
  /// Like x, or null: the gradient that reached x around the norm. It is added to the rounded dx.
  const void* residual_grad = nullptr;
  /// Like the scale, or null: the total of `scale_sums`, which are then scratch memory.
  void* scale_grad = nullptr;
  void* bias_grad = nullptr;  ///< Likewise for `bias_sums`.
};

namespace cpu {
Status norm(const NormArgs& args, const ParallelFor& parallel_for);
Status norm_grad(const NormGradArgs& args, const ParallelFor& parallel_for);
}  // namespace cpu

namespace cuda {
Status norm(const NormArgs& args, Stream stream);
Status norm_grad(const NormGradArgs& args, Stream stream);
}  // namespace cuda

}  // namespace narrowbit
