// From a warpgroup's sums to the result's values, in registers.
#pragma once

#include <cstdint>

#include "cuda/gemm/hopper/guard.cuh"
#include "cuda/gemm/hopper/main_loops.cuh"
#include "cuda/gemm/hopper/shared.cuh"

namespace narrowbit::hopper {

/// Calls `visit(i, value)` for each of a thread's sums, with the value of its column.
template <typename Visit>
__device__ __forceinline__ void for_each_column(const float* of_columns, const Visit& visit) {
#pragma unroll
  for (int i = 0; i < Sums::kSize; i += 4) {
    const auto pair =
        *reinterpret_cast<const float2*>(of_columns + first_column() + Sums::column(i));
#pragma unroll
    for (int j = 0; j < 4; ++j) visit(i + j, j % 2 == 0 ? pair.x : pair.y);
  }
}

/// Applies the scales of folded operands, and reports the pair of tiles if the bound on any row's
/// error is over budget. Since it is held against the row itself, no cancellation escapes it.
__device__ __forceinline__ void unfold(const Problem& problem, const Work& work,
                                       const Finish& finish, Sums& sums) {
  const float factors[] = {finish.row_factors[first_row()], finish.row_factors[first_row() + 8]};
  float squares[4] = {};
  for_each_column(finish.column_factors, [&](int i, float column_factor) {
    const float weighed = sums[i] * column_factor;
    squares[i % 4] += weighed * weighed;
    sums[i] = weighed * factors[Sums::half(i)];
  });
  bool doubtful = false;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row() + 8 * half;
    float square = squares[2 * half] + squares[2 * half + 1];
    square += __shfl_xor_sync(kAllLanes, square, 1);
    square += __shfl_xor_sync(kAllLanes, square, 2);
    const float least = finish.error_bounds[row] * (1.0F / kFoldingBudget);
    doubtful |= row < work.rows && !(least * least <= square);
  }
  if (doubtful) {
    problem.doubtful[work.pair] = 1;
    problem.tally->any_doubtful = 1;
  }
}

template <bool kFolded>
__device__ __forceinline__ void finish(const Problem& problem, const Work& work,
                                       const Finish& finish, Sums& sums) {
  if (uniform(work.steps) > 0) {
    if constexpr (kFolded) {
      unfold(problem, work, finish, sums);
    } else if (problem.has_tensor_scales()) {
      const float factor = finish.factor;
#pragma unroll
      for (int i = 0; i < Sums::kSize; ++i) sums[i] *= factor;
    }
  }
  if (problem.bias != nullptr) {
    for_each_column(finish.bias, [&](int i, float bias) { sums[i] += bias; });
  }
}

}  // namespace narrowbit::hopper
