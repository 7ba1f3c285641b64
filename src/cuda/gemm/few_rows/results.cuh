// From the sums of a tile to the result.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "cuda/gemm/few_rows/problem.h"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/memory.cuh"

namespace narrowbit::hopper::few_rows {

/// Where a tile lies.
struct TilePlace {
  uint32_t slab;
  int32_t first_column;

  __device__ __forceinline__ TilePlace(const Tiling& tiling, uint32_t tile)
      : slab(tile / tiling.tiles_per_slab),
        first_column(static_cast<int32_t>(tile % tiling.tiles_per_slab) * tiling.tile_columns) {}
};

__device__ __forceinline__ float* partial_sums(const Problem& problem, uint32_t slot) {
  return problem.partial_sums +
         size_t{slot} * problem.tiling.slab_rows * problem.tiling.tile_columns;
}

/// A slab's part of one column of the result, which may lie past the last.
class ResultColumn {
 public:
  __device__ __forceinline__ ResultColumn(const Problem& problem, const Slab& slab, int32_t column)
      : dtype_(problem.out.dtype),
        pitch_(problem.out.shape.columns * size_of(dtype_)),
        top_(static_cast<char*>(problem.out.data) + slab.first_row * pitch_ +
             int64_t{column} * size_of(dtype_)) {
    if (column >= problem.out.shape.columns) return;
    rows_ = slab.rows;
    if (problem.bias != nullptr) bias_ = load(problem.bias, column);
  }

  /// `factor` is that of the row.
  __device__ __forceinline__ void store(int row, float sum, float factor) const {
    const float value = sum * factor + bias_;
    const uint32_t narrow = dtype_ == DType::kBfloat16
                                ? cuda::ptx::to_pair<DType::kBfloat16>(value, 0.0F)
                                : cuda::ptx::to_pair<DType::kFloat16>(value, 0.0F);
    char* const target = top_ + row * pitch_;
    const bool is_wide = dtype_ == DType::kFloat32;
    cuda::ptx::store_if(row < rows_ && is_wide, target, value);
    cuda::ptx::store_if(row < rows_ && !is_wide, target, static_cast<uint16_t>(narrow));
  }

 private:
  __device__ __forceinline__ float load(const void* values, int32_t index) const {
    if (dtype_ == DType::kFloat32) return static_cast<const float*>(values)[index];
    const uint32_t bits = static_cast<const uint16_t*>(values)[index];
    return dtype_ == DType::kBfloat16 ? float_of(bits << 16) : cuda::ptx::from_float16x2(bits).x;
  }

  DType dtype_;
  int64_t pitch_;
  char* top_;
  int32_t rows_ = 0;
  float bias_ = 0.0F;
};

}  // namespace narrowbit::hopper::few_rows
