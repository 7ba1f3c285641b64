// The first warpgroup of the backward pass: it makes the probabilities and sums the value gradient.
// It also multiplies out the query gradient, one step late, so that it need not wait for the
// second.
#pragma once

#include <cstdint>

#include "cuda/attention/hopper/band/exchange.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/math.cuh"

namespace narrowbit::hopper::band {

template <DType kDType, int kKeyWidth, int kValueWidth>
class ValueSide {
 public:
  using Shared = band::Shared<kKeyWidth, kValueWidth>;

  __device__ __forceinline__ ValueSide(const Params& params, Shared& shared, const Chunk& chunk)
      : params_(params), shared_(shared), chunk_(chunk) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (; now_.rows.stretch < chunk_.count + kSeamRuns; now_.end_stretch()) {
      if (now_.rows.stretch < chunk_.count) {
        attend();
      } else if (now_.rows.stretch == chunk_.count) {
        QueryGrad grad;
        start_query_grad(grad);
        ptx::wgmma_wait<0>();
        store_query_grad(grad);
      }
      params_.value.deliver<kDType>(chunk_, now_.rows.stretch, sums_.take(now_.slot));
    }
    StepRows::wait_for_stores();
  }

 private:
  using QueryGrad = Fragment<kKeyWidth>;

  __device__ __forceinline__ void attend() {
    const BandMask visible = now_.mask(chunk_);
    shared_.keys_full.wait(now_.rows.stretch % 2);
#pragma unroll 1
    for (; now_.rows.step < params_.plan.steps; now_.end_step()) {
      shared_.rows_full[now_.at.stage].wait(now_.at.parity);
      write_probabilities(visible);
      QueryGrad grad;
      publish_to_async();
      shared_.of_probabilities.full.arrive();
      start_query_grad(grad);
      shared_.of_probabilities.wait_full(now_.steps);
      slide_keys();
      ptx::wgmma_fence();
      sums_.template start<kDType>(shared_.out_grads[now_.at.stage], shared_.probabilities);
      ptx::wgmma_wait<1>();
      store_query_grad(grad);
      ptx::wgmma_wait<0>();
      sums_.pin();
      shared_.of_probabilities.empty.arrive();
    }
  }

  /// Once all of a stretch's scores are made. If it has a single step, the late product still reads
  /// the oldest keys from their slot, and the key side slides them.
  __device__ __forceinline__ void slide_keys() {
    const int32_t step = now_.rows.step;
    const bool is_due = step > 0 && step == params_.plan.steps - 1;
    if (is_due && uniform(threadIdx.x / kWarpSize) == 0 && ptx::elect())
      slide(chunk_, params_.maps.key, now_.rows.stretch, shared_.keys, shared_.keys_full);
    __syncwarp();
  }

  __device__ __forceinline__ void write_probabilities(const BandMask& visible) {
    Scores scores;
    ptx::wgmma_fence();
    start_scores<kDType>(scores, shared_.queries[now_.at.stage], 0, shared_.keys);
    ptx::wgmma_commit();
    const float* const step_sums = shared_.log_sums[now_.steps % 2];
    const float log_sums[] = {step_sums[own_row(0)], step_sums[own_row(1)]};
    ptx::wgmma_wait<0>();
    ptx::pin(scores.values);

    visible.apply(scores);
    float exact_sums[2] = {};
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const int half = Scores::half(i);
      scores[i] = ptx::exp2(fmaf(scores[i], params_.scale * cuda::kLog2E, -log_sums[half]));
      exact_sums[half] += scores[i];
    }
    ptx::pin(scores.values);

    // This late, so that the exponentials overlap the key side's reading of the step before.
    shared_.of_probabilities.wait_empty(now_.steps);
    const uint32_t target = weights_address(shared_.probabilities);
#pragma unroll
    for (int slot = 0; slot < kLiveRuns; ++slot) {
      const uint4 pairs = rounded<kDType>([&](int i) { return scores[slot * kSlotScores + i]; });
      ptx::store_matrices_transposed(target + slot * kSlotBytes, pairs);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float exact = row_sum(exact_sums[half]);
      if (lane() % 4 == 0) shared_.exact_sums[own_row(half)] = exact;
    }
  }

  /// That of the step before. The chunk's first step runs it too, on the keys, and drops it: a
  /// branch would serialise the products.
  __device__ __forceinline__ void start_query_grad(QueryGrad& grad) {
    const bool is_due = now_.steps > 0;
    const int32_t step = now_.rows.step;
    int32_t leaving_slot = -1;
    if (is_due) {
      shared_.of_score_grads.wait_full(now_.steps - 1);
      if (step == 0 || step == params_.plan.steps - 1) {
        shared_.leaving_keys_full.wait(now_.rows.previous(chunk_).stretch % 2);
        leaving_slot = step > 0 ? now_.slot : (now_.slot == 0 ? kLiveRuns : now_.slot) - 1;
      }
    }
    const ptx::Descriptor weights =
        is_due ? shared_.score_grads.descriptor() : shared_.keys.descriptor();
    sums_.pin();
    ptx::wgmma_fence();
#pragma unroll
    for (int slot = 0; slot < kLiveRuns; ++slot) {
      const uint32_t keys = slot == leaving_slot ? shared_.leaving_keys.descriptor().bits
                                                 : shared_.keys.descriptor().at(slot * kSlotBytes);
      ptx::Wgmma<kDType, kKeyWidth>::template shared<ptx::Major::kRows, ptx::Major::kRows>(
          grad.values, weights.at(slot * kSlotBytes), keys, slot > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void store_query_grad(QueryGrad& grad) {
    ptx::pin(grad.values);
    if (now_.steps == 0) return;
    shared_.of_score_grads.empty.arrive();
    now_.rows.previous(chunk_).template store<kDType>(
        chunk_, params_.query_grad, grad, {params_.scale, params_.scale}, shared_.query_grad);
  }

  const Params& params_;
  Shared& shared_;
  const Chunk& chunk_;
  Progress<kStages> now_;
  LiveGrads<kValueWidth> sums_;
};

}  // namespace narrowbit::hopper::band
