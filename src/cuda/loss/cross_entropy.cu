// A thread block takes a row. One sweep summarizes it, and a second one writes its gradient. That
// goes backwards, so that it starts on what the first left in the caches.
#include <algorithm>
#include <cstdint>

#include "core/cross_entropy.h"
#include "core/cross_entropy_checks.h"
#include "core/dispatch.h"
#include "cuda/fused/chunk.cuh"
#include "cuda/launch.cuh"
#include "cuda/loss/softmax_math.cuh"

namespace narrowbit::cuda {
namespace {

constexpr const char* kOp = "cross_entropy";

constexpr int kMaxThreads = 1024;
/// The chunks that a thread loads at once.
constexpr int kStep = 4;

/// The part of a `RowSummary` that threads add up.
struct Partial {
  float largest = -kFloatMax;
  float powers = 0.0F;
  float total = 0.0F;

  __device__ __forceinline__ void raise_to(float logit) {
    const float raised = fmaxf(largest, logit);
    powers *= SoftmaxMath::exp(largest - raised);
    largest = raised;
  }

  __device__ __forceinline__ void merge_warp() {
    float of_warp = largest;
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      of_warp = fmaxf(of_warp, __shfl_xor_sync(kAllLanes, of_warp, bit));
    }
    raise_to(of_warp);
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      powers += __shfl_xor_sync(kAllLanes, powers, bit);
      total += __shfl_xor_sync(kAllLanes, total, bit);
    }
  }

  __device__ __forceinline__ void merge_block() {
    __shared__ float3 of_warps[kWarpSize];
    const uint32_t lane = threadIdx.x % kWarpSize;
    merge_warp();
    if (lane == 0) of_warps[threadIdx.x / kWarpSize] = {largest, powers, total};
    __syncthreads();
    const float3 own = of_warps[lane];
    *this = lane < blockDim.x / kWarpSize ? Partial{own.x, own.y, own.z} : Partial{};
    merge_warp();
  }
};

template <DType kDType>
class Row {
 public:
  __device__ __forceinline__ Row(const CrossEntropy& rows, int64_t row)
      : rows_(rows),
        columns_(static_cast<int>(rows.logits.shape.columns)),
        logits_(static_cast<const Word*>(rows.logits.data) + row * columns_) {}

  /// Every thread gets the summary.
  __device__ __forceinline__ RowSummary summarize(int label_column) const {
    const float of_label = label_column < 0 ? 0.0F : logit_at(label_column);
    Partial partial;
    for (int step = 0; step < steps(); ++step) {
      for_each_chunk(step, [&](int column, Values& chunk) { add(column, chunk, partial); });
    }
    partial.merge_block();
    return {partial.largest, partial.powers, of_label,
            rows_.label_smoothing == 0.0F ? 0.0F : partial.total};
  }

  /// A thread overwrites only what it alone reads.
  __device__ __forceinline__ void write_gradient(const RowGradient& rule,
                                                 Bits<kDType>* gradient) const {
    for (int step = steps() - 1; step >= 0; --step) {
      for_each_chunk(step, [&](int column, Values& chunk) {
        rule.apply<SoftmaxMath>(rows_.softcap, column, chunk.values);
        store_chunk(gradient + column, chunk.rounded(), reach(column));
      });
    }
  }

 private:
  using Word = Bits<kDType>;
  using Values = Chunk<kDType>;
  static constexpr int kLength = Values::kLength;

  __device__ __forceinline__ int steps() const {
    return (columns_ - 1) / static_cast<int>(kStep * kLength * blockDim.x) + 1;
  }

  __device__ __forceinline__ Reach reach(int column) const {
    return {columns_ - column, columns_ % kLength == 0};
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_chunk(int step, const Visit& visit) const {
    const auto column_of = [&](int i) {
      const uint32_t column = ((step * kStep + i) * blockDim.x + threadIdx.x) * kLength;
      return static_cast<int>(min(column, static_cast<uint32_t>(columns_)));
    };
    uint4 bits[kStep];
#pragma unroll
    for (int i = 0; i < kStep; ++i)
      bits[i] = load_chunk(logits_ + column_of(i), reach(column_of(i)));
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      Values chunk = Values::widened(bits[i]);
      visit(column_of(i), chunk);
    }
  }

  __device__ __forceinline__ float logit_at(int column) const {
    const uint32_t word = logits_[column];
    const float logit = widen<kDType>(&word, 0);
    return rows_.softcap == 0.0F ? logit : capped<SoftmaxMath>(logit, rows_.softcap);
  }

  __device__ __forceinline__ void add(int column, Values& chunk, Partial& partial) const {
    const int count = classes_of(rows_) - column;
    if (rows_.softcap != 0.0F) {
#pragma unroll
      for (float& logit : chunk.values) logit = capped<SoftmaxMath>(logit, rows_.softcap);
    }
    if (rows_.label_smoothing != 0.0F) {
#pragma unroll
      for (int i = 0; i < kLength; ++i) partial.total += i < count ? chunk.values[i] : 0.0F;
    }
    if (count < kLength) {
#pragma unroll
      for (int i = 0; i < kLength; ++i) chunk.values[i] = i < count ? chunk.values[i] : -INFINITY;
    }
    float largest = chunk.values[0];
#pragma unroll
    for (const float logit : chunk.values) largest = fmaxf(largest, logit);
    partial.raise_to(largest);
#pragma unroll
    for (const float logit : chunk.values)
      partial.powers += SoftmaxMath::exp(logit - partial.largest);
  }

  const CrossEntropy& rows_;
  int columns_;
  const Word* logits_;
};

template <DType kDType>
__global__ void __launch_bounds__(kMaxThreads, 1)
    cross_entropy_kernel(const __grid_constant__ CrossEntropyArgs args, GridOrigin origin) {
  const CrossEntropy& rows = args.rows;
  const Shape& shape = rows.logits.shape;
  const int64_t tensor = origin.z + blockIdx.z;
  const int64_t row = (tensor * shape.batch + origin.y + blockIdx.y) * shape.rows + blockIdx.x;
  const Row<kDType> logits(rows, row);
  const RowSummary summary =
      args.is_summarized ? rows.summaries[row] : logits.summarize(label_column(rows, tensor, row));
  if (threadIdx.x == 0) {
    if (!args.is_summarized) rows.summaries[row] = summary;
    if (args.losses != nullptr) args.losses[row] = loss_of(rows, rows.labels[row], summary);
  }
  if (args.gradient == nullptr) return;
  logits.write_gradient(RowGradient::of(rows, tensor, row, summary),
                        static_cast<Bits<kDType>*>(args.gradient) + row * shape.columns);
}

/// Two sweeps want few rows in flight, so that the caches hold them. A single one wants many
/// blocks, so that one's merge hides behind the others' loads.
int threads_for(const CrossEntropyArgs& args) {
  if (args.is_summarized && args.gradient == nullptr) return kWarpSize;
  const bool sweeps_twice = !args.is_summarized && args.gradient != nullptr;
  const ConstView& logits = args.rows.logits;
  const int64_t steps = ceil_div(logits.shape.columns * size_of(logits.dtype), kStep * kChunkBytes);
  const int64_t wanted = round_up(ceil_div(steps, 2), kWarpSize);
  return static_cast<int>(std::min<int64_t>(wanted, sweeps_twice ? kMaxThreads : kThreads));
}

}  // namespace

Status cross_entropy(const CrossEntropyArgs& args, Stream stream) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  const Shape& shape = args.rows.logits.shape;
  return dispatch(args.rows.logits.dtype, [&]<DType kDType>() {
    return launch_grid(kOp, shape.rows, shape.batch, shape.tensors, [&](dim3 grid, GridOrigin at) {
      cross_entropy_kernel<kDType><<<grid, threads_for(args), 0, stream>>>(args, at);
    });
  });
}

}  // namespace narrowbit::cuda
