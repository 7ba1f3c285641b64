// Casts of *twins*: two plain copies of bfloat16 values that share one tensor scale.
#pragma once

#include "narrowbit/executor.h"
#include "narrowbit/fused.h"
#include "narrowbit/quantize.h"

namespace narrowbit::cuda {

/// Whether `cast_twins` serves a call, which may want peaks too.
bool wants_twins(const QuantizeArgs& args);
bool wants_twins(const FusedArgs& args);

/// Stands in for the tile kernel's launch. The peaks have been cleared.
Status cast_twins(const QuantizeArgs& args, Stream stream);
Status cast_twins(const FusedArgs& args, Stream stream);

}  // namespace narrowbit::cuda
