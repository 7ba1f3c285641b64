// Folds MXFP8 weights where they lie, to one scale for each 128x128 tile: its largest.
//
// A cast with `shares_scales` has given nearly every block that scale already. So this pass reads
// the scales, but only the few other blocks of codes.
#pragma once

#include <cstdint>

#include "core/tile_order.h"
#include "cuda/gemm/hopper/folder.cuh"
#include "cuda/gemm/hopper/problem.h"

namespace narrowbit::hopper {

using cuda::kAllLanes;
using cuda::kThreads;
using cuda::kWarpSize;

inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kBlockBytes = block_length(Scaling::kMx);
inline constexpr int kBlocksPerPanel = kPanelBytes / kBlockBytes;
inline constexpr int kRowsPerLane = kBandRows / kWarpSize;

/// A tile's scale stays within this many binades of its band's, so that no error's square
/// underflows.
inline constexpr int kMaxBinades = 30;

/// Above that of zeros, so that a band of them is read, and found to be empty.
inline constexpr int kLeastExponent = 1;

/// The 128 rows of a matrix that a thread block works on. Its warps take turns at the tiles.
class WeightBand {
 public:
  __device__ __forceinline__ WeightBand(const Operand& operand, uint32_t index)
      : operand_(operand),
        matrix_(index / per_matrix(operand)),
        first_row_(index % per_matrix(operand) * kBandRows),
        own_row_(first_row_ + threadIdx.x % kWarpSize * kRowsPerLane) {
    uint32_t largest = kLeastExponent;
#pragma unroll 4
    for (int tile = first_tile(); tile < tiles(); tile += kWarps) {
      largest = max(largest, largest_of(scales(tile)));
    }
    largest_ = bits_of(cuda::block_amax(float_of(largest)));
  }

  static NARROWBIT_INLINE uint32_t per_matrix(const Operand& operand) {
    return (static_cast<uint32_t>(operand.rows) + kBandRows - 1) / kBandRows;
  }

  /// Calls `visit_block(offset, shift)` for each block that lacks its tile's scale, with the offset
  /// of its codes, and then `end_tile(tile, factor, the other blocks' count)`, converged.
  template <typename VisitBlock, typename EndTile>
  __device__ __forceinline__ void for_each_tile(const VisitBlock& visit_block,
                                                const EndTile& end_tile) const {
#pragma unroll 1
    for (int tile = first_tile(); tile < tiles(); tile += kWarps) {
      const uint4 words = scales(tile);
      const int exponent = max(static_cast<int>(__reduce_max_sync(kAllLanes, largest_of(words))),
                               max(static_cast<int>(largest_) - kMaxBinades, kLeastExponent));
      const uint32_t inside = blocks_inside(tile);
      const uint32_t to_fold = inside & blocks_unlike(words, exponent);
      for (uint32_t left = to_fold; left != 0; left &= left - 1) {
        const int row = (__ffs(static_cast<int>(left)) - 1) / kBlocksPerPanel;
        const int block = (__ffs(static_cast<int>(left)) - 1) % kBlocksPerPanel;
        const uint32_t word =
            row < 2 ? (row == 0 ? words.x : words.y) : (row == 2 ? words.z : words.w);
        visit_block((matrix_ * operand_.rows + own_row_ + row) * operand_.columns +
                        tile * kPanelBytes + block * kBlockBytes,
                    exponent - (word >> 8 * block & 0xFF));
      }
      end_tile(tile, decode_e8m0(127 + exponent - largest_),
               __reduce_add_sync(kAllLanes, __popc(inside ^ to_fold)));
    }
  }

  /// The last band also fills the part that would follow it.
  __device__ __forceinline__ void store_factor(int tile, float factor) const {
    const int64_t pair =
        matrix_ * ceil_div(operand_.rows, kTileColumns) + first_row_ / kTileColumns;
    PartFactors& factors = operand_.part_factors[pair * tiles() + tile];
    if (first_row_ + kBandRows >= operand_.rows) factors.of_part[1] = 0.0F;
    factors.of_part[first_row_ / kBandRows % 2] = factor;
  }

  /// The guard adds up the squares of the rows' norms and errors, so the first row may stand for
  /// all.
  __device__ __forceinline__ void store_rows(float norm, float error) const {
    const uint32_t row = first_row_ + threadIdx.x;
    if (threadIdx.x >= kBandRows || row >= operand_.rows) return;
    const float share = threadIdx.x == 0 ? 1.0F : 0.0F;
    operand_.folded[matrix_ * operand_.rows + row] = {decode_e8m0(largest_), share * norm,
                                                      share * error};
  }

 private:
  static __device__ __forceinline__ int first_tile() { return threadIdx.x / kWarpSize; }

  static __device__ __forceinline__ uint32_t largest_of(uint4 words) {
    return largest_byte(__vmaxu4(__vmaxu4(words.x, words.y), __vmaxu4(words.z, words.w)));
  }

  [[nodiscard]] __device__ __forceinline__ int tiles() const {
    return (operand_.columns + kPanelBytes - 1) / kPanelBytes;
  }

  /// A word for each of this lane's rows. Rows come in eights, so it has all or none.
  [[nodiscard]] __device__ __forceinline__ uint4 scales(int tile) const {
    if (own_row_ >= operand_.rows) return {};
    const auto& scales = operand_.block_scales;
    return __ldg(reinterpret_cast<const uint4*>(scales.words + matrix_ * scales.matrix_stride +
                                                int64_t{tile} * scales.depth_stride + own_row_));
  }

  // These two give a bit for each of this lane's blocks, row by row.
  [[nodiscard]] __device__ __forceinline__ uint32_t blocks_inside(int tile) const {
    const int blocks = min((operand_.columns - tile * kPanelBytes) / kBlockBytes, kBlocksPerPanel);
    return own_row_ < operand_.rows ? ((1U << blocks) - 1) * 0x1111 : 0;
  }

  static __device__ __forceinline__ uint32_t blocks_unlike(uint4 words, uint32_t exponent) {
    const auto of_row = [&](uint32_t word) {
      return (__vsetne4(word, exponent * 0x01010101) * 0x01020408) >> 24;
    };
    return of_row(words.x) | of_row(words.y) << 4 | of_row(words.z) << 8 | of_row(words.w) << 12;
  }

  const Operand& operand_;
  int64_t matrix_;
  uint32_t first_row_;
  uint32_t own_row_;
  uint32_t largest_;
};

struct Block {
  uint4 halves[2];
};

__device__ __forceinline__ Block& block_at(const void* codes, int64_t offset) {
  return *reinterpret_cast<Block*>(static_cast<uint8_t*>(const_cast<void*>(codes)) + offset);
}

/// By a thread block. The blocks of codes that it overwrites go to the same place in `saved`.
template <Element kElement>
__device__ __forceinline__ void fold_in_place(const Operand& operand, uint32_t index,
                                              uint8_t* saved) {
  const WeightBand band(operand, index);
  Folder<kElement> folder;
  float2 squares{};  // Of the values, with each unread one at its largest, and the errors.
  band.for_each_tile(
      [&](int64_t offset, uint32_t shift) {
        Block& codes = block_at(operand.data, offset);
        const Block exact = codes;
        block_at(saved, offset) = exact;
        codes = {{folder.fold(exact.halves[0], shift), folder.fold(exact.halves[1], shift)}};
      },
      [&](int tile, float factor, uint32_t unread_blocks) {
        const FoldedRow read = folder.total(0, kWarpSize);
        folder = {};
        constexpr float kLargestBlock = kBlockBytes * max_value(kElement) * max_value(kElement);
        squares.x += factor * factor *
                     (read.norm * read.norm + static_cast<float>(unread_blocks) * kLargestBlock);
        squares.y += factor * read.error * factor * read.error;
        if (threadIdx.x % kWarpSize == 0) band.store_factor(tile, factor);
      });

  __shared__ float2 of_warp[kWarps];
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = squares;
  __syncthreads();
  squares = {};
  for (const float2 own : of_warp) squares = {squares.x + own.x, squares.y + own.y};
  band.store_rows(sqrtf(squares.x), sqrtf(squares.y));
}

/// Likewise: puts those blocks back.
__device__ __forceinline__ void unfold_in_place(const Operand& operand, uint32_t index,
                                                const uint8_t* saved) {
  WeightBand(operand, index)
      .for_each_tile([&](int64_t offset,
                         uint32_t) { block_at(operand.data, offset) = block_at(saved, offset); },
                     [](int, float, uint32_t) {});
}

}  // namespace narrowbit::hopper
