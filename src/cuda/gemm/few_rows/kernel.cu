// The product of a few rows with weights that are decoded in registers.
//
// `wgmma` takes only its left operand from registers, so this computes the transposed
// product: 64 rows of weights to a warpgroup, against all rows of a slab. Each thread block works
// through its share of the steps, which may begin and end within tiles.
//
// | Warps               | File         | Job                                          |
// |---------------------|--------------|----------------------------------------------|
// | 2 to 4 warpgroups   | consumer.cuh | Decode and sum. Then they merge and store.   |
// | Three loaders       | loaders.cuh  | Fetch codes, scales, and a slab's panels.    |
#include <cstdint>

#include "cuda/gemm/few_rows/consumer.cuh"
#include "cuda/gemm/few_rows/loaders.cuh"
#include "cuda/gemm/few_rows/merge.cuh"
#include "cuda/gemm/few_rows/results.cuh"
#include "cuda/hopper/tensor_map.h"
#include "cuda/launch.cuh"

namespace narrowbit::hopper::few_rows {
namespace {

struct Params {
  CUtensorMap codes;
  Problem problem;
};

template <typename Block>
__device__ __forceinline__ void consume(const Problem& problem, Block& block) {
  Consumer<Block> consumer(problem, block);
  for_each_part<Block>(problem, [&](const Part& part) {
    cuda::wait_for_kernel_ahead();
    auto& sums = consumer.sum(part);
    // Its loads take their time during the merge.
    const Destination<Block::kRows> destination(problem, TilePlace(problem.tiling, part.tile));
    if (merge(problem, part, sums)) destination.store(sums);
  });
}

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    few_rows_kernel(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const int consumer_warps = problem.tiling.block_columns / kWarpColumns;
  const bool has_scales = problem.weight_scales.stored != BlockScale::kNone;
  cuda::let_next_kernel_start();
  // Otherwise the compiler would derive this address anew in every step.
  auto& block = *static_cast<Block*>(
      __cvta_shared_to_generic(uniform(shared_address(&shared_memory<Block>()))));
  if (threadIdx.x == 0) {
    const int writers = 1 + int{has_scales} + int{Block::kHasOneRing};
    block.weight_ring.initialize(writers, consumer_warps);
    block.row_ring.initialize(1, consumer_warps * problem.tiling.blocks_per_tile);
    publish_to_async();
  }
  if constexpr (Block::kMayPair) {
    ptx::cluster_sync();
  } else {
    __syncthreads();
  }
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp >= Block::kCodeLoader) {
    ptx::lower_registers<Block::kLoaderRegisters>();
    if (warp == Block::kCodeLoader) {
      if (ptx::elect()) load_codes(problem, params.codes, block);
    } else if (warp == Block::kRowLoader) {
      if (ptx::elect()) load_rows(problem, block);
    } else if (warp == Block::kScaleLoader && has_scales) {
      if (ptx::elect()) load_scales(problem, block);
    }
  } else {
    ptx::raise_registers<Block::kConsumerRegisters>();
    if (warp < consumer_warps) consume(problem, block);
  }
  // The other block may yet arrive at this one's barriers.
  if constexpr (Block::kMayPair) ptx::cluster_sync();
}

template <typename Decoder, int kVariant = 0>
Status launch(const Params& params, uint32_t shares, cudaStream_t stream) {
  const Tiling& tiling = params.problem.tiling;
  if constexpr (kVariant + 1 < kVariants.size()) {
    if (tiling.variant != kVariant) return launch<Decoder, kVariant + 1>(params, shares, stream);
  }
  using Own = Block<Decoder, kVariant>;
  auto* const kernel = few_rows_kernel<Own>;
  NARROWBIT_RETURN_IF_ERROR(cuda::allow_shared_memory(kOp, kernel, sizeof(Own)));
  const auto cluster_blocks = static_cast<uint32_t>(tiling.blocks_per_tile);
  const cuda::LaunchShape shape{shares * cluster_blocks, Own::kThreads, sizeof(Own),
                                cluster_blocks};
  return cuda::checked(kOp, cuda::launch_shaped(kernel, /*overlaps=*/true, shape, stream, params));
}

}  // namespace

Status multiply(const Problem& problem, uint32_t shares, cudaStream_t stream) {
  const ScaledLayout& layout = problem.weight_layout;
  const bool is_fp4 = layout.format.element == Element::kE2M1;
  // Where memory alone bounds the time, it is 3% faster to fetch lines in pairs.
  const auto promotion =
      !is_fp4 && problem.tiling.slab_rows <= 16 && problem.tiling.block_columns == kMaxTileColumns
          ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
          : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  Params params{.codes = {}, .problem = problem};
  NARROWBIT_RETURN_IF_ERROR(
      encode_tensor_map(kOp, params.codes, problem.weights.codes, 1, layout.row_bytes(),
                        {{layout.rows, layout.row_bytes(), problem.tiling.block_columns},
                         {problem.weights.shape.matrices(), layout.code_bytes(), 1},
                         {1, layout.row_bytes(), 1}},
                        promotion));
  if (!is_fp4) return launch<Fp8Decoder>(params, shares, stream);
  return is_nv(layout.format.scaling)
             ? launch<Fp4Decoder<BlockScale::kE4M3>>(params, shares, stream)
             : launch<Fp4Decoder<BlockScale::kE8M0>>(params, shares, stream);
}

}  // namespace narrowbit::hopper::few_rows
