// The two passes, for calls that have been checked.
#pragma once

#include <cstdint>

#include "narrowbit/attention.h"

namespace narrowbit::cuda::ampere {

int64_t forward_workspace_bytes(const AttentionSpec& spec);
Status forward(const AttentionArgs& args, Stream stream);

int64_t backward_workspace_bytes(const AttentionSpec& spec);
Status backward(const AttentionBackwardArgs& args, Stream stream);

}  // namespace narrowbit::cuda::ampere
