// The kernels of the backward pass.
#pragma once

#include "cuda/attention/hopper/setup.cuh"
#include "cuda/attention/row_stats.cuh"

namespace narrowbit::hopper {

using cuda::RowStats;

/// The query rows of a step of `key_grads`: as many as fit in registers beside the gradients.
constexpr int query_step_rows(Variant variant) {
  if (variant.value_width == 192 && !variant.is_pairwise) return 80;
  if (variant.key_width > 128) return variant.is_pairwise && variant.key_width == 256 ? 32 : 48;
  return variant.key_width == 64 && !variant.is_pairwise ? 128 : 64;
}

/// The widest keys for which `key_grads` can give the query gradient too.
inline constexpr int kMaxFusedKeyWidth = 128;

/// How `key_grads` divides its work. Either choice makes the order of summation vary.
struct KeyGradsPlan {
  bool with_query_grad;
  int32_t splits;  ///< The blocks among which the query heads of a key head are divided.
};

/// It first fills `stats`.
Status key_grads(const AttentionBackwardArgs& args, const RowStats& stats, KeyGradsPlan plan,
                 Launch& launch);

/// After `key_grads`.
Status query_grad(const AttentionBackwardArgs& args, const RowStats& stats, Launch& launch);

/// All three gradients and `args.delta`, if `is_narrow_band` and the call has all the keys.
Status band_grads(const AttentionBackwardArgs& args, Launch& launch);

}  // namespace narrowbit::hopper
