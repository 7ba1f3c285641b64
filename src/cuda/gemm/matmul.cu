// Matmuls through cuBLASLt: on the FP8 codes where the GPU can, else on their values in bfloat16.
#include <cstdint>

#include "core/checks.h"
#include "core/matmul_plan.h"
#include "cuda/gemm/crop.h"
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

__global__ void factors_kernel(ScaledView lhs, ScaledView rhs, MatmulWorkspace::Factors* factors) {
  const auto scale = [](const ScaledView& operand) {
    return has_tensor_scale(operand.format.scaling)
               ? operand.tensor_scales[operand_tensor(operand, blockIdx.x)]
               : 1.0F;
  };
  factors[blockIdx.x] = {scale(lhs) * scale(rhs), 0.0F};
}

LtMatrices fp8_matrices(const ScaledView& operand, int64_t tensor, int64_t index, int64_t rows) {
  const ScaledLayout layout = operand.layout();
  tensor = operand_tensor(operand, tensor);
  const int64_t matrix = tensor * operand.shape.batch + index;
  LtMatrices matrices{operand.codes + matrix * layout.code_bytes(),
                      operand.format.element == Element::kE4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2,
                      rows, layout.columns, layout.code_bytes()};
  if (operand.format.scaling != Scaling::kTensor) {
    matrices.scales = offset(operand.scales, matrix * layout.scale_bytes());
    matrices.scale_mode = operand.format.scaling == Scaling::kBlock128x128
                              ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F
                              : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
  }
  return matrices;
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

bool is_aligned(const float* scale) {
  return reinterpret_cast<uintptr_t>(scale) % kBufferAlignment == 0;
}

Status multiply(const MatmulArgs& args, cudaStream_t stream) {
  const ScaledView& lhs = args.lhs;
  const ScaledView& rhs = args.rhs;
  const bool widens = plan_matmul(lhs, rhs, args.out.dtype, args.capability).widen;
  const MatmulWorkspace parts(lhs, rhs, args.out.dtype, widens);
  const Shape& shape = parts.product_shape;
  const bool is_padded = shape != args.out.shape;
  const View out =
      is_padded ? View{offset(args.workspace, parts.product), args.out.dtype, shape} : args.out;
  const View lhs_values{offset(args.workspace, parts.lhs_values), DType::kBfloat16,
                        parts.lhs_shape};
  const View rhs_values{offset(args.workspace, parts.rhs_values), DType::kBfloat16,
                        parts.rhs_shape};
  if (widens) {
    NARROWBIT_RETURN_IF_ERROR(widen(lhs, lhs_values, stream));
    NARROWBIT_RETURN_IF_ERROR(widen(rhs, rhs_values, stream));
  }

  // The FP8 kernels read tensor scales themselves, but only aligned ones; else they go into alpha.
  const bool per_tensor_fp8 = !widens && lhs.format.scaling == Scaling::kTensor;
  const bool reads_scales = per_tensor_fp8 && shape.tensors == 1 && is_aligned(lhs.tensor_scales) &&
                            is_aligned(rhs.tensor_scales);
  MatmulWorkspace::Factors* factors = nullptr;
  if (!reads_scales &&
      (has_tensor_scale(lhs.format.scaling) || has_tensor_scale(rhs.format.scaling))) {
    factors = reinterpret_cast<MatmulWorkspace::Factors*>(offset(args.workspace, parts.factors));
    NARROWBIT_RETURN_IF_ERROR(launch_grid(kOp, shape.tensors, 1, 1, [&](dim3 grid, GridOrigin) {
      factors_kernel<<<grid, 1, 0, stream>>>(lhs, rhs, factors);
    }));
  }

  constexpr cudaDataType kTypes[] = {CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
  LtMatmul matmul{};
  // cuBLASLt has no batched kernels for block scales.
  matmul.batch = widens || per_tensor_fp8 ? shape.batch : 1;
  matmul.out_type = kTypes[static_cast<int>(out.dtype)];
  matmul.bias = args.bias;
  if (is_padded && args.bias != nullptr) {
    char* const padded_bias = offset(args.workspace, parts.bias);
    const int64_t bytes = args.out.shape.columns * size_of(out.dtype);
    NARROWBIT_RETURN_IF_ERROR(checked(
        kOp, cudaMemcpyAsync(padded_bias, args.bias, bytes, cudaMemcpyDeviceToDevice, stream)));
    matmul.bias = padded_bias;
  }
  matmul.fast_accumulation = per_tensor_fp8 && args.fast_accumulation;
  matmul.workspace = args.workspace;
  matmul.workspace_bytes = MatmulWorkspace::kCublasBytes;
  for (int64_t matrix = 0; matrix < shape.matrices(); matrix += matmul.batch) {
    const int64_t tensor = matrix / shape.batch;
    if (widens) {
      matmul.lhs = widened_matrices(lhs_values, operand_tensor(lhs, tensor));
      matmul.rhs = widened_matrices(rhs_values, operand_tensor(rhs, tensor));
    } else {
      matmul.lhs = fp8_matrices(lhs, tensor, matrix % shape.batch, shape.rows);
      matmul.rhs = fp8_matrices(rhs, tensor, matrix % shape.batch, shape.columns);
      if (lhs.format.scaling == Scaling::kRow && rhs.format.scaling == Scaling::kRow) {
        // The scales of the first 128 columns are those of the whole rows.
        matmul.lhs.scale_mode = matmul.rhs.scale_mode = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
      }
    }
    if (reads_scales) {
      matmul.lhs.scales = lhs.tensor_scales;
      matmul.rhs.scales = rhs.tensor_scales;
    } else if (factors != nullptr) {
      matmul.alpha = &factors[tensor].alpha;
      matmul.zero = &factors[tensor].beta;
    }
    matmul.depth = matmul.lhs.pitch;
    matmul.out = offset(out.data, matrix * shape.rows * shape.columns * size_of(out.dtype));
    NARROWBIT_RETURN_IF_ERROR(run(matmul, stream));
  }
  return is_padded ? crop(out, args.out, stream) : Status{};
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
  return multiply(args, stream);
}

}  // namespace narrowbit::cuda
