// The warp that looks up the scales of folded operands, and bounds the error of each row of a tile.
//
// Folding turned rows a and b into a' = a + e and b' = b + f, so by Cauchy and Schwarz their
// product is off by at most |e| |b'| + (|a'| + |e|) |f|. Each term is also at most the sum of
// the error's magnitudes times the other side's largest code, which is less if few codes lost
// anything.
#pragma once

#include <cstdint>

#include "core/codes.h"
#include "cuda/gemm/hopper/shared.cuh"

namespace narrowbit::hopper {

/// The relative error that folding may add to a row of a tile. With bfloat16's rounding, 1.7e-3,
/// and the tensor cores' truncation, the result stays within 4e-3.
inline constexpr float kFoldingBudget = 3e-3F;

/// A tile's rows of one operand.
struct FoldedRows {
  const FoldedRow* rows;
  int32_t count;

  __device__ __forceinline__ FoldedRows(const Problem& problem, const Operand& operand,
                                        int64_t group, Source source, int32_t count)
      : rows(operand.folded + source.row +
             operand.rows * (problem.grouping == Grouping::kDepth ? group : source.matrix)),
        count(count) {}

  /// This lane's row of those from `first`.
  __device__ __forceinline__ FoldedRow own(int first) const {
    return first + lane() < count ? rows[first + lane()] : FoldedRow{};
  }
};

/// Columns are weighed against the largest, whose scale goes to the rows, so that no square
/// overflows.
__device__ __forceinline__ void bound_errors(const Problem& problem, const FoldedRows& rows,
                                             const FoldedRows& columns, Finish& finish) {
  float largest = 0x1p-126F;
#pragma unroll
  for (int first = 0; first < kTileColumns; first += kWarpSize)
    largest = fmaxf(largest, columns.own(first).scale);
  largest = float_of(__reduce_max_sync(kAllLanes, bits_of(largest)));
  const float reciprocal = decode_e8m0(254 - (bits_of(largest) >> 23));

  float norm = 0.0F;
  float error = 0.0F;
  float peak = 0.0F;
  float sparse_error = 0.0F;
#pragma unroll
  for (int first = 0; first < kTileColumns; first += kWarpSize) {
    const FoldedRow column = columns.own(first);
    const float weight = column.scale * reciprocal;
    finish.column_factors[first + lane()] = weight;
    norm += weight * column.norm * weight * column.norm;
    error += weight * column.error * weight * column.error;
    peak += weight * weight;
    sparse_error += weight * column.error_sum * weight * column.error_sum;
    if (weight < 0x1p-100F && column.norm > 0.0F)
      error = sparse_error = quiet_nan();  // It would underflow.
  }
  FoldedRow own[kTileRows / kWarpSize];
#pragma unroll
  for (int i = 0; i < kTileRows / kWarpSize; ++i) own[i] = rows.own(i * kWarpSize);
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    norm += __shfl_xor_sync(kAllLanes, norm, bit);
    error += __shfl_xor_sync(kAllLanes, error, bit);
    peak += __shfl_xor_sync(kAllLanes, peak, bit);
    sparse_error += __shfl_xor_sync(kAllLanes, sparse_error, bit);
  }
  norm = sqrtf(norm);
  error = sqrtf(error);
  peak = max_value(problem.rhs.element) * sqrtf(peak);
  sparse_error = max_value(problem.lhs.element) * sqrtf(sparse_error);
#pragma unroll
  for (int i = 0; i < kTileRows / kWarpSize; ++i) {
    finish.row_factors[i * kWarpSize + lane()] = own[i].scale * largest;
    finish.error_bounds[i * kWarpSize + lane()] =
        fminf(own[i].error * norm, own[i].error_sum * peak) +
        fminf((own[i].norm + own[i].error) * error, sparse_error);
  }
}

/// By one warp. It takes as long as a shallow tile, so the scheduler does not wait for it.
template <typename Shared>
__device__ __forceinline__ void look_up_folds(const Problem& problem, Shared& shared) {
  shared.for_each_tile([&](Cursor<Shared::kSlots> slot) {
    const Work work = shared.work[slot.stage];
    if (work.steps > 0) {
      bound_errors(problem, {problem, problem.lhs, work.group, work.lhs, work.rows},
                   {problem, problem.rhs, work.group, work.rhs, work.columns},
                   shared.finish[slot.stage]);
    }
    shared.folds_found[slot.stage].arrive();
    shared.tiles.release(slot);
  });
}

}  // namespace narrowbit::hopper
