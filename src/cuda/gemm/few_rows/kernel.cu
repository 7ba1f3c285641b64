// The product of a few rows with weights that are decoded in registers.
//
// The tensor cores take only their left operand from registers, so this computes the transposed
// product: 64 rows of weights to a warpgroup, against all rows of a slab. Each thread block works
// through its share of the steps, which may begin and end within tiles.
//
// | Warps | Role          | Job                                                                  |
// |-------|---------------|----------------------------------------------------------------------|
// | 0-15  | consumers     | Four warpgroups, or two for narrow tiles. They decode, sum and store. |
// | 16    | weight loader | Fills a ring with a step's codes and scales.                         |
// | 17    | row loader    | Fills a ring with a slab's panels.                                   |
//
// A warpgroup waits for its products after each panel; the others decode meanwhile.
#include <algorithm>
#include <cstdint>

#include "cuda/gemm/few_rows/decoders.cuh"
#include "cuda/gemm/few_rows/results.cuh"
#include "cuda/hopper/tensor_map.h"
#include "cuda/launch.cuh"
#include "cuda/overlap.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/streaming.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace narrowbit::hopper::few_rows {
namespace {

constexpr int kWarpColumns = 16;
constexpr int kWeightLoader = kMaxTileColumns / kWarpColumns;
constexpr int kRowLoader = kWeightLoader + 1;
constexpr int kLaunchThreads = kWeightLoader * kWarpSize + ptx::kWarpgroupThreads;
/// Five warpgroups start with 96 each.
constexpr int kLoaderRegisters = 32;
constexpr int kConsumerRegisters = 112;

struct Params {
  CUtensorMap codes;
  Problem problem;
};

template <int kRows>
struct Shared {
  static constexpr int kHalfBytes = kRows * kPanelRowBytes;
  static constexpr int kPanelBytes = 2 * kHalfBytes;
  static constexpr int kRowStages = std::max(128 / kRows, kRows <= 64 ? 4 : 3);
  static constexpr int kWeightStages =
      (kMaxSharedBytes - 1024 - kRowStages * kPanelBytes) / sizeof(WeightStage);

  WeightStage weights[kWeightStages];
  alignas(1024) char rows[kRowStages][kPanelBytes];
  Ring<kWeightStages> weight_ring;
  Ring<kRowStages> row_ring;
};

/// What a thread block sums of one tile.
struct Part {
  uint32_t tile;
  int32_t first_panel;
  int32_t end_panel;
  uint32_t slot;
};

template <int kPanelsPerStep, typename Visit>
__device__ __forceinline__ void for_each_part(const Problem& problem, const Visit& visit) {
  const Tiling& tiling = problem.tiling;
  const Shares shares = tiling.shares(
      problem.known_slabs != 0 ? problem.known_slabs : *problem.slab_count, problem.processors);
  if (blockIdx.x >= shares.blocks) return;
  const uint32_t end = shares.start(blockIdx.x + 1);
  uint32_t slot = 2 * blockIdx.x;  // As `Shares::slot` gives it.
  for (uint32_t step = shares.start(blockIdx.x); step < end; slot |= 1) {
    const uint32_t tile = step / tiling.steps_per_tile;
    const uint32_t first = step % tiling.steps_per_tile;
    const uint32_t count = min(tiling.steps_per_tile - first, end - step);
    step += count;
    visit(Part{tile, static_cast<int32_t>(first * kPanelsPerStep),
               min(static_cast<int32_t>((first + count) * kPanelsPerStep), tiling.panels), slot});
  }
}

__device__ __forceinline__ void copy_bytes(void* target, const void* source, uint32_t bytes,
                                           Barrier& full) {
  namespace toolkit = ::cuda::ptx;
  toolkit::cp_async_bulk(toolkit::space_cluster, toolkit::space_global, target, source, bytes,
                         &full.state);
}

/// Starts the copies of a panel's scales, and returns their bytes.
__device__ __forceinline__ uint32_t load_scales(const Problem& problem, int32_t matrix,
                                                int32_t first_row, int32_t panel, char* target,
                                                Barrier& full) {
  const ScaledLayout& layout = problem.weight_layout;
  const auto& [stored, by_tile, row_bytes, matrix_bytes] = problem.weight_scales;
  if (stored == BlockScale::kNone) return 0;
  const char* const scales =
      static_cast<const char*>(problem.weights.scales) + matrix * matrix_bytes;
  const int32_t rows =
      min(problem.tiling.tile_columns, static_cast<int32_t>(layout.rows) - first_row);
  if (by_tile) {
    uint32_t bytes = 0;
#pragma unroll 1
    for (int32_t row = 0; row < rows; row += 128, bytes += cuda::kChunkBytes) {
      const int64_t index =
          layout.scale_index<Scaling::kBlock128x128>(first_row + row, panel / 4 * 4 * kPanelDepth);
      copy_bytes(target + bytes, scales + index * sizeof(float), cuda::kChunkBytes, full);
    }
    return bytes;
  }
  copy_bytes(target, scales + (panel * layout.rows + first_row) * row_bytes, rows * row_bytes,
             full);
  return rows * row_bytes;
}

/// Past the matrix, the codes are zeros. The scales there are stale, and spoil only their own rows.
template <int kPanelsPerStep, int kRows>
__device__ __forceinline__ void load_weights(const Params& params, Shared<kRows>& shared) {
  const Problem& problem = params.problem;
  // Where it can, this starts while the rows are still being staged.
  if (problem.known_slabs == 0) cuda::wait_for_kernel_ahead();
  Cursor<Shared<kRows>::kWeightStages> at;
  for_each_part<kPanelsPerStep>(problem, [&](const Part& part) {
    const TilePlace place(problem.tiling, part.tile);
    const int32_t matrix = problem.known_slabs != 0 ? 0 : problem.slabs[place.slab].matrix;
#pragma unroll 1
    for (int32_t panel = part.first_panel; panel < part.end_panel; panel += kPanelsPerStep) {
      WeightStage& stage = shared.weights[at.stage];
      Barrier& full = shared.weight_ring.full[at.stage];
      shared.weight_ring.wait_empty(at);
      ptx::stream_box(shared_address(stage.codes), &params.codes,
                      {panel / kPanelsPerStep * kStepBytes, place.first_column, matrix, 0},
                      shared_address(&full));
      uint32_t bytes = problem.tiling.tile_columns * kStepBytes;
#pragma unroll 1
      for (int i = 0; i < kPanelsPerStep && panel + i < part.end_panel; ++i) {
        bytes += load_scales(problem, matrix, place.first_column, panel + i, stage.scales[i], full);
      }
      // The phase cannot end before this arrival, however early the bytes come.
      full.expect(bytes);
      at.advance();
    }
  });
}

template <int kPanelsPerStep, int kRows>
__device__ __forceinline__ void load_rows(const Problem& problem, Shared<kRows>& shared) {
  constexpr int kBytes = Shared<kRows>::kPanelBytes;
  cuda::wait_for_kernel_ahead();
  Cursor<Shared<kRows>::kRowStages> at;
  for_each_part<kPanelsPerStep>(problem, [&](const Part& part) {
    const int64_t slab = TilePlace(problem.tiling, part.tile).slab;
    const char* const panels =
        reinterpret_cast<const char*>(problem.values) + slab * problem.tiling.panels * kBytes;
#pragma unroll 1
    for (int32_t panel = part.first_panel; panel < part.end_panel; ++panel, at.advance()) {
      Barrier& full = shared.row_ring.full[at.stage];
      shared.row_ring.wait_empty(at);
      full.expect(kBytes);
      copy_bytes(shared.rows[at.stage], panels + int64_t{panel} * kBytes, kBytes, full);
    }
  });
}

/// A thread's two rows of weights are two columns of the result.
template <typename Decoder, int kRows>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Problem& problem, Shared<kRows>& shared)
      : problem_(problem), shared_(shared) {}

  __device__ __forceinline__ void run(const Part& part) {
    sums_.clear();
    units_[0] = units_[1] = 1.0F;
#pragma unroll 1
    for (int32_t panel = part.first_panel; panel < part.end_panel; panel += kPanelsPerStep) {
      shared_.weight_ring.wait_full(weights_at_);
#pragma unroll
      for (int i = 0; i < kPanelsPerStep; ++i) {
        if (i > 0 && panel + i == part.end_panel) break;
        add_panel(shared_.weights[weights_at_.stage], panel / kPanelsPerStep, i);
      }
      if (ptx::elect()) shared_.weight_ring.release(weights_at_);
      weights_at_.advance();
    }
    change_units(1.0F, 1.0F);
    if (part.end_panel - part.first_panel == problem_.tiling.panels) {
      store_results(TilePlace(problem_.tiling, part.tile));
    } else {
      store_partial_sums(part.slot);
    }
  }

 private:
  using Sums = Fragment<kRows>;
  static constexpr int kPanelsPerStep = Decoder::kPanelsPerStep;

  __device__ __forceinline__ void add_panel(const WeightStage& stage, uint32_t step, int panel) {
    Decoder decoders[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      decoders[i].start_panel(stage, problem_.weight_scales, row_ + 8 * i, step, panel);
    }
    change_units(decoders[0].unit(), decoders[1].unit());
    const ptx::Descriptor rows(shared_address(shared_.rows[rows_at_.stage]),
                               Shared<kRows>::kHalfBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Pairs pairs[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) decoders[i].decode(stage, row_ + 8 * i, panel, half, pairs[i]);
      ptx::pin(pairs[0]);
      ptx::pin(pairs[1]);
      if (half == 0) {
        shared_.row_ring.wait_full(rows_at_);
        ptx::pin(sums_.values);
      }
      ptx::wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < kPairsPerHalf / 2; ++slice) {
        const uint32_t weights[] = {pairs[0][2 * slice], pairs[1][2 * slice],
                                    pairs[0][2 * slice + 1], pairs[1][2 * slice + 1]};
        ptx::Wgmma<DType::kBfloat16, kRows>::template registers<ptx::Major::kDepth>(
            sums_.values, weights, rows.at(half * Shared<kRows>::kHalfBytes + slice * 32), true);
      }
      ptx::wgmma_commit();
      // The most sums leave no registers for decoding one half while the other is multiplied.
      if (half == 1 || kRows == kMaxSlabRows) ptx::wgmma_wait<0>();
    }
    ptx::pin(sums_.values);
    if (ptx::elect()) shared_.row_ring.release(rows_at_);
    rows_at_.advance();
  }

  /// Units lie between 1 and 2, so their ratios are harmless.
  __device__ __forceinline__ void change_units(float first, float second) {
    if (first == units_[0] && second == units_[1]) return;
    const float ratios[] = {__fdividef(units_[0], first), __fdividef(units_[1], second)};
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) sums_[i] *= ratios[Sums::half(i)];
    units_[0] = first;
    units_[1] = second;
  }

  __device__ __forceinline__ void store_results(const TilePlace& place) {
    const Slab slab = problem_.slabs[place.slab];
    const int32_t column = place.first_column + row_;
    const ResultColumn columns[] = {{problem_, slab, column}, {problem_, slab, column + 8}};
    const float* const factors = problem_.factors + int64_t{place.slab} * kRows + first_column();
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) {
      columns[Sums::half(i)].store(first_column() + Sums::column(i), sums_[i],
                                   factors[Sums::column(i)]);
    }
  }

  __device__ __forceinline__ void store_partial_sums(uint32_t slot) {
    const int32_t pitch = problem_.tiling.tile_columns;
    float* const own = partial_sums(problem_, slot) + first_column() * pitch + row_;
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i)
      own[Sums::column(i) * pitch + 8 * Sums::half(i)] = sums_[i];
  }

  const Problem& problem_;
  Shared<kRows>& shared_;
  Cursor<Shared<kRows>::kWeightStages> weights_at_;
  Cursor<Shared<kRows>::kRowStages> rows_at_;
  /// The shuffle changes nothing, but keeps the compiler from deriving this anew in every step.
  int row_ = __shfl_sync(kAllLanes, weight_row(), lane());
  Sums sums_;
  float units_[2];
};

template <typename Decoder, int kRows>
__global__ void __launch_bounds__(kLaunchThreads, 1)
    few_rows_kernel(const __grid_constant__ Params params) {
  constexpr int kPanelsPerStep = Decoder::kPanelsPerStep;
  const Problem& problem = params.problem;
  const int consumer_warps = problem.tiling.tile_columns / kWarpColumns;
  cuda::let_next_kernel_start();
  // Otherwise the compiler would derive this address anew in every step.
  auto& shared = *static_cast<Shared<kRows>*>(
      __cvta_shared_to_generic(uniform(shared_address(&shared_memory<Shared<kRows>>()))));
  if (threadIdx.x == 0) {
    shared.weight_ring.initialize(1, consumer_warps);
    shared.row_ring.initialize(1, consumer_warps);
    publish_to_async();
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp >= kWeightLoader) {
    ptx::lower_registers<kLoaderRegisters>();
    if (warp == kWeightLoader && ptx::elect()) load_weights<kPanelsPerStep>(params, shared);
    if (warp == kRowLoader && ptx::elect()) load_rows<kPanelsPerStep>(problem, shared);
  } else {
    ptx::raise_registers<kConsumerRegisters>();
    if (warp >= consumer_warps) return;
    cuda::wait_for_kernel_ahead();
    Consumer<Decoder, kRows> consumer(problem, shared);
    for_each_part<kPanelsPerStep>(problem, [&](const Part& part) { consumer.run(part); });
  }
}

template <typename Decoder, size_t kVariant = 0>
Status launch(const Params& params, uint32_t blocks, cudaStream_t stream) {
  constexpr int kRows = kSlabRows[kVariant];
  if constexpr (kVariant + 1 < kSlabRows.size()) {
    if (params.problem.tiling.slab_rows != kRows) {
      return launch<Decoder, kVariant + 1>(params, blocks, stream);
    }
  }
  auto* const kernel = few_rows_kernel<Decoder, kRows>;
  NARROWBIT_RETURN_IF_ERROR(cuda::allow_shared_memory(kOp, kernel, sizeof(Shared<kRows>)));
  return cuda::checked(kOp, launch_overlapping(kernel, blocks, kLaunchThreads,
                                               sizeof(Shared<kRows>), stream, params));
}

}  // namespace

Status multiply(const Problem& problem, uint32_t blocks, cudaStream_t stream) {
  const ScaledLayout& layout = problem.weight_layout;
  Params params{.codes = {}, .problem = problem};
  NARROWBIT_RETURN_IF_ERROR(
      encode_tensor_map(kOp, params.codes, problem.weights.codes, 1, layout.row_bytes(),
                        {{layout.rows, layout.row_bytes(), problem.tiling.tile_columns},
                         {problem.weights.shape.matrices(), layout.code_bytes(), 1},
                         {1, layout.row_bytes(), 1}}));
  switch (layout.format.element) {
    case Element::kE4M3: return launch<Fp8Decoder<Element::kE4M3>>(params, blocks, stream);
    case Element::kE5M2: return launch<Fp8Decoder<Element::kE5M2>>(params, blocks, stream);
    default:
      return is_nv(layout.format.scaling)
                 ? launch<Fp4Decoder<BlockScale::kE4M3>>(params, blocks, stream)
                 : launch<Fp4Decoder<BlockScale::kE8M0>>(params, blocks, stream);
  }
}

}  // namespace narrowbit::hopper::few_rows
