// What the two kernels for narrow windows share. A thread block slides along the tokens of a chunk,
// and keeps the 144 keys and values in reach, so that every array is read once.
#pragma once

#include <cstdint>

#include "core/band_plan.h"
#include "cuda/attention/hopper/setup.cuh"
#include "cuda/attention/hopper/steps.cuh"
#include "cuda/hopper/tensor_map.h"
#include "cuda/ptx/prefetch.cuh"

namespace narrowbit::hopper::band {

namespace toolkit = ::cuda::ptx;

using Scores = Fragment<kLiveKeys>;

/// Which of a stretch's scores are visible. Most runs lie wholly within the window.
struct BandMask {
  Mask<Side::kQueries, kLiveKeys> pairs;
  uint32_t partial_slots;  ///< A bit for each that hides any pair.

  __device__ __forceinline__ void apply(Scores& scores) const {
    // Fewer would not pay for their branch.
    constexpr int kSlots = 3;
    constexpr int kCount = kSlots * Scores::kSize / kLiveRuns;
#pragma unroll
    for (int part = 0; part < kLiveRuns / kSlots; ++part) {
      if ((partial_slots >> part * kSlots) % (1 << kSlots) == 0) continue;
      // This keeps the branch from becoming a condition on every score.
      __syncwarp();
      pairs.apply<kCount>(scores, part * kCount);
    }
  }
};

inline constexpr int kWarpRows = 16;

/// One of a thread's two rows, among its warpgroup's.
__device__ __forceinline__ int own_row(int half) { return first_row() % kWarpgroupRows + 8 * half; }

/// Rounds eight values, from `value(0)` on, as a matrix instruction takes them.
template <DType kDType, typename Value>
__device__ __forceinline__ uint4 rounded(const Value& value) {
  const auto pair = [&](int i) { return ptx::to_pair<kDType>(value(i), value(i + 1)); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

/// The stretches of one thread block. Elsewhere, stretches and runs count from its first.
struct Chunk {
  const BandPlan& plan;
  int32_t row;  ///< Its key head, counted through the batch.
  int32_t batch_index;
  int32_t key_head;
  int32_t index;
  int32_t first;
  int32_t count;

  __device__ __forceinline__ Chunk(const BandPlan& plan, uint32_t block)
      : plan(plan),
        row(static_cast<int32_t>(block % plan.rows)),
        batch_index(row / plan.key_heads),
        key_head(row % plan.key_heads),
        index(static_cast<int32_t>(block / plan.rows)),
        first(plan.first_stretch(index)),
        count(plan.first_stretch(index + 1) - first) {}

  /// It may lie outside the keys.
  [[nodiscard]] __device__ __forceinline__ int32_t first_key(int32_t run) const {
    return (first + run) * kStretchTokens - plan.left;
  }
};

/// The 64 query rows of a step: row r is token r / 4 of a stretch, and head r % 4 of the step's.
struct StepRows {
  int32_t stretch;
  int32_t step;

  [[nodiscard]] __device__ __forceinline__ StepRows next(const Chunk& chunk) const {
    return step + 1 < chunk.plan.steps ? StepRows{stretch, step + 1} : StepRows{stretch + 1, 0};
  }

  [[nodiscard]] __device__ __forceinline__ StepRows previous(const Chunk& chunk) const {
    return step > 0 ? StepRows{stretch, step - 1} : StepRows{stretch - 1, chunk.plan.steps - 1};
  }

  [[nodiscard]] __device__ __forceinline__ bool has(const Chunk& chunk, int row) const {
    return token(chunk, row) < chunk.plan.queries && head(row) < chunk.plan.group;
  }

  /// In the arrays that are [batch, query_heads],
  [[nodiscard]] __device__ __forceinline__ int64_t head_index(const Chunk& chunk, int row) const {
    return int64_t{chunk.row} * chunk.plan.group + head(row);
  }

  /// and in those that are [batch, query_heads, queries].
  [[nodiscard]] __device__ __forceinline__ int64_t index(const Chunk& chunk, int row) const {
    return head_index(chunk, row) * chunk.plan.queries + token(chunk, row);
  }

  /// By one thread, after `full` has been told to expect the tile.
  template <int kWidth>
  __device__ __forceinline__ void load(const Chunk& chunk, const CUtensorMap& map,
                                       SharedTile<kWarpgroupRows, kWidth>& tile,
                                       Barrier& full) const {
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      const int32_t corner[] = {panel * kPanelWidth, head(0), chunk.key_head, token(chunk, 0),
                                chunk.batch_index};
      toolkit::cp_async_bulk_tensor(toolkit::space_cluster, toolkit::space_global,
                                    tile.bytes + panel * tile.kPanelBytes, &map, corner,
                                    &full.state);
    }
  }

  /// By the first warpgroup: sends its `sums`, times each row's factor, out through `tile`. Each
  /// warp sends its own rows.
  template <DType kDType, int kWidth>
  __device__ __forceinline__ void store(const Chunk& chunk, const CUtensorMap& map,
                                        Fragment<kWidth>& sums, const float (&factors)[2],
                                        SharedTile<kWarpgroupRows, kWidth>& tile) const {
    wait_for_stores();
#pragma unroll
    for (int column = 0; column < kWidth; column += 16) {
      ptx::store_matrices(
          shared_address(tile.bytes) + column / kPanelWidth * tile.kPanelBytes +
              swizzled(warp_row() + lane() % 16, column % kPanelWidth / 8 + lane() / 16),
          rounded<kDType>([&](int i) { return sums[column / 2 + i] * factors[sums.half(i)]; }));
    }
    publish_to_async();
    __syncwarp();
    const int first_row = uniform(warp_row());
    if (lane() == 0) {
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel) {
        const int32_t corner[] = {panel * kPanelWidth, head(0), chunk.key_head,
                                  token(chunk, first_row), chunk.batch_index};
        toolkit::cp_async_bulk_tensor(
            toolkit::space_global, toolkit::space_shared, &map, corner,
            tile.bytes + panel * tile.kPanelBytes + first_row * kPanelRowBytes);
      }
      toolkit::cp_async_bulk_commit_group();
    }
    __syncwarp();
  }

  /// Until this warp's have left shared memory.
  static __device__ __forceinline__ void wait_for_stores() {
    toolkit::cp_async_bulk_wait_group_read(toolkit::n32_t<0>());
    __syncwarp();
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int32_t token(const Chunk& chunk, int row) const {
    return (chunk.first + stretch) * kStretchTokens + row / kStepHeads;
  }
  [[nodiscard]] __device__ __forceinline__ int32_t head(int row) const {
    return step * kStepHeads + row % kStepHeads;
  }
};

/// Where a warpgroup stands.
template <int kStages>
struct Progress {
  StepRows rows{};
  int32_t slot = 0;    ///< Of the stretch's oldest run. Run r keeps the slot r % kLiveRuns.
  uint32_t steps = 0;  ///< Since the chunk's start.
  Cursor<kStages> at;

  __device__ __forceinline__ void end_step() {
    ++rows.step;
    ++steps;
    at.advance();
  }

  __device__ __forceinline__ void end_stretch() {
    rows = {rows.stretch + 1, 0};
    slot = slot == kLiveRuns - 1 ? 0 : slot + 1;
  }

  [[nodiscard]] __device__ __forceinline__ BandMask mask(const Chunk& chunk) const {
    const int32_t first_key = chunk.first_key(rows.stretch);
    const auto seen_by = [&](int token) {
      return Range{max(token, -first_key),
                   min(token + chunk.plan.span + 1, chunk.plan.keys - first_key)};
    };
    const auto runs_before = [](int key) { return (1U << max(key, 0) / kStretchTokens) - 1; };
    const uint32_t whole_runs =
        runs_before(seen_by(0).end) &
        ~runs_before(seen_by(kStretchTokens - 1).begin + kStretchTokens - 1);
    return {{slot * kStretchTokens, [&](int half) { return seen_by(own_row(half) / kStepHeads); }},
            ~(whole_runs << slot | whole_runs >> (kLiveRuns - slot))};
  }
};

/// By one thread: starts to copy runs of keys or values to their slots.
template <typename Tile>
__device__ __forceinline__ void load_runs(const Chunk& chunk, const CUtensorMap& map, int32_t first,
                                          int count, Tile& tile, Barrier& full) {
  constexpr uint32_t kSlots = Tile::kRows / kStretchTokens;
  full.expect(count * (Tile::kBytes / kSlots));
#pragma unroll 1
  for (int32_t run = first; run < first + count; ++run) {
    tile.load(map, {chunk.batch_index, chunk.first_key(run), chunk.key_head}, full,
              run % kSlots * kStretchTokens);
  }
}

/// By one thread: replaces the oldest run of a stretch with the newest of the next. That is urgent,
/// so it brings the run for the next slide to the L2 cache.
template <int kWidth>
__device__ __forceinline__ void slide(const Chunk& chunk, const CUtensorMap& map, int32_t stretch,
                                      SharedTile<kLiveKeys, kWidth>& tile, Barrier& full) {
  if (stretch + 1 == chunk.count) return;
  load_runs(chunk, map, stretch + kLiveRuns, 1, tile, full);
#pragma unroll
  for (int column = 0; column < kWidth; column += kPanelWidth) {
    ptx::prefetch_box(&map, column, chunk.key_head, chunk.first_key(stretch + kLiveRuns + 1),
                      chunk.batch_index);
  }
}

/// A map of query rows, for copies of `rows` of them. A group's heads have a dimension of their
/// own, since they need not fill its last step.
inline Status encode_rows(CUtensorMap& map, const AttentionSpec& spec, const void* data,
                          int64_t width, int rows) {
  const int64_t token_bytes = 2 * width * spec.query_heads;
  return encode_tensor_map(kOp, map, data, 2, width,
                           {{spec.group(), 2 * width, kStepHeads},
                            {spec.key_heads, 2 * width * spec.group(), 1},
                            {spec.queries, token_bytes, rows / kStepHeads},
                            {spec.batch, token_bytes * spec.queries, 1}});
}

}  // namespace narrowbit::hopper::band
