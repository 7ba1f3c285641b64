#pragma once

#include "narrowbit/executor.h"
#include "narrowbit/status.h"

namespace narrowbit::cuda {

struct FusedParams;

/// Whether `cast_norm` serves a call.
bool is_plain_norm(const FusedParams& params);

/// Launches the kernel for a `Normalized` source.
Status cast_norm(const FusedParams& params, Stream stream);

}  // namespace narrowbit::cuda
