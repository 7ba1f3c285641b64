#include "cuda/attention/tile_map.cuh"
#include "cuda/launch.cuh"

namespace narrowbit::cuda {
namespace {

constexpr const char* kOp = "attention";
constexpr int kBlockThreads = 128;

/// A thread a tile; blockIdx.y chooses the side.
__global__ void summaries_kernel(const __grid_constant__ TileMap map, GridOrigin origin) {
  const TileAxis& axis = blockIdx.y == 0 ? map.queries : map.keys;
  const auto batch_index = static_cast<int32_t>(origin.z + blockIdx.z);
  const int32_t tile = blockIdx.x * kBlockThreads + threadIdx.x;
  if (tile >= axis.tiles) return;
  axis.summaries[int64_t{batch_index} * axis.tiles + tile] =
      summarize(axis.row(batch_index), tile * axis.size, axis.size);
}

/// A thread block a kept tile.
__global__ void ranges_kernel(const __grid_constant__ TileMap map, GridOrigin origin) {
  __shared__ Range range;
  const bool keeps_queries = map.kept == Side::kQueries;
  const TileAxis& kept = keeps_queries ? map.queries : map.keys;
  const TileAxis& moving = keeps_queries ? map.keys : map.queries;
  const int64_t batch_index = origin.z + blockIdx.z;
  const int64_t slot = batch_index * kept.tiles + blockIdx.x;
  const TileSummary own = kept.summaries[slot];
  if (threadIdx.x == 0) range = {moving.length, 0};
  __syncthreads();

  Range met{moving.length, 0};
  for (int32_t tile = threadIdx.x; tile < moving.tiles; tile += kBlockThreads) {
    const TileSummary other = moving.summaries[batch_index * moving.tiles + tile];
    if ((keeps_queries ? map.classify(own, other) : map.classify(other, own)) != TileKind::kEmpty) {
      met = {min(met.begin, tile * moving.size), min((tile + 1) * moving.size, moving.length)};
    }
  }
  atomicMin(&range.begin, met.begin);
  atomicMax(&range.end, met.end);
  __syncthreads();
  if (threadIdx.x == 0) map.ranges[slot] = range.end == 0 ? Range{0, 0} : range;
}

}  // namespace

TileMap::TileMap(const AttentionInputs& inputs, int32_t query_size, int32_t key_size, Side kept,
                 Workspace& workspace)
    : queries(inputs.query_tokens, inputs.spec.queries, query_size),
      keys(inputs.key_tokens, inputs.spec.keys, key_size),
      window(inputs.spec),
      kept(kept) {
  if (!inputs.spec.has_tokens) return;
  const int64_t batch = inputs.spec.batch;
  queries.summaries = workspace.take<TileSummary>(batch * queries.tiles);
  keys.summaries = workspace.take<TileSummary>(batch * keys.tiles);
  ranges = workspace.take<Range>(batch * (kept == Side::kQueries ? queries : keys).tiles);
}

Status TileMap::fill(int64_t batch, cudaStream_t stream) const {
  if (ranges == nullptr) return {};
  const int64_t blocks = ceil_div(std::max(queries.tiles, keys.tiles), kBlockThreads);
  NARROWBIT_RETURN_IF_ERROR(launch_grid(kOp, blocks, 2, batch, [&](dim3 grid, GridOrigin origin) {
    summaries_kernel<<<grid, kBlockThreads, 0, stream>>>(*this, origin);
  }));
  const int64_t kept_tiles = (kept == Side::kQueries ? queries : keys).tiles;
  return launch_grid(kOp, kept_tiles, 1, batch, [&](dim3 grid, GridOrigin origin) {
    ranges_kernel<<<grid, kBlockThreads, 0, stream>>>(*this, origin);
  });
}

}  // namespace narrowbit::cuda
