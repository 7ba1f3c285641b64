// What the launches of the matmul for few rows share.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/few_rows_plan.h"

namespace narrowbit::hopper::few_rows {

/// The weights' block scales. Device code would look these up through tables of jumps.
struct WeightScales {
  BlockScale stored;  ///< None if `by_row`, since those wait for the sums.
  bool by_row;
  bool by_tile;
  const char* data;
  int64_t matrix_bytes;

  static WeightScales of(const ScaledView& weights) {
    const Scaling scaling = weights.format.scaling;
    const bool by_row = scaling == Scaling::kRow;
    return {by_row ? BlockScale::kNone : traits_of(scaling).block_scale, by_row,
            scaling == Scaling::kBlock128x128, static_cast<const char*>(weights.scales),
            weights.layout().scale_bytes()};
  }

  [[nodiscard]] NARROWBIT_INLINE const char* of_matrix(int32_t matrix) const {
    return data + matrix * matrix_bytes;
  }
};

struct Problem {
  Tiling tiling;
  uint32_t most_shares;
  /// The number of slabs if all meet the same matrix. Otherwise 0, and staging counts them.
  uint32_t known_slabs;
  ScaledView weights;
  ScaledLayout weight_layout;
  WeightScales weight_scales;
  View out;
  const void* bias;

  // In the workspace. Staging writes all but the last.
  uint32_t* slab_count;
  uint32_t* arrivals;  ///< [kArrivalCounters], which start at zero.
  Slab* slabs;
  float* factors;       ///< [slabs, slab_rows]: the scales that a whole row of the result shares.
  float* amaxes;        ///< Of each row of lhs, if its cast needs them.
  uint32_t* values;     ///< [slabs, panels], and within a panel as `word_of_pair` says.
  float* partial_sums;  ///< [slots, warps], and for each warp as its registers hold them.
};

/// NVFP4 weights are decoded to their values divided by this, which saves a multiplication.
inline constexpr float kNvShrinkage = 256.0F;

/// Cuts lhs into slabs of bfloat16 values, and zeroes the result's rows of no group.
Status stage_rows(const FewRowsArgs& args, const Problem& problem, cudaStream_t stream);

Status multiply(const Problem& problem, uint32_t shares, cudaStream_t stream);

}  // namespace narrowbit::hopper::few_rows
