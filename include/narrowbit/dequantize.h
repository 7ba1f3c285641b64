#pragma once

#include "narrowbit/executor.h"
#include "narrowbit/status.h"
#include "narrowbit/tensor.h"

namespace narrowbit {

/// Decodes the stored values. A Hadamard transform stays applied.
struct DequantizeArgs {
  /// Null `tensor_scales` leaves them out. The rest fits bfloat16, unless `has_arbitrary_scales`.
  ScaledView input;
  /// bfloat16 or float32. Any top-left part of the padded matrices that is a multiple of 8 wide.
  View out;
};

namespace cpu {
Status dequantize(const DequantizeArgs& args, const ParallelFor& parallel_for);
}

namespace cuda {
Status dequantize(const DequantizeArgs& args, Stream stream);
}

}  // namespace narrowbit
