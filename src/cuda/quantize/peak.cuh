// Measures what a guessed amax is checked against.
#pragma once

#include <cstdint>

#include "core/guess.h"
#include "cuda/quantize/tile.cuh"

namespace narrowbit::cuda {

/// Raises `result`, which starts as zeros, to the peak of the tile.
template <DType kDType>
__device__ __forceinline__ void publish_peak(const Tile<kDType>& tile, bool is_grouped,
                                             Peak* result) {
  float amax = 0.0F;
  float plateau = 0.0F;
  tile.for_each_patch([&](const PatchParts& parts) {
    for (int part = 0; part < 8; ++part) amax = fold_amax(amax, parts[part / 4][part % 4]);
    plateau = fmaxf(plateau, patch_level(parts, is_grouped));
  });
  // Leaving values out is slower, so only a warp that has met an infinity or a NaN does it.
  if (__builtin_expect(__any_sync(kAllLanes, !(amax < INFINITY)), 0)) {
    amax = thread_amax<Direction::kRowwise>(tile, false);
    plateau = 0.0F;
    tile.for_each_patch([&](PatchParts& parts) {
      plateau = fmaxf(plateau, finite_patch_level(parts, is_grouped));
    });
  }

  // Magnitudes order like their bits. The first two warps finish one member each.
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ uint32_t of_warp[2][kWarps];
  const uint32_t warp = threadIdx.x / kWarpSize;
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t amax_bits = __reduce_max_sync(kAllLanes, bits_of(amax));
  const uint32_t plateau_bits = __reduce_max_sync(kAllLanes, bits_of(plateau));
  __syncthreads();  // An earlier call may still be reading.
  if (lane < 2) of_warp[lane][warp] = lane == 0 ? amax_bits : plateau_bits;
  __syncthreads();
  if (warp >= 2) return;
  const uint32_t bits = __reduce_max_sync(kAllLanes, of_warp[warp][lane % kWarps]);
  float* const member = warp == 0 ? &result->amax : &result->plateau;
  if (lane == 0) atomicMax(reinterpret_cast<uint32_t*>(member), bits);
}

}  // namespace narrowbit::cuda
