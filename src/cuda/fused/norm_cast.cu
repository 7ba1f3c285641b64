// Casts a norm's result, in whole tiles across. It has few instructions for each byte, so the
// general kernel's branches and spills would add a quarter to its time.
#include <cstdint>

#include "cuda/fused/norm_cast.h"
#include "cuda/fused/results.cuh"

namespace narrowbit::cuda {
namespace {

using Values = Chunk<DType::kBfloat16>;
using Word = Bfloat16Tile::Word;

/// Leaves the tile in shared memory. Rows past the end stay zeros.
__device__ __forceinline__ void normalize(const FusedParams& params, const TilePlace& place,
                                          const TileSource& rows) {
  const Normalized& norm = params.source.norm;
  __shared__ RowStatistics of_row[kTileSide];
  const auto width = static_cast<uint32_t>(norm.x.shape.columns);
  const Bfloat16Tile tile;
  tile.fetch(static_cast<const Word*>(norm.x.data) + rows.first_row * width + place.column, width,
             rows.rows, kTileSide, true);
  if (const int row = threadIdx.x; row < min(rows.rows, kTileSide)) {
    of_row[row] = statistics_of(norm, rows.first_row + row);
  }
  const int column = threadIdx.x % Bfloat16Tile::kChunksPerRow * Values::kLength;
  const int64_t first = place.tensor * width + place.column + column;
  constexpr Reach kWhole{Values::kLength, true};
  const Values scale = Values::of_parameters(norm.scale, norm.parameter_dtype, first, kWhole);
  const Values bias = Values::of_parameters(norm.bias, norm.parameter_dtype, first, kWhole);
  params.casts.take_turn();
  tile.wait();

#pragma unroll
  for (int step = 0; step < kTileSide; step += Bfloat16Tile::kRowsPerStep) {
    const int row = step + threadIdx.x / Bfloat16Tile::kChunksPerRow;
    const RowStatistics statistics = of_row[row];
    uint4& chunk = tile.chunk(row, column);
    Values x = Values::widened(chunk);
#pragma unroll
    for (int i = 0; i < Values::kLength; ++i) {
      x.values[i] = statistics.normalized(x.values[i], scale.values[i], bias.values[i]);
    }
    if (row < rows.rows) chunk = x.rounded();
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    norm_cast_kernel(const __grid_constant__ FusedParams params, GridOrigin origin) {
  const Shape& shape = params.casts.input.view.shape;
  const TilePlace first = place_in_grid(params, origin, 0);
  normalize(params, first, TileSource(shape, first));
  __syncthreads();
  const TilePlace place = place_in_grid(params, origin, 0);
  measure_and_cast(Bfloat16Tile(), params, place, TileSource(shape, place));
}

}  // namespace

bool is_plain_norm(const FusedParams& params) {
  const SourceParams& source = params.source;
  return source.kind == SourceParams::Kind::kNormalized && source.x.dtype == DType::kBfloat16 &&
         source.width % kTileSide == 0 && params.values == nullptr && !params.casts.input.grouped;
}

Status cast_norm(const FusedParams& params, cudaStream_t stream) {
  return launch_tiles(kFusedOp, params.tiled_half(), [&](dim3 grid, GridOrigin origin) {
    launch_kernel(norm_cast_kernel, params.casts.overlaps(), grid, Bfloat16Tile::kBytes, stream,
                  params, origin);
  });
}

}  // namespace narrowbit::cuda
