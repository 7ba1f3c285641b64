#include "core/matmul_plan.h"

#include <algorithm>

#include "core/checks.h"

namespace narrowbit {
namespace {

/// Whether cuBLASLt multiplies this pair on FP8 tensor cores.
bool has_fp8_kernel(Format lhs, Format rhs, int capability) {
  if (lhs.element == Element::kE5M2 && rhs.element == Element::kE5M2) return false;
  if (lhs.scaling == Scaling::kTensor && rhs.scaling == Scaling::kTensor) return capability >= 89;
  const bool has_rows =
      lhs.scaling != Scaling::kBlock128x128 || rhs.scaling != Scaling::kBlock128x128;
  return is_block128(lhs.scaling) && is_block128(rhs.scaling) && has_rows && capability == 90;
}

}  // namespace

MatmulWorkspace::MatmulWorkspace(const ScaledView& lhs, const ScaledView& rhs, DType dtype,
                                 bool widen)
    : product_shape(result_shape(lhs.shape, rhs.shape)) {
  constexpr int64_t kAlignment = 1024;
  if (widen) {
    const int64_t depth = std::min(lhs.layout().columns, rhs.layout().columns);
    lhs_shape = {lhs.shape.tensors, lhs.shape.batch, lhs.shape.rows, depth};
    rhs_shape = {rhs.shape.tensors, rhs.shape.batch, rhs.layout().rows, depth};
  }
  rhs_values = lhs_values + round_up(2 * lhs_shape.size(), kAlignment);
  product = rhs_values + round_up(2 * rhs_shape.size(), kAlignment);

  product_shape.columns = rhs.layout().rows;
  if (!widen && is_block128(lhs.format.scaling)) product_shape.rows = lhs.layout().rows;
  const int64_t element_bytes =
      product_shape == result_shape(lhs.shape, rhs.shape) ? 0 : size_of(dtype);
  bias = product + round_up(element_bytes * product_shape.size(), kAlignment);
  factors = bias + round_up(element_bytes * product_shape.columns, kAlignment);
  end = factors + int64_t{sizeof(Factors)} * product_shape.tensors;
}

bool has_sizes_within_limits(const ScaledView& lhs, const ScaledView& rhs) {
  return is_within_limits(lhs.shape) && is_within_limits(rhs.shape) &&
         is_within_limits(result_shape(lhs.shape, rhs.shape));
}

MatmulPlan plan_matmul(const ScaledView& lhs, const ScaledView& rhs, DType dtype, int capability) {
  const bool widen = !has_fp8_kernel(lhs.format, rhs.format, capability);
  const DType written = widen && dtype == DType::kFloat16 ? DType::kFloat32 : dtype;
  return {
      .widen = widen,
      .dtype = written,
      // The FP8 kernels take only a 16-bit bias.
      .fuses_bias = lhs.shape.columns > 0 && (widen || written != DType::kFloat32),
      .workspace_bytes =
          has_sizes_within_limits(lhs, rhs) ? MatmulWorkspace(lhs, rhs, written, widen).end : 0,
  };
}

}  // namespace narrowbit
