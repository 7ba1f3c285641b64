// One cuBLASLt call, in row-major terms.
#pragma once

#include <cublasLt.h>

#include <cstdint>

#include "narrowbit/status.h"

namespace narrowbit::cuda {

/// `batch` contiguous matrices.
struct LtMatrices {
  const void* data;
  cudaDataType type;
  int64_t rows;
  int64_t pitch;                 ///< In elements, from row to row.
  int64_t stride;                ///< In elements, from matrix to matrix.
  const void* scales = nullptr;  ///< For FP8 operands.
  cublasLtMatmulMatrixScale_t scale_mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
};

/// out = alpha * lhs * rhs^T + bias
struct LtMatmul {
  LtMatrices lhs;
  LtMatrices rhs;
  int64_t depth;
  int64_t batch;
  void* out;  ///< [batch, lhs.rows, rhs.rows]
  cudaDataType out_type;
  const void* bias;
  /// On the device, or null for 1. cuBLASLt then wants its beta there too.
  const float* alpha;
  const float* zero;
  bool fast_accumulation;
  void* workspace;
  int64_t workspace_bytes;
};

Status run(const LtMatmul& matmul, cudaStream_t stream);

}  // namespace narrowbit::cuda
