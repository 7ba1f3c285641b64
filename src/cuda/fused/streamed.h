// Sources whose values go straight from registers to memory, if no other result needs a tile.
#pragma once

#include "narrowbit/fused.h"

namespace narrowbit::cuda {

/// Whether `values` is wanted, and a kernel here can write it and any `weight_grads`.
bool can_stream(const FusedArgs& args);

Status stream_values(const FusedArgs& args, Stream stream);

}  // namespace narrowbit::cuda
