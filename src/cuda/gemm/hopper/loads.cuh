// The warps that fill the stages: one with the operands, and one with their block scales.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>
#include <type_traits>

#include "core/codes.h"
#include "cuda/gemm/hopper/shared.cuh"

namespace narrowbit::hopper {

/// Starts the copies of an operand's first `count` boxes for a step. If both blocks need them, each
/// starts half.
template <int kBoxes>
__device__ __forceinline__ void load_boxes(const CUtensorMap& map, const Operand& operand,
                                           Source source, int32_t depth, Window window, int count,
                                           bool is_shared, char* target, Barrier& full) {
  namespace toolkit = ::cuda::ptx;
  const int32_t matrix_start = source.matrix * operand.rows;
  const auto load = [&](int box, auto... blocks) {
    const int32_t row = source.row + box * kBoxRows;
    const int32_t corner[] = {operand.depth_last ? depth : row,
                              operand.depth_last ? row : window.within,
                              operand.depth_last ? source.matrix : matrix_start + window.end,
                              operand.depth_last ? 0 : Window::kLength};
    toolkit::cp_async_bulk_tensor(toolkit::space_cluster, toolkit::space_global,
                                  target + box * kBoxBytes, &map, corner, &full.state, blocks...);
  };
  if (is_shared) {
#pragma unroll
    for (int half = 0; half < kBoxes / 2; ++half) {
      if (const int box = 2 * half + block_rank(); box < count) load(box, uint16_t{3});
    }
  } else {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      if (box < count) load(box);
    }
  }
}

/// A step's scales of operands that were folded in place. They arrive with the operands, so they
/// take no warp of their own.
struct Factors {
  static constexpr bool kLoaded = false;

  float lhs[kTileRows];
  alignas(sizeof(PartFactors)) float rhs[2];

  /// A tile past an operand's end takes the last one's.
  __device__ __forceinline__ void load(const Problem& problem, const Work& work, int32_t step,
                                       Barrier& full) {
    namespace toolkit = ::cuda::ptx;
    const int32_t tiles = (problem.rhs.rows + kTileColumns - 1) / kTileColumns;
    const int64_t tile =
        int64_t{work.rhs.matrix} * tiles + min(work.rhs.row / kTileColumns, tiles - 1);
    const int32_t row = min(work.lhs.row, problem.lhs.rows - kTileRows);
    toolkit::cp_async_bulk(toolkit::space_cluster, toolkit::space_global, lhs,
                           problem.lhs.factors + int64_t{step} * problem.lhs.rows + row,
                           sizeof(lhs), &full.state);
    toolkit::cp_async_bulk(
        toolkit::space_cluster, toolkit::space_global, rhs,
        reinterpret_cast<const PartFactors*>(problem.rhs.factors) + tile * work.steps + step,
        sizeof(PartFactors), &full.state);
  }
};

/// By one thread.
template <typename Scales, bool kFolded>
__device__ __forceinline__ void load_operands(const Params& params,
                                              SharedState<Scales, kFolded>& shared) {
  using Shared = SharedState<Scales, kFolded>;
  constexpr bool kWithScales = std::is_same_v<Scales, Factors>;
  const Problem& problem = params.problem;
  const int32_t step_depth =
      problem.loop == MainLoop::kValues ? kPanelRowBytes / 2 : kPanelRowBytes;
  Cursor<Shared::kStages> at;
  shared.template for_each_tile<false>([&](Cursor<Shared::kSlots> slot) {
    const Work work = shared.work[slot.stage];
    shared.tiles.release(slot);
    // A half that lies outside the result keeps what it held, which reaches nothing.
    const int lhs_boxes = (work.rows + kBoxRows - 1) / kBoxRows;
    const int rhs_boxes = work.columns > kTileColumns / 2 ? kRhsBoxes : kRhsBoxes / 2;
#pragma unroll 1
    for (int32_t done = 0; done < work.depth; done += step_depth, at.advance()) {
      const int32_t depth = work.first_depth + done;
      const Window window(depth, work.depth - done);
      auto& stage = shared.stages[at.stage];
      Barrier& full = shared.steps.full[at.stage];
      if (done == (work.steps - kClaimAheadSteps - 1) * step_depth) shared.nearly_loaded.arrive();
      shared.steps.wait_empty(at);
      full.expect((lhs_boxes + rhs_boxes) * kBoxBytes + (kWithScales ? sizeof(Scales) : 0));
      load_boxes<kRhsBoxes>(params.rhs, problem.rhs, work.rhs, depth, window, rhs_boxes,
                            !work.shares_lhs, stage.rhs, full);
      load_boxes<kLhsBoxes>(params.lhs, problem.lhs, work.lhs, depth, window, lhs_boxes,
                            work.shares_lhs, stage.lhs, full);
      if constexpr (kWithScales)
        shared.scales[at.stage].load(problem, work, done / kPanelRowBytes, full);
    }
  });
}

/// The words of an operand's block scales that a tile reads, step by step.
class ScaleWords {
 public:
  __device__ __forceinline__ ScaleWords(const Operand& operand, Source source, int32_t first_depth)
      : operand_(operand),
        first_row_(source.row),
        words_(operand.block_scales.words + source.matrix * operand.block_scales.matrix_stride +
               int64_t{first_depth / kPanelRowBytes} * operand.block_scales.depth_stride) {}

  /// Rows past the operand's end repeat its last.
  __device__ __forceinline__ const uint32_t* of_row(int row) const {
    const uint32_t own = min(first_row_ + row, operand_.rows - 1);
    return words_ + (own >> operand_.block_scales.row_shift) * operand_.block_scales.row_stride;
  }

  __device__ __forceinline__ void advance() { words_ += operand_.block_scales.depth_stride; }

 private:
  const Operand& operand_;
  int32_t first_row_;
  const uint32_t* words_;
};

/// Orders the scales of 16 columns so that the four of each consumer thread are adjacent.
__device__ __forceinline__ int scale_slot(int column) {
  return (column & ~0b1110) | (column & 0b0110) << 1 | (column & 0b1000) >> 2;
}

struct NoScales {
  static constexpr bool kLoaded = false;
};

/// A step's float32 scales: one for each row of lhs, and for each `kRhsRowsPerScale` rows of rhs.
template <int kRhsRowsPerScale>
struct alignas(16) FloatScales {
  static constexpr bool kLoaded = true;
  static constexpr int kBlocks = 1;
  static constexpr int kRhsScales = kTileColumns / kRhsRowsPerScale;

  float lhs[kTileRows];
  float rhs[kRhsScales];

  __device__ __forceinline__ void load(const ScaleWords& of_lhs, const ScaleWords& of_rhs,
                                       Barrier& full) {
#pragma unroll
    for (int first = 0; first < kTileRows; first += kWarpSize) {
      __pipeline_memcpy_async(&lhs[first + lane()], of_lhs.of_row(first + lane()), sizeof(float));
    }
#pragma unroll
    for (int first = 0; first < kRhsScales; first += kWarpSize) {
      const int index = first + lane();
      if (index < kRhsScales)
        __pipeline_memcpy_async(&rhs[kRhsRowsPerScale == 1 ? scale_slot(index) : index],
                                of_rhs.of_row(index * kRhsRowsPerScale), sizeof(float));
    }
    ::cuda::ptx::cp_async_mbarrier_arrive_noinc(&full.state);
  }
};

/// A step's four MXFP8 scales for each row, decoded here so that eight warps need not.
struct alignas(16) MxScales {
  static constexpr bool kLoaded = true;
  static constexpr int kBlocks = 4;

  float lhs[kBlocks * kTileRows];
  float rhs[kBlocks * kTileColumns];

  __device__ __forceinline__ void load(const ScaleWords& of_lhs, const ScaleWords& of_rhs,
                                       Barrier& full) {
    decode<kTileRows>(of_lhs, lhs, lane());
    decode<kTileColumns>(of_rhs, rhs, scale_slot(lane()));
    full.arrive();
  }

  template <int kRows>
  static __device__ __forceinline__ void decode(const ScaleWords& source, float* scales, int slot) {
    uint32_t words[kRows / kWarpSize];
#pragma unroll
    for (int i = 0; i < kRows / kWarpSize; ++i)
      words[i] = __ldg(source.of_row(i * kWarpSize + lane()));
#pragma unroll
    for (int i = 0; i < kRows / kWarpSize; ++i) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        scales[block * kRows + i * kWarpSize + slot] = decode_e8m0(words[i] >> 8 * block & 0xFF);
      }
    }
  }
};

/// By one warp.
template <typename Shared>
__device__ __forceinline__ void load_scales(const Problem& problem, Shared& shared) {
  Cursor<Shared::kStages> at;
  shared.for_each_tile([&](Cursor<Shared::kSlots> slot) {
    const Work& work = shared.work[slot.stage];
    ScaleWords lhs(problem.lhs, work.lhs, work.first_depth);
    ScaleWords rhs(problem.rhs, work.rhs, work.first_depth);
    int32_t steps = work.steps;
    shared.tiles.release(slot);
#pragma unroll 1
    for (; steps > 0; --steps, at.advance(), lhs.advance(), rhs.advance()) {
      shared.steps.wait_empty(at);
      shared.scales[at.stage].load(lhs, rhs, shared.steps.full[at.stage]);
    }
  });
}

}  // namespace narrowbit::hopper
