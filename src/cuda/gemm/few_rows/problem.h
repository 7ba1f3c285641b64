// What the three launches of the matmul for few rows share.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/few_rows_plan.h"

namespace narrowbit::hopper::few_rows {

/// The weights' block scales. Device code would look these up through tables of jumps.
struct WeightScales {
  BlockScale stored;
  bool by_tile;
  int32_t row_bytes;  ///< In a panel, unless `by_tile`.
  int64_t matrix_bytes;

  static WeightScales of(const ScaledLayout& layout) {
    const Scaling scaling = layout.format.scaling;
    return {traits_of(scaling).block_scale, scaling == Scaling::kBlock128x128,
            is_nv(scaling) ? 8 : 4, layout.scale_bytes()};
  }
};

struct Problem {
  Tiling tiling;
  uint32_t processors;
  /// The number of slabs if all meet the same matrix. Otherwise 0, and the first launch counts
  /// them.
  uint32_t known_slabs;
  ScaledView weights;
  ScaledLayout weight_layout;
  WeightScales weight_scales;
  View out;
  const void* bias;

  // In the workspace. The first launch writes all but the last.
  uint32_t* slab_count;
  Slab* slabs;
  float* factors;       ///< [slabs, slab_rows]: the scales that a whole row of the result shares.
  uint32_t* values;     ///< [slabs, panels], and within a panel as `word_of_pair` says.
  float* partial_sums;  ///< [slots, slab_rows, tile_columns]
};

/// NVFP4 weights are decoded to their values divided by this, which saves a multiplication.
inline constexpr float kNvShrinkage = 256.0F;

/// Cuts lhs into slabs of bfloat16 values, and zeroes the result's rows of no group.
Status stage_rows(const FewRowsArgs& args, const Problem& problem, cudaStream_t stream);

/// Writes the tiles that one thread block sums alone, and the partial sums of the others.
Status multiply(const Problem& problem, uint32_t blocks, cudaStream_t stream);

/// Writes those others.
Status merge_tiles(const Problem& problem, uint32_t blocks, cudaStream_t stream);

/// For a kernel that calls `wait_for_kernel_ahead` before it reads what that one wrote.
template <typename Params>
cudaError_t launch_overlapping(void (*kernel)(Params), dim3 grid, int threads, size_t shared_bytes,
                               cudaStream_t stream, const Params& params) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes, stream, &overlap, 1};
  return cudaLaunchKernelEx(&config, kernel, params);
}

}  // namespace narrowbit::hopper::few_rows
