#pragma once

#include "narrowbit/quantize.h"

namespace narrowbit::cuda {

/// Enqueues the check of a `quantize`, if it has a guess.
Status recast(const QuantizeArgs& args, Stream stream);

/// As `clear_maxima`, but by a kernel, which the cast can overlap.
Status clear_ahead_of_cast(const char* op, Peak* peaks, int64_t count, cudaStream_t stream);

}  // namespace narrowbit::cuda
