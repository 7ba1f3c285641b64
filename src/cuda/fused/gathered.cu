// Casts gathered rows. The grid goes down one column of tiles after the other. The L2 cache holds
// that much of x, so memory is read once however often a row is named.
#include <cstdint>

#include "cuda/fused/results.cuh"

namespace narrowbit::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, 4)
    gathered_kernel(const __grid_constant__ FusedParams params, GridOrigin origin) {
  const TilePlace place(params.casts.input.view.shape, 0, blockIdx.x, origin.y + blockIdx.y);
  const TileSource rows(params.casts.input, place);
  const int owner = owner_of(rows);
  const Bfloat16Tile tile;
  if (owner >= 0) {
    TileComputer<DType::kBfloat16>(params.source, place, rows, nullptr).start_gathering(tile);
  }
  params.casts.take_turn();
  tile.wait();
  finish_tile(tile, params, place, owner);
}

}  // namespace

Status cast_gathered(const FusedParams& params, cudaStream_t stream) {
  const Shape& shape = params.casts.input.tiled_shape;
  return launch_grid(kFusedOp, ceil_div(shape.rows, kTileSide), ceil_div(shape.columns, kTileSide),
                     1, [&](dim3 grid, GridOrigin origin) {
                       launch_kernel(gathered_kernel, params.casts.overlaps(), grid,
                                     Bfloat16Tile::kBytes, stream, params, origin);
                     });
}

}  // namespace narrowbit::cuda
