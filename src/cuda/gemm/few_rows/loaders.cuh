// The two threads that fill a thread block's rings: one with weights, and one with rows.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/gemm/few_rows/block.cuh"
#include "cuda/overlap.cuh"
#include "cuda/ptx/streaming.cuh"

namespace narrowbit::hopper::few_rows {

__device__ __forceinline__ void copy_bytes(void* target, const void* source, uint32_t bytes,
                                           Barrier& full) {
  namespace toolkit = ::cuda::ptx;
  toolkit::cp_async_bulk(toolkit::space_cluster, toolkit::space_global, target, source, bytes,
                         &full.state);
}

/// Copies this thread block's half of some bytes to both blocks of its cluster.
__device__ __forceinline__ void copy_to_both(char* target, const char* source, uint32_t bytes,
                                             Barrier& full) {
  namespace toolkit = ::cuda::ptx;
  const uint32_t own = __clusterRelativeBlockRank() * (bytes / 2);
  toolkit::cp_async_bulk(toolkit::space_cluster, toolkit::space_global, target + own, source + own,
                         bytes / 2, &full.state, uint16_t{0b11});
}

/// Starts the copies of a panel's scales, and returns their bytes.
template <typename Block>
__device__ __forceinline__ uint32_t load_scales(const Problem& problem, int32_t matrix,
                                                int32_t first_row, int32_t panel, char* target,
                                                Barrier& full) {
  const ScaledLayout& layout = problem.weight_layout;
  const int32_t rows =
      min(problem.tiling.block_columns, static_cast<int32_t>(layout.rows) - first_row);
  if (problem.weight_scales.stored == BlockScale::kNone || rows <= 0) return 0;
  const char* const scales = problem.weight_scales.of_matrix(matrix);
  if (problem.weight_scales.by_tile) {
    constexpr int kRowsPerChunk = Block::Weights::kRowsPerTileChunk;
    uint32_t bytes = 0;
#pragma unroll 1
    for (int32_t row = 0; row < rows; row += kRowsPerChunk, bytes += cuda::kChunkBytes) {
      const int64_t index =
          layout.scale_index<Scaling::kBlock128x128>(first_row + row, panel / 4 * 4 * kPanelDepth);
      copy_bytes(target + bytes, scales + index * sizeof(float), cuda::kChunkBytes, full);
    }
    return bytes;
  }
  constexpr int kRowBytes = Block::Decoder::kRowScaleBytes;
  copy_bytes(target, scales + (panel * layout.rows + first_row) * kRowBytes, rows * kRowBytes,
             full);
  return rows * kRowBytes;
}

/// Past the matrix, the codes are zeros. The scales there are stale, and spoil only their own rows.
template <typename Block>
__device__ __forceinline__ void load_weights(const Problem& problem, const CUtensorMap& codes,
                                             Block& block) {
  constexpr int kPanelsPerStep = Block::Decoder::kPanelsPerStep;
  // Where it can, this starts while the rows are still being staged.
  if (problem.known_slabs == 0) cuda::wait_for_kernel_ahead();
  Cursor<Block::kWeightStages> at;
  for_each_part<Block>(problem, [&](const Part& part) {
    const TilePlace place(problem.tiling, part.tile);
    const int32_t matrix = problem.known_slabs != 0 ? 0 : problem.slabs[place.slab].matrix;
#pragma unroll 1
    for (int32_t panel = part.first_panel; panel < part.end_panel; panel += kPanelsPerStep) {
      const int32_t step = panel / kPanelsPerStep;
      auto& stage = block.weights[at.stage];
      Barrier& full = block.weight_ring.full[at.stage];
      block.weight_ring.wait_empty(at);
      at.advance();
      // Memory is 4% faster when two steps ask for their neighbouring lines together.
      if (Block::kWeightStages >= 4 && step % 2 == 0) block.weight_ring.wait_empty(at);
      ptx::stream_box(shared_address(stage.codes), &codes,
                      {step * kStepBytes, place.first_column, matrix, 0}, shared_address(&full));
      uint32_t bytes = problem.tiling.block_columns * kStepBytes;
#pragma unroll 1
      for (int i = 0; i < kPanelsPerStep && panel + i < part.end_panel; ++i) {
        bytes += load_scales<Block>(problem, matrix, place.first_column, panel + i, stage.scales[i],
                                    full);
      }
      // The phase cannot end before this arrival, however early the bytes come.
      full.expect(bytes);
    }
  });
}

template <typename Block>
__device__ __forceinline__ void load_rows(const Problem& problem, Block& block) {
  constexpr int kBytes = Block::kRowStageBytes;
  constexpr int kStagesPerPanel = 2 / Block::kHalvesPerStage;
  cuda::wait_for_kernel_ahead();
  Cursor<Block::kRowStages> at;
  for_each_part<Block>(problem, [&](const Part& part) {
    const int64_t slab = TilePlace(problem.tiling, part.tile).slab;
    const int64_t first_panel = slab * problem.tiling.panels + part.first_panel;
    const char* source =
        reinterpret_cast<const char*>(problem.values) + first_panel * kStagesPerPanel * kBytes;
#pragma unroll 1
    for (int32_t left = (part.end_panel - part.first_panel) * kStagesPerPanel; left > 0; --left) {
      Barrier& full = block.row_ring.full[at.stage];
      block.row_ring.wait_empty(at);
      full.expect(kBytes);
      if (Block::kMayPair && problem.tiling.blocks_per_tile == 2) {
        copy_to_both(block.rows[at.stage], source, kBytes, full);
      } else {
        copy_bytes(block.rows[at.stage], source, kBytes, full);
      }
      source += kBytes;
      at.advance();
    }
  });
}

}  // namespace narrowbit::hopper::few_rows
