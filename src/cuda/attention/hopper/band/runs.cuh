// The gradients of a run of keys, on their way from a warpgroup's registers to the result.
#pragma once

#include <cstdint>

#include "cuda/attention/hopper/band/walk.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/transpose.cuh"

namespace narrowbit::hopper::band {

/// Probabilities, or the gradients of scores: a row for each live key, a column for each query row.
using Weights = SharedTile<kLiveKeys, kWarpgroupRows>;

/// Transposed: a fragment's rows are 64 of the head's width, and its columns keys.
template <int kWidth>
struct RunGrads {
  static constexpr int kPerPanel = Fragment<kStretchTokens>::kSize;
  static constexpr int kSize = kWidth / kPanelWidth * kPerPanel;

  alignas(16) float values[kSize];
};

/// The gradients of the live keys, transposed likewise.
template <int kWidth>
struct LiveGrads {
  static constexpr int kPanels = kWidth / kPanelWidth;

  Fragment<kLiveKeys> panels[kPanels] = {};

  /// Starts sums += rows^T * weights.
  template <DType kDType>
  __device__ __forceinline__ void start(const SharedTile<kWarpgroupRows, kWidth>& rows,
                                        const Weights& weights) {
#pragma unroll
    for (int row = 0; row < kWarpgroupRows; row += 16) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::Wgmma<kDType, kLiveKeys>::template shared<ptx::Major::kRows, ptx::Major::kDepth>(
            panels[panel].values,
            rows.descriptor().at(panel * rows.kPanelBytes + row * kPanelRowBytes),
            weights.descriptor().at(2 * row), true);
      }
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (auto& panel : panels) ptx::pin(panel.values);
  }

  /// Leaves zeros in the slot.
  __device__ __forceinline__ RunGrads<kWidth> take(int slot) {
    RunGrads<kWidth> run;
    move_out<0, kLiveRuns>(slot, run);
    pin();
    return run;
  }

 private:
  /// Finds the slot by halving: registers cannot be indexed, and each branch costs a fetch.
  template <int kBegin, int kEnd>
  __device__ __forceinline__ void move_out(int slot, RunGrads<kWidth>& run) {
    constexpr int kPerPanel = RunGrads<kWidth>::kPerPanel;
    constexpr int kMiddle = (kBegin + kEnd) / 2;
    if constexpr (kMiddle == kBegin) {
#pragma unroll
      for (int i = 0; i < run.kSize; ++i) {
        // As assembly it stays behind its branch, and does not become a choice for every sum.
        asm volatile("mov.f32 %0, %1; mov.f32 %1, 0f00000000;"
                     : "=&f"(run.values[i]),
                       "+f"(panels[i / kPerPanel][kBegin * kPerPanel + i % kPerPanel]));
      }
    } else if (slot < kMiddle) {
      move_out<kBegin, kMiddle>(slot, run);
    } else {
      move_out<kMiddle, kEnd>(slot, run);
    }
  }
};

/// The gradient of the keys or of the values.
struct Gradient {
  uint16_t* result;
  float factor;
  int32_t width;
  float4* seams;  ///< [seam, side, run] parts, each as a warpgroup holds it.

  static constexpr int64_t seam_vectors(int64_t width) {
    return 2 * kSeamRuns * kStretchTokens * width / 4;
  }

  /// Sends the `index`-th run that a chunk sees to the result, or to a seam.
  template <DType kDType, int kWidth>
  __device__ __forceinline__ void deliver(const Chunk& chunk, int32_t index,
                                          const RunGrads<kWidth>& run) const {
    const bool is_head = index < kSeamRuns && chunk.index > 0;
    const bool is_tail = index >= chunk.count && chunk.index < chunk.plan.chunks - 1;
    if (!is_head && !is_tail) {
      store<kDType>(chunk, index, run);
      return;
    }
    float4* const target = is_head ? part<kWidth>(blockIdx.x - chunk.plan.rows, 1, index)
                                   : part<kWidth>(blockIdx.x, 0, index - chunk.count);
#pragma unroll
    for (int i = 0; i < run.kSize; i += 4) {
      target[i / 4 * ptx::kWarpgroupThreads] = {run.values[i], run.values[i + 1], run.values[i + 2],
                                                run.values[i + 3]};
    }
  }

  /// Adds up the two parts of a run of the seam that ends the chunk of thread block `seam`.
  template <DType kDType, int kWidth>
  __device__ __forceinline__ void join(const BandPlan& plan, uint32_t seam, int32_t index) const {
    RunGrads<kWidth> run;
#pragma unroll
    for (int i = 0; i < run.kSize; i += 4) {
      const float4 tail = part<kWidth>(seam, 0, index)[i / 4 * ptx::kWarpgroupThreads];
      const float4 head = part<kWidth>(seam, 1, index)[i / 4 * ptx::kWarpgroupThreads];
      const float4 sum{tail.x + head.x, tail.y + head.y, tail.z + head.z, tail.w + head.w};
      memcpy(run.values + i, &sum, sizeof(sum));
    }
    const Chunk chunk(plan, seam);
    store<kDType>(chunk, chunk.count + index, run);
  }

 private:
  template <int kWidth>
  [[nodiscard]] __device__ __forceinline__ float4* part(uint32_t seam, int side, int run) const {
    return seams + ((int64_t{seam} * 2 + side) * kSeamRuns + run) * (kStretchTokens * kWidth / 4) +
           threadIdx.x % ptx::kWarpgroupThreads;
  }

  /// Transposes each block of 8 features and 8 keys, so that a thread stores adjacent features.
  template <DType kDType, int kWidth>
  __device__ __forceinline__ void store(const Chunk& chunk, int32_t index,
                                        const RunGrads<kWidth>& run) const {
    const BandPlan& plan = chunk.plan;
    const int first_feature = warp_row() % kWarpgroupRows;
#pragma unroll
    for (int part = 0; part < kStretchTokens / 8; ++part) {
      const int32_t key = chunk.first_key(index) + 8 * part + lane() / 4;
      const int64_t row = (int64_t{chunk.batch_index} * plan.keys + key) * plan.key_heads;
      uint16_t* const target =
          result + (row + chunk.key_head) * width + first_feature + first_column();
      const int features = static_cast<uint32_t>(key) < plan.keys ? width - first_feature : 0;
#pragma unroll
      for (int block = 0; block < kWidth / kPanelWidth * 2; ++block) {
        const int feature = block / 2 * kPanelWidth + block % 2 * 8;
        const float* const pair = run.values + block / 2 * run.kPerPanel + 4 * part + block % 2 * 2;
        const uint32_t word =
            ptx::transposed(ptx::to_pair<kDType>(pair[0] * factor, pair[1] * factor));
        ptx::store_if(feature < features, target + feature, float_of(word));
      }
    }
  }
};

}  // namespace narrowbit::hopper::band
