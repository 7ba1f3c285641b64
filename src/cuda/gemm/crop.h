#pragma once

#include "narrowbit/executor.h"
#include "narrowbit/status.h"
#include "narrowbit/tensor.h"

namespace narrowbit::cuda {

/// Copies the top-left part of each padded matrix to `out`. XLA's own slice of unaligned rows
/// takes four times as long.
Status crop(const View& padded, const View& out, Stream stream);

}  // namespace narrowbit::cuda
