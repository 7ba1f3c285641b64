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

  Shape lhs_shape;  ///< Of the bfloat16 copy.
  Shape rhs_shape;
  int64_t lhs;
  int64_t rhs;
  int64_t factors;
  int64_t end;
};

/// The workspace of a plan that widens.
MatmulWorkspace widening_workspace(const ScaledView& lhs, const ScaledView& rhs);

}  // namespace narrowbit
