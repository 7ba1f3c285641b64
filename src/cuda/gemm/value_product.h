// A ragged product of 16-bit values: what the kernels without an FP8 main loop multiply.
#pragma once

#include <cstdint>

#include "narrowbit/ragged_matmul.h"

namespace narrowbit::cuda {

/// Contiguous row-major matrices. Reads beyond their extents count as zeros.
struct ValueMatrices {
  const void* data;
  int64_t count;
  int64_t rows;
  int64_t columns;  ///< A multiple of 8.
  bool depth_last;
  const float* tensor_scales;  ///< One per group, to be applied to the product; or null.
};

struct ValueProduct {
  Ragged ragged;
  Groups groups;
  bool banded;  ///< Whether the operands' ragged dimension is; the result's never is.
  DType dtype;
  ValueMatrices lhs;
  ValueMatrices rhs;
  View out;
};

/// Describes the operands of checked `args`. Quantized ones are first widened to bfloat16, into the
/// first `cuda::plan_ragged_matmul(args).workspace_bytes` of the workspace.
Status as_values(const RaggedMatmulArgs& args, Stream stream, ValueProduct& product);

}  // namespace narrowbit::cuda
