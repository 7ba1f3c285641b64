// From the sums of a tile to the result.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "cuda/gemm/few_rows/block.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/memory.cuh"

namespace narrowbit::hopper::few_rows {

/// What all rows of one column of the result share. It may lie past the last.
struct ResultColumn {
  int32_t rows = 0;
  float scale = 1.0F;
  float bias = 0.0F;

  __device__ __forceinline__ ResultColumn(const Problem& problem, const Slab& slab,
                                          int32_t column) {
    if (column >= problem.out.shape.columns) return;
    rows = slab.rows;
    if (problem.weight_scales.by_row) {
      scale = reinterpret_cast<const float*>(problem.weight_scales.of_matrix(slab.matrix))[column];
    }
    if (problem.bias == nullptr) return;
    if (problem.out.dtype == DType::kFloat32) {
      bias = static_cast<const float*>(problem.bias)[column];
      return;
    }
    const uint32_t bits = static_cast<const uint16_t*>(problem.bias)[column];
    bias =
        problem.out.dtype == DType::kBfloat16 ? float_of(bits << 16) : ptx::from_float16x2(bits).x;
  }
};

__device__ __forceinline__ uint32_t narrowed(DType dtype, float2 values) {
  return dtype == DType::kBfloat16 ? ptx::to_pair<DType::kBfloat16>(values.x, values.y)
                                   : ptx::to_pair<DType::kFloat16>(values.x, values.y);
}

/// A thread's two rows of weights are an even column of the result and the next.
template <int kRows>
__device__ __forceinline__ void store_results(const Problem& problem, const TilePlace& place,
                                              Fragment<kRows>& sums) {
  constexpr int kOwnRows = kRows / 4;
  const auto row_of = [](int i) { return first_column() + i / 2 * 8 + i % 2; };
  const View& out = problem.out;
  const Slab slab = problem.slabs[place.slab];
  const int32_t column = place.first_column + (Seat::first_row() & ~1);
  const ResultColumn even(problem, slab, column);
  const ResultColumn odd(problem, slab, column + 1);
  const bool is_swapped = Seat::first_row() % 2 == 1;

  float2 values[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    const float factor = problem.factors[int64_t{place.slab} * kRows + row_of(i)];
    const float first = sums[i / 2 * 4 + i % 2];
    const float second = sums[i / 2 * 4 + i % 2 + 2];
    // The scales meet first, since a huge one and a tiny one may cancel.
    values[i] = {(is_swapped ? second : first) * (factor * even.scale) + even.bias,
                 (is_swapped ? first : second) * (factor * odd.scale) + odd.bias};
  }

  const int64_t pitch = out.shape.columns * size_of(out.dtype);
  char* const top =
      static_cast<char*>(out.data) + slab.first_row * pitch + int64_t{column} * size_of(out.dtype);
  const bool is_wide = out.dtype == DType::kFloat32;
  if (!is_wide && out.shape.columns % 2 == 0) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      ptx::store_if(row_of(i) < even.rows, top + row_of(i) * pitch,
                    float_of(narrowed(out.dtype, values[i])));
    }
    return;
  }
  // Other results take a short loop, and for that a copy that need not stay in registers.
  float2 copy[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) copy[i] = values[i];
#pragma unroll 8
  for (int i = 0; i < kOwnRows; ++i) {
    const int row = row_of(i);
    char* const target = top + row * pitch;
    if (is_wide) {
      ptx::store_if(row < even.rows, target, copy[i].x);
      ptx::store_if(row < odd.rows, target + sizeof(float), copy[i].y);
    } else {
      const uint32_t pair = narrowed(out.dtype, copy[i]);
      ptx::store_if(row < even.rows, target, static_cast<uint16_t>(pair));
      ptx::store_if(row < odd.rows, target + sizeof(uint16_t), static_cast<uint16_t>(pair >> 16));
    }
  }
}

}  // namespace narrowbit::hopper::few_rows
