// An operand's way from global memory, through the stages in shared memory, to the registers.
#pragma once

#include <cstdint>

#include "cuda/gemm/ampere/tiling.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"

namespace narrowbit::cuda::ampere {

enum class Side { kLeft, kRight };

/// A warp's blocks of one operand at one depth, as `ptx::mma` takes them.
using OperandBlocks = uint4[kWarpBlocks];

/// A stage keeps the orientation that the operand has in global memory; ldmatrix transposes.
template <Side kSide, bool kDepthLast>
class Operand {
  static constexpr int kLines = kSide == Side::kLeft ? kTileRows : kTileColumns;
  static constexpr int kRows = kDepthLast ? kLines : kStageDepth;
  static constexpr int kChunkValues = kChunkBytes / sizeof(uint16_t);
  static constexpr int kRowChunks = (kDepthLast ? kStageDepth : kLines) / kChunkValues;
  static constexpr int kRowBytes = kRowChunks * kChunkBytes;
  static constexpr int kRowsPerStep = kThreads / kRowChunks;

 public:
  static constexpr int kStageBytes = kRows * kRowBytes;

  /// Whatever lies beyond `depth` or the matrices' extents reads as zero.
  __device__ __forceinline__ Operand(const ValueMatrices& matrices, const OperandCorner& corner,
                                     int32_t depth)
      : pitch_(static_cast<uint32_t>(matrices.columns)) {
    const int row = threadIdx.x / kRowChunks;
    const int column = threadIdx.x % kRowChunks * kChunkValues;
    const int32_t top = kDepthLast ? corner.line : corner.depth;
    const int32_t left = kDepthLast ? corner.depth : corner.line;
    source_ = static_cast<const uint16_t*>(matrices.data) +
              (corner.matrix * matrices.rows + top + row) * matrices.columns + left + column;
    const int32_t rows = static_cast<int32_t>(matrices.rows) - top;
    const int32_t columns = static_cast<int32_t>(matrices.columns) - left;
    rows_left_ = (kDepthLast ? rows : min(rows, depth)) - row;
    columns_left_ = (kDepthLast ? min(columns, depth) : columns) - column;
    copy_offset_ = offset(row, column);

    // Of a block's four 8x8 quarters, the left operand wants those of one depth side by side in
    // the registers, and the right operand those of the same lines.
    const uint32_t quarter = threadIdx.x % kWarpSize / 8;
    const uint32_t line =
        kSide == Side::kLeft ? warp_row() + quarter % 2 * 8 : warp_column() + quarter / 2 * 8;
    const uint32_t level = (kSide == Side::kLeft ? quarter / 2 : quarter % 2) * 8;
    load_offset_ =
        kDepthLast ? offset(line + threadIdx.x % 8, level) : offset(level + threadIdx.x % 8, line);
  }

  /// Starts to copy the next `kStageDepth` of the depth into `stage`.
  __device__ __forceinline__ void fetch_next(char* stage) {
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsPerStep) {
      ptx::copy_async(stage + copy_offset_ + row * kRowBytes, source_ + uint64_t{pitch_} * row,
                      row < rows_left_ && columns_left_ > 0);
    }
    source_ += kDepthLast ? kStageDepth : uint64_t{pitch_} * kStageDepth;
    (kDepthLast ? columns_left_ : rows_left_) -= kStageDepth;
  }

  /// `depth` counts from the start of the stage.
  __device__ __forceinline__ void load(const char* stage, int depth, OperandBlocks& blocks) const {
    const auto start = static_cast<uint32_t>(__cvta_generic_to_shared(stage));
#pragma unroll
    for (int block = 0; block < kWarpBlocks; ++block) {
      const int row = kDepthLast ? block * kBlockSide : depth;
      const int column = kDepthLast ? depth : block * kBlockSide;
      const uint32_t address =
          start + (load_offset_ ^ column / kChunkValues * kChunkBytes) + row * kRowBytes;
      blocks[block] =
          kDepthLast ? ptx::load_matrices(address) : ptx::load_matrices_transposed(address);
    }
  }

 private:
  /// Swizzles the chunks so that eight consecutive rows have each of them in different banks.
  static __device__ __forceinline__ uint32_t offset(uint32_t row, uint32_t column) {
    static_assert(kRowChunks == 4 || kRowChunks % 8 == 0);
    const uint32_t twist = kRowChunks == 4 ? row % 8 / 2 : row % 8;
    return row * kRowBytes + (column / kChunkValues ^ twist) * kChunkBytes;
  }

  const uint16_t* source_;  ///< This thread's first chunk of the next stage.
  uint32_t pitch_;
  int32_t rows_left_;  ///< From `source_` on.
  int32_t columns_left_;
  uint32_t copy_offset_;
  uint32_t load_offset_;
};

}  // namespace narrowbit::cuda::ampere
