#include "cuda/attention/hopper/float32/staged.cuh"

namespace narrowbit::cuda::ampere::sm90 {
namespace {

/// A thread block for each tile.
__global__ void __launch_bounds__(kBlockThreads)
    stage_kernel(StagedArray staged, GridOrigin origin) {
  const Input& source = staged.source;
  const TileAxis& axis = staged.axis;
  const auto batch_index = static_cast<int32_t>(origin.z + blockIdx.z);
  const auto head = static_cast<int32_t>(blockIdx.x);
  const auto tile = static_cast<int32_t>(origin.y + blockIdx.y);
  const int chunk = threadIdx.x % kPanelChunks;
  const int part_chunks = axis.size * kPanelChunks;
  for (int row = threadIdx.x / kPanelChunks; row < axis.size; row += kRowsPerCopy) {
    const int32_t token = tile * axis.size + row;
    const int width = axis.row(batch_index)[token].segment != 0 ? source.width : 0;
    const uint4* const values = static_cast<const uint4*>(source.data) +
                                source.index(batch_index, token, head) / kChunkLength;
    uint4* const target =
        staged.tile(batch_index, head, tile) + row * kPanelChunks + (chunk ^ row % kPanelChunks);
#pragma unroll 4
    for (int panel = 0; panel < staged.stripes * kStripePanels; ++panel) {
      const int index = panel * kPanelChunks + chunk;
      const auto [high, low] =
          Tf32Parts(index * kChunkLength < width ? __ldg(values + index) : uint4{});
      uint4* const own = target + panel * staged.parts * part_chunks;
      *own = {high[0], high[1], high[2], high[3]};
      if (staged.parts == 2) own[part_chunks] = {low[0], low[1], low[2], low[3]};
    }
  }
}

}  // namespace

Status StagedArray::fill(cudaStream_t stream) const {
  return launch_grid(kOp, heads, axis.tiles, batch, [&](dim3 grid, GridOrigin origin) {
    stage_kernel<<<grid, kBlockThreads, 0, stream>>>(*this, origin);
  });
}

}  // namespace narrowbit::cuda::ampere::sm90
