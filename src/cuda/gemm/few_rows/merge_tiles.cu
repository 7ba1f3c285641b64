// Adds up the tiles that several thread blocks shared, always in the same order.
//
// blockIdx.x is a block of the main kernel, and stands for the tile of which that block took the
// second part, if there is one. A thread adds four neighbouring sums.
#include <cstdint>

#include "cuda/gemm/few_rows/results.cuh"
#include "cuda/launch.cuh"
#include "cuda/overlap.cuh"

namespace narrowbit::hopper::few_rows {
namespace {

using cuda::kThreads;

constexpr int kSumsPerThread = 4;

__global__ void __launch_bounds__(kThreads)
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
  const auto index = static_cast<int32_t>(blockIdx.y * kThreads + threadIdx.x) * kSumsPerThread;
  const int32_t row = index / tiling.tile_columns;
  if (row >= slab.rows) return;
  const auto load = [&](uint32_t slot) {
    return *reinterpret_cast<const float4*>(partial_sums(problem, slot) + index);
  };
  float4 sums = load(shares.slot(first, tile_start));
#pragma unroll 8
  for (uint32_t block = first + 1; block <= last; ++block) {
    const float4 part = load(2 * block);  // These blocks all start within the tile.
    sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
  }

  const float factor = problem.factors[int64_t{place.slab} * tiling.slab_rows + row];
  const int32_t column = place.first_column + index % tiling.tile_columns;
  const float totals[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
  for (int i = 0; i < kSumsPerThread; ++i) {
    ResultColumn(problem, slab, column + i).store(row, totals[i], factor);
  }
}

}  // namespace

Status merge_tiles(const Problem& problem, uint32_t blocks, cudaStream_t stream) {
  const Tiling& tiling = problem.tiling;
  const dim3 grid(blocks, tiling.slab_rows * tiling.tile_columns / (kThreads * kSumsPerThread));
  return cuda::checked(kOp,
                       launch_overlapping(merge_tiles_kernel, grid, kThreads, 0, stream, problem));
}

}  // namespace narrowbit::hopper::few_rows
