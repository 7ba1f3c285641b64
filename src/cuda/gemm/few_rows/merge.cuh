// Adds up the parts of a tile that several thread blocks shared.
//
// Each warp does so for its own columns. It leaves its sums in the workspace and counts itself in,
// and whichever comes last adds all parts in their order. So no warp waits for another, and the
// result does not depend on which it was.
#pragma once

#include <cstdint>

#include "cuda/gemm/few_rows/block.cuh"
#include "cuda/ptx/counter.cuh"

namespace narrowbit::hopper::few_rows {

/// This warp's index in a table whose every entry has one for each warp of a tile.
__device__ __forceinline__ uint32_t warp_in(const Tiling& tiling, uint32_t entry) {
  const uint32_t block = entry * tiling.blocks_per_tile + __clusterRelativeBlockRank();
  return block * (tiling.block_columns / kWarpColumns) + threadIdx.x / kWarpSize;
}

/// Lane 0 gives the count, and its view of memory, to the warp.
template <typename Count>
__device__ __forceinline__ uint32_t as_warp(const Count& count) {
  __syncwarp();
  const uint32_t value = lane() == 0 ? count() : 0;
  __syncwarp();
  return uniform(static_cast<int>(value));
}

/// Returns whether `sums` now are those of the whole tile. If not, another warp will store it.
template <int kRows>
__device__ __forceinline__ bool merge(const Problem& problem, const Part& part,
                                      Fragment<kRows>& sums) {
  constexpr int kVectors = Fragment<kRows>::kSize / 4;
  const Tiling& tiling = problem.tiling;
  if (part.end_panel - part.first_panel == tiling.panels) return true;
  const uint32_t tile_start = part.tile * tiling.steps_per_tile;
  const Shares& shares = part.shares;
  const uint32_t first = shares.owner(tile_start);
  const uint32_t last = shares.owner(tile_start + tiling.steps_per_tile - 1);
  uint32_t* const arrivals = problem.arrivals + warp_in(tiling, first);
  const auto sums_of = [&](uint32_t share) {
    const uint32_t warp = warp_in(tiling, Shares::slot(share, first));
    return reinterpret_cast<float4*>(problem.partial_sums) + warp * kVectors * kWarpSize + lane();
  };

  // A part that follows another in its share mostly finds the rest done, since they start theirs.
  const bool keeps_own = shares.start(own_share()) < tile_start &&
                         as_warp([&] { return ptx::read_count(arrivals); }) == last - first;
  if (!keeps_own) {
    float4* const own = sums_of(own_share());
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      __stcg(own + i * kWarpSize, {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
    }
    if (as_warp([&] { return ptx::count_up(arrivals); }) != last - first) return false;
    sums.clear();
  }
  constexpr int kPartsAtOnce = kRows <= 16 ? 4 : ceil_div(64, kRows);
#pragma unroll kPartsAtOnce
  for (uint32_t share = first + (keeps_own ? 1 : 0); share <= last; ++share) {
    const float4* const other = sums_of(share);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 vector = __ldcg(other + i * kWarpSize);
      sums[4 * i] += vector.x;
      sums[4 * i + 1] += vector.y;
      sums[4 * i + 2] += vector.z;
      sums[4 * i + 3] += vector.w;
    }
  }
  return true;
}

}  // namespace narrowbit::hopper::few_rows
