#include <cstdint>

#include "cuda/gemm/crop.h"
#include "cuda/launch.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kLanes = 32;
constexpr int kRowsPerBlock = 8;
constexpr int kChunksPerLane = 4;
constexpr int kChunkLength = 8;

/// A warp copies a stretch of a row, in 16-bit units whatever the type. Its stores are aligned
/// chunks, which it shifts together from aligned words.
__global__ void __launch_bounds__(kLanes* kRowsPerBlock)
    crop_kernel(View padded, View out, GridOrigin origin) {
  const int64_t matrix = origin.z + blockIdx.z;
  const int64_t row = int64_t{origin.y + blockIdx.y} * kRowsPerBlock + threadIdx.y;
  if (row >= out.shape.rows) return;
  const int units = size_of(out.dtype) / 2;
  const int64_t length = out.shape.columns * units;
  const int64_t start = (matrix * out.shape.rows + row) * length;
  const auto* source = static_cast<const uint16_t*>(padded.data) +
                       (matrix * padded.shape.rows + row) * padded.shape.columns * units;
  auto* const target = static_cast<uint16_t*>(out.data) + start;
  const int64_t head = min(round_up(start, kChunkLength) - start, length);
  const int64_t chunks = (length - head) / kChunkLength;

  const int64_t first = int64_t{blockIdx.x} * kLanes * kChunksPerLane + threadIdx.x;
  const bool is_odd = head % 2 != 0;
  uint32_t words[kChunksPerLane][5] = {};
#pragma unroll
  for (int step = 0; step < kChunksPerLane; ++step) {
    const int64_t chunk = first + int64_t{step} * kLanes;
#pragma unroll
    for (int i = 0; i < 5; ++i) {
      if (chunk < chunks && (i < 4 || is_odd)) {
        words[step][i] =
            __ldg(reinterpret_cast<const uint32_t*>(source) + head / 2 + 4 * chunk + i);
      }
    }
  }
#pragma unroll
  for (int step = 0; step < kChunksPerLane; ++step) {
    const int64_t chunk = first + int64_t{step} * kLanes;
    const auto word = [&](int i) {
      return __funnelshift_r(words[step][i], words[step][i + 1], is_odd ? 16 : 0);
    };
    if (chunk < chunks)
      reinterpret_cast<uint4*>(target + head)[chunk] = {word(0), word(1), word(2), word(3)};
  }

  if (first < head) target[first] = source[first];
  const int64_t tail = head + chunks * kChunkLength + first;
  if (tail < length) target[tail] = source[tail];
}

}  // namespace

Status crop(const View& padded, const View& out, Stream stream) {
  constexpr int64_t kStretchBytes = int64_t{kLanes} * kChunksPerLane * sizeof(uint4);
  return launch_grid("matmul", ceil_div(out.shape.columns * size_of(out.dtype), kStretchBytes),
                     ceil_div(out.shape.rows, kRowsPerBlock), out.shape.matrices(),
                     [&](dim3 grid, GridOrigin origin) {
                       crop_kernel<<<grid, dim3(kLanes, kRowsPerBlock), 0, stream>>>(padded, out,
                                                                                     origin);
                     });
}

}  // namespace narrowbit::cuda
