// How the ragged matmul divides its result among thread blocks and warps.
#pragma once

#include <cstdint>

#include "cuda/gemm/value_product.h"
#include "cuda/group_scan.cuh"

namespace narrowbit::cuda::ampere {

/// A square tile of half the size would be bound by the L2 cache's bandwidth.
inline constexpr int kTileRows = kBandRows;
inline constexpr int kTileColumns = 256;

/// A warp's share of a tile is a square of 4x4 blocks, in which tensor cores work.
inline constexpr int kBlockSide = 16;
inline constexpr int kWarpBlocks = 4;
inline constexpr int kWarpSide = kWarpBlocks * kBlockSide;
static_assert(kTileRows / kWarpSide * (kTileColumns / kWarpSide) * kWarpSize == kThreads);

/// The depth that one stage of the pipeline holds.
inline constexpr int kStageDepth = 2 * kBlockSide;

__device__ __forceinline__ int warp_row() {
  return threadIdx.x / kWarpSize / (kTileColumns / kWarpSide) * kWarpSide;
}

__device__ __forceinline__ int warp_column() {
  return threadIdx.x / kWarpSize % (kTileColumns / kWarpSide) * kWarpSide;
}

/// The part of an operand that a tile multiplies.
struct OperandCorner {
  int32_t matrix;
  int32_t line;  ///< Along the dimension that is not contracted.
  int32_t depth;
};

/// One tile of the result.
struct TileTask {
  int32_t group;
  OperandCorner lhs;
  OperandCorner rhs;
  int32_t depth;    ///< 0 gives zeros.
  int64_t out_row;  ///< Counted through all matrices.
  int32_t rows;     ///< May pass the tile's end. With none, there is no such tile.
};

/// For Ragged::kRows, a row of tiles is a band; those of the rows of no group come last.
__device__ __forceinline__ TileTask task_of_band(const ValueProduct& product, uint32_t index,
                                                 int32_t column) {
  const Band band = find_band(product.groups, index);
  const int32_t lhs_row = product.banded ? index * kBandRows : band.first_row;
  return {
      .group = band.group,
      .lhs = {0, lhs_row, 0},
      .rhs = {band.group, column, 0},
      .depth = band.group < product.groups.count ? static_cast<int32_t>(product.lhs.columns) : 0,
      .out_row = band.first_row,
      .rows = band.rows};
}

/// For Ragged::kDepth.
__device__ __forceinline__ TileTask task_of_group(const ValueProduct& product, uint32_t group,
                                                  int32_t row, int32_t column) {
  const GroupSpan span = find_group(product.groups, group);
  const int32_t start =
      product.banded && span.rows > 0 ? span.first_band * kBandRows : span.first_row;
  // A Hadamard transform spreads a group's last rows over their whole run.
  const auto depth =
      static_cast<int32_t>(product.banded ? round_up(span.rows, kRunLength) : span.rows);
  const int64_t rows = product.out.shape.rows;
  return {.group = span.index,
          .lhs = {0, row, start},
          .rhs = {0, column, start},
          .depth = depth,
          .out_row = group * rows + row,
          .rows = static_cast<int32_t>(rows) - row};
}

}  // namespace narrowbit::cuda::ampere
