// Attention's argument checks, shared by the back ends.
#pragma once

#include <cstdint>

#include "narrowbit/attention.h"

namespace narrowbit {

/// What holds for every back end.
Status check(const AttentionSpec& spec);

/// The buffers of a call whose spec has passed, for a back end that needs `workspace_bytes`.
Status check(const AttentionArgs& args, int64_t workspace_bytes);
Status check(const AttentionBackwardArgs& args, int64_t workspace_bytes);

}  // namespace narrowbit
