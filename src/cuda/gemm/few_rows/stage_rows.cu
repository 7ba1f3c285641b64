// Writes lhs as the main kernel's shared memory will hold it, so that a panel is one plain copy.
//
// blockIdx.x counts the spans, and the blocks along y take a span's rows in turn.
#include <algorithm>
#include <cstdint>
#include <variant>

#include "core/dispatch.h"
#include "cuda/gemm/few_rows/readers.cuh"
#include "cuda/group_scan.cuh"
#include "cuda/launch.cuh"
#include "cuda/overlap.cuh"

namespace narrowbit::hopper::few_rows {
namespace {

using cuda::kThreads;

constexpr int kResidentBlocks = 4;
constexpr int kPanelsAtOnce = kThreads / kThreadsPerPanel;

__device__ __forceinline__ int32_t first_own_column(uint32_t panel) {
  return static_cast<int32_t>(panel * kPanelDepth + threadIdx.x % kThreadsPerPanel * kRun);
}

__device__ __forceinline__ bool is_first_thread() { return blockIdx.y == 0 && threadIdx.x == 0; }

__device__ __forceinline__ uint32_t slabs_of(const Problem& problem, uint32_t rows) {
  return (rows + problem.tiling.slab_rows - 1) / problem.tiling.slab_rows;
}

/// An operand with a single tensor serves every tensor of the result.
__device__ __forceinline__ Span matrix_span(const Problem& problem, const Shape& lhs) {
  const Shape& out = problem.out.shape;
  const auto rows = static_cast<int32_t>(out.rows);
  if (blockIdx.x == 0 && is_first_thread()) {
    *problem.slab_count = gridDim.x * slabs_of(problem, rows);
  }
  const uint32_t lhs_matrix = blockIdx.x % static_cast<uint32_t>(lhs.matrices());
  const auto weight_matrices = static_cast<uint32_t>(problem.weights.shape.matrices());
  return {.first_row = blockIdx.x * out.rows,
          .rows = rows,
          .first_slab = blockIdx.x * slabs_of(problem, rows),
          .weight_matrix = static_cast<int32_t>(blockIdx.x % weight_matrices),
          .lhs_matrix = lhs_matrix,
          .lhs_row = 0,
          .lhs_tensor = lhs_matrix / static_cast<uint32_t>(lhs.batch)};
}

/// The span `groups.count` holds the rows of no group, and has no slabs.
__device__ __forceinline__ Span group_span(const Problem& problem, const Groups& groups,
                                           bool is_banded) {
  const GroupSpan group = cuda::find_group(groups, blockIdx.x);
  // If this group has any rows, then no earlier one was cut off.
  uint32_t first_slab = 0;
  for (uint32_t earlier = threadIdx.x % cuda::kWarpSize; earlier < blockIdx.x;
       earlier += cuda::kWarpSize) {
    first_slab += slabs_of(problem, cuda::claimed_rows(groups, earlier));
  }
  first_slab = __reduce_add_sync(cuda::kAllLanes, first_slab);
  if (group.rows > 0 && group.first_row + group.rows == groups.rows && is_first_thread()) {
    *problem.slab_count =
        first_slab + (blockIdx.x < groups.count ? slabs_of(problem, group.rows) : 0);
  }
  return {.first_row = group.first_row,
          .rows = group.rows,
          .first_slab = first_slab,
          .weight_matrix = group.index,
          .lhs_matrix = 0,
          .lhs_row = is_banded ? group.first_band * kBandRows : group.first_row,
          .lhs_tensor = group.index};
}

__device__ __forceinline__ void zero_rows(const View& out, const Span& span) {
  const int64_t row_units = out.shape.columns * size_of(out.dtype) / 2;
  uint16_t* const units = static_cast<uint16_t*>(out.data) + span.first_row * row_units;
  for (int64_t i = blockIdx.y * kThreads + threadIdx.x; i < span.rows * row_units;
       i += int64_t{gridDim.y} * kThreads) {
    units[i] = 0;
  }
}

__device__ __forceinline__ void clear_arrivals(const Problem& problem) {
  for (uint32_t i = blockIdx.y * kThreads + threadIdx.x; i < kArrivalCounters;
       i += gridDim.y * kThreads) {
    problem.arrivals[i] = 0;
  }
}

/// The power of two in a normal number, and else 1.
__device__ __forceinline__ float power_of(float value) {
  const uint32_t exponent = bits_of(value) & kExponentMask;
  return exponent == 0 || exponent == kExponentMask ? 1.0F : float_of(exponent);
}

/// The sums are taken before the weights' float32 scales apply, so they may be far larger or
/// smaller than the result. A row whose amax leaves no room for that is staged times this *shift*.
/// It shrinks a row no further than it must, since the smallest values may vanish.
__device__ __forceinline__ float shift_for(float amax) {
  if (amax >= 0x1p65F)
    return float_of(bits_of(0x1p64F) + bits_of(1.0F) - (bits_of(amax) & kExponentMask));
  return amax > 0.0F && amax < 0x1p-96F ? 0x1p64F : 1.0F;
}

/// Stages a thread block's rows of a span. The power of two in a row's scale goes into its values.
template <typename Reader>
class Stager {
 public:
  __device__ __forceinline__ Stager(const Problem& problem, const Reader& reader, const Span& span)
      : problem_(problem), reader_(reader), span_(span) {}

  /// Writes so many `rows`, with zeros past the span's.
  __device__ __forceinline__ void stage(uint32_t rows) const {
    const uint32_t own_rows = (rows + gridDim.y - 1 - blockIdx.y) / gridDim.y;
    // Shifts are rare, so all rows are first written without, in one pass.
    const bool may_shift = write(0, own_rows, 1.0F).has_extremes;
    for (uint32_t own = threadIdx.x; own < own_rows; own += kThreads) describe(own, 1.0F);
    if (__syncthreads_or(static_cast<int>(may_shift)) == 0) return;
    for (uint32_t own = 0; own < own_rows; ++own) {
      const float shift = shift_for(cuda::block_amax(write(own, 1, 1.0F).amax));
      if (shift == 1.0F) continue;
      write(own, 1, shift);
      if (threadIdx.x == 0) describe(own, shift);
    }
  }

 private:
  /// What a thread wrote.
  struct Seen {
    float amax = 0.0F;
    bool has_extremes = false;
  };

  static __device__ __forceinline__ int32_t row_of(uint32_t own) {
    return static_cast<int32_t>(own * gridDim.y + blockIdx.y);
  }

  __device__ __forceinline__ Seen write(uint32_t first_own, uint32_t rows, float shift) const {
    const uint32_t panels = problem_.tiling.panels;
    Seen seen;
    for (uint32_t i = threadIdx.x / kThreadsPerPanel; i < rows * panels; i += kPanelsAtOnce) {
      const int32_t row = row_of(first_own + i / panels);
      const auto panel = static_cast<int32_t>(i % panels);
      Runs runs = {};
      const float amax = row < span_.rows ? read(row, panel, shift, runs) : 0.0F;
      seen = {fmaxf(seen.amax, amax), seen.has_extremes || shift_for(amax) != 1.0F};
      store(row, panel, runs);
    }
    return seen;
  }

  /// Returns the amax.
  __device__ __forceinline__ float read(int32_t row, int32_t panel, float shift, Runs& runs) const {
    const float power = power_of(reader_.factor(span_, row)) * shift;
    reader_.read(span_, row, first_own_column(panel), power, runs);
    return cuda::packed_amax<DType::kBfloat16, kOwnWords>(runs);
  }

  __device__ __forceinline__ void store(int32_t row, int32_t panel, const Runs& runs) const {
    const Tiling& tiling = problem_.tiling;
    const bool is_fp4 = problem_.weights.format.element == Element::kE2M1;
    const int64_t slab = span_.first_slab + row / tiling.slab_rows;
    uint32_t* const words =
        problem_.values + (slab * tiling.panels + panel) * tiling.slab_rows * (kPanelDepth / 2);
#pragma unroll
    for (int pair = 0; pair < kRun / 2; ++pair) {
      const auto word = [&](int run) {
        const uint32_t* const own = runs + run * kRun / 2;
        const int low = element_of_pair(true, pair, 0);
        const int high = element_of_pair(true, pair, 1);
        return is_fp4 ? __byte_perm(own[low / 2], own[high / 2], low % 2 == 0 ? 0x5410 : 0x7632)
                      : own[pair];
      };
      const int first = word_of_pair(tiling.slab_rows, row % tiling.slab_rows,
                                     threadIdx.x % kThreadsPerPanel, pair);
      *reinterpret_cast<uint4*>(words + first) = {word(0), word(1), word(2), word(3)};
    }
  }

  /// Writes a row's factor, and the slab that it starts.
  __device__ __forceinline__ void describe(uint32_t own, float shift) const {
    const int32_t row = row_of(own);
    if (row >= span_.rows) return;
    const ScaledView& weights = problem_.weights;
    const int32_t slab_rows = problem_.tiling.slab_rows;
    float factor = reader_.factor(span_, row);
    factor = factor / power_of(factor) / shift;
    if (has_tensor_scale(weights.format.scaling)) {
      factor *= weights.tensor_scales[span_.weight_matrix / weights.shape.batch];
    }
    if (is_nv(weights.format.scaling)) factor *= kNvShrinkage;
    problem_.factors[int64_t{span_.first_slab} * slab_rows + row] = factor;
    if (row % slab_rows != 0) return;
    problem_.slabs[span_.first_slab + row / slab_rows] = {
        span_.first_row + row, min(slab_rows, span_.rows - row), span_.weight_matrix, factor};
  }

  const Problem& problem_;
  const Reader& reader_;
  const Span& span_;
};

/// A block for each row of lhs.
__global__ void __launch_bounds__(kThreads)
    row_amaxes_kernel(const __grid_constant__ ValueReader reader, float* amaxes) {
  cuda::wait_for_kernel_ahead();
  cuda::let_next_kernel_start();
  Span span{};
  span.lhs_matrix = blockIdx.x / static_cast<uint32_t>(reader.shape.rows);
  const auto row = static_cast<int32_t>(blockIdx.x % static_cast<uint32_t>(reader.shape.rows));
  float amax = 0.0F;
  for (int32_t column = first_own_column(threadIdx.x / kThreadsPerPanel);
       column < reader.shape.columns; column += kPanelsAtOnce * kPanelDepth) {
    Runs runs;
    reader.read(span, row, column, 1.0F, runs);
    amax = fmaxf(amax, cuda::finite_packed_amax<DType::kBfloat16, kOwnWords>(runs));
  }
  amax = cuda::block_amax(amax);
  if (threadIdx.x == 0) amaxes[blockIdx.x] = amax;
}

template <typename Reader>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    stage_rows_kernel(const __grid_constant__ Problem problem,
                      const __grid_constant__ Reader reader, Groups groups, bool is_grouped) {
  // The next kernel loads weights without waiting, so this one or that of the amaxes must wait
  // first.
  if (Reader::kNeedsAmaxes) cuda::let_next_kernel_start();
  cuda::wait_for_kernel_ahead();
  if (!Reader::kNeedsAmaxes) cuda::let_next_kernel_start();
  if (blockIdx.x == 0) clear_arrivals(problem);
  if (is_grouped && cuda::claimed_rows(groups, blockIdx.x) == 0) return;
  Span span = is_grouped ? group_span(problem, groups, Reader::kIsBanded)
                         : matrix_span(problem, reader.shape);
  if (is_grouped && blockIdx.x == groups.count) {
    zero_rows(problem.out, span);
    return;
  }
  if constexpr (Reader::kNeedsAmaxes) span.tensor_amax = reader.tensor_amax(span);
  // No row of the result depends on the rest of a last slab, but zeros there save power. The slabs
  // of groups may be mostly unused, and are not worth filling.
  const uint32_t filled_rows = slabs_of(problem, span.rows) * problem.tiling.slab_rows;
  Stager(problem, reader, span).stage(is_grouped ? span.rows : filled_rows);
}

template <typename Reader>
Status launch(const FewRowsArgs& args, const Problem& problem, const Reader& reader,
              cudaStream_t stream) {
  constexpr int64_t kWave = int64_t{kResidentBlocks} * kPlannedProcessors;
  const Shape& out = args.out.shape;
  const int64_t spans = args.groups ? args.groups->count + 1 : out.matrices();
  const int64_t rows = round_up(out.rows, problem.tiling.slab_rows);
  const int64_t rows_at_once = std::max(kPanelsAtOnce / problem.tiling.panels, 1);
  // More blocks even out the groups, but each must first find its own.
  const int64_t blocks = std::clamp(rows / rows_at_once / 2, 2 * kWave, 8 * kWave);
  const int64_t parts =
      std::min(std::max<int64_t>(blocks / spans, 1), ceil_div(rows, rows_at_once));
  return cuda::checked(
      kOp, cuda::launch_shaped(stage_rows_kernel<Reader>, /*overlaps=*/true, {dim3(spans, parts)},
                               stream, problem, reader, args.groups.value_or(Groups{}),
                               args.groups.has_value()));
}

template <Element kElement, Scaling kScaling>
Status launch_with_cast(const FewRowsArgs& args, const Problem& problem, const ValueReader& values,
                        cudaStream_t stream) {
  const CastReader<kElement, kScaling> reader{values, values.shape, problem.amaxes};
  if (reader.kNeedsAmaxes) {
    const dim3 grid(values.shape.matrices() * values.shape.rows);
    NARROWBIT_RETURN_IF_ERROR(
        cuda::checked(kOp, cuda::launch_shaped(row_amaxes_kernel, /*overlaps=*/true, {grid}, stream,
                                               values, problem.amaxes)));
  }
  return launch(args, problem, reader, stream);
}

}  // namespace

Status stage_rows(const FewRowsArgs& args, const Problem& problem, cudaStream_t stream) {
  if (const auto* const values = std::get_if<ConstView>(&args.lhs)) {
    const ValueReader reader{static_cast<const uint16_t*>(values->data), values->shape};
    if (!args.cast) return launch(args, problem, reader, stream);
    return dispatch(*args.cast, [&]<Element kElement, Scaling kScaling>() {
      // `check` refuses the others.
      if constexpr (traits_of(kScaling).block_rows == 1) {
        return launch_with_cast<kElement, kScaling>(args, problem, reader, stream);
      }
      return Status{};
    });
  }
  const auto& codes = std::get<ScaledView>(args.lhs);
  return dispatch(codes.format, [&]<Element kElement, Scaling kScaling>() {
    const CodeReader<kElement, kScaling> reader{codes, codes.shape, codes.layout()};
    return launch(args, problem, reader, stream);
  });
}

}  // namespace narrowbit::hopper::few_rows
