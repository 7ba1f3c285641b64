// A warp holds a row in its registers, and picks the values one at a time. That beats a sort for
// the few experts that a token chooses.
#include <cstdint>

#include "core/routing_checks.h"
#include "cuda/launch.cuh"
#include "cuda/values.cuh"
#include "narrowbit/routing.h"
#include "narrowbit/tensor.h"

namespace narrowbit::cuda {
namespace {

constexpr const char* kOp = "top_k";
constexpr int kRowsPerBlock = kThreads / kWarpSize;

/// Orders like the value, and is never 0, which stands for none.
__device__ __forceinline__ uint32_t key_of(float value) {
  const uint32_t bits = bits_of(value);
  return max(bits > kMagnitudeMask ? ~bits : bits | ~kMagnitudeMask, 1U);
}

template <int kPerLane>
__global__ void __launch_bounds__(kThreads) top_k_kernel(TopKArgs args) {
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / kWarpSize;
  if (row >= args.rows) return;
  const float* const values = args.values + row * args.columns;
  const int lane = threadIdx.x % kWarpSize;
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int column = i * kWarpSize + lane;
    keys[i] = column < args.columns ? key_of(__ldg(values + column)) : 0;
  }
  int own = 0;  // Each lane keeps the column of the rank that is its number.
  for (int rank = 0; rank < args.count; ++rank) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t key : keys) best = max(best, key);
    best = __reduce_max_sync(kAllLanes, best);
    int column = kMaxTopKColumns;
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i)
      column = keys[i] == best ? i * kWarpSize + lane : column;
    column = __reduce_min_sync(kAllLanes, column);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = column == i * kWarpSize + lane ? 0 : keys[i];
    if (rank == lane) own = column;
  }
  if (lane >= args.count) return;
  args.best[row * args.count + lane] = __ldg(values + own);
  args.indices[row * args.count + lane] = own;
}

/// Launches the kernel with the fewest registers that hold a row.
template <int kPerLane = 2>
void launch(const TopKArgs& args, dim3 grid, cudaStream_t stream) {
  if constexpr (kPerLane * kWarpSize < kMaxTopKColumns) {
    if (args.columns > kPerLane * kWarpSize) return launch<2 * kPerLane>(args, grid, stream);
  }
  top_k_kernel<kPerLane><<<grid, kThreads, 0, stream>>>(args);
}

}  // namespace

Status top_k(const TopKArgs& args, Stream stream) {
  static_assert(kMaxTopKCount == kWarpSize);
  NARROWBIT_RETURN_IF_ERROR(check(args));
  return launch_grid(kOp, ceil_div(args.rows, kRowsPerBlock), 1, 1,
                     [&](dim3 grid, GridOrigin) { launch(args, grid, stream); });
}

}  // namespace narrowbit::cuda
