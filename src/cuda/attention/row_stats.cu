#include <cmath>

#include "core/visibility.h"
#include "cuda/attention/row_stats.cuh"
#include "cuda/launch.cuh"
#include "cuda/overlap.cuh"
#include "cuda/ptx/tf32.cuh"
#include "cuda/values.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kLanesPerRow = 8;
constexpr int kRowsPerThread = 4;
constexpr int kRowsPerStep = kThreads / kLanesPerRow;
constexpr int kRowsPerBlock = kRowsPerStep * kRowsPerThread;

__device__ constexpr int chunk_length(DType dtype) { return dtype == DType::kFloat32 ? 4 : 8; }

__device__ __forceinline__ float rounded(float value, Tf32Rounding rounding) {
  return rounding == Tf32Rounding::kToNearest ? ptx::nearest_tf32(value)
                                              : ptx::from_tf32(ptx::to_tf32(value));
}

template <DType kDType>
__device__ __forceinline__ float dot(uint4 left_chunk, uint4 right_chunk, bool in_tf32,
                                     Tf32Rounding rounding, float sum) {
  uint32_t left[4];
  uint32_t right[4];
  unpack(left_chunk, left);
  unpack(right_chunk, right);
#pragma unroll
  for (int i = 0; i < chunk_length(kDType); ++i) {
    const float value = widen<kDType>(right, i);
    sum += widen<kDType>(left, i) * (in_tf32 ? rounded(value, rounding) : value);
  }
  return sum;
}

/// A row's log-sum-exp in the two parts that the backward kernels subtract.
__device__ __forceinline__ RowSoftmax softmax_of(const AttentionBackwardArgs& args, int64_t row) {
  if (args.inputs.spec.bias.size() != 0 && args.row_softmax != nullptr) {
    return args.row_softmax[row];
  }
  const float log_sum_exp = args.log_sum_exp[row];
  return {log_sum_exp == kEmptyLogSumExp ? -INFINITY : 0.0F, log_sum_exp};
}

/// blockIdx.x is the pack, so that blocks that run together read whole tokens.
template <DType kDType>
__global__ void __launch_bounds__(kThreads)
    row_stats_kernel(const __grid_constant__ AttentionBackwardArgs args, RowStats stats,
                     Tf32Rounding rounding, GridOrigin origin) {
  let_next_kernel_start();
  const AttentionSpec& spec = args.inputs.spec;
  const int64_t batch_index = origin.z + blockIdx.z;
  const int64_t first_row =
      int64_t{origin.y + blockIdx.y} * kRowsPerBlock + threadIdx.x / kLanesPerRow;
  // A step is a whole number of packs, so a thread stays with one head.
  const int64_t head =
      (blockIdx.x << stats.pack_shift) + (first_row & ((1 << stats.pack_shift) - 1));
  const auto query_of = [&](int step) {
    return (first_row + step * kRowsPerStep) >> stats.pack_shift;
  };
  const int chunks =
      args.out == nullptr ? 0 : static_cast<int>(spec.value_width) / chunk_length(kDType);
  const int lane = threadIdx.x % kLanesPerRow;
  // Delta cancels against products of the output's gradient, so it takes that as they do.
  const bool in_tf32 = kDType == DType::kFloat32 && spec.allows_tf32;

  float sums[kRowsPerThread] = {};
  for (int chunk = lane; chunk < chunks; chunk += kLanesPerRow) {
    uint4 outs[kRowsPerThread];
    uint4 grads[kRowsPerThread];
#pragma unroll
    for (int step = 0; step < kRowsPerThread; ++step) {
      const int64_t token = batch_index * spec.queries + min(query_of(step), spec.queries - 1);
      const int64_t offset = (token * spec.query_heads + head) * chunks + chunk;
      outs[step] = __ldg(static_cast<const uint4*>(args.out) + offset);
      grads[step] = __ldg(static_cast<const uint4*>(args.out_grad) + offset);
    }
#pragma unroll
    for (int step = 0; step < kRowsPerThread; ++step) {
      sums[step] = dot<kDType>(outs[step], grads[step], in_tf32, rounding, sums[step]);
    }
  }

  // Lane i finishes the row of step i.
  float sum = 0.0F;
#pragma unroll
  for (int step = 0; step < kRowsPerThread; ++step) {
#pragma unroll
    for (int bit = 1; bit < kLanesPerRow; bit *= 2)
      sums[step] += __shfl_xor_sync(kAllLanes, sums[step], bit);
    if (lane == step) sum = sums[step];
  }
  const int64_t query = query_of(lane);
  if (lane >= kRowsPerThread || query >= stats.queries) return;
  RowStat stat{float_of(kExponentMask), 0.0F};
  float max_logit = 0.0F;
  if (query < spec.queries) {
    const int64_t slot = (batch_index * spec.query_heads + head) * spec.queries + query;
    const bool real =
        TokenRow(args.inputs.query_tokens, batch_index, spec.queries)[query].segment != 0;
    const RowSoftmax softmax = softmax_of(args, slot);
    const float delta = (real ? sum : 0.0F) -
                        (args.log_sum_exp_grad != nullptr ? args.log_sum_exp_grad[slot] : 0.0F);
    args.delta[slot] = delta;
    if (real && softmax.max_logit != -INFINITY) {
      max_logit = softmax.max_logit;
      stat = {softmax.log_sum * kLog2E, delta};
    }
  }
  const int64_t row = stats.index(batch_index, blockIdx.x, 0) + first_row + lane * kRowsPerStep;
  stats.data[row] = stat;
  if (stats.max_logits != nullptr) stats.max_logits[row] = max_logit;
}

}  // namespace

Status RowStats::fill(const AttentionBackwardArgs& args, cudaStream_t stream,
                      Tf32Rounding rounding) const {
  const AttentionSpec& spec = args.inputs.spec;
  auto* kernel = row_stats_kernel<DType::kBfloat16>;
  if (spec.dtype == DType::kFloat16) kernel = row_stats_kernel<DType::kFloat16>;
  if (spec.dtype == DType::kFloat32) kernel = row_stats_kernel<DType::kFloat32>;
  return launch_grid("attention", packs, ceil_div(queries << pack_shift, kRowsPerBlock), spec.batch,
                     [&](dim3 grid, GridOrigin origin) {
                       kernel<<<grid, kThreads, 0, stream>>>(args, *this, rounding, origin);
                     });
}

}  // namespace narrowbit::cuda
