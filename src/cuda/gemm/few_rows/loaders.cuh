// The three threads that fill a thread block's rings with codes, scales and rows.
//
// Each is in a warp of its own, so that no scheduler's consumers fall behind the others.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <type_traits>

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

__device__ __forceinline__ int32_t matrix_of(const Problem& problem, const TilePlace& place) {
  return problem.known_slabs != 0 ? 0 : problem.slabs[place.slab].matrix;
}

/// Past the matrix, they are zeros.
template <typename Block>
__device__ __forceinline__ void load_codes(const Problem& problem, const CUtensorMap& codes,
                                           Block& block) {
  constexpr int kPanelsPerStep = Block::Decoder::kPanelsPerStep;
  Cursor<Block::kWeightStages> at;
  Cursor<Block::kWeightStages> oldest;
  int room = Block::kStepsInFlight;
  for_each_part<Block>(problem, [&](const Part& part) {
    const TilePlace place(problem.tiling, part.tile);
    const int32_t matrix = matrix_of(problem, place);
#pragma unroll 1
    for (int32_t step = part.first_panel / kPanelsPerStep; step * kPanelsPerStep < part.end_panel;
         ++step) {
      const uint32_t target = shared_address(block.weights[at.stage].codes);
      Barrier& full = block.weight_ring.full[at.stage];
      if (room > 0) {
        --room;
      } else {
        block.weight_ring.wait_full(oldest);
        oldest.advance();
      }
      block.weight_ring.wait_empty(at);
      at.advance();
      // Memory is 4% faster when two steps ask for their neighbouring lines together.
      if (Block::kWeightStages >= 4 && step % 2 == 0) block.weight_ring.wait_empty(at);
      full.expect(problem.tiling.block_columns * kStepBytes);
      ptx::stream_box(target, &codes, {step * kStepBytes, place.first_column, matrix, 0},
                      shared_address(&full));
    }
  });
}

/// Starts the copies of a panel's scales of 128x128 blocks, and returns their bytes.
template <int kRowsPerChunk>
__device__ __forceinline__ uint32_t copy_tile_scales(const ScaledLayout& layout, const char* scales,
                                                     int32_t first_row, int32_t rows, int32_t panel,
                                                     char* target, Barrier& full) {
  uint32_t bytes = 0;
#pragma unroll 1
  for (int32_t row = 0; row < rows; row += kRowsPerChunk, bytes += cuda::kChunkBytes) {
    const int64_t index =
        layout.scale_index<Scaling::kBlock128x128>(first_row + row, panel / 4 * 4 * kPanelDepth);
    copy_bytes(target + bytes, scales + index * sizeof(float), cuda::kChunkBytes, full);
  }
  return bytes;
}

/// Past the matrix, they are stale, and spoil only their own rows.
template <typename Block>
__device__ __forceinline__ void load_scales(const Problem& problem, Block& block) {
  constexpr int kPanelsPerStep = Block::Decoder::kPanelsPerStep;
  constexpr int kRowBytes = Block::Decoder::kRowScaleBytes;
  const ScaledLayout& layout = problem.weight_layout;
  Cursor<Block::kWeightStages> at;
  for_each_part<Block>(problem, [&](const Part& part) {
    const TilePlace place(problem.tiling, part.tile);
    const int32_t rows =
        min(problem.tiling.block_columns, static_cast<int32_t>(layout.rows) - place.first_column);
    const char* const scales = problem.weight_scales.of_matrix(matrix_of(problem, place));
    const char* source = scales + (part.first_panel * layout.rows + place.first_column) * kRowBytes;
#pragma unroll 1
    for (int32_t panel = part.first_panel; panel < part.end_panel; panel += kPanelsPerStep) {
      auto& targets = block.weights[at.stage].scales;
      Barrier& full = block.weight_ring.full[at.stage];
      block.weight_ring.wait_empty(at);
      at.advance();
      uint32_t bytes = 0;
      if (std::is_same_v<typename Block::Decoder, Fp8Decoder> && problem.weight_scales.by_tile) {
        bytes = copy_tile_scales<Block::Weights::kRowsPerTileChunk>(
            layout, scales, place.first_column, rows, panel, targets[0], full);
      } else if (rows > 0) {
#pragma unroll
        for (int i = 0; i < kPanelsPerStep && panel + i < part.end_panel; ++i) {
          copy_bytes(targets[i], source, rows * kRowBytes, full);
          source += layout.rows * kRowBytes;
          bytes += rows * kRowBytes;
        }
      }
      // The phase cannot end before this arrival, however early the bytes come.
      full.expect(bytes);
    }
  });
}

template <typename Block>
__device__ __forceinline__ void load_rows(const Problem& problem, Block& block) {
  constexpr int kPanelBytes = 2 * Block::kHalfBytes;
  auto& ring = block.ring_of_rows();
  Cursor<Block::kRowStages> at;
  for_each_part<Block>(problem, [&](const Part& part) {
    const int64_t slab = TilePlace(problem.tiling, part.tile).slab;
    const int64_t first_panel = slab * problem.tiling.panels + part.first_panel;
    const char* source = reinterpret_cast<const char*>(problem.values) + first_panel * kPanelBytes;
    cuda::wait_for_kernel_ahead();
#pragma unroll 1
    for (int32_t halves = 2 * (part.end_panel - part.first_panel); halves > 0;
         halves -= Block::kHalvesPerStage) {
      const uint32_t bytes = min(halves, Block::kHalvesPerStage) * Block::kHalfBytes;
      Barrier& full = ring.full[at.stage];
      ring.wait_empty(at);
      full.expect(bytes);
      if (Block::kMayPair && problem.tiling.blocks_per_tile == 2) {
        copy_to_both(block.rows[at.stage], source, bytes, full);
      } else {
        copy_bytes(block.rows[at.stage], source, bytes, full);
      }
      source += bytes;
      at.advance();
    }
  });
}

}  // namespace narrowbit::hopper::few_rows
