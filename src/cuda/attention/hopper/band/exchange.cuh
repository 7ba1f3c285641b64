// What the two warpgroups of the backward pass are told, and what they pass to each other.
#pragma once

#include <cstdint>

#include "cuda/attention/hopper/band/runs.cuh"
#include "cuda/attention/hopper/band/walk.cuh"
#include "cuda/attention/row_stats.cuh"

namespace narrowbit::hopper::band {

inline constexpr int kStages = 3;

/// A thread's scores, and the bytes of a panel, that belong to one slot.
inline constexpr int kSlotScores = Scores::kSize / kLiveRuns;
inline constexpr int kSlotBytes = kStretchTokens * kPanelRowBytes;

struct Params {
  TensorMaps maps;
  CUtensorMap query_grad;
  BandPlan plan;
  float scale;
  const float* log_sum_exp;
  const float* log_sum_exp_grad;
  float* delta;
  Gradient key;
  Gradient value;
};

/// What a lane gives to move its warp's part of the first slot of `Weights`.
__device__ __forceinline__ uint32_t weights_address(const Weights& tile) {
  return shared_address(&tile) +
         swizzled(lane() / 16 * 8 + lane() % 8, warp_row() % kWarpgroupRows / 8 + lane() / 8 % 2);
}

/// The load is volatile, or ptxas would delay it until its use and so expose its latency.
__device__ __forceinline__ float load_log_sum(const Params& params, const Chunk& chunk,
                                              StepRows rows, int row) {
  const volatile float* const log_sums = params.log_sum_exp;
  return rows.has(chunk, row) ? log_sums[rows.index(chunk, row)] : kEmptyLogSumExp;
}

/// Infinite for a row that sees nothing, so that its probabilities vanish.
__device__ __forceinline__ float in_base_two(float log_sum) {
  return log_sum == kEmptyLogSumExp ? INFINITY : log_sum * cuda::kLog2E;
}

/// For a buffer that one warpgroup writes in each step, and both read.
struct Handover {
  Barrier full;
  Barrier empty;

  __device__ __forceinline__ void initialize() {
    full.initialize(ptx::kWarpgroupThreads);
    empty.initialize(kConsumerThreads);
  }

  __device__ __forceinline__ void wait_empty(uint32_t step) { empty.wait(~step % 2); }
  __device__ __forceinline__ void wait_full(uint32_t step) { full.wait(step % 2); }
};

template <int kKeyWidth, int kValueWidth>
struct Shared {
  SharedTile<kLiveKeys, kKeyWidth> keys;
  SharedTile<kLiveKeys, kValueWidth> values;
  /// A stretch's oldest run again: the query gradient reads it after its slot has been refilled.
  SharedTile<kStretchTokens, kKeyWidth> leaving_keys;
  SharedTile<kWarpgroupRows, kKeyWidth> queries[kStages];
  SharedTile<kWarpgroupRows, kValueWidth> out_grads[kStages];
  Weights probabilities;
  Weights score_grads;
  SharedTile<kWarpgroupRows, kKeyWidth> query_grad;
  /// In base 2, for even and odd steps. The key side writes them two steps ahead, and hands them
  /// over with the probabilities' buffer.
  float log_sums[2][kWarpgroupRows];
  /// The sum of each row's probabilities before they were rounded. Without it, delta would not
  /// cancel the gradient of a probability near 1.
  float exact_sums[kWarpgroupRows];
  Barrier rows_full[kStages];
  // These complete once a stretch.
  Barrier keys_full;
  Barrier values_full;
  Barrier leaving_keys_full;
  Handover of_probabilities;
  Handover of_score_grads;

  /// By one thread.
  __device__ __forceinline__ void start(const Params& params, const Chunk& chunk) {
    for (Barrier& barrier : rows_full) barrier.initialize(2);
    keys_full.initialize(1);
    values_full.initialize(1);
    leaving_keys_full.initialize(1);
    of_probabilities.initialize();
    of_score_grads.initialize();
    publish_to_async();
    const auto load_both = [&](StepRows rows, uint32_t stage) {
      load_rows(chunk, params.maps.query, rows, queries, stage);
      load_rows(chunk, params.maps.out_grad, rows, out_grads, stage);
    };
    load_both({}, 0);
    load_runs(chunk, params.maps.key, 0, kLiveRuns, keys, keys_full);
    load_runs(chunk, params.maps.value, 0, kLiveRuns, values, values_full);
    load_both(StepRows{}.next(chunk), 1);
  }

  /// By one thread, for the queries or the output's gradient.
  template <typename Tile>
  __device__ __forceinline__ void load_rows(const Chunk& chunk, const CUtensorMap& map,
                                            StepRows rows, Tile (&tiles)[kStages], uint32_t stage) {
    if (rows.stretch >= chunk.count) return;
    rows_full[stage].expect(Tile::kBytes);
    rows.load(chunk, map, tiles[stage], rows_full[stage]);
  }
};

}  // namespace narrowbit::hopper::band
