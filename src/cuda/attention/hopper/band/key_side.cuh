// The second warpgroup of the backward pass: it makes the gradients of the scores and sums the key
// gradient. Since a step holds all the keys of its rows, it finds delta without the output. It also
// starts most loads, at the points where it knows their buffers to be free.
#pragma once

#include <cstdint>

#include "cuda/attention/hopper/band/exchange.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"

namespace narrowbit::hopper::band {

template <DType kDType, int kKeyWidth, int kValueWidth>
class KeySide {
 public:
  using Shared = band::Shared<kKeyWidth, kValueWidth>;

  __device__ __forceinline__ KeySide(const Params& params, Shared& shared, const Chunk& chunk)
      : params_(params), shared_(shared), chunk_(chunk) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (; now_.rows.stretch < chunk_.count + kSeamRuns; now_.end_stretch()) {
      if (now_.rows.stretch < chunk_.count) attend();
      params_.key.deliver<kDType>(chunk_, now_.rows.stretch, sums_.take(now_.slot));
    }
  }

 private:
  /// Starting a copy holds up a warp for over a hundred cycles, so the warps share that work.
  __device__ __forceinline__ bool leads(int warp) const { return warp_ == warp && ptx::elect(); }

  __device__ __forceinline__ void attend() {
    shared_.values_full.wait(now_.rows.stretch % 2);
#pragma unroll 1
    for (; now_.rows.step < params_.plan.steps; now_.end_step()) {
      shared_.rows_full[now_.at.stage].wait(now_.at.parity);
      const float delta = publish_score_grads();
      shared_.of_score_grads.wait_full(now_.steps);
      sums_.pin();
      ptx::wgmma_fence();
      sums_.template start<kDType>(shared_.queries[now_.at.stage], shared_.score_grads);
      ptx::store_if(holds_row(), params_.delta + row_index(), delta);
      refill();
      ptx::wgmma_wait<0>();
      sums_.pin();
      shared_.of_score_grads.empty.arrive();
    }
  }

  /// Every product of the step before has ended, the late one too, and so has this step's with
  /// the values.
  __device__ __forceinline__ void refill() {
    const auto [stretch, step] = now_.rows;
    const TensorMaps& maps = params_.maps;
    const StepRows rows = now_.rows.next(chunk_).next(chunk_);
    const uint32_t stage = (now_.at.stage + 2) % kStages;
    if (leads(0)) shared_.load_rows(chunk_, maps.query, rows, shared_.queries, stage);
    if (leads(1)) shared_.load_rows(chunk_, maps.out_grad, rows, shared_.out_grads, stage);
    if (step == 0 && leads(2)) {
      if (params_.plan.steps == 1)
        slide(chunk_, maps.key, stretch, shared_.keys, shared_.keys_full);
      load_runs(chunk_, maps.key, stretch, 1, shared_.leaving_keys, shared_.leaving_keys_full);
    }
    if (step == params_.plan.steps - 1 && leads(3))
      slide(chunk_, maps.value, stretch, shared_.values, shared_.values_full);
    __syncwarp();
  }

  // Of the four lanes that share two rows, the first two stand for one each.
  __device__ __forceinline__ bool holds_row() const {
    return lane() % 4 < 2 && now_.rows.has(chunk_, own_row(lane() % 2));
  }
  __device__ __forceinline__ int64_t row_index() const {
    return now_.rows.index(chunk_, own_row(lane() % 2));
  }

  /// Calls `visit(slot, words)` with the probabilities of each slot. There are no registers to keep
  /// them in, so each pass reads them anew.
  template <typename Visit>
  __device__ __forceinline__ void for_each_slot(const Visit& visit) const {
    constexpr int kAhead = 2;
    const uint32_t source = weights_address(shared_.probabilities);
    uint32_t words[kLiveRuns][4];
#pragma unroll
    for (int slot = -kAhead; slot < kLiveRuns; ++slot) {
      if (const int next = slot + kAhead; next < kLiveRuns)
        cuda::unpack(ptx::load_matrices_transposed(source + next * kSlotBytes), words[next]);
      if (slot >= 0) visit(slot, words[slot]);
    }
  }

  /// Returns the delta of the row that this lane stands for.
  __device__ __forceinline__ float publish_score_grads() {
    Scores grads;
    ptx::wgmma_fence();
    start_scores<kDType>(grads, shared_.out_grads[now_.at.stage], 0, shared_.values);
    ptx::wgmma_commit();
    const float later_log_sum =
        load_log_sum(params_, chunk_, now_.rows.next(chunk_).next(chunk_), own_row(lane() % 2));
    const float given = params_.log_sum_exp_grad != nullptr && holds_row()
                            ? -__ldg(params_.log_sum_exp_grad + row_index())
                            : 0.0F;
    ptx::wgmma_wait<0>();
    ptx::pin(grads.values);
    shared_.of_probabilities.wait_full(now_.steps);

    float deltas[2] = {};
    float rounded_sums[2] = {};
    for_each_slot([&](int slot, const uint32_t* words) {
#pragma unroll
      for (int i = 0; i < kSlotScores; ++i) {
        const float probability = cuda::widen<kDType>(words, i);
        deltas[Scores::half(i)] += probability * grads[slot * kSlotScores + i];
        rounded_sums[Scores::half(i)] += probability;
      }
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = shared_.exact_sums[own_row(half)] *
                           ptx::reciprocal(fmaxf(row_sum(rounded_sums[half]), 0x1p-126F));
      deltas[half] = row_sum(deltas[half]) * factor + __shfl_sync(kAllLanes, given, half, 4);
    }

    shared_.of_score_grads.wait_empty(now_.steps);
    const uint32_t target = weights_address(shared_.score_grads);
    for_each_slot([&](int slot, const uint32_t* words) {
      ptx::store_matrices_transposed(
          target + slot * kSlotBytes, rounded<kDType>([&](int i) {
            return cuda::widen<kDType>(words, i) *
                   (grads[slot * kSlotScores + i] - deltas[Scores::half(i)]);
          }));
    });
    if (lane() % 4 < 2)
      shared_.log_sums[now_.steps % 2][own_row(lane() % 2)] = in_base_two(later_log_sum);
    publish_to_async();
    shared_.of_score_grads.full.arrive();
    shared_.of_probabilities.empty.arrive();
    return lane() % 2 == 0 ? deltas[0] : deltas[1];
  }

  const Params& params_;
  Shared& shared_;
  const Chunk& chunk_;
  int warp_ = uniform(threadIdx.x % ptx::kWarpgroupThreads / kWarpSize);
  Progress<kStages> now_;
  LiveGrads<kKeyWidth> sums_;
};

}  // namespace narrowbit::hopper::band
