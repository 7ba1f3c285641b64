// Adds up the tiles that several thread blocks shared, always in the same order.
//
// blockIdx.x is a block of the main kernel, and stands for the tile of which that block took the
// second part, if there is one. A thread takes a few rows of one column, so that a warp writes
// whole sectors.
#include <cstdint>

#include "cuda/gemm/few_rows/results.cuh"
#include "cuda/launch.cuh"
#include "cuda/overlap.cuh"

namespace narrowbit::hopper::few_rows {
namespace {

constexpr int kRowsPerThread = 8;

__global__ void __launch_bounds__(kMaxTileColumns)
    merge_tiles_kernel(const __grid_constant__ Problem problem) {
  cuda::wait_for_kernel_ahead();
  const Tiling& tiling = problem.tiling;
  const Shares shares = tiling.shares(
      problem.known_slabs != 0 ? problem.known_slabs : *problem.slab_count, problem.processors);
  if (blockIdx.x == 0 || blockIdx.x >= shares.blocks) return;
  const uint32_t tile = shares.start(blockIdx.x) / tiling.steps_per_tile;
  const uint32_t tile_start = tile * tiling.steps_per_tile;
  const uint32_t first = shares.owner(tile_start);
  if (first + 1 != blockIdx.x) return;
  const uint32_t last = shares.owner(tile_start + tiling.steps_per_tile - 1);

  const TilePlace place(tiling, tile);
  const Slab slab = problem.slabs[place.slab];
  const auto first_row = static_cast<int32_t>(blockIdx.y) * kRowsPerThread;
  if (first_row >= slab.rows) return;
  float sums[kRowsPerThread] = {};
  const auto add = [&](uint32_t slot) {
    const float* const own =
        partial_sums(problem, slot) + first_row * tiling.tile_columns + threadIdx.x;
#pragma unroll
    for (int row = 0; row < kRowsPerThread; ++row) sums[row] += own[row * tiling.tile_columns];
  };
  float factors[kRowsPerThread];
#pragma unroll
  for (int row = 0; row < kRowsPerThread; ++row) {
    factors[row] = problem.factors[int64_t{place.slab} * tiling.slab_rows + first_row + row];
  }
  add(shares.slot(first, tile_start));
  // The other blocks, this one first, all start within the tile.
  add(2 * blockIdx.x);
#pragma unroll 3
  for (uint32_t block = blockIdx.x + 1; block <= last; ++block) add(2 * block);

  const ResultColumn column(problem, slab, place.first_column + static_cast<int32_t>(threadIdx.x));
#pragma unroll
  for (int row = 0; row < kRowsPerThread; ++row) {
    column.store(first_row + row, sums[row], factors[row]);
  }
}

}  // namespace

Status merge_tiles(const Problem& problem, uint32_t blocks, cudaStream_t stream) {
  const Tiling& tiling = problem.tiling;
  const dim3 grid(blocks, tiling.slab_rows / kRowsPerThread);
  return cuda::checked(
      kOp, launch_overlapping(merge_tiles_kernel, grid, tiling.tile_columns, 0, stream, problem));
}

}  // namespace narrowbit::hopper::few_rows
