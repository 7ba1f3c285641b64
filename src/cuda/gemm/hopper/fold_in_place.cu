// Folds the MXFP8 operands of a product by rows where they lie: lhs to one scale for each 128
// columns of a row, and rhs to one for each 128x128 tile.
//
// Casts that share scales have given nearly every block that scale already. So this pass reads the
// scales, but only the few other blocks of codes.
#include <cstdint>

#include "cuda/gemm/hopper/shared_scales.cuh"
#include "cuda/launch.cuh"
#include "cuda/overlap.cuh"

namespace narrowbit::hopper {
namespace {

struct Block {
  uint4 halves[2];
};

__device__ __forceinline__ Block& block_at(const void* codes, int64_t offset) {
  return *reinterpret_cast<Block*>(static_cast<uint8_t*>(const_cast<void*>(codes)) + offset);
}

/// Bounds on what `FoldedRow` holds, summed over parts that have scales of their own.
template <Element kElement>
struct Bounds {
  /// The square of a block's norm at most. A block that was not read counts as that.
  static constexpr float kLargestBlock = kBlockBytes * max_value(kElement) * max_value(kElement);

  float norm_square = 0.0F;
  float error_square = 0.0F;
  float error_sum = 0.0F;

  __device__ __forceinline__ void operator+=(const Bounds& other) {
    norm_square += other.norm_square;
    error_square += other.error_square;
    error_sum += other.error_sum;
  }

  [[nodiscard]] __device__ __forceinline__ FoldedRow row(float scale) const {
    return {scale, cuda::ptx::square_root(norm_square), cuda::ptx::square_root(error_square),
            error_sum};
  }
};

/// Saves a block and folds it, to a scale that is `factor` times its row's.
template <Element kElement>
__device__ __forceinline__ Bounds<kElement> fold_block(const Operand& operand, int64_t offset,
                                                       uint32_t shift, float factor) {
  Block& codes = block_at(operand.data, offset);
  const Block exact = codes;
  block_at(operand.overwritten, offset) = exact;
  Folder<kElement> folder;
  codes = {{folder.fold(exact.halves[0], shift), folder.fold(exact.halves[1], shift)}};
  const FoldedRow own = folder.total(0, 1);
  return {factor * factor * (own.norm * own.norm), factor * own.error * factor * own.error,
          factor * own.error_sum};
}

template <Element kElement>
__device__ __forceinline__ void fold_rows(const Operand& lhs, const Groups& groups,
                                          uint32_t block) {
  const BandedRow own(lhs, groups, block);
  Bounds<kElement> bounds;
  own.for_each_panel(
      [&](int64_t offset, uint32_t shift, float factor) {
        bounds += fold_block<kElement>(lhs, offset, shift, factor);
      },
      [&](int panel, float factor, int unread_blocks) {
        bounds.norm_square +=
            factor * factor * static_cast<float>(unread_blocks) * Bounds<kElement>::kLargestBlock;
        lhs.factors[int64_t{panel} * lhs.rows + own.row()] = factor;
      });
#pragma unroll
  for (int bit = 1; bit < BandedRow::kLanes; bit *= 2) {
    const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, bit); };
    bounds += {other(bounds.norm_square), other(bounds.error_square), other(bounds.error_sum)};
  }
  if (threadIdx.x % BandedRow::kLanes == 0)
    lhs.folded[own.row()] = bounds.row(decode_e8m0(own.largest()));
}

/// What each warp has found in each row of a band of weights, as the members of `Bounds`.
using RowBounds = float3[kWarps][kBandRows];

template <Element kElement>
__device__ __forceinline__ void fold_tiles(const Problem& problem, uint32_t block,
                                           RowBounds& of_warps) {
  const WeightBand band(problem, block);
  float3* const own = of_warps[threadIdx.x / kWarpSize] + threadIdx.x % kWarpSize * kRowsPerLane;
  const auto add = [&](int row, const Bounds<kElement>& bounds) {
    own[row] = {own[row].x + bounds.norm_square, own[row].y + bounds.error_square,
                own[row].z + bounds.error_sum};
  };
  float unread[kRowsPerLane] = {};  // Blocks, weighed by the squares of their factors.
#pragma unroll
  for (int row = 0; row < kRowsPerLane; ++row) own[row] = {};
  band.for_each_tile(
      [&](int64_t offset, uint32_t shift, int row, float factor) {
        add(row, fold_block<kElement>(problem.rhs, offset, shift, factor));
      },
      [&](int tile, float factor, uint32_t others) {
#pragma unroll
        for (int row = 0; row < kRowsPerLane; ++row) {
          unread[row] +=
              factor * factor * static_cast<float>(__popc(others >> kBlocksPerPanel * row & 0xF));
        }
        if (threadIdx.x % kWarpSize == 0) band.store_factor(tile, factor);
      });
#pragma unroll
  for (int row = 0; row < kRowsPerLane; ++row)
    own[row].x += unread[row] * Bounds<kElement>::kLargestBlock;
  __syncthreads();
  if (threadIdx.x >= kBandRows) return;
  Bounds<kElement> bounds;
  for (const auto& of_warp : of_warps) {
    bounds += {of_warp[threadIdx.x].x, of_warp[threadIdx.x].y, of_warp[threadIdx.x].z};
  }
  band.store_row(bounds.row(0.0F));
}

/// A thread block takes a band of rhs, or some rows of lhs.
NARROWBIT_INLINE uint32_t rhs_blocks(const Problem& problem) {
  return WeightBand::per_matrix(problem.rhs) * problem.rhs.matrices;
}

__global__ void __launch_bounds__(kThreads, 5)
    fold_in_place_kernel(const __grid_constant__ Problem problem) {
  cuda::let_next_kernel_start();
  clear_tally(problem.tally, problem.doubtful, problem.pairs);
  const Operand& lhs = problem.lhs;
  const Operand& rhs = problem.rhs;
  if (blockIdx.x < rhs_blocks(problem)) {
    __shared__ RowBounds bounds;
    rhs.element == Element::kE4M3 ? fold_tiles<Element::kE4M3>(problem, blockIdx.x, bounds)
                                  : fold_tiles<Element::kE5M2>(problem, blockIdx.x, bounds);
    return;
  }
  const uint32_t block = blockIdx.x - rhs_blocks(problem);
  lhs.element == Element::kE4M3 ? fold_rows<Element::kE4M3>(lhs, problem.groups, block)
                                : fold_rows<Element::kE5M2>(lhs, problem.groups, block);
}

__global__ void __launch_bounds__(kThreads)
    restore_kernel(const __grid_constant__ Problem problem) {
  cuda::let_next_kernel_start();
  cuda::wait_for_kernel_ahead();
  if (problem.tally->any_doubtful == 0) return;
  const Operand& operand = blockIdx.x < rhs_blocks(problem) ? problem.rhs : problem.lhs;
  const auto put_back = [&](int64_t offset, auto...) {
    block_at(operand.data, offset) = block_at(operand.overwritten, offset);
  };
  const auto nothing = [](auto...) {};
  if (blockIdx.x < rhs_blocks(problem)) {
    WeightBand(problem, blockIdx.x).for_each_tile(put_back, nothing);
  } else {
    BandedRow(operand, problem.groups, blockIdx.x - rhs_blocks(problem))
        .for_each_panel(put_back, nothing);
  }
}

Status run(void (*kernel)(Problem), bool overlaps, const Problem& problem, cuda::Stream stream) {
  const int64_t blocks = int64_t{rhs_blocks(problem)} + problem.lhs.rows / BandedRow::kPerBlock;
  return cuda::launch_grid(kMatmulOp, blocks, 1, 1, [&](dim3 grid, cuda::GridOrigin) {
    cuda::launch_kernel(kernel, overlaps, grid, 0, stream, problem);
  });
}

}  // namespace

Status fold_in_place(const Problem& problem, cuda::Stream stream) {
  return run(fold_in_place_kernel, /*overlaps=*/false, problem, stream);
}

Status restore(const Problem& problem, cuda::Stream stream) {
  return run(restore_kernel, /*overlaps=*/true, problem, stream);
}

}  // namespace narrowbit::hopper
