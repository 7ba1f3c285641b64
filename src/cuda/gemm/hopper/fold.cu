// Folds block scales into their codes, which leaves one scale for each row: its largest.
#include <algorithm>
#include <cstdint>

#include "cuda/gemm/hopper/fold_in_place.cuh"
#include "cuda/gemm/hopper/folder.cuh"
#include "cuda/gemm/hopper/problem.h"
#include "cuda/group_scan.cuh"
#include "cuda/launch.cuh"

namespace narrowbit::hopper {
namespace {

using cuda::kChunkBytes;

constexpr int kChunksPerPanel = kPanelBytes / kChunkBytes;

struct Job {
  Operand source;
  uint8_t* codes;
  FoldedRow* rows;
  int32_t lane_shift;  ///< 2^lane_shift lanes share a row.
  int32_t rounds;      ///< The rows that they fold, one after the other.
  uint32_t sets;
  uint32_t blocks_per_set;
  uint32_t blocks;
  bool has_ragged_rows;
};

/// A *set* of rows is a matrix, or one group's part of the depth.
struct Params {
  Job jobs[2];
  /// If rhs is folded in place, this is it, and its job has a block for each band and no rounds.
  Operand in_place;
  Groups groups;
  bool has_ragged_depth;
  bool has_float_scales;
  Tally* tally;
  uint8_t* doubtful;
  int32_t pairs;
};

/// The part of a row that a team of lanes folds.
struct Stretch {
  const uint4* source;
  uint4* target;
  const uint32_t* scales;
  uint32_t scale_stride;
  int32_t chunks;
  bool has_float_scales;

  __device__ __forceinline__ uint32_t scale_word(uint32_t chunk) const {
    return __ldg(scales + uint64_t{chunk / kChunksPerPanel} * scale_stride);
  }

  __device__ __forceinline__ bool is_zero_panel(int first_chunk) const {
    uint32_t bits = 0;
#pragma unroll 2
    for (int chunk = 0; chunk < kChunksPerPanel; ++chunk)
      bits |= magnitudes(source[first_chunk + chunk]);
    return bits == 0;
  }

  /// By a team of `lanes` lanes.
  __device__ __forceinline__ uint32_t largest_exponent(int lane, int lanes) const {
    uint32_t largest = 0;
#pragma unroll 2
    for (int chunk = lane * kChunksPerPanel; chunk < chunks; chunk += lanes * kChunksPerPanel) {
      const uint32_t word = scale_word(chunk);
      // A block of zeros has the float32 scale 1, beside which small gradients would vanish.
      if (has_float_scales && word == bits_of(1.0F) && is_zero_panel(chunk)) continue;
      largest = max(largest, has_float_scales ? word >> 23 : largest_byte(word));
    }
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      if (bit >= lanes) break;
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, bit));
    }
    return largest;
  }
};

template <Element kElement>
__device__ __forceinline__ FoldedRow fold_stretch(const Stretch& stretch, int lanes) {
  constexpr int kInFlight = 4;
  const int lane = threadIdx.x & (lanes - 1);
  uint4 codes[kInFlight];
  uint32_t scales[kInFlight];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int chunk = first + i * lanes;
      if (chunk >= stretch.chunks) continue;
      codes[i] = __ldcs(stretch.source + chunk);
      scales[i] = stretch.scale_word(chunk);
    }
  };
  load(lane);
  const uint32_t largest = stretch.largest_exponent(lane, lanes);
  Folder<kElement> folder;
  const int exponent_shift = stretch.has_float_scales ? 23 : lane % kChunksPerPanel / 2 * 8;
#pragma unroll 1
  for (int first = lane; first < stretch.chunks; load(first += kInFlight * lanes)) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int chunk = first + i * lanes;
      if (chunk >= stretch.chunks) continue;
      stretch.target[chunk] = folder.fold(codes[i], largest - (scales[i] >> exponent_shift & 0xFF));
    }
  }
  return folder.total(largest, lanes);
}

template <Element kElement>
__device__ __forceinline__ void fold_rows(const Params& params, const Job& job, uint32_t block) {
  const Operand& source = job.source;
  // Blocks that run together read adjacent memory: the next rows, or the same rows of the next
  // group.
  const uint32_t set = params.has_ragged_depth ? block % job.sets : block / job.blocks_per_set;
  const uint32_t within = params.has_ragged_depth ? block / job.sets : block % job.blocks_per_set;
  const uint32_t rows_per_round = kThreads >> job.lane_shift;
  const uint32_t first_row = within * job.rounds * rows_per_round;
  if (job.has_ragged_rows) {
    const cuda::Band band = cuda::find_band(params.groups, first_row / kBandRows);
    if (band.rows == 0 || band.group == params.groups.count) return;
  }

  int64_t matrix = set;
  int64_t first_panel = 0;
  int32_t chunks = source.columns / kChunkBytes;
  if (params.has_ragged_depth) {
    const GroupSpan span = cuda::find_group(params.groups, set);
    if (span.rows == 0) return;
    matrix = 0;
    first_panel = span.first_band;
    chunks = span.bands() * kChunksPerPanel;
  }
  const auto& scales = source.block_scales;
  const int lanes = 1 << job.lane_shift;
  // Rows come in eights, so whole warps leave.
  const uint32_t end = min(first_row + job.rounds * rows_per_round, source.rows);
#pragma unroll 1
  for (uint32_t row = first_row + (threadIdx.x >> job.lane_shift); row < end;
       row += rows_per_round) {
    const int64_t offset =
        (matrix * source.rows + row) * source.columns + first_panel * kPanelBytes;
    const Stretch stretch{
        reinterpret_cast<const uint4*>(static_cast<const uint8_t*>(source.data) + offset),
        reinterpret_cast<uint4*>(job.codes + offset),
        scales.words + matrix * scales.matrix_stride + first_panel * scales.depth_stride +
            int64_t{row >> scales.row_shift} * scales.row_stride,
        static_cast<uint32_t>(scales.depth_stride),
        chunks,
        params.has_float_scales};
    const FoldedRow folded = fold_stretch<kElement>(stretch, lanes);
    if ((threadIdx.x & (lanes - 1)) == 0) job.rows[int64_t{set} * source.rows + row] = folded;
  }
}

__global__ void __launch_bounds__(kThreads, 4) fold_kernel(const __grid_constant__ Params params) {
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread == 0) *params.tally = {};
  for (int64_t pair = thread; pair < params.pairs; pair += int64_t{gridDim.x} * kThreads) {
    params.doubtful[pair] = 0;
  }

  // Backwards: the cast left its last rows in the L2 cache, and the matmul wants the first.
  uint32_t block = gridDim.x - 1 - blockIdx.x;
  const bool is_rhs = block >= params.jobs[0].blocks;
  if (is_rhs) block -= params.jobs[0].blocks;
  const Job& job = params.jobs[is_rhs ? 1 : 0];
  if (block >= job.blocks) return;
  const bool is_e4m3 = job.source.element == Element::kE4M3;
  if (job.rounds > 0) {
    is_e4m3 ? fold_rows<Element::kE4M3>(params, job, block)
            : fold_rows<Element::kE5M2>(params, job, block);
  } else if (is_e4m3) {
    fold_in_place<Element::kE4M3>(params.in_place, block, job.codes);
  } else {
    fold_in_place<Element::kE5M2>(params.in_place, block, job.codes);
  }
}

__global__ void __launch_bounds__(kThreads)
    restore_kernel(const __grid_constant__ Operand operand, const uint8_t* saved,
                   const Tally* tally) {
  if (tally->any_doubtful != 0) unfold_in_place(operand, blockIdx.x, saved);
}

uint32_t bands_of(const Operand& operand) {
  return WeightBand::per_matrix(operand) * operand.matrices;
}

Job job_of(const Problem& problem, const Operand& source, const Operand& target) {
  const bool ragged_depth = problem.grouping == Grouping::kDepth;
  const int64_t sets = ragged_depth ? problem.groups.count : source.matrices;
  const int64_t length = ragged_depth ? problem.groups.rows / sets : source.columns;
  const int lane_shift = length > 2048 ? 5 : 3;
  // Short rows would not repay the search for their group.
  const int rounds = length > 1024 ? 1 : 4;
  const int64_t blocks_per_set =
      ceil_div(int64_t{source.rows} << lane_shift, int64_t{rounds} * kThreads);
  return {source,
          static_cast<uint8_t*>(const_cast<void*>(target.data)),
          target.folded,
          lane_shift,
          rounds,
          static_cast<uint32_t>(sets),
          static_cast<uint32_t>(blocks_per_set),
          static_cast<uint32_t>(blocks_per_set * sets),
          problem.grouping == Grouping::kRows && &source == &problem.lhs};
}

}  // namespace

Status fold(const Problem& exact, const Problem& folded, uint8_t* saved, cuda::Stream stream) {
  const Job rhs = folded.rhs.part_factors == nullptr
                      ? job_of(exact, exact.rhs, folded.rhs)
                      : Job{.source = exact.rhs, .codes = saved, .blocks = bands_of(exact.rhs)};
  const Params params{{job_of(exact, exact.lhs, folded.lhs), rhs},
                      folded.rhs,
                      exact.groups,
                      exact.grouping == Grouping::kDepth,
                      exact.loop != MainLoop::kMxScales,
                      exact.tally,
                      exact.doubtful,
                      exact.pairs};
  const int64_t blocks =
      std::max<int64_t>(int64_t{params.jobs[0].blocks} + params.jobs[1].blocks, 1);
  return cuda::launch_grid(kMatmulOp, blocks, 1, 1, [&](dim3 grid, cuda::GridOrigin) {
    fold_kernel<<<grid, kThreads, 0, stream>>>(params);
  });
}

Status restore(const Operand& operand, const uint8_t* saved, const Tally* tally,
               cuda::Stream stream) {
  return cuda::launch_grid(kMatmulOp, bands_of(operand), 1, 1, [&](dim3 grid, cuda::GridOrigin) {
    restore_kernel<<<grid, kThreads, 0, stream>>>(operand, saved, tally);
  });
}

}  // namespace narrowbit::hopper
