#pragma once

#include <algorithm>
#include <cstdint>

#include "narrowbit/attention.h"

namespace narrowbit::cuda {

/// Whether the kernel of the key gradients should add up the query gradient too. That saves two
/// products of seven, but takes atomics and three passes over a float32 buffer.
inline bool fusing_query_grad_pays(const AttentionSpec& spec) {
  constexpr int64_t kKeysToBreakEven = 384;
  const bool is_one_sided = std::min(spec.window_left, spec.window_right) <= 0;
  const int64_t keys_seen =
      std::min(is_one_sided ? spec.keys / 2 : spec.keys, spec.window_left + spec.window_right);
  return !spec.deterministic && keys_seen >= kKeysToBreakEven;
}

}  // namespace narrowbit::cuda
