// Matmuls through cuBLASLt: on the FP8 codes where the GPU can, else on their values in bfloat16.
#include <cstdint>

#include "core/checks.h"
#include "core/matmul_plan.h"
#include "cuda/gemm/cublaslt.h"
#include "cuda/launch.cuh"
#include "narrowbit/dequantize.h"
#include "narrowbit/matmul.h"

namespace narrowbit::cuda {
namespace {

constexpr const char* kOp = "matmul";

char* offset(void* data, int64_t bytes) { return static_cast<char*>(data) + bytes; }

/// An operand with a single tensor serves every tensor of the result.
NARROWBIT_INLINE int64_t operand_tensor(const ScaledView& operand, int64_t tensor) {
  return operand.shape.tensors == 1 ? 0 : tensor;
}

__global__ void alphas_kernel(ScaledView lhs, ScaledView rhs, MatmulWorkspace::Factors* factors) {
  const auto scale = [](const ScaledView& operand) {
    return has_tensor_scale(operand.format.scaling)
               ? operand.tensor_scales[operand_tensor(operand, blockIdx.x)]
               : 1.0F;
  };
  factors[blockIdx.x] = {scale(lhs) * scale(rhs), 0.0F};
}

/// What the two routes have in common, for `batch` matrices of the result from `matrix` on.
LtMatmul lt_matmul(const MatmulArgs& args, int64_t matrix, int64_t batch) {
  constexpr cudaDataType kTypes[] = {CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
  const View& out = args.out;
  LtMatmul matmul{};
  matmul.batch = batch;
  matmul.out = offset(out.data, matrix * out.shape.rows * out.shape.columns * size_of(out.dtype));
  matmul.out_type = kTypes[static_cast<int>(out.dtype)];
  matmul.bias = args.bias;
  matmul.workspace = args.workspace;
  matmul.workspace_bytes = MatmulWorkspace::kCublasBytes;
  return matmul;
}

LtMatrices fp8_matrices(const ScaledView& operand, int64_t tensor, int64_t index, int64_t rows) {
  const ScaledLayout layout = operand.layout();
  tensor = operand_tensor(operand, tensor);
  const int64_t matrix = tensor * operand.shape.batch + index;
  LtMatrices matrices{operand.codes + matrix * layout.code_bytes(),
                      operand.format.element == Element::kE4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2,
                      rows, layout.columns, layout.code_bytes()};
  if (operand.format.scaling == Scaling::kTensor) {
    matrices.scales = operand.tensor_scales + tensor;
  } else {
    matrices.scales = offset(operand.scales, matrix * layout.scale_bytes());
    matrices.scale_mode = operand.format.scaling == Scaling::kBlock1x128
                              ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                              : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
  }
  return matrices;
}

Status multiply_fp8(const MatmulArgs& args, cudaStream_t stream) {
  const Shape& shape = args.out.shape;
  const bool per_tensor = args.lhs.format.scaling == Scaling::kTensor;
  // cuBLASLt has no batched kernels for block scales.
  const int64_t batch = per_tensor ? shape.batch : 1;
  for (int64_t matrix = 0; matrix < shape.matrices(); matrix += batch) {
    LtMatmul matmul = lt_matmul(args, matrix, batch);
    matmul.lhs = fp8_matrices(args.lhs, matrix / shape.batch, matrix % shape.batch, shape.rows);
    matmul.rhs = fp8_matrices(args.rhs, matrix / shape.batch, matrix % shape.batch, shape.columns);
    matmul.depth = matmul.lhs.pitch;
    matmul.fast_accumulation = per_tensor && args.fast_accumulation;
    NARROWBIT_RETURN_IF_ERROR(run(matmul, stream));
  }
  return {};
}

/// Leaves the tensor scales to the matmul's alpha, since with them the values would be rounded.
Status widen(ScaledView operand, const View& out, cudaStream_t stream) {
  operand.tensor_scales = nullptr;
  return dequantize({operand, out}, stream);
}

LtMatrices widened_matrices(const View& widened, int64_t tensor) {
  const Shape& shape = widened.shape;
  const int64_t stride = shape.rows * shape.columns;
  return {offset(widened.data, tensor * shape.batch * stride * size_of(widened.dtype)), CUDA_R_16BF,
          shape.rows, shape.columns, stride};
}

Status multiply_widened(const MatmulArgs& args, cudaStream_t stream) {
  const Shape& shape = args.out.shape;
  const MatmulWorkspace parts = widening_workspace(args.lhs, args.rhs);
  const View lhs{offset(args.workspace, parts.lhs), DType::kBfloat16, parts.lhs_shape};
  const View rhs{offset(args.workspace, parts.rhs), DType::kBfloat16, parts.rhs_shape};
  NARROWBIT_RETURN_IF_ERROR(widen(args.lhs, lhs, stream));
  NARROWBIT_RETURN_IF_ERROR(widen(args.rhs, rhs, stream));

  auto* const factors =
      reinterpret_cast<MatmulWorkspace::Factors*>(offset(args.workspace, parts.factors));
  const bool scaled =
      has_tensor_scale(args.lhs.format.scaling) || has_tensor_scale(args.rhs.format.scaling);
  if (scaled) {
    NARROWBIT_RETURN_IF_ERROR(launch_grid(kOp, shape.tensors, 1, 1, [&](dim3 grid, GridOrigin) {
      alphas_kernel<<<grid, 1, 0, stream>>>(args.lhs, args.rhs, factors);
    }));
  }
  for (int64_t tensor = 0; tensor < shape.tensors; ++tensor) {
    LtMatmul matmul = lt_matmul(args, tensor * shape.batch, shape.batch);
    matmul.lhs = widened_matrices(lhs, operand_tensor(args.lhs, tensor));
    matmul.rhs = widened_matrices(rhs, operand_tensor(args.rhs, tensor));
    matmul.depth = lhs.shape.columns;
    if (scaled) {
      matmul.alpha = &factors[tensor].alpha;
      matmul.zero = &factors[tensor].beta;
    }
    NARROWBIT_RETURN_IF_ERROR(run(matmul, stream));
  }
  return {};
}

}  // namespace

Status matmul(const MatmulArgs& args, Stream stream) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  const View& out = args.out;
  if (out.shape.size() == 0) return {};
  if (args.lhs.shape.columns == 0) {
    return checked(kOp,
                   cudaMemsetAsync(out.data, 0, out.shape.size() * size_of(out.dtype), stream));
  }
  return plan_matmul(args.lhs, args.rhs, out.dtype, args.capability).widen
             ? multiply_widened(args, stream)
             : multiply_fp8(args, stream);
}

}  // namespace narrowbit::cuda
