// The forward pass's arithmetic between the products: from dot products to weights, and from
// weighted sums to outputs.
#pragma once

#include <cstdint>

#include "cuda/attention/ampere/scores.cuh"
#include "cuda/ptx/math.cuh"

namespace narrowbit::cuda::ampere {

using QuerySweep = Sweep<Side::kQueries>;
using QueryPairs = Pairs<Side::kQueries>;

struct ForwardParams {
  QuerySweep sweep;
  Scoring scoring;
  Input query;
  Input key;
  Input value;
  Output out;
  const float* sinks;
  float* log_sum_exp;
  RowSoftmax* row_softmax;  ///< Or null.
  int32_t heads;
  int32_t group;

  ForwardParams(const AttentionArgs& args, const QuerySweep& sweep)
      : sweep(sweep),
        scoring(args.inputs),
        query(HeadArrays(args.inputs.spec).like_query(args.inputs.query)),
        key(HeadArrays(args.inputs.spec).like_key(args.inputs.key)),
        value(HeadArrays(args.inputs.spec).like_value(args.inputs.value)),
        out(HeadArrays(args.inputs.spec).like_out(args.out)),
        sinks(args.sinks),
        log_sum_exp(args.log_sum_exp),
        row_softmax(args.row_softmax),
        heads(static_cast<int32_t>(args.inputs.spec.query_heads)),
        group(static_cast<int32_t>(args.inputs.spec.group())) {}
};

/// Folds `value` over the four lanes that share a row.
template <typename Fold>
__device__ __forceinline__ float fold_row(float value, const Fold& fold) {
  value = fold(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fold(value, __shfl_xor_sync(kAllLanes, value, 2));
}

struct RowResult {
  float log_sum_exp;
  RowSoftmax softmax;
  float factor;  ///< What turns the row's weighted sum into its output.
};

/// The running softmax of a lane's rows. Weights are exp(logit - reference logit).
template <int kLaneRows>
class Softmax {
 public:
  /// Scores are dot products if `scoring` is plain, and logits otherwise.
  __device__ __forceinline__ explicit Softmax(const Scoring& scoring)
      : plain_(scoring.plain()), scale_(plain_ ? scoring.scale() : 1.0F) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) references_[row] = maxima_[row] = kHidden;
  }

  /// Turns a tile's scores into weights, and rescales `sums` if the references move.
  template <typename Scores, typename Sums>
  __device__ __forceinline__ void weigh(Scores& scores, Sums& sums) {
    raise_references(scores, sums);
    // A bias may be so large that only the difference survives a multiplication.
    if (!plain_) scores.for_each([&](float& score, int row, int) { score -= base(row); });
    scores.for_each([&](float& score, int row, int) {
      const float shift = plain_ ? base(row) * log2_scale() : 0.0F;
      score = ptx::exp2(fmaf(score, log2_scale(), -shift));
      totals_[row] += score;
    });
    // Or the additions sink below dropout, and the weights from before it spill.
#pragma unroll
    for (float& total : totals_) asm volatile("" : "+f"(total));
  }

  /// `sink` is kHidden if there is none.
  [[nodiscard]] __device__ __forceinline__ RowResult finish(int row, float sink) const {
    const float total = fold_row(totals_[row], [](float a, float b) { return a + b; });
    const float max_logit = row_maximum(row) * scale_;
    if (total == 0) return {sink == kHidden ? kEmptyLogSumExp : sink, {kHidden, 0.0F}, 0.0F};
    const float reference = references_[row] * scale_;
    const float top = fmaxf(reference, sink);
    const float share = expf(reference - top);
    const float sum = total * share + expf(sink - top);
    return {top + logf(sum), {max_logit, (top - max_logit) + logf(sum)}, share / sum};
  }

 private:
  /// A reference may lag behind its row's maximum until a weight would pass 2^kMaxLag, which
  /// float16 still holds. So after the first tile the sums are seldom rescaled.
  static constexpr float kMaxLag = 8.0F;

  [[nodiscard]] __device__ __forceinline__ float log2_scale() const { return scale_ * kLog2E; }

  /// The reference, made safe to subtract from a hidden score.
  [[nodiscard]] __device__ __forceinline__ float base(int row) const {
    return references_[row] == kHidden ? 0.0F : references_[row];
  }

  [[nodiscard]] __device__ __forceinline__ float row_maximum(int row) const {
    return fold_row(maxima_[row], [](float a, float b) { return fmaxf(a, b); });
  }

  template <typename Scores, typename Sums>
  __device__ __forceinline__ void raise_references(Scores& scores, Sums& sums) {
    scores.for_each([&](float score, int row, int) { maxima_[row] = fmaxf(maxima_[row], score); });
    const auto lags = [&](int row, float maximum) {
      return (maximum - references_[row]) * log2_scale() > kMaxLag;
    };
    bool any_lags = false;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) any_lags |= lags(row, maxima_[row]);
    if (__any_sync(kAllLanes, static_cast<int>(any_lags)) == 0) return;

    float decays[kLaneRows];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float maximum = row_maximum(row);
      // Only a row's own scores move it, or a later token would change an earlier one's rounding.
      const bool moves = lags(row, maximum);
      decays[row] = moves ? ptx::exp2((references_[row] - maximum) * log2_scale()) : 1.0F;
      if (moves) references_[row] = maximum;
      totals_[row] *= decays[row];
    }
    sums.for_each([&](float& sum, int row, int) { sum *= decays[row]; });
  }

  bool plain_;
  float scale_;
  float references_[kLaneRows];
  float maxima_[kLaneRows];  ///< Of this lane's scores alone, like the totals.
  float totals_[kLaneRows] = {};
};

/// Hides what is not seen and, unless the scoring is plain, turns dot products into logits.
template <int kKept, int kMoving>
__device__ __forceinline__ void adjust_scores(Fragment<kKept, kMoving>& scores,
                                              const ForwardParams& params, const Place& place,
                                              const Step& step) {
  if (!params.scoring.plain() || step.kind == TileKind::kGeneral) {
    const auto adjust = [&](int strip, int column, Block& block) {
      const auto pairs =
          QueryPairs::of_block<kKept, kMoving>(place, step, place.head, strip, column);
      const uint32_t seen = pairs.seen(params.sweep.map(), step.kind);
      if (params.scoring.plain()) {
        block.fill_outside(seen, kHidden);
      } else {
        params.scoring.to_logits(block, pairs, seen);
      }
    };
    for_each_block(adjust, scores);
  } else if (step.kind == TileKind::kBand) {
    hide_outside_band(scores, params.sweep, place, step);
  }
}

template <int kKept, int kMoving>
__device__ __forceinline__ void drop_weights(Fragment<kKept, kMoving>& weights,
                                             const Scoring& scoring, const Place& place,
                                             const Step& step) {
  const Dropout dropout = scoring.dropout(place.batch_index, place.head);
  const auto drop = [&](int strip, int column, Block& block) {
    const auto pairs = QueryPairs::of_block<kKept, kMoving>(place, step, place.head, strip, column);
    block.fill_outside(pairs.surviving(dropout), 0.0F);
  };
  for_each_block(drop, weights);
}

/// Turns weighted sums into outputs, and writes the log-sum-exps.
template <int kKept, int kWidth, int kLaneRows>
__device__ __forceinline__ void normalize(Fragment<kKept, kWidth>& sums,
                                          const Softmax<kLaneRows>& softmax,
                                          const ForwardParams& params, const Place& place) {
  const int64_t head = int64_t{place.batch_index} * params.heads + place.head;
  const int32_t queries = params.sweep.kept().length;
  const float sink = params.sinks != nullptr ? params.sinks[head] : kHidden;
  const float boost = params.scoring.boost();
  float factors[kLaneRows];
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const RowResult result = softmax.finish(row, sink);
    const int32_t query = place.tile * kKept + Fragment<kKept, kWidth>::row(row);
    const bool writes = threadIdx.x % 4 == 0 && query < queries;
    const int64_t slot = head * queries + query;
    ptx::store_if(writes, params.log_sum_exp + slot, result.log_sum_exp);
    if (writes && params.row_softmax != nullptr) params.row_softmax[slot] = result.softmax;
    factors[row] = result.factor * boost;
  }
  // A row that sees nothing gives zeros even beside values that are not finite.
  sums.for_each(
      [&](float& sum, int row, int) { sum = factors[row] == 0 ? 0 : sum * factors[row]; });
}

}  // namespace narrowbit::cuda::ampere
