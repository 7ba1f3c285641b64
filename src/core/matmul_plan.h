#pragma once

#include <cstdint>

#include "narrowbit/matmul.h"

namespace narrowbit {

/// The parts of a matmul's workspace, as byte offsets. cuBLASLt's own part comes first.
struct MatmulWorkspace {
  static constexpr int64_t kCublasBytes = int64_t{32} << 20;

  /// cuBLASLt's scalars for one tensor of the result: the product of the tensor scales, and zero.
  struct Factors {
    alignas(kBufferAlignment) float alpha;
    alignas(kBufferAlignment) float beta;
  };

  MatmulWorkspace(const ScaledView& lhs, const ScaledView& rhs, DType dtype, bool widen);

  Shape lhs_shape;  ///< Of the bfloat16 copy; empty unless the plan widens.
  Shape rhs_shape;
  /// What cuBLASLt writes. If that is larger than the result, it goes here first, and so does the
  /// bias.
  Shape product_shape;
  int64_t lhs_values = kCublasBytes;
  int64_t rhs_values = 0;
  int64_t product = 0;
  int64_t bias = 0;
  int64_t factors = 0;
  int64_t end = 0;
};

/// The shape of lhs * rhs^T.
constexpr Shape result_shape(const Shape& lhs, const Shape& rhs) {
  return {lhs.tensors == 1 ? rhs.tensors : lhs.tensors, lhs.batch, lhs.rows, rhs.rows};
}

/// Planning comes before the checks, and the sizes that they refuse may overflow.
bool has_sizes_within_limits(const ScaledView& lhs, const ScaledView& rhs);

}  // namespace narrowbit
