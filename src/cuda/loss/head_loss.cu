// Hopper's matmul leaves each row as stretches of exponentials. A warp then takes a row, and finds
// its loss and its factor from their sums. Usually it writes only the label's entry of the
// gradient. Last, x takes the factors.
#include <cstdint>

#include "core/cross_entropy.h"
#include "core/head_loss_plan.h"
#include "core/tile_order.h"
#include "cuda/clear.cuh"
#include "cuda/fused/chunk.cuh"
#include "cuda/gemm/hopper/problem.h"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/launch.cuh"
#include "cuda/loss/partial.cuh"

namespace narrowbit::hopper {
namespace {

using cuda::kAllLanes;
using cuda::kWarpSize;
using cuda::SoftmaxMath;
using Values = cuda::Chunk<DType::kBfloat16>;

static_assert(kTileColumns == kWarpSize * Values::kLength, "A warp takes a stretch at once.");

constexpr int kRowsPerBlock = cuda::kThreads / kWarpSize;

/// A factor within this of 1 leaves x room in bfloat16, and so does such an entry in the sums.
constexpr float kMostFactor = 0x1p80F;

/// A class with this share of the softmax is a *peak*. Its gradient is nearly the row's weight.
constexpr float kPeakShare = 15.0F / 16;

__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }

/// How a row's exponentials become its entries of the gradient.
struct Rewrite {
  bool is_whole;  ///< Whether they all take exp(shift - largest) * of_power.
  float largest;
  float of_power;
  int label_column;
  uint32_t label_bits;

  [[nodiscard]] __device__ __forceinline__ float label_entry() const {
    return cuda::widen<DType::kBfloat16>(&label_bits, 0);
  }
};

class Row {
 public:
  __device__ __forceinline__ Row(const View& gradient, const Stretch* stretches, int64_t row)
      : shape_(gradient.shape),
        stretches_(stretches + row),
        count_(static_cast<int>(ceil_div(shape_.columns, kTileColumns))),
        entries_(static_cast<uint16_t*>(gradient.data) + row * shape_.columns) {}

  /// By a warp. The sum of all stretches, and whether any is shifted.
  __device__ __forceinline__ cuda::Partial merge(bool& is_shifted) const {
    cuda::Partial partial;
#pragma unroll 4
    for (int index = lane(); index < count_; index += kWarpSize) {
      const Stretch own = stretch(index);
      partial.raise_to(own.shift);
      partial.powers += own.sum * SoftmaxMath::exp(own.shift - partial.largest);
      // A stretch of zeros needs no factor of its own.
      is_shifted |= own.shift != 0.0F && own.sum != 0.0F;
    }
    partial.merge_warp();
    is_shifted = __any_sync(kAllLanes, static_cast<int>(is_shifted)) != 0;
    return partial;
  }

  /// By a warp. Returns whether the row has a peak besides its label. If so, the sum then counts
  /// the peak as it was stored, which cancels its rounding.
  __device__ __forceinline__ bool sum_peak_as_stored(RowSummary& summary) const {
    const auto unit = [&](int index) {
      return SoftmaxMath::exp(stretch(index).shift - summary.largest);
    };
    const float least = kPeakShare * summary.powers;
    int index = -1;
#pragma unroll 4
    for (int own = lane(); own < count_; own += kWarpSize) {
      if (stretch(own).sum * unit(own) >= least) index = own;
    }
    index = __reduce_max_sync(kAllLanes, index);
    if (index < 0) return false;
    float stored = 0.0F;
    bool is_peak = false;
    const Values powers = Values::widened(load(index));
    for (const float power : powers.values) {
      stored += power;
      is_peak |= power * unit(index) >= least;
    }
    if (__any_sync(kAllLanes, static_cast<int>(is_peak)) == 0) return false;
    for (int bit = 1; bit < kWarpSize; bit *= 2) stored += __shfl_xor_sync(kAllLanes, stored, bit);
    summary.powers += (stored - stretch(index).sum) * unit(index);
    return true;
  }

  /// By a thread block.
  __device__ __forceinline__ void multiply_out(const Rewrite& rewrite) const {
    constexpr int kAtOnce = 8;
    for (int first = warp() * kAtOnce; first < count_; first += kRowsPerBlock * kAtOnce) {
      uint4 bits[kAtOnce];
      float shifts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        bits[i] = load(first + i);
        shifts[i] = stretch(min(first + i, count_ - 1)).shift;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        Values chunk = Values::widened(bits[i]);
        // The product of the two factors may lie outside float32's range.
        const float factor = SoftmaxMath::exp(shifts[i] - rewrite.largest);
#pragma unroll
        for (float& value : chunk.values) value = value * factor * rewrite.of_power;
        cuda::store_chunk(entries_ + column(first + i),
                          rewrite.of_power == 0.0F ? uint4{} : chunk.rounded(), reach(first + i));
      }
    }
  }

  __device__ __forceinline__ void write_label(const Rewrite& rewrite) const {
    if (rewrite.label_column >= 0)
      entries_[rewrite.label_column] = static_cast<uint16_t>(rewrite.label_bits);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ Stretch stretch(int index) const {
    return stretches_[index * shape_.rows];
  }
  [[nodiscard]] __device__ __forceinline__ uint4 load(int stretch) const {
    return cuda::load_chunk(entries_ + column(stretch), reach(stretch));
  }
  static __device__ __forceinline__ int64_t column(int stretch) {
    return int64_t{stretch} * kTileColumns + int64_t{lane()} * Values::kLength;
  }
  [[nodiscard]] __device__ __forceinline__ cuda::Reach reach(int stretch) const {
    return {static_cast<int>(shape_.columns - column(stretch)), true};
  }

  const Shape& shape_;
  const Stretch* stretches_;
  int count_;
  uint16_t* entries_;
};

/// Of a row whose stretches add up to `others`.
__device__ __forceinline__ RowSummary with_label(const cuda::Partial& others, float of_label) {
  const float largest = fmaxf(of_label, others.largest + logf(others.powers));
  return {largest, expf(of_label - largest) + others.powers * expf(others.largest - largest),
          of_label, 0.0F};
}

/// Returns the row's factor. A row that `is_whole` takes it at once, and is left with 1.
__device__ __forceinline__ float plan_rewrite(const RowGradient& rule, const RowSummary& summary,
                                              bool is_whole, Rewrite& rewrite) {
  const float at_label = rule.plain<SoftmaxMath>(summary.of_label) - rule.of_label;
  if (rule.columns == 0 || (rule.of_power == 0.0F && at_label == 0.0F)) {
    // A factor of 0 clears only finite entries.
    rewrite = {.is_whole = !isfinite(summary.powers), .label_column = -1};
    return 0.0F;
  }
  float factor = rule.plain<SoftmaxMath>(0.0F);
  const bool keeps_powers = !is_whole && fabsf(factor) >= 1.0F / kMostFactor &&
                            fabsf(factor) <= kMostFactor && fabsf(at_label / factor) <= kMostFactor;
  if (!keeps_powers) factor = 1.0F;
  rewrite = {!keeps_powers, rule.largest, rule.of_power, rule.label_column,
             cuda::ptx::to_pair<DType::kBfloat16>(at_label / factor, 0.0F)};
  // The label's entry is the largest, so the factor makes up for its rounding.
  const float entry = rewrite.label_entry();
  return keeps_powers && fabsf(entry) >= 1.0F / kMostFactor ? at_label / entry : factor;
}

/// Where a stable sort by labels puts a row. Counting is quadratic, but a trifle beside the matmul.
struct Rank {
  int32_t position = 0;
  int32_t run = 0;  ///< As in `LabelTerm`.

  /// By a warp.
  __device__ __forceinline__ Rank(const CrossEntropy& rows, int32_t row) {
    const int32_t label = rows.labels[row];
    int32_t alike_ahead = 0;
#pragma unroll 8
    for (int64_t other = lane(); other < rows.logits.shape.rows; other += kWarpSize) {
      const int32_t theirs = __ldg(rows.labels + other);
      position += static_cast<int32_t>(theirs < label);
      run += static_cast<int32_t>(theirs == label);
      alike_ahead += static_cast<int32_t>(theirs == label && other < row);
    }
    alike_ahead = __reduce_add_sync(kAllLanes, alike_ahead);
    position = __reduce_add_sync(kAllLanes, position) + alike_ahead;
    run = __reduce_add_sync(kAllLanes, run);
    if (alike_ahead > 0 || label_column(rows, 0, row) < 0) run = 0;
  }
};

/// By a warp. Writes all of the row's results but its entries.
__device__ __forceinline__ Rewrite finish_row(const HeadLossArgs& args, const CrossEntropy& rows,
                                              const Row& row, int32_t index, LabelTerm* terms) {
  const int32_t label = rows.labels[index];
  const float of_label = label_column(rows, 0, index) < 0 ? 0.0F : rows.summaries[index].of_label;
  bool is_shifted = false;
  RowSummary summary = with_label(row.merge(is_shifted), of_label);
  const float loss = loss_of(rows, label, summary);
  // Only labels have remainders, so a peak must not leave its factor to x.
  const bool has_peak = label >= 0 && row.sum_peak_as_stored(summary);
  Rewrite rewrite;
  const float factor = plan_rewrite(RowGradient::of(rows, 0, index, summary), summary,
                                    is_shifted || has_peak, rewrite);
  const Rank rank(rows, index);
  if (lane() == 0) {
    args.losses[index] = loss;
    args.factors[index] = factor;
    args.remainder_classes[rank.position] = rank.run > 0 ? label : -1 - rank.position;
    terms[rank.position] = {index, rank.run, factor, rewrite.label_entry()};
  }
  return rewrite;
}

__global__ void __launch_bounds__(cuda::kThreads)
    finish_rows_kernel(const __grid_constant__ HeadLossArgs args,
                       const __grid_constant__ CrossEntropy rows, const Stretch* stretches,
                       LabelTerm* terms) {
  __shared__ Rewrite rewrites[kRowsPerBlock];
  const auto first = static_cast<int32_t>(blockIdx.x * kRowsPerBlock);
  const int count = min(static_cast<int32_t>(rows.logits.shape.rows) - first, kRowsPerBlock);
  const auto row = [&](int own) { return Row(args.gradient, stretches, first + own); };
  const bool has_row = warp() < count;
  if (has_row) {
    const Rewrite rewrite = finish_row(args, rows, row(warp()), first + warp(), terms);
    if (lane() == 0) rewrites[warp()] = rewrite;
  }
  __syncthreads();
  for (int own = 0; own < count; ++own) {
    if (rewrites[own].is_whole) row(own).multiply_out(rewrites[own]);
  }
  __syncthreads();
  if (has_row && lane() == 0) row(warp()).write_label(rewrites[warp()]);
}

/// A thread takes a chunk of a term's row, and adds up the remainders of its run in their order.
__global__ void __launch_bounds__(cuda::kThreads)
    scale_x_kernel(const __grid_constant__ HeadLossArgs args, const LabelTerm* terms) {
  const int64_t chunks = args.x.shape.columns / Values::kLength;
  const int64_t index = int64_t{blockIdx.x} * cuda::kThreads + threadIdx.x;
  if (index >= args.x.shape.rows * chunks) return;
  const int64_t chunk = index % chunks;
  terms += index / chunks;
  Values remainders{};
  const auto scale = [&](const LabelTerm& term) {
    Values exact =
        Values::widened(__ldg(static_cast<const uint4*>(args.x.data) + term.row * chunks + chunk));
#pragma unroll
    for (float& value : exact.values) value *= term.factor;
    const uint4 bits = exact.rounded();
    const Values rounded = Values::widened(bits);
#pragma unroll
    for (int i = 0; i < Values::kLength; ++i)
      remainders.values[i] += term.entry * (exact.values[i] - rounded.values[i]);
    return bits;
  };
  const LabelTerm own = terms[0];
  static_cast<uint4*>(args.scaled_x)[own.row * chunks + chunk] = scale(own);
#pragma unroll 8
  for (int32_t i = 1; i < own.run; ++i) scale(terms[i]);
  static_cast<uint4*>(args.remainders)[index] = own.run > 0 ? remainders.rounded() : uint4{};
}

Operand describe(const ConstView& matrix, bool depth_last) {
  return {.data = matrix.data,
          .matrices = 1,
          .rows = static_cast<int32_t>(matrix.shape.rows),
          .columns = static_cast<int32_t>(matrix.shape.columns),
          .depth_last = depth_last};
}

}  // namespace

Status head_loss(const HeadLossArgs& args, cuda::Stream stream) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  const Shape& shape = args.gradient.shape;
  if (shape.rows == 0) return {};
  const CrossEntropy rows = rows_of(args);
  const HeadLossLayout layout(shape);
  char* const workspace = static_cast<char*>(args.workspace);
  auto* const stretches = reinterpret_cast<Stretch*>(workspace + layout.stretches);
  auto* const terms = reinterpret_cast<LabelTerm*>(workspace + layout.terms);
  const Problem problem{.groups = {.count = 1},
                        .depth = static_cast<int32_t>(args.x.shape.columns),
                        .lhs = describe(args.x, true),
                        .rhs = describe(args.kernel, args.transposed),
                        .out = args.gradient,
                        .powers = {args.labels, static_cast<int32_t>(shape.columns) - args.padding,
                                   rows.summaries, stretches},
                        .pairs = static_cast<int32_t>(TileOrder(shape.rows, shape.columns).pairs()),
                        .tally = static_cast<Tally*>(args.workspace)};
  NARROWBIT_RETURN_IF_ERROR(cuda::clear_by_kernel(kHeadLossOp, problem.tally, 1, stream));
  NARROWBIT_RETURN_IF_ERROR(launch(problem, stream));
  finish_rows_kernel<<<ceil_div(shape.rows, kRowsPerBlock), cuda::kThreads, 0, stream>>>(
      args, rows, stretches, terms);
  const int64_t chunks = args.x.shape.size() / Values::kLength;
  scale_x_kernel<<<ceil_div(chunks, cuda::kThreads), cuda::kThreads, 0, stream>>>(args, terms);
  return cuda::checked(kHeadLossOp, cudaGetLastError());
}

}  // namespace narrowbit::hopper
