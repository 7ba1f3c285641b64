// The products of fragment.cuh for float32 tiles, in which a value takes two 16-bit words. ldmatrix
// deals those out just as TF32 products want them, so `dot_rows` serves as it is.
#pragma once

#include <cstdint>

#include "cuda/attention/ampere/fragment.cuh"
#include "cuda/ptx/tf32.cuh"

namespace narrowbit::cuda::ampere {

inline constexpr int kPanelFloats = kPanelRowBytes / sizeof(float);

/// Four values, each as the sum of two TF32 numbers.
struct Tf32Parts {
  uint32_t high[4];
  uint32_t low[4];

  Tf32Parts() = default;
  __device__ __forceinline__ explicit Tf32Parts(uint4 values) {
    unpack(values, high);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = float_of(high[i]);
      high[i] = ptx::to_tf32(value);
      low[i] = ptx::to_tf32(value - ptx::from_tf32(high[i]));
    }
  }
};

/// Adds `left` times the 8x16 block `right`, in every strip, to the blocks from `column` on.
template <Tf32 kMode, int kRows, int kColumns, int kStrips>
__device__ __forceinline__ void add_blocks(Fragment<kRows, kColumns>& sums, int column,
                                           const uint4 (&left)[kStrips], uint4 right) {
  const Tf32Parts second(right);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const Tf32Parts first(left[strip]);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      float* const values = sums.blocks[strip][column / kBlockSize].values + 2 * i;
      if constexpr (kMode == Tf32::kRounded) {
        ptx::mma_tf32(values, first.high, second.high + i);
      } else {
        // Tensor cores round their sums toward zero, so a long sum is kept outside them.
        float terms[4] = {};
        ptx::mma_tf32(terms, first.low, second.high + i);
        ptx::mma_tf32(terms, first.high, second.low + i);
        ptx::mma_tf32(terms, first.high, second.high + i);
#pragma unroll
        for (int j = 0; j < 4; ++j) values[j] += terms[j];
      }
    }
  }
}

/// The chunk of a panel that goes to column `column` of four products. Columns of one parity fill
/// whole sectors of memory, and neighbours lie in different banks whatever the swizzle.
__device__ __forceinline__ uint32_t chunk_of(uint32_t column) {
  return ((column & 4) + (column >> 1 & 1)) ^ column % 2 * 3;
}

/// sums += weights . moving, with the columns of `sums` in an order that `for_each_chunk` undoes.
///
/// A sum may take its terms in any order, so lane c of a quad gives the weights that it holds, of
/// rows 2 * c and 2 * c + 1. Quad q reads one chunk of those rows, for column q of four products.
template <Tf32 kMode, int kKept, int kMoving, int kWidth>
__device__ __forceinline__ void add_weighted_rows(Fragment<kKept, kWidth>& sums,
                                                  const Fragment<kKept, kMoving>& weights,
                                                  Tile<kMoving, 2 * kWidth> moving) {
  constexpr int kStrips = Fragment<kKept, kWidth>::kStrips;
  constexpr int kDepth = 8;
  const uint32_t chunk = chunk_of(threadIdx.x % kWarpSize / 4);
  const char* const even_row = moving.chunk(threadIdx.x % 4 * 2, chunk);
  const char* const odd_row = moving.chunk(threadIdx.x % 4 * 2 + 1, chunk);
#pragma unroll
  for (int row = 0; row < kMoving; row += kDepth) {
    uint4 left[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const float* const own =
          weights.blocks[strip][row / kBlockSize].values + row % kBlockSize / 2;
      left[strip] = {bits_of(own[0]), bits_of(own[2]), bits_of(own[1]), bits_of(own[3])};
    }
#pragma unroll
    for (int column = 0; column < kWidth; column += kPanelFloats) {
      const int offset = (column / kPanelFloats * kMoving + row) * kPanelRowBytes;
      const uint4 even = *reinterpret_cast<const uint4*>(even_row + offset);
      const uint4 odd = *reinterpret_cast<const uint4*>(odd_row + offset);
      add_blocks<kMode>(sums, column, left, {even.x, odd.x, even.y, odd.y});
      add_blocks<kMode>(sums, column + kBlockSize, left, {even.z, odd.z, even.w, odd.w});
    }
  }
}

/// Calls `function(values, lane_row, panel, chunk)` for the sums of `add_weighted_rows`.
template <int kRows, int kWidth, typename Function>
__device__ __forceinline__ void for_each_chunk(const Fragment<kRows, kWidth>& sums,
                                               const Function& function) {
  using Sums = Fragment<kRows, kWidth>;
#pragma unroll
  for (int strip = 0; strip < Sums::kStrips; ++strip) {
#pragma unroll
    for (int panel = 0; panel < kWidth / kPanelFloats; ++panel) {
      const Block* const two = sums.blocks[strip] + 2 * panel;
#pragma unroll
      for (int i = 0; i < Block::kValues / 2; ++i) {
        function(float4{two[0][i], two[0][i + 4], two[1][i], two[1][i + 4]},
                 2 * strip + Block::half(i), panel,
                 chunk_of(Sums::first_column() + Block::column(i)));
      }
    }
  }
}

/// Puts the sums of `add_weighted_rows` into the tile at `space`.
template <Tf32 kMode, int kRows, int kWidth>
__device__ __forceinline__ Tile<kRows, 2 * kWidth> gather(const Fragment<kRows, kWidth>& result,
                                                          char* space) {
  const Tile<kRows, 2 * kWidth> tile{space};
  for_each_chunk(result, [&](float4 values, int lane_row, int panel, int chunk) {
    char* const target = tile.chunk(Fragment<kRows, kWidth>::row(lane_row), chunk);
    *reinterpret_cast<float4*>(target + panel * tile.kPanelBytes) = values;
  });
  __syncthreads();
  return tile;
}

}  // namespace narrowbit::cuda::ampere
