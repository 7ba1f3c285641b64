#include <algorithm>
#include <bit>

#include "cuda/attention/hopper/merge_splits.cuh"
#include "cuda/attention/hopper/setup.cuh"
#include "cuda/overlap.cuh"

namespace narrowbit::hopper {
namespace {

/// The splits that a thread loads together.
constexpr int kSplitsAtOnce = 4;

/// 2^`team_shift` neighbouring lanes divide the splits of four columns of a row.
template <DType kDType>
__global__ void __launch_bounds__(cuda::kThreads)
    merge_splits_kernel(SplitResults parts, RowOutput output, int team_shift,
                        cuda::GridOrigin origin) {
  const int team_lanes = 1 << team_shift;
  const int member = lane() & (team_lanes - 1);
  const auto team = static_cast<int32_t>(blockIdx.x * (cuda::kThreads >> team_shift) +
                                         (threadIdx.x >> team_shift));
  const int32_t row = team / (parts.width / 4);
  const int32_t column = team % (parts.width / 4) * 4;
  const int32_t splits = row < parts.batch_rows ? parts.splits : 0;
  const int64_t batch_index = origin.z + blockIdx.z;
  cuda::wait_for_kernel_ahead();

  RowSums sums;
  for (int first = member; first < splits; first += kSplitsAtOnce * team_lanes) {
    RowSums loaded[kSplitsAtOnce];
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) {
      const int split = first + i * team_lanes;
      if (split < splits) loaded[i] = parts.load(batch_index, row, split, column);
    }
#pragma unroll
    for (const RowSums& part : loaded) sums.add(part);
  }
  for (int bit = 1; bit < team_lanes; bit *= 2) {
    const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, bit); };
    const auto [x, y, z, w] = sums.columns;
    sums.add(
        {{other(sums.row.maximum), other(sums.row.sum)}, {other(x), other(y), other(z), other(w)}});
  }
  if (splits != 0 && member == 0) output.store<kDType>(sums, batch_index, row, column);
}

}  // namespace

Status merge_splits(const SplitResults& parts, const RowOutput& output, const AttentionSpec& spec,
                    cudaStream_t stream) {
  auto* const kernel = spec.dtype == DType::kBfloat16 ? merge_splits_kernel<DType::kBfloat16>
                                                      : merge_splits_kernel<DType::kFloat16>;
  const int team_shift = std::bit_width<uint32_t>(
      std::min<int64_t>(ceil_div(parts.splits, kSplitsAtOnce), kWarpSize) - 1);
  const int64_t threads = int64_t{parts.batch_rows} * (parts.width / 4) << team_shift;
  return cuda::launch_grid(kOp, ceil_div(threads, cuda::kThreads), 1, spec.batch,
                           [&](dim3 grid, cuda::GridOrigin origin) {
                             cuda::launch_kernel(kernel, true, grid, 0, stream, parts, output,
                                                 team_shift, origin);
                           });
}

}  // namespace narrowbit::hopper
