// Sources whose values go straight from registers to memory.
#pragma once

#include "narrowbit/fused.h"

namespace narrowbit::cuda {

/// Whether a source's `values` are written here. Gathered rows always are.
bool should_stream(const Source& source, bool has_tile_results);

/// Writes `values`, and any `weight_grads`.
Status stream_values(const FusedArgs& args, Stream stream);

}  // namespace narrowbit::cuda
