// Hopper's matmul: a persistent kernel whose clusters of two thread blocks work through pairs of
// 128x256 tiles. Grouping is a matter of the scheduler, and scaling one of the main loop.
//
// | Warps | Role         | Job                                                                   |
// |-------|--------------|-----------------------------------------------------------------------|
// | 0-7   | consumers    | Two warpgroups. Each sums, scales and stages 64 rows of the tile.     |
// | 8     | loader       | One thread starts the TMA's copies of the operands.                   |
// | 9     | scheduler    | Claims pairs of tiles, and describes this block's tile of each.       |
// | 10    | scale loader | Loads block scales, if the main loop takes any from it.               |
// |       | or guard     | For folded operands, looks up their scales and bounds their errors.   |
// | 11    | storer       | Sends staged tiles out. If they were folded, it checks their columns. |
//
// The barriers and buffers are members of `SharedState`.
//
// | Barrier       | Buffer         | Who arrives                          | Who waits            |
// |---------------|----------------|--------------------------------------|----------------------|
// | tiles.full    | work, finish   | scheduler                            | all other roles      |
// | tiles.empty   | work, finish   | all other roles                      | scheduler            |
// | steps.full    | stages, scales | loader (with the copies' bytes, from | consumers            |
// |               |                | either block) and scale loader       |                      |
// | steps.empty   | stages, scales | consumers of both blocks             | loader, scale loader |
// | folds_found   | finish         | guard                                | consumers            |
// | stores.full   | out            | consumers                            | storer               |
// | stores.empty  | out            | storer                               | consumers            |
// | residual_...  | out            | storer, with the copies' bytes       | consumers            |
// | nearly_loaded | none           | loader, near the end of a deep tile  | scheduler            |
// | handshake     | claimed_pair   | block 1's scheduler, in both blocks; | both schedulers      |
// |               |                | block 0's then sends it the bytes    |                      |
#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cuda/gemm/hopper/epilogue.cuh"
#include "cuda/gemm/hopper/guard.cuh"
#include "cuda/gemm/hopper/loads.cuh"
#include "cuda/gemm/hopper/main_loops.cuh"
#include "cuda/gemm/hopper/scheduler.cuh"
#include "cuda/gemm/hopper/stores.cuh"
#include "cuda/gemm/hopper/variants.cuh"
#include "cuda/hopper/tensor_map.h"
#include "cuda/launch.cuh"
#include "cuda/overlap.cuh"

namespace narrowbit::hopper {
namespace {

template <typename Loop, bool kFolded, typename Shared>
__device__ __forceinline__ void consume(const Params& params, Shared& shared, int warpgroup) {
  constexpr Folding kFolding =
      std::is_same_v<typename Loop::Scales, Factors> ? Folding::kInPlace : Folding::kByRows;
  Steps steps(shared, warpgroup);
  Stager stager(params, shared);
  shared.for_each_tile([&](Cursor<Shared::kSlots> slot) {
    const Work& work = shared.work[slot.stage];
    const Extent extent(work);
    if (leaves_idle(work, warpgroup)) {
      steps.skip(extent.steps);
      shared.tiles.release(slot);
      stager.skip();
      return;
    }
    Sums sums;
    if (extent.steps > 0) {
      Loop::run(params.problem, steps, extent, sums);
    } else {
      clear_here(sums);
    }
    if constexpr (kFolded) shared.folds_found[slot.stage].wait(slot.parity);
    const PendingFactors factors = finish<kFolded ? kFolding : Folding::kNone>(
        params.problem, work, shared.finish[slot.stage], sums);
    const Region region(work, params.problem.out.dtype);
    shared.tiles.release(slot);
    stager.stage(sums, factors, region);
  });
}

template <typename Loop, bool kFolded, typename Shared>
__global__ void __cluster_dims__(2) __launch_bounds__(kBlockThreads, 1)
    matmul_kernel(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  cuda::let_next_kernel_start();
  if (problem.redoes) {
    cuda::wait_for_kernel_ahead();
    if (problem.tally->any_doubtful == 0) return;
  }
  auto& shared = prepare_cluster<Shared>();
  take_roles<40>(
      [&](int warp) {
        if (warp == 0 && ptx::elect()) load_operands(params, shared);
        if (warp == 1) schedule(params, shared);
        if constexpr (Loop::Scales::kLoaded) {
          if (warp == 2) load_scales(problem, shared);
        } else if constexpr (kFolded) {
          if (warp == 2) look_up_folds(problem, shared);
        }
        if (warp == 3) store_tiles(params, shared);
      },
      [&](int warpgroup) { consume<Loop, kFolded>(params, shared, warpgroup); });
  // The other block may yet arrive at this one's barriers.
  ptx::cluster_sync();
}

/// A map of 16-bit units for boxes that a `Window` bounds.
Status encode_windows(CUtensorMap& map, const void* data, int64_t rows, int64_t units,
                      int box_rows) {
  if (rows == 0) return {};
  const int64_t pitch = 2 * units;
  return encode_tensor_map(kMatmulOp, map, data, 2, units,
                           {{Window::kLength, pitch, box_rows},
                            {rows + 1, pitch, 1},
                            {Window::kLength + 1, Window::kWrappingStride - pitch, 1}});
}

/// The map through which a `RotatedTile` leaves. It takes eight rows for one.
Status encode_alike_rows(CUtensorMap& map, const void* data, int64_t rows, int64_t units) {
  const int64_t pitch = 2 * units * kChunkUnits;
  return encode_tensor_map(kMatmulOp, map, data, 2, chunk_window(static_cast<int32_t>(units)),
                           {{units, cuda::kChunkBytes, 1},
                            {Window::kLength, pitch, kAlikeRows},
                            {rows / kChunkUnits + 2, pitch, 1},
                            {Window::kLength + 1, Window::kWrappingStride - pitch, 1}});
}

Status encode_operand(CUtensorMap& map, const Operand& operand, int element_bytes) {
  if (!operand.depth_last) {
    return encode_windows(map, operand.data, int64_t{operand.matrices} * operand.rows,
                          operand.columns / (2 / element_bytes), kBoxRows);
  }
  const int64_t pitch = int64_t{operand.columns} * element_bytes;
  return encode_tensor_map(kMatmulOp, map, operand.data, element_bytes, operand.columns,
                           {{operand.rows, pitch, kBoxRows},
                            {operand.matrices, pitch * operand.rows, 1},
                            {1, pitch, 1}});
}

template <typename Loop, bool kFolded = false>
Status launch_with(const Params& params, cudaStream_t stream) {
  using Shared = SharedState<typename Loop::Scales, kFolded>;
  return launch_clusters(matmul_kernel<Loop, kFolded, Shared>, sizeof(Shared), params, stream);
}

}  // namespace

Status launch_clusters(void (*kernel)(Params), size_t shared_bytes, const Params& params,
                       cudaStream_t stream) {
  int device = 0;
  int processors = 0;
  NARROWBIT_RETURN_IF_ERROR(cuda::checked(kMatmulOp, cudaGetDevice(&device)));
  NARROWBIT_RETURN_IF_ERROR(cuda::checked(
      kMatmulOp, cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device)));
  NARROWBIT_RETURN_IF_ERROR(cuda::allow_shared_memory(kMatmulOp, kernel, shared_bytes));
  const int clusters = std::min(processors / 2, params.problem.pairs);
  // With a tally, the launch ahead is the same call's, and this one starts as that one ends.
  const bool overlaps = params.problem.tally != nullptr;
  const cuda::LaunchShape shape{dim3(2 * clusters), kBlockThreads, shared_bytes};
  return cuda::checked(kMatmulOp, cuda::launch_shaped(kernel, overlaps, shape, stream, params));
}

Status launch(const Problem& problem, cuda::Stream stream) {
  const View& out = problem.out;
  const int64_t rows = out.shape.matrices() * out.shape.rows;
  const int64_t units = units_per_row(out);
  Params params{.problem = problem, .has_aligned_rows = units % kChunkUnits == 0};
  // The scheduler divides by these, even if there is no matrix to read.
  params.problem.lhs.matrices = std::max(problem.lhs.matrices, 1);
  params.problem.rhs.matrices = std::max(problem.rhs.matrices, 1);
  const int element_bytes = problem.loop == MainLoop::kValues ? 2 : 1;
  NARROWBIT_RETURN_IF_ERROR(encode_operand(params.lhs, problem.lhs, element_bytes));
  NARROWBIT_RETURN_IF_ERROR(encode_operand(params.rhs, problem.rhs, element_bytes));
  if (problem.gate.x != nullptr) return launch_swiglu(params, stream);
  NARROWBIT_RETURN_IF_ERROR(params.has_aligned_rows
                                ? encode_windows(params.out, out.data, rows, units, kTileRows)
                                : encode_alike_rows(params.out, out.data, rows, units));
  if (problem.residual != nullptr) {
    NARROWBIT_RETURN_IF_ERROR(
        encode_windows(params.residual, problem.residual, rows, units, kTileRows));
  }
  if (problem.powers.stretches != nullptr) return launch_powers(params, stream);
  if (element_bytes == 1 && !problem.rhs.depth_last) return launch_transposing(params, stream);
  switch (problem.loop) {
    case MainLoop::kPromoted:
      if (problem.lhs.factors != nullptr) {
        return launch_with<PromotingLoop<Factors>, true>(params, stream);
      }
      if (problem.rhs.factors != nullptr) {
        return launch_with<PromotingLoop<WeightFactors>, true>(params, stream);
      }
      return problem.lhs.folded != nullptr
                 ? launch_with<PromotingLoop<NoScales>, true>(params, stream)
                 : launch_with<PromotingLoop<NoScales>>(params, stream);
    case MainLoop::kRowScales: return launch_with<PromotingLoop<FloatScales<128>>>(params, stream);
    case MainLoop::kBlockScales:
      return launch_with<OuterScalesLoop<FloatScales<1>>>(params, stream);
    case MainLoop::kMxScales: return launch_with<OuterScalesLoop<MxScales>>(params, stream);
    default: return launch_with<DirectLoop>(params, stream);
  }
}

}  // namespace narrowbit::hopper
