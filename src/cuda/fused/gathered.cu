// Casts gathered rows. A tile's load waits for its band to be found and then for its indices, so a
// thread block takes a strip of several tiles across, and loads one while it casts the one before.
// The grid goes down one strip after the other. The L2 cache holds a strip of x, so that memory is
// read once however often a row is named.
#include <cstdint>

#include "cuda/fused/results.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kStripTiles = 4;
constexpr int kSharedBytes = 2 * Bfloat16Tile::kBytes;

__global__ void __launch_bounds__(kThreads, 3)
    gathered_kernel(const __grid_constant__ FusedParams params, GridOrigin origin) {
  const int first = static_cast<int>(origin.y + blockIdx.y) * kStripTiles;
  const int end = min(first + kStripTiles, (params.source.width + kTileSide - 1) / kTileSide);
  const auto place_of = [&](int tile) {
    return TilePlace(params.casts.input.view.shape, 0, blockIdx.x, tile);
  };
  const TileSource rows(params.casts.input, place_of(first));
  const int owner = owner_of(rows);
  const auto start_loading = [&](int tile) {
    if (owner < 0 || tile == end) return;
    TileComputer<DType::kBfloat16>(params.source, place_of(tile), rows, nullptr)
        .start_gathering(Bfloat16Tile(tile % 2));
  };
  start_loading(first);
  params.casts.take_turn();
#pragma unroll 1
  for (int tile = first; tile < end; ++tile) {
    // This also waits for the last readers of the other buffer.
    Bfloat16Tile().wait();
    start_loading(tile + 1);
    finish_tile(Bfloat16Tile(tile % 2), params, place_of(tile), owner);
  }
}

}  // namespace

Status cast_gathered(const FusedParams& params, cudaStream_t stream) {
  const Shape& shape = params.casts.input.tiled_shape;
  NARROWBIT_RETURN_IF_ERROR(allow_shared_memory(kFusedOp, gathered_kernel, kSharedBytes));
  const int64_t strips = ceil_div(shape.columns, int64_t{kStripTiles} * kTileSide);
  return launch_grid(kFusedOp, ceil_div(shape.rows, kTileSide), strips, 1,
                     [&](dim3 grid, GridOrigin origin) {
                       launch_kernel(gathered_kernel, params.casts.overlaps(), grid, kSharedBytes,
                                     stream, params, origin);
                     });
}

}  // namespace narrowbit::cuda
