// A warp takes a row, and picks its values one at a time. After the first, they come from the L1
// cache. That beats a sort for the few experts that a token chooses.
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

/// Orders the values of a row as the result does, the best being the greatest. No key is zero.
__device__ __forceinline__ uint64_t key_of(float value, uint32_t column) {
  const uint32_t bits = bits_of(value);
  const uint32_t ordered = bits > kMagnitudeMask ? ~bits : bits | ~kMagnitudeMask;
  return uint64_t{ordered} << 32 | ~column;
}

__device__ __forceinline__ uint64_t warp_max(uint64_t key) {
  const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(key >> 32));
  const uint32_t low = key >> 32 == high ? static_cast<uint32_t>(key) : 0;
  return uint64_t{high} << 32 | __reduce_max_sync(kAllLanes, low);
}

__global__ void __launch_bounds__(kThreads) top_k_kernel(TopKArgs args) {
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / kWarpSize;
  if (row >= args.rows) return;
  const float* const values = args.values + row * args.columns;
  const int lane = threadIdx.x % kWarpSize;
  uint64_t bound = UINT64_MAX;
  for (int rank = 0; rank < args.count; ++rank) {
    uint64_t best = 0;
#pragma unroll 4
    for (int column = lane; column < args.columns; column += kWarpSize) {
      const uint64_t key = key_of(__ldg(values + column), column);
      if (key <= bound && key > best) best = key;
    }
    best = warp_max(best);
    bound = best - 1;
    if (lane != 0) continue;
    const uint32_t column = ~static_cast<uint32_t>(best);
    args.best[row * args.count + rank] = __ldg(values + column);
    args.indices[row * args.count + rank] = static_cast<int32_t>(column);
  }
}

}  // namespace

Status top_k(const TopKArgs& args, Stream stream) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  return launch_grid(kOp, ceil_div(args.rows, kRowsPerBlock), 1, 1, [&](dim3 grid, GridOrigin) {
    top_k_kernel<<<grid, kThreads, 0, stream>>>(args);
  });
}

}  // namespace narrowbit::cuda
