// The backward pass's arguments, and its arithmetic between the products: from dot products to
// probabilities and their gradients.
#pragma once

#include <cstdint>

#include "cuda/attention/ampere/scores.cuh"
#include "cuda/attention/fusion.h"
#include "cuda/ptx/math.cuh"

namespace narrowbit::cuda::ampere {

/// Q and dO, or K and V.
struct SideInputs {
  Input key_like;
  Input value_like;

  static SideInputs of(const AttentionBackwardArgs& args, bool of_queries) {
    const HeadArrays arrays(args.inputs.spec);
    if (of_queries) return {arrays.like_query(args.inputs.query), arrays.like_out(args.out_grad)};
    return {arrays.like_key(args.inputs.key), arrays.like_value(args.inputs.value)};
  }
};

template <Side kSide>
struct BackwardParams {
  static constexpr bool kKeepsQueries = kSide == Side::kQueries;

  Sweep<kSide> sweep;
  Scoring scoring;
  RowStats stats;
  SideInputs kept;
  SideInputs moving;
  Output key_like_grad;
  Output value_grad;  ///< Where keys are kept.
  float* bias_grad;   ///< Where queries are kept; or null.
  PairShape bias_grad_shape;
  int32_t group;

  BackwardParams(const AttentionBackwardArgs& args, const Sweep<kSide>& sweep,
                 const RowStats& stats)
      : sweep(sweep),
        scoring(args.inputs),
        stats(stats),
        kept(SideInputs::of(args, kKeepsQueries)),
        moving(SideInputs::of(args, !kKeepsQueries)),
        key_like_grad(kKeepsQueries ? HeadArrays(args.inputs.spec).like_query(args.query_grad)
                                    : HeadArrays(args.inputs.spec).like_key(args.key_grad)),
        value_grad(HeadArrays(args.inputs.spec).like_value(args.value_grad)),
        bias_grad(kKeepsQueries && args.inputs.spec.bias_grad.size() != 0 ? args.bias_grad
                                                                          : nullptr),
        bias_grad_shape(args.inputs.spec.bias_grad),
        group(static_cast<int32_t>(args.inputs.spec.group())) {}
};

/// Zeroes the results that thread blocks add to: the bias's gradient, and with `shares_float32` the
/// query's.
inline Status clear_sums(const AttentionBackwardArgs& args, bool shares_float32,
                         cudaStream_t stream) {
  const AttentionSpec& spec = args.inputs.spec;
  const auto clear = [&](void* data, int64_t count) {
    return count == 0 ? Status{}
                      : checked(kOp, cudaMemsetAsync(data, 0, count * sizeof(float), stream));
  };
  NARROWBIT_RETURN_IF_ERROR(clear(args.bias_grad, spec.bias_grad.size()));
  return clear(args.query_grad,
               shares_float32 ? spec.batch * spec.queries * spec.query_heads * spec.key_width : 0);
}

/// Whether the run that keeps keys should give the query gradient too. A bias's gradient takes the
/// run that keeps queries anyway.
inline bool sharing_pays(const AttentionSpec& spec) {
  return spec.bias_grad.size() == 0 && fusing_query_grad_pays(spec);
}

/// The statistics of the queries, where those are a tile's rows. They stay in registers.
template <int kKept, int kMoving>
class KeptStats {
 public:
  static constexpr int kStageBytes = 0;

  __device__ __forceinline__ KeptStats(const RowStats& stats, const Place& place, char* /*space*/) {
    const RowStat* const tile =
        stats.data + stats.index(place.batch_index, place.head, place.tile * kKept);
#pragma unroll
    for (int row = 0; row < Scores::kLaneRows; ++row) rows_[row] = tile[Scores::row(row)];
  }

  __device__ __forceinline__ RowStat operator()(int /*stage*/, int lane_row, int /*column*/) const {
    return rows_[lane_row];
  }

 private:
  using Scores = Fragment<kKept, kMoving>;

  RowStat rows_[Scores::kLaneRows];
};

/// The statistics of the queries, where those are a tile's columns. They move with the tile.
template <int kKept, int kMoving>
class MovingStats {
 public:
  static constexpr int kStageBytes = kMoving * sizeof(RowStat);

  __device__ __forceinline__ MovingStats(const RowStats& /*stats*/, const Place& /*place*/,
                                         char* space)
      : stages_(reinterpret_cast<Stage*>(space)) {}

  __device__ __forceinline__ void fetch(const RowStat* tile, int stage) const {
    if (threadIdx.x >= kChunks) return;
    ptx::copy_async(stages_[stage] + threadIdx.x,
                    reinterpret_cast<const float4*>(tile) + threadIdx.x, true);
  }

  __device__ __forceinline__ RowStat operator()(int stage, int /*lane_row*/, int column) const {
    const float4 two = (stages_[stage] + threadIdx.x % 4)[column >> 1];
    return (column & 1) == 0 ? RowStat{two.x, two.y} : RowStat{two.z, two.w};
  }

 private:
  static constexpr int kChunks = kStageBytes / kChunkBytes;
  using Stage = float4[kChunks];

  Stage* stages_;
};

/// `differentiate` for one block, with any features.
template <Side kSide, typename StatOf>
__device__ __forceinline__ void differentiate_block(Block& scores, Block& grads,
                                                    const BackwardParams<kSide>& params,
                                                    const Pairs<kSide>& pairs, TileKind kind,
                                                    const StatOf& stat_of) {
  const Scoring& scoring = params.scoring;
  uint32_t surviving = Pairs<kSide>::kAll;
  if (scoring.drops()) {
    surviving = pairs.surviving(scoring.dropout(pairs.batch_index, pairs.head));
  }
  const uint32_t seen = pairs.seen(params.sweep.map(), kind);
  const Block slopes = scoring.to_logits(scores, pairs, seen);
  if (params.stats.max_logits != nullptr) {
    const float* const max_logits =
        params.stats.max_logits + params.stats.index(pairs.batch_index, pairs.head, pairs.query);
#pragma unroll
    for (int i = 0; i < Block::kValues; ++i) scores[i] -= __ldg(max_logits + pairs.query_offset(i));
  }
#pragma unroll
  for (int i = 0; i < Block::kValues; ++i) {
    const RowStat stat = stat_of(i);
    // Rounded as log2_sum was, so that a huge logit cancels.
    const float exponent = multiply(scores[i], kLog2E);
    const float probability = exponent == kHidden ? 0 : ptx::exp2(exponent - stat.log2_sum);
    const bool survives = has_bit(surviving, i);
    scores[i] = survives ? probability : 0;
    grads[i] = probability * ((survives ? grads[i] * scoring.boost() : 0) - stat.delta);
  }
  if (kSide == Side::kQueries && params.bias_grad != nullptr) {
    pairs.for_each(seen, params.bias_grad_shape,
                   [&](int i, int64_t at) { atomicAdd(params.bias_grad + at, grads[i]); });
  }
#pragma unroll
  for (int i = 0; i < Block::kValues; ++i) grads[i] *= slopes[i];
}

/// Turns dot products into the probabilities that dropout keeps, and the gradients of those into
/// the gradients of the scaled dot products. `stat_of(lane_row, column)` is a pair's RowStat.
template <Side kSide, int kKept, int kMoving, typename StatOf>
__device__ __forceinline__ void differentiate(Fragment<kKept, kMoving>& scores,
                                              Fragment<kKept, kMoving>& grads,
                                              const BackwardParams<kSide>& params,
                                              const Place& place, const Step& step,
                                              int32_t query_head, const StatOf& stat_of) {
  const Scoring& scoring = params.scoring;
  if (!scoring.plain() || scoring.drops() || params.bias_grad != nullptr ||
      step.kind == TileKind::kGeneral) {
    const auto each = [&](int strip, int column, Block& score_block, Block& grad_block) {
      differentiate_block(
          score_block, grad_block, params,
          Pairs<kSide>::template of_block<kKept, kMoving>(place, step, query_head, strip, column),
          step.kind,
          [&](int i) { return stat_of(2 * strip + Block::half(i), column + Block::column(i)); });
    };
    for_each_block(each, scores, grads);
    return;
  }
  if (step.kind == TileKind::kBand) hide_outside_band(scores, params.sweep, place, step);
  const float log2_scale = scoring.scale() * kLog2E;
  scores.for_each([&](float& score, int row, int column) {
    const RowStat stat = stat_of(row, column);
    score = ptx::exp2(fmaf(score, log2_scale, -stat.log2_sum));
    grads.at(row, column) = score * (grads.at(row, column) - stat.delta);
  });
}

}  // namespace narrowbit::cuda::ampere
