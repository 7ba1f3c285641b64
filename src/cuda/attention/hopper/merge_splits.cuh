// The results of thread blocks that each saw some of the keys, and their merge into the output.
// The rows of a batch entry are numbered as [key heads, queries, group].
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/attention/hopper/softmax.cuh"
#include "cuda/attention/workspace.h"
#include "narrowbit/attention.h"

namespace narrowbit::hopper {

/// A row's sums over some of the keys are relative to `maximum`, the largest of their logits.
struct alignas(8) PartialRow {
  float maximum;
  float sum;
};

/// Four columns of a row, over some of the keys.
struct RowSums {
  PartialRow row{-kFloatMax, 0.0F};
  float4 columns{};

  __device__ __forceinline__ void add(const RowSums& other) {
    const float maximum = fmaxf(row.maximum, other.row.maximum);
    const float own_decay = ptx::exp2((row.maximum - maximum) * kLog2E);
    const float other_decay = ptx::exp2((other.row.maximum - maximum) * kLog2E);
    const auto mix = [&](float own, float others) {
      return own * own_decay + others * other_decay;
    };
    row = {maximum, mix(row.sum, other.row.sum)};
    columns = {mix(columns.x, other.columns.x), mix(columns.y, other.columns.y),
               mix(columns.z, other.columns.z), mix(columns.w, other.columns.w)};
  }
};

/// Takes no room for a single split, whose results go straight to the output.
struct SplitResults {
  int32_t splits = 0;
  int32_t batch_rows = 0;
  int32_t width = 0;
  PartialRow* rows = nullptr;  ///< [batch, rows, splits]
  float* sums = nullptr;       ///< The same, by the values' width.

  SplitResults() = default;
  SplitResults(const AttentionSpec& spec, int32_t splits, cuda::Workspace& workspace)
      : splits(splits),
        batch_rows(static_cast<int32_t>(spec.query_heads * spec.queries)),
        width(static_cast<int32_t>(spec.value_width)) {
    const int64_t count = splits == 1 ? 0 : spec.batch * batch_rows * splits;
    rows = workspace.take<PartialRow>(count);
    sums = workspace.take<float>(count * width);
  }

  __device__ __forceinline__ void store(const RowSums& part, int64_t batch_index, int32_t row,
                                        int32_t split, int32_t column) const {
    const int64_t slot = (batch_index * batch_rows + row) * splits + split;
    if (column == 0) rows[slot] = part.row;
    *reinterpret_cast<float4*>(sums + slot * width + column) = part.columns;
  }

  [[nodiscard]] __device__ __forceinline__ RowSums load(int64_t batch_index, int32_t row,
                                                        int32_t split, int32_t column) const {
    const int64_t slot = (batch_index * batch_rows + row) * splits + split;
    return {rows[slot], *reinterpret_cast<const float4*>(sums + slot * width + column)};
  }
};

/// Where the sums over all the keys go.
struct RowOutput {
  HeadArray out;
  RowArrays arrays;
  int32_t group;

  explicit RowOutput(const AttentionArgs& args)
      : out(args.out, args.inputs.spec.queries, args.inputs.spec.query_heads,
            args.inputs.spec.value_width),
        arrays(args),
        group(static_cast<int32_t>(args.inputs.spec.group())) {}

  template <DType kDType>
  __device__ __forceinline__ void store(const RowSums& sums, int64_t batch_index, int32_t row,
                                        int32_t column) const {
    const int32_t query = row / group % out.length;
    const int32_t head = row / group / out.length * group + row % group;
    const int64_t head_index = batch_index * out.heads + head;
    const auto total =
        RowTotal::of<true>(sums.row.maximum, sums.row.sum, arrays.sink(true, head_index));
    arrays.store_if(column == 0, head_index * out.length + query, total);
    const auto pair = [&](float first, float second) {
      return ptx::to_pair<kDType>(first * total.factor, second * total.factor);
    };
    const int64_t out_row = (batch_index * out.length + query) * out.heads + head;
    static_cast<uint2*>(out.data)[(out_row * out.width + column) / 4] = {
        pair(sums.columns.x, sums.columns.y), pair(sums.columns.z, sums.columns.w)};
  }
};

/// Enqueues the merge, which overlaps the end of the kernel that writes `parts`.
Status merge_splits(const SplitResults& parts, const RowOutput& output, const AttentionSpec& spec,
                    cudaStream_t stream);

}  // namespace narrowbit::hopper
