// Where the elements of a tile lie: in swizzled shared memory, and in a warpgroup's registers.
#pragma once

#include <cstdint>

#include "cuda/hopper/pipeline.cuh"

namespace narrowbit::hopper {

/// The TMA's swizzle spans 128 bytes, so a tile is made of panels that wide.
inline constexpr int kPanelRowBytes = 128;

/// The offset in a panel of a row's 16-byte chunk.
__device__ __forceinline__ uint32_t swizzled(uint32_t row, uint32_t chunk) {
  return row * kPanelRowBytes + (chunk ^ row % 8) * 16;
}

/// A warpgroup's 64 x kColumns floats. A thread has rows `first_row()` and that plus 8; its value
/// i is in the row `half(i)` and the column `column(i)` + `first_column()`.
template <int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns / 2;
  float values[kSize];

  static __device__ constexpr int half(int i) { return i / 2 % 2; }
  static __device__ constexpr int column(int i) { return i / 4 * 8 + i % 2; }
  __device__ __forceinline__ float& operator[](int i) { return values[i]; }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = 0.0F;
  }
};

/// Among the rows that the thread block keeps.
__device__ __forceinline__ int warp_row() { return threadIdx.x / kWarpSize * 16; }
__device__ __forceinline__ int first_row() { return warp_row() + lane() / 4; }
__device__ __forceinline__ int first_column() { return threadIdx.x % 4 * 2; }

/// Over the four lanes that share a row.
__device__ __forceinline__ float row_sum(float part) {
  part += __shfl_xor_sync(kAllLanes, part, 1);
  return part + __shfl_xor_sync(kAllLanes, part, 2);
}

}  // namespace narrowbit::hopper
