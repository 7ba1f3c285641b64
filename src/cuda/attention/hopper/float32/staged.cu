#include "cuda/attention/hopper/float32/staged.cuh"
#include "cuda/hopper/tensor_map.h"

namespace narrowbit::cuda::ampere::sm90 {
namespace {

constexpr int kChunksPerThread = 4;
constexpr int kChunksPerBlock = kChunksPerThread * kThreads;

__global__ void __launch_bounds__(kThreads)
    stage_kernel(const __grid_constant__ StagedArray staged) {
  const int32_t* const segments = staged.axis.tokens.segments;
  const int64_t token_chunks = staged.source.token_stride / kChunkLength;
  const int64_t first = int64_t{blockIdx.x} * kChunksPerBlock + threadIdx.x;
  uint4 chunks[kChunksPerThread] = {};
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    const int64_t index = first + i * kThreads;
    if (index < staged.part_chunks && (segments == nullptr || segments[index / token_chunks] != 0))
      chunks[i] = __ldg(static_cast<const uint4*>(staged.source.data) + index);
  }
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    const int64_t index = first + i * kThreads;
    if (index >= staged.part_chunks) return;
    if (staged.parts == 1) {
      staged.copy[index] = chunks[i];
    } else {
      const auto [high, low] = Tf32Parts(chunks[i]);
      staged.copy[index] = {high[0], high[1], high[2], high[3]};
      staged.copy[staged.part_chunks + index] = {low[0], low[1], low[2], low[3]};
    }
  }
}

}  // namespace

Status StagedArray::prepare(cudaStream_t stream) {
  // The spec does not say which side has segment ids.
  const bool is_staged = parts > 1 || axis.tokens.segments != nullptr;
  if (is_staged) {
    NARROWBIT_RETURN_IF_ERROR(launch_grid(
        kOp, ceil_div(part_chunks, kChunksPerBlock), 1, 1,
        [&](dim3 grid, GridOrigin) { stage_kernel<<<grid, kThreads, 0, stream>>>(*this); }));
  }
  const void* const data = is_staged ? copy : source.data;
  const std::initializer_list<hopper::MapDimension> outer{
      {axis.length, 2 * source.token_stride, axis.size},
      {parts, 2 * batch * source.batch_stride, parts},
      {heads, 2 * int64_t{source.width}, 1},
      {batch, 2 * source.batch_stride, 1}};
  const int64_t columns = source.width / 2;
  return parts == 1 ? hopper::encode_tf32_map(kOp, map, data, columns, outer)
                    : hopper::encode_tensor_map(kOp, map, data, sizeof(float), columns, outer);
}

}  // namespace narrowbit::cuda::ampere::sm90
