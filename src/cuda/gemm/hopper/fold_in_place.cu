// Folds MXFP8 operands where they lie: lhs to one scale for each 128 columns of a row, and rhs to
// one for each 128x128 tile.
//
// Casts that share scales have given nearly every block that scale already. So this pass reads the
// scales, but only the few other blocks of codes.
#include <algorithm>
#include <cstdint>

#include "core/tile_order.h"
#include "cuda/gemm/hopper/shared_scales.cuh"
#include "cuda/launch.cuh"
#include "cuda/overlap.cuh"

namespace narrowbit::hopper {
namespace {

/// Of the thread block that walks a strip.
constexpr int kLeastWarps = kBandRows / kWarpSize;
constexpr int kMostWarps = 16;

__device__ __forceinline__ uint4& chunk_at(const void* codes, int64_t offset) {
  return *reinterpret_cast<uint4*>(static_cast<uint8_t*>(const_cast<void*>(codes)) + offset);
}

/// A sum for each row of a strip, to which any thread may add. It counts in whole units, rounding
/// up, so that the order of the terms does not matter.
class RowSums {
 public:
  /// No chunk adds more than `largest_term`. The thread block must synchronize before it adds.
  __device__ __forceinline__ RowSums(uint32_t (&counts)[kBandRows], const Strip& strip,
                                     float largest_term)
      : counts_(counts), per_one_(0x1p28F / largest_term / static_cast<float>(strip.blocks + 1)) {
    if (threadIdx.x < kBandRows) counts[threadIdx.x] = 0;
  }

  __device__ __forceinline__ void add(uint32_t row, float term) const {
    atomicAdd(counts_ + row, __float2uint_ru(term * per_one_));
  }

  __device__ __forceinline__ void make_unbounded(uint32_t row) const {
    atomicOr(counts_ + row, kUnbounded);
  }

  [[nodiscard]] __device__ __forceinline__ float total(uint32_t row) const {
    if (counts_[row] >= kUnbounded) return quiet_nan();
    return __fdividef(static_cast<float>(counts_[row]), per_one_);
  }

 private:
  static constexpr uint32_t kUnbounded = 1U << 31;

  uint32_t* counts_;
  float per_one_;
};

/// With a factor for each of the lane's rows. The last strip of rhs also fills the part that would
/// follow it.
__device__ __forceinline__ void store_factors(const Strip& strip, int panel,
                                              const float (&factors)[kRowsPerLane]) {
  const Operand& operand = strip.operand;
  const uint32_t lane = threadIdx.x % kWarpSize;
  panel += strip.first_panel;
  if (!strip.is_rhs) {
    reinterpret_cast<float4*>(operand.row_factors(strip.matrix, strip.first_row, panel))[lane] = {
        factors[0], factors[1], factors[2], factors[3]};
  } else if (lane == 0) {
    PartFactors& parts = *operand.part_factors(strip.matrix, strip.first_row, panel);
    if (strip.first_row + kBandRows >= operand.rows) parts.of_part[1] = 0.0F;
    parts.of_part[strip.first_row / kBandRows % 2] = factors[0];
  }
}

template <Element kElement, int kWarps>
__device__ __forceinline__ void fold_strip(const Strip& strip, uint32_t (&counts)[3][kBandRows]) {
  constexpr float kLargestSquare = max_value(kElement) * max_value(kElement);
  constexpr float kLargestError = Folder<kElement>::kLargestError;
  const RowSums squares(counts[0], strip, kChunkBytes * kLargestSquare);
  const RowSums errors(counts[1], strip, 2 * kChunkBytes * kLargestError);
  const RowSums error_squares(counts[2], strip, 2 * kChunkBytes * kLargestError * kLargestError);
  const Operand& operand = strip.operand;
  const UnlikeBlocks<kWarps> unlike(strip);
  float unread[kRowsPerLane] = {};  // Blocks, weighed by the squares of their factors.
  unlike.walk(
      [&](int panel, const auto& factors, const auto& alike) {
        store_factors(strip, panel, factors);
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i)
          unread[i] += factors[i] * factors[i] * static_cast<float>(alike[i]);
      },
      [&](const UnlikeChunk& chunk) { return chunk_at(operand.data, chunk.offset); },
      [&](const UnlikeChunk& chunk, uint4 codes) {
        chunk_at(operand.overwritten, chunk.saved) = codes;
        Folder<kElement> folder;
        chunk_at(operand.data, chunk.offset) = folder.fold(codes, chunk.shift);
        squares.add(chunk.row, chunk.factor * chunk.factor * folder.square());
        if (folder.error_sum() == 0.0F) return;
        if (!is_finite(folder.error_sum())) {
          errors.make_unbounded(chunk.row);
          return;
        }
        const float error = chunk.factor * folder.error_sum();
        errors.add(chunk.row, error);
        error_squares.add(chunk.row, chunk.factor * kLargestError * error);
      });
  const uint32_t first_row = threadIdx.x % kWarpSize * kRowsPerLane;
#pragma unroll
  for (int i = 0; i < kRowsPerLane; ++i)
    squares.add(first_row + i, unread[i] * (kBlockBytes * kLargestSquare));
  __syncthreads();

  const uint32_t row = first_row + threadIdx.x / kWarpSize;
  if (threadIdx.x >= kBandRows || strip.first_row + row >= operand.rows) return;
  const float error_sum = errors.total(row);
  operand.folded[int64_t{strip.set} * operand.rows + strip.first_row + row] = {
      decode_e8m0(unlike.largest(threadIdx.x / kWarpSize)),
      cuda::ptx::square_root(squares.total(row)),
      is_finite(error_sum) ? cuda::ptx::square_root(error_squares.total(row)) : error_sum,
      error_sum};
}

NARROWBIT_INLINE uint32_t strips_of(const Problem& problem) {
  return Strip::count(problem, problem.lhs) + Strip::count(problem, problem.rhs);
}

template <int kWarps>
__global__ void __launch_bounds__(kWarps* kWarpSize, 32 / kWarps)
    fold_in_place_kernel(const __grid_constant__ Problem problem) {
  __shared__ uint32_t counts[3][kBandRows];
  cuda::let_next_kernel_start();
  clear_tally(problem.tally, problem.doubtful, problem.pairs);
  if (blockIdx.x >= strips_of(problem)) return;
  const Strip strip(problem, blockIdx.x);
  strip.operand.element == Element::kE4M3 ? fold_strip<Element::kE4M3, kWarps>(strip, counts)
                                          : fold_strip<Element::kE5M2, kWarps>(strip, counts);
}

template <int kWarps>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    restore_kernel(const __grid_constant__ Problem problem) {
  cuda::let_next_kernel_start();
  cuda::wait_for_kernel_ahead();
  if (problem.tally->any_doubtful == 0) return;
  for (uint32_t index = blockIdx.x; index < strips_of(problem); index += gridDim.x) {
    const Strip strip(problem, index);
    UnlikeBlocks<kWarps>(strip).walk(
        [](const auto&...) {},
        [&](const UnlikeChunk& chunk) { return chunk_at(strip.operand.overwritten, chunk.saved); },
        [&](const UnlikeChunk& chunk, uint4 codes) {
          chunk_at(strip.operand.data, chunk.offset) = codes;
        });
    __syncthreads();
  }
}

/// Launches `of_many` if the strips are enough to fill the GPU, and else `of_few`, with more warps.
Status launch_strips(void (*of_many)(Problem), void (*of_few)(Problem), uint32_t most_warps,
                     bool overlaps, const Problem& problem, cuda::Stream stream) {
  const bool are_many = strips_of(problem) > 4 * kClusters;
  const uint32_t warps = are_many ? kLeastWarps : kMostWarps;
  const cuda::LaunchShape shape{std::clamp(strips_of(problem), 1U, most_warps / warps),
                                warps * kWarpSize};
  return cuda::checked(kMatmulOp, cuda::launch_shaped(are_many ? of_many : of_few, overlaps, shape,
                                                      stream, problem));
}

}  // namespace

Status fold_in_place(const Problem& problem, cuda::Stream stream) {
  return launch_strips(fold_in_place_kernel<kLeastWarps>, fold_in_place_kernel<kMostWarps>,
                       UINT32_MAX,
                       /*overlaps=*/false, problem, stream);
}

Status restore(const Problem& problem, cuda::Stream stream) {
  // It seldom has work, and a grid that is resident at once ends soonest.
  return launch_strips(restore_kernel<kLeastWarps>, restore_kernel<kMostWarps>, 32 * kClusters,
                       /*overlaps=*/true, problem, stream);
}

}  // namespace narrowbit::hopper
