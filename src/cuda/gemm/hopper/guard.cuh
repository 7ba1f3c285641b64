// The guard of folded operands: it bounds the error of each row of a tile of the result.
//
// Folding turned rows a and b into a' = a + e and b' = b + f, so by Cauchy and Schwarz their
// product is off by at most |e| |b'| + (|a'| + |e|) |f|.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "core/codes.h"
#include "cuda/gemm/hopper/shared.cuh"

namespace narrowbit::hopper {

/// The relative error that folding may add to a row of a tile. With bfloat16's rounding, 1.7e-3,
/// and the tensor cores' truncation, the result stays within 4e-3.
inline constexpr float kFoldingBudget = 2e-3F;

__device__ __forceinline__ void report_doubt(const Problem& problem, int32_t pair) {
  problem.doubtful[pair] = 1;
  problem.tally->any_doubtful = 1;
}

__device__ __forceinline__ float sum_over_warp(float value) {
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

/// A tile's rows of one operand, and where their factors go.
template <int kRows>
struct FoldedSide {
  const FoldedRow* rows;
  int32_t count;
  float* factors;

  __device__ __forceinline__ void prefetch() const {
    const int row = min(lane() * (kRows / kWarpSize + 1), count - 1);
    if (row >= 0) asm volatile("prefetch.global.L1 [%0];" ::"l"(rows + row));
  }

  __device__ __forceinline__ FoldedRow at(int row) const {
    return row < count ? rows[row] : FoldedRow{};
  }
};

/// By one warp. `down` gives the result's rows, and `across` its columns. Those are weighed against
/// the largest, whose scale goes to the rows, so that no square overflows.
template <int kDown, int kAcross>
__device__ __forceinline__ void bound_errors(const FoldedSide<kDown>& down,
                                             const FoldedSide<kAcross>& across, float* bounds) {
  float largest = 0x1p-126F;
#pragma unroll
  for (int first = 0; first < kAcross; first += kWarpSize) {
    largest = fmaxf(largest, across.at(first + lane()).scale);
  }
  largest = float_of(__reduce_max_sync(kAllLanes, bits_of(largest)));
  const float reciprocal = decode_e8m0(254 - (bits_of(largest) >> 23));

  float norm = 0.0F;
  float error = 0.0F;
#pragma unroll 2
  for (int column = lane(); column < kAcross; column += kWarpSize) {
    const FoldedRow folded = across.at(column);
    const float weight = folded.scale * reciprocal;
    across.factors[column] = weight;
    norm += weight * folded.norm * weight * folded.norm;
    error += weight * folded.error * weight * folded.error;
    if (weight < 0x1p-100F && folded.norm > 0.0F) error = quiet_nan();  // It would underflow.
  }
  norm = sqrtf(sum_over_warp(norm));
  error = sqrtf(sum_over_warp(error));

#pragma unroll 4
  for (int row = lane(); row < kDown; row += kWarpSize) {
    const FoldedRow folded = down.at(row);
    down.factors[row] = folded.scale * largest;
    bounds[row] = folded.error * norm + (folded.norm + folded.error) * error;
  }
}

/// By one warp.
__device__ __forceinline__ void look_up_folds(const Problem& problem, const Work& work,
                                              int32_t group, Finish& finish) {
  const auto rows_of = [&](const Operand& operand, const Source& source) {
    const int64_t set = problem.grouping == Grouping::kDepth ? group : source.matrix;
    return operand.folded + set * operand.rows + source.row;
  };
  const FoldedSide<kTileRows> lhs{rows_of(problem.lhs, work.lhs), work.rows, finish.row_factors};
  const FoldedSide<kTileColumns> rhs{rows_of(problem.rhs, work.rhs), work.columns,
                                     finish.column_factors};
  // One wait for memory, not one for each of the loops.
  lhs.prefetch();
  rhs.prefetch();
  if (problem.transposed) {
    bound_errors(rhs, lhs, finish.error_bounds);
  } else {
    bound_errors(lhs, rhs, finish.error_bounds);
  }
}

/// By one warp, for a transposed tile: a row of the result is then spread over all consumers, so it
/// is checked where they leave it, in bfloat16. Sums of squares may overflow, and are then too
/// large to fail; or underflow, and then fail.
__device__ __forceinline__ void check_staged_rows(const Problem& problem, const Work& work,
                                                  const Finish& finish, const char* panels) {
  constexpr int kChunksPerPanel = kPanelRowBytes / cuda::kChunkBytes;
  constexpr float kLargestNorm = 1e19F;
  bool doubtful = false;
#pragma unroll 1
  for (int row = lane(); row < work.columns; row += kWarpSize) {
    const char* const own = panels + row / kTileRows * 2 * kOutPanelBytes;
    float square = 0.0F;
#pragma unroll 4
    for (int chunk = 0; chunk < work.rows / 8; ++chunk) {
      const auto words =
          *reinterpret_cast<const uint4*>(own + chunk / kChunksPerPanel * kOutPanelBytes +
                                          swizzled(row % kTileRows, chunk % kChunksPerPanel));
      const auto* const pairs = reinterpret_cast<const __nv_bfloat162*>(&words);
      __nv_bfloat162 squares = __hmul2(pairs[0], pairs[0]);
#pragma unroll
      for (int i = 1; i < 4; ++i) squares = __hfma2(pairs[i], pairs[i], squares);
      square += __low2float(squares) + __high2float(squares);
    }
    const float least =
        finish.error_bounds[row] * (1.0F / kFoldingBudget) * finish.column_factors[row];
    doubtful |= !(least <= sqrtf(square) && least <= kLargestNorm);
  }
  if (doubtful) report_doubt(problem, work.pair);
}

}  // namespace narrowbit::hopper
