// Walks over the blocks of an MXFP8 operand that do not have the scale which they could share: the
// largest of their 128 columns of a row, or of their 128x128 tile.
#pragma once

#include <cstdint>

#include "core/tile_order.h"
#include "cuda/gemm/hopper/folder.cuh"
#include "cuda/gemm/hopper/problem.h"
#include "cuda/group_scan.cuh"

namespace narrowbit::hopper {

using cuda::kAllLanes;
using cuda::kThreads;
using cuda::kWarpSize;

inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kBlockBytes = block_length(Scaling::kMx);
inline constexpr int kBlocksPerPanel = kPanelBytes / kBlockBytes;
inline constexpr int kRowsPerLane = kBandRows / kWarpSize;

/// Above that of zeros, so that they are read, and found to have no norm.
inline constexpr uint32_t kLeastExponent = 1;

/// A shared scale stays so near to its rows' largest that no product or square underflows.
__device__ __forceinline__ uint32_t within_reach(uint32_t exponent, uint32_t largest) {
  constexpr uint32_t kMaxBinades = 30;
  return max(exponent, max(largest, kMaxBinades + kLeastExponent) - kMaxBinades);
}

__device__ __forceinline__ int panels_of(const Operand& operand) {
  return (operand.columns + kPanelBytes - 1) / kPanelBytes;
}

__device__ __forceinline__ int blocks_of(const Operand& operand, int panel) {
  return min((operand.columns - panel * kPanelBytes) / kBlockBytes, kBlocksPerPanel);
}

/// The row of a banded matrix that a team of lanes works on. They take turns at its panels.
class BandedRow {
 public:
  static constexpr int kLanes = 4;
  static constexpr int kPerBlock = kThreads / kLanes;

  __device__ __forceinline__ BandedRow(const Operand& operand, const Groups& groups, uint32_t block)
      : operand_(operand), row_(block * kPerBlock + threadIdx.x / kLanes) {
    const cuda::Band band = cuda::find_band(groups, row_ / kBandRows);
    panels_ = band.group < groups.count && row_ % kBandRows < band.rows ? panels_of(operand) : 0;
#pragma unroll 4
    for (int panel = threadIdx.x % kLanes; panel < panels_; panel += kLanes) {
      largest_ = max(largest_, largest_byte(scales(panel)));
    }
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) {
      largest_ = max(largest_, __shfl_xor_sync(kAllLanes, largest_, bit));
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t row() const { return row_; }
  [[nodiscard]] __device__ __forceinline__ uint32_t largest() const { return largest_; }

  /// Calls `visit_block(offset, shift, factor)` for each block that lacks its panel's scale, with
  /// the offset of its codes, and `visit_panel(panel, factor, the other blocks' count)` for each
  /// panel.
  template <typename VisitBlock, typename VisitPanel>
  __device__ __forceinline__ void for_each_panel(const VisitBlock& visit_block,
                                                 const VisitPanel& visit_panel) const {
    // A warp waits for its busiest lane. Lanes differ less over several panels than in each.
    constexpr int kPanels = 8;
#pragma unroll 1
    for (int first = threadIdx.x % kLanes; first < panels_; first += kPanels * kLanes) {
      uint32_t to_fold = 0;  // A byte for each block of a panel, with a bit for each panel.
#pragma unroll 1
      for (int i = 0; i < kPanels && first + i * kLanes < panels_; ++i) {
        const int panel = first + i * kLanes;
        const uint32_t word = scales(panel);
        const uint32_t exponent = shared_exponent(word);
        const int blocks = blocks_of(operand_, panel);
        const uint32_t unlike = __vsetne4(word, exponent * 0x01010101) & ~0U >> (32 - 8 * blocks);
        to_fold |= unlike << i;
        visit_panel(panel, factor_of(exponent), blocks - __popc(unlike));
      }
      for (; to_fold != 0; to_fold &= to_fold - 1) {
        const uint32_t bit = __ffs(static_cast<int>(to_fold)) - 1;
        const int panel = first + bit % kPanels * kLanes;
        const int block = bit / kPanels;
        const uint32_t word = scales(panel);
        const uint32_t exponent = shared_exponent(word);
        visit_block(int64_t{row_} * operand_.columns + panel * kPanelBytes + block * kBlockBytes,
                    exponent - (word >> 8 * block & 0xFF), factor_of(exponent));
      }
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ uint32_t shared_exponent(uint32_t word) const {
    return within_reach(largest_byte(word), largest_);
  }

  [[nodiscard]] __device__ __forceinline__ float factor_of(uint32_t exponent) const {
    return decode_e8m0(127 + exponent - largest_);
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t scales(int panel) const {
    return __ldg(operand_.block_scales.words + int64_t{panel} * operand_.block_scales.depth_stride +
                 row_);
  }

  const Operand& operand_;
  uint32_t row_;
  int32_t panels_;  ///< None for a row of no group.
  uint32_t largest_ = kLeastExponent;
};

/// The 128 rows of a matrix of rhs that a thread block works on. Its warps take turns at the tiles.
class WeightBand {
 public:
  __device__ __forceinline__ WeightBand(const Problem& problem, uint32_t index)
      : operand_(problem.rhs),
        matrix_(index / per_matrix(operand_)),
        first_row_(index % per_matrix(operand_) * kBandRows),
        own_row_(first_row_ + threadIdx.x % kWarpSize * kRowsPerLane),
        own_rows_(
            min(max(static_cast<int>(problem.out.shape.columns - own_row_), 0), kRowsPerLane)) {
#pragma unroll 4
    for (int tile = first_tile(); tile < panels_of(operand_); tile += kWarps) {
      largest_ = max(largest_, largest_of(scales(tile)));
    }
    __shared__ uint32_t of_warp[kWarps];
    largest_ = __reduce_max_sync(kAllLanes, largest_);
    if (threadIdx.x % kWarpSize == 0) of_warp[first_tile()] = largest_;
    __syncthreads();
    largest_ = __reduce_max_sync(kAllLanes, of_warp[threadIdx.x % kWarps]);
  }

  static NARROWBIT_INLINE uint32_t per_matrix(const Operand& operand) {
    return (static_cast<uint32_t>(operand.rows) + kBandRows - 1) / kBandRows;
  }

  /// Calls `visit_block(offset, shift, row, factor)` for each block that lacks its tile's scale,
  /// with the offset of its codes and which of the lane's rows it is in. Then calls
  /// `end_tile(tile, factor, others)`, with a bit for each of the lane's other blocks, row by row.
  template <typename VisitBlock, typename EndTile>
  __device__ __forceinline__ void for_each_tile(const VisitBlock& visit_block,
                                                const EndTile& end_tile) const {
#pragma unroll 1
    for (int tile = first_tile(); tile < panels_of(operand_); tile += kWarps) {
      const uint4 words = scales(tile);
      const uint32_t exponent =
          within_reach(__reduce_max_sync(kAllLanes, largest_of(words)), largest_);
      const float factor = decode_e8m0(127 + exponent - largest_);
      const uint32_t inside = blocks_inside(tile);
      const uint32_t to_fold = inside & blocks_unlike(words, exponent);
      for (uint32_t left = to_fold; left != 0; left &= left - 1) {
        const int row = (__ffs(static_cast<int>(left)) - 1) / kBlocksPerPanel;
        const int block = (__ffs(static_cast<int>(left)) - 1) % kBlocksPerPanel;
        const uint2 pair = row < 2 ? uint2{words.x, words.y} : uint2{words.z, words.w};
        const uint32_t word = row % 2 == 0 ? pair.x : pair.y;
        visit_block((matrix_ * operand_.rows + own_row_ + row) * operand_.columns +
                        tile * kPanelBytes + block * kBlockBytes,
                    exponent - (word >> 8 * block & 0xFF), row, factor);
      }
      end_tile(tile, factor, inside ^ to_fold);
    }
  }

  /// The last band also fills the part that would follow it.
  __device__ __forceinline__ void store_factor(int tile, float factor) const {
    const int64_t pair =
        matrix_ * ceil_div(operand_.rows, kTileColumns) + first_row_ / kTileColumns;
    PartFactors& factors =
        reinterpret_cast<PartFactors*>(operand_.factors)[pair * panels_of(operand_) + tile];
    if (first_row_ + kBandRows >= operand_.rows) factors.of_part[1] = 0.0F;
    factors.of_part[first_row_ / kBandRows % 2] = factor;
  }

  /// Completes and stores what is known of the row `threadIdx.x` of the band.
  __device__ __forceinline__ void store_row(FoldedRow sums) const {
    const uint32_t row = first_row_ + threadIdx.x;
    sums.scale = decode_e8m0(largest_);
    if (row < operand_.rows) operand_.folded[matrix_ * operand_.rows + row] = sums;
  }

 private:
  static __device__ __forceinline__ int first_tile() { return threadIdx.x / kWarpSize; }

  static __device__ __forceinline__ uint32_t largest_of(uint4 words) {
    return largest_byte(__vmaxu4(__vmaxu4(words.x, words.y), __vmaxu4(words.z, words.w)));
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
    return ((1U << blocks_of(operand_, tile)) - 1) * (0x1111 >> 4 * (kRowsPerLane - own_rows_));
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
  int own_rows_;  ///< Without those of the padding.
  uint32_t largest_ = kLeastExponent;
};

}  // namespace narrowbit::hopper
