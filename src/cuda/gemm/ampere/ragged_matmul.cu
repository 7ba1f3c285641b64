// The ragged matmul for every GPU from sm_80 on: mma.sync on 16-bit values, fed by cp.async.
//
// The grid has a thread block for every tile that any sizes could need. Each reads the sizes to
// find its own tile, or that there is none.
#include <cstdint>

#include "core/ragged_plan.h"
#include "cuda/gemm/ampere/sums.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/copy_batches.cuh"

namespace narrowbit::cuda {
namespace ampere {
namespace {

constexpr const char* kOp = "ragged_matmul";

/// As many as fit into the 99 KB that sm_86, sm_89 and sm_120 allow a thread block.
constexpr int kStages = 4;
constexpr int kRhsOffset = Operand<Side::kLeft, true>::kStageBytes;
constexpr int kStageBytes = kRhsOffset + Operand<Side::kRight, true>::kStageBytes;
constexpr int kSharedBytes = kStages * kStageBytes;
static_assert(WarpSums::kSharedBytes <= kSharedBytes && kSharedBytes <= 99 * 1024);

/// Thread blocks go down a swath of up to this many rows of tiles before they move to the right,
/// so that those in flight cover a square, and share their operands in the L2 cache.
constexpr int kMaxSwathTiles = 16;

template <DType kDType, bool kLhsDepthLast, bool kRhsDepthLast>
__device__ __forceinline__ WarpSums multiply_tile(const ValueProduct& product, const TileTask& task,
                                                  char* stages) {
  Operand<Side::kLeft, kLhsDepthLast> lhs(product.lhs, task.lhs, task.depth);
  Operand<Side::kRight, kRhsDepthLast> rhs(product.rhs, task.rhs, task.depth);
  const auto fetch = [&](int offset) {
    lhs.fetch_next(stages + offset);
    rhs.fetch_next(stages + offset + kRhsOffset);
    ptx::close_copy_batch();
  };
  const auto await_next_stage = [] {
    ptx::wait_for_copy_batches<kStages - 2>();
    __syncthreads();
  };
  // Each half of a stage is loaded into registers while the half before it is multiplied.
  OperandBlocks left[2];
  OperandBlocks right[2];
  const auto load = [&](int offset, int half) {
    lhs.load(stages + offset, half * kBlockSide, left[half]);
    rhs.load(stages + offset + kRhsOffset, half * kBlockSide, right[half]);
  };

  int current = 0;
  int spent = (kStages - 1) * kStageBytes;
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage * kStageBytes);
  await_next_stage();
  load(current, 0);
  WarpSums sums;
#pragma unroll 1
  for (int32_t depth = task.depth; depth > 0; depth -= kStageDepth) {
    load(current, 1);
    fetch(spent);
    sums.add<kDType>(left[0], right[0]);
    spent = current;
    current = current + kStageBytes == kSharedBytes ? 0 : current + kStageBytes;
    await_next_stage();
    load(current, 0);
    sums.add<kDType>(left[1], right[1]);
  }
  // The last copies only write zeros, but where the result is about to be staged.
  ptx::wait_for_copies();
  __syncthreads();
  return sums;
}

/// A tile of zeros stays one whatever the scales are, and may belong to no group.
__device__ __forceinline__ float tensor_scale(const ValueMatrices& operand, const TileTask& task) {
  return operand.tensor_scales != nullptr && task.depth > 0 ? operand.tensor_scales[task.group]
                                                            : 1.0F;
}

template <DType kDType, bool kLhsDepthLast, bool kRhsDepthLast>
__global__ void __launch_bounds__(kThreads, 1)
    ragged_matmul_kernel(const __grid_constant__ ValueProduct product, uint32_t row_tiles,
                         uint32_t swath_tiles, GridOrigin origin) {
  extern __shared__ __align__(128) char stages[];
  const uint32_t tile_row = (origin.y + blockIdx.y) * swath_tiles + blockIdx.x % swath_tiles;
  const int32_t column = blockIdx.x / swath_tiles * kTileColumns;
  if (tile_row >= row_tiles) return;
  const TileTask task =
      product.ragged == Ragged::kRows
          ? task_of_band(product, tile_row, column)
          : task_of_group(product, origin.z + blockIdx.z, tile_row * kTileRows, column);
  if (task.rows == 0) return;
  const float scale = tensor_scale(product.lhs, task) * tensor_scale(product.rhs, task);
  multiply_tile<kDType, kLhsDepthLast, kRhsDepthLast>(product, task, stages)
      .store(product.out, task, scale, stages);
}

/// No product has its depth last in rhs alone.
template <DType kDType>
auto* kernel_for(const ValueProduct& product) {
  if (product.rhs.depth_last) return ragged_matmul_kernel<kDType, true, true>;
  return product.lhs.depth_last ? ragged_matmul_kernel<kDType, true, false>
                                : ragged_matmul_kernel<kDType, false, false>;
}

Status launch(const ValueProduct& product, cudaStream_t stream) {
  const Shape& shape = product.out.shape;
  Groups with_rest = product.groups;
  ++with_rest.count;
  const int64_t row_tiles =
      ceil_div(product.ragged == Ragged::kRows ? with_rest.banded_rows() : shape.rows, kTileRows);
  const int64_t swaths = ceil_div(row_tiles, kMaxSwathTiles);
  const int64_t swath_tiles = ceil_div(row_tiles, swaths);

  auto* const kernel = product.dtype == DType::kBfloat16 ? kernel_for<DType::kBfloat16>(product)
                                                         : kernel_for<DType::kFloat16>(product);
  NARROWBIT_RETURN_IF_ERROR(allow_shared_memory(kOp, kernel, kSharedBytes));
  return launch_grid(kOp, swath_tiles * ceil_div(shape.columns, kTileColumns), swaths,
                     shape.tensors, [&](dim3 grid, GridOrigin origin) {
                       kernel<<<grid, kThreads, kSharedBytes, stream>>>(product, row_tiles,
                                                                        swath_tiles, origin);
                     });
}

}  // namespace
}  // namespace ampere

Status ragged_matmul(const RaggedMatmulArgs& args, Stream stream) {
  NARROWBIT_RETURN_IF_ERROR(check(args, plan_ragged_matmul(args)));
  if (args.out.shape.size() == 0) return {};
  ValueProduct product{};
  NARROWBIT_RETURN_IF_ERROR(as_values(args, stream, product));
  return ampere::launch(product, stream);
}

}  // namespace narrowbit::cuda
