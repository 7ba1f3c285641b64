// Measures what a guessed amax is checked against.
#pragma once

#include <cstdint>

#include "core/guess.h"
#include "cuda/quantize/tile.cuh"

namespace narrowbit::cuda {

/// Raises `result`, which starts as zeros, to the largest of the threads' peaks. The thread block
/// synchronizes.
__device__ __forceinline__ void publish_peak(const Peak& peak, Peak* result) {
  // Magnitudes order like their bits. The first two warps finish one member each.
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ uint32_t of_warp[2][kWarps];
  const uint32_t warp = threadIdx.x / kWarpSize;
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t amax_bits = __reduce_max_sync(kAllLanes, bits_of(peak.amax));
  const uint32_t plateau_bits = __reduce_max_sync(kAllLanes, bits_of(peak.plateau));
  __syncthreads();  // An earlier call may still be reading.
  if (lane < 2) of_warp[lane][warp] = lane == 0 ? amax_bits : plateau_bits;
  __syncthreads();
  if (warp >= 2) return;
  const uint32_t bits = __reduce_max_sync(kAllLanes, of_warp[warp][lane % kWarps]);
  float* const member = warp == 0 ? &result->amax : &result->plateau;
  if (lane == 0) atomicMax(reinterpret_cast<uint32_t*>(member), bits);
}

/// Likewise to the peak of a tile.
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
  publish_peak({amax, plateau}, result);
}

/// A thread's share in the peak of bfloat16 chunks, whose neighbours lie in the adjacent lanes. It
/// works on both halves of a word at once, since magnitudes order like their bits.
class ChunkPeak {
 public:
  __device__ __forceinline__ explicit ChunkPeak(bool is_grouped) : is_grouped_(is_grouped) {}

  /// Takes a chunk of each of some adjacent rows, and turns their infinities into NaN, as
  /// `scale_for_fp8` would. The whole warp calls this.
  template <int kRows>
  __device__ __forceinline__ void measure_and_screen(uint4 (&chunks)[kRows]) {
    uint32_t parts[kRows];  // The amaxes of a chunk's even and odd columns.
    uint32_t amax = 0;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      constexpr auto kFold = ptx::fold_amax_x2<DType::kBfloat16>;
      const uint4& chunk = chunks[row];
      parts[row] = kFold(kFold(chunk.x, chunk.y), kFold(chunk.z, chunk.w)) & ~kSigns;
      amax = __vmaxu2(amax, parts[row]);
    }
    if (__builtin_expect(not_finite(amax) != 0, 0)) {  // NOLINT(*-implicit-bool-conversion)
      amax = 0;
      const auto screened = [&](uint32_t word) {
        amax = __vmaxu2(amax, finite_magnitudes(word));
        return word | not_finite(word);
      };
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        uint4& chunk = chunks[row];
        chunk = {screened(chunk.x), screened(chunk.y), screened(chunk.z), screened(chunk.w)};
        parts[row] = finite_magnitudes(parts[row]);
      }
    }
    amax_ = __vmaxu2(amax_, amax);
#pragma unroll
    for (int row = 0; row < kRows; row += 2) raise_plateau(parts[row], parts[row + 1]);
  }

  [[nodiscard]] __device__ __forceinline__ Peak value() const {
    return {packed_amax<DType::kBfloat16, 1>(&amax_), packed_amax<DType::kBfloat16, 1>(&plateau_)};
  }

 private:
  static constexpr uint32_t kSigns = 0x80008000;

  /// The lowest bit of each half that is infinite or NaN.
  static __device__ __forceinline__ uint32_t not_finite(uint32_t word) {
    return (((word & ~kSigns) + 0x00800080) & kSigns) >> 15;
  }

  static __device__ __forceinline__ uint32_t finite_magnitudes(uint32_t word) {
    return word & ~(kSigns | not_finite(word) * 0xFFFF);
  }

  /// `patch_level`, from this lane's parts of a patch's two rows.
  __device__ __forceinline__ void raise_plateau(uint32_t upper, uint32_t lower) {
    uint32_t levels =
        __vminu2(__byte_perm(upper, lower, 0x5410), __byte_perm(upper, lower, 0x7632));
    levels = __vminu2(levels, __shfl_xor_sync(kAllLanes, levels, 1));
    if (!is_grouped_) levels = __vminu2(levels, __byte_perm(levels, 0, 0x1032));
    plateau_ = __vmaxu2(plateau_, levels);
  }

  bool is_grouped_;
  uint32_t amax_ = 0;
  uint32_t plateau_ = 0;
};

}  // namespace narrowbit::cuda
