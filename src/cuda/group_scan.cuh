// The rule of core/group_walk.h for a thread block that wants one band or one group: a whole warp
// calls these, reads the sizes side by side, and gets the same answer in every lane.
#pragma once

#include <cstdint>

#include "core/group_walk.h"
#include "cuda/values.cuh"

namespace narrowbit::cuda {

/// Up to `kBandRows` rows of one group. The rows of no group count as the group `groups.count`.
struct Band {
  int32_t group;
  int32_t first_row;  ///< In the matrix that is not banded.
  int32_t rows;       ///< 0 after the last band.
};

/// A size before it is cut off at the last row. The rows of no group take all that is left.
__device__ __forceinline__ uint32_t claimed_rows(const Groups& groups, uint32_t index) {
  return index < static_cast<uint32_t>(groups.count) ? max(__ldg(groups.sizes + index), 0)
                                                     : INT32_MAX;
}

__device__ __forceinline__ uint32_t bands_of(uint32_t rows) {
  return (rows + kBandRows - 1) / kBandRows;
}

/// Only the group that is found needs cutting off: if an earlier one passes the last row, so does
/// the band. And the groups before a band have too few rows for their sum to overflow.
__device__ __forceinline__ Band find_band(const Groups& groups, uint32_t band) {
  constexpr int kPerLane = 4;  // At most 2^24 bands each, so that a pass sums to at most 2^31.
  const uint32_t lane = threadIdx.x % kWarpSize;
  uint32_t group = 0;
  uint32_t first_row = 0;
  for (uint32_t first = 0; group == first; first += kPerLane * kWarpSize) {
    uint32_t sizes[kPerLane];
    uint32_t own_bands = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      sizes[i] = claimed_rows(groups, first + kPerLane * lane + i);
      own_bands += bands_of(sizes[i]);
    }
    uint32_t end = own_bands;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, end, distance);
      if (lane >= distance) end += earlier;
    }
    end -= own_bands;

    uint32_t passed_groups = 0;
    uint32_t passed_rows = 0;
    uint32_t passed_bands = 0;
#pragma unroll
    for (const uint32_t size : sizes) {
      end += bands_of(size);
      if (end > band) continue;
      ++passed_groups;
      passed_rows += size;
      passed_bands += bands_of(size);
    }
    group += __reduce_add_sync(kAllLanes, passed_groups);
    first_row += __reduce_add_sync(kAllLanes, passed_rows);
    band -= __reduce_add_sync(kAllLanes, passed_bands);
  }
  const uint32_t end_row =
      min(first_row + claimed_rows(groups, group), static_cast<uint32_t>(groups.rows));
  first_row += band * kBandRows;
  const uint32_t rows = min(max(end_row, first_row) - first_row, kBandRows);
  return {static_cast<int32_t>(group), static_cast<int32_t>(first_row), static_cast<int32_t>(rows)};
}

/// As `find_band`, for a whole thread block, and with no rows for a band of no group. One warp
/// searches, since the others' instructions would be taken from the blocks that share the SM.
__device__ __forceinline__ Band find_band_together(const Groups& groups, uint32_t band) {
  __shared__ Band shared;
  if (threadIdx.x < kWarpSize) {
    Band found = find_band(groups, band);
    if (found.group == groups.count) found.rows = 0;
    if (threadIdx.x == 0) shared = found;
  }
  __syncthreads();
  return shared;
}

/// The `first_band` of an empty group means nothing.
__device__ __forceinline__ GroupSpan find_group(const Groups& groups, uint32_t index) {
  const auto all_rows = static_cast<uint32_t>(groups.rows);
  uint32_t first_row = 0;
  uint32_t bands = 0;
  for (uint32_t earlier = threadIdx.x % kWarpSize; earlier < index; earlier += kWarpSize) {
    const uint32_t size = claimed_rows(groups, earlier);
    first_row = min(first_row + size, all_rows);
    bands += bands_of(size);
  }
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    first_row = min(first_row + __shfl_xor_sync(kAllLanes, first_row, bit), all_rows);
  }
  return {static_cast<int32_t>(index), static_cast<int32_t>(first_row),
          static_cast<int32_t>(min(claimed_rows(groups, index), all_rows - first_row)),
          static_cast<int32_t>(__reduce_add_sync(kAllLanes, bands))};
}

}  // namespace narrowbit::cuda
