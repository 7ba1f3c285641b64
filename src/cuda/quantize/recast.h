#pragma once

#include "narrowbit/quantize.h"

namespace narrowbit::cuda {

/// Enqueues the check of a `quantize`, if it has a guess.
Status recast(const QuantizeArgs& args, Stream stream);

}  // namespace narrowbit::cuda
