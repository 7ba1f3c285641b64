// The last step of a parameter's gradient, whose terms come in one row for each band of tokens.
#pragma once

#include "narrowbit/executor.h"
#include "narrowbit/status.h"
#include "narrowbit/tensor.h"

namespace narrowbit::cuda {

/// Adds up the rows of each tensor of `sums` in a fixed order, and may overwrite them. The result
/// is [tensors, columns] of `dtype`. A null `total` is skipped.
Status add_up_bands(const char* op, float* sums, const Shape& shape, DType dtype, void* total,
                    Stream stream);

}  // namespace narrowbit::cuda
