// How Hopper's kernels for narrow windows divide a call.
//
// A *stretch* is 16 consecutive queries of all the heads that read one key head. They see at most
// nine *runs* of 16 keys: stretch s sees runs s to s + 8. A thread block works through a *chunk* of
// stretches, and where two chunks meet, both add to the gradients of eight runs: a *seam*.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/processors.h"
#include "core/visibility.h"
#include "narrowbit/attention.h"
#include "narrowbit/tensor.h"

namespace narrowbit::hopper {

inline constexpr int kStretchTokens = 16;
inline constexpr int kSeamRuns = 8;
inline constexpr int kLiveRuns = kSeamRuns + 1;
inline constexpr int kLiveKeys = kLiveRuns * kStretchTokens;

/// A step takes a stretch's tokens for this many heads.
inline constexpr int kStepHeads = 4;

inline constexpr int kMaxBandWidth = 128;

/// Whether the kernels can serve a call, and are the fastest that can.
constexpr bool is_narrow_band(const AttentionSpec& spec) {
  return !spec.has_tokens && spec.softcap == 0 && !is_pairwise(spec) &&
         std::max(spec.key_width, spec.value_width) <= kMaxBandWidth && spec.group() > 2 &&
         std::min(spec.window_left, spec.window_right) >= 0 &&
         spec.window_left + spec.window_right <= int64_t{kSeamRuns} * kStretchTokens &&
         spec.keys > 0 && spec.keys <= spec.queries && spec.batch > 0;
}

struct BandPlan {
  int32_t queries;
  int32_t keys;
  int32_t key_heads;
  int32_t group;
  int32_t left;   ///< Of the window.
  int32_t span;   ///< Its two sides together.
  int32_t steps;  ///< Of a stretch.
  int32_t stretches;
  int32_t rows;        ///< Key heads in the whole batch.
  int32_t chunks = 1;  ///< Of each.

  /// `resident` thread blocks fit on a multiprocessor.
  BandPlan(const AttentionSpec& spec, int resident)
      : queries(static_cast<int32_t>(spec.queries)),
        keys(static_cast<int32_t>(spec.keys)),
        key_heads(static_cast<int32_t>(spec.key_heads)),
        group(static_cast<int32_t>(spec.group())),
        left(static_cast<int32_t>(spec.window_left)),
        span(static_cast<int32_t>(spec.window_left + spec.window_right)),
        steps(static_cast<int32_t>(ceil_div(group, kStepHeads))),
        stretches(static_cast<int32_t>(ceil_div(queries, kStretchTokens))),
        rows(static_cast<int32_t>(spec.batch * spec.key_heads)) {
    const int32_t at_once = resident * kPlannedProcessors;
    const auto duration = [&](int64_t count) {
      return ceil_div(rows * count, at_once) *
             (ceil_div(stretches, count) * steps + kStepsToStartAndEnd);
    };
    // No chunk is shorter than a seam, so that no run has three contributors.
    for (int32_t count = 2; count <= std::min(stretches / kSeamRuns, at_once); ++count) {
      if (duration(count) < duration(chunks)) chunks = count;
    }
  }

  [[nodiscard]] NARROWBIT_INLINE int32_t first_stretch(int32_t chunk) const {
    return static_cast<int32_t>(int64_t{stretches} * chunk / chunks);
  }

  [[nodiscard]] uint32_t blocks() const { return rows * chunks; }
  [[nodiscard]] int64_t seams() const { return int64_t{rows} * (chunks - 1); }

 private:
  static constexpr int64_t kStepsToStartAndEnd = 5;
};

}  // namespace narrowbit::hopper
