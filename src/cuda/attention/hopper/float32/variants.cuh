// The shapes of the float32 kernels.
#pragma once

#include <algorithm>

#include "cuda/attention/ampere/float32.cuh"
#include "cuda/hopper/pipeline.cuh"

namespace narrowbit::cuda::ampere::sm90 {

/// A thread block has two warpgroups, each of which is a *team* with 64 kept rows.
inline constexpr int kTeams = 2;
inline constexpr int kTeamRows = hopper::kWarpgroupRows;

/// The columns of a head that are copied and multiplied together. Those that a head lacks are
/// skipped.
inline constexpr int kStripeColumns = 64;
inline constexpr int kStripePanels = kStripeColumns / kPanelFloats;

template <Tf32 kMath, int kMaxWidth>
struct Config {
  static constexpr Tf32 kMode = kMath;
  static constexpr int kStripes = kMaxWidth / kStripeColumns;
  /// The TF32 numbers that stand for a value.
  static constexpr int kParts = kMode == Tf32::kSplit ? 2 : 1;
  /// A moving tile takes 32 KB.
  static constexpr int kMoving = 8192 / kMaxWidth / kParts;

  using Kept = Tile<kTeamRows, 2 * kMaxWidth>;
  using Scores = Fragment<kTeamRows, kMoving>;
};

/// Calls `function` with a call's `Config`.
template <typename Function>
Status dispatch(const AttentionSpec& spec, const Function& function) {
  const auto of_width = [&]<int kWidth>() {
    return spec.allows_tf32 ? function(Config<Tf32::kRounded, kWidth>{})
                            : function(Config<Tf32::kSplit, kWidth>{});
  };
  return std::max(spec.key_width, spec.value_width) <= 128
             ? of_width.template operator()<128>()
             : of_width.template operator()<kMaxHeadWidth>();
}

__device__ __forceinline__ int own_team() { return hopper::uniform(static_cast<int>(threadIdx.y)); }

/// Within its team.
__device__ __forceinline__ int own_warp() { return hopper::uniform(threadIdx.x / kWarpSize); }

}  // namespace narrowbit::cuda::ampere::sm90
