// A thread holds one chunk of each of a few rows in registers. Those rows share the chunk's scales
// and one barrier, which matters because a norm is bound by instructions and their latency.
#include <cstdint>
#include <type_traits>

#include "core/dispatch.h"
#include "core/elementwise.h"
#include "core/fused_checks.h"
#include "core/scales.h"
#include "cuda/fused/chunk.cuh"
#include "cuda/fused/usual_norm.h"
#include "cuda/launch.cuh"
#include "cuda/overlap.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/packed_add.cuh"
#include "cuda/quantize/caster.cuh"
#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/peak.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kMaxWarps = kMaxThreads / kWarpSize;
constexpr int kRows = 4;

bool fits_a_block(const ConstView& x) {
  const int64_t row_bytes = x.shape.columns * size_of(x.dtype);
  return row_bytes % kChunkBytes == 0 && row_bytes <= int64_t{kMaxThreads} * kChunkBytes;
}

int threads_for(const ConstView& x) {
  return static_cast<int>(round_up(x.shape.columns * size_of(x.dtype) / kChunkBytes, kWarpSize));
}

/// Replaces each of a thread's values by `finish` of its sum over the thread block, which is taken
/// in a fixed order. Successive calls must alternate `turn` between 0 and 1.
template <int kCount, typename Finish>
__device__ __forceinline__ void sum_across_block(float (&values)[kCount], int turn,
                                                 const Finish& finish) {
  constexpr int kLanesPerValue = kWarpSize / kCount;
  __shared__ float of_warp[2][kMaxWarps][kCount];
  const uint32_t lane = threadIdx.x % kWarpSize;
  // In each step a lane hands over half of its values, so that it ends with a single sum.
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2) {
    const bool keeps_upper = (lane & half * kLanesPerValue) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float given = keeps_upper ? values[i] : values[half + i];
      const float kept = keeps_upper ? values[half + i] : values[i];
      values[i] = kept + __shfl_xor_sync(kAllLanes, given, half * kLanesPerValue);
    }
  }
  const auto across_lanes = [](float sum) {
#pragma unroll
    for (int bit = 1; bit < kLanesPerValue; bit *= 2) sum += __shfl_xor_sync(kAllLanes, sum, bit);
    return sum;
  };
  const float of_own_warp = across_lanes(values[0]);
  if (lane % kLanesPerValue == 0) {
    of_warp[turn][threadIdx.x / kWarpSize][lane / kLanesPerValue] = of_own_warp;
  }
  __syncthreads();
  float sum = 0.0F;
#pragma unroll
  for (int first = 0; first < kMaxWarps; first += kLanesPerValue) {
    const uint32_t warp = first + lane % kLanesPerValue;
    if (warp < blockDim.x / kWarpSize) sum += of_warp[turn][warp][lane / kLanesPerValue];
  }
  sum = finish(across_lanes(sum));
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = __shfl_sync(kAllLanes, sum, i * kLanesPerValue);
}

/// A thread's chunks of the rows of a matrix, from a top row on.
template <DType kDType>
class Strip {
 public:
  using Values = Chunk<kDType>;

  __device__ __forceinline__ Strip(const Shape& shape, int64_t matrix, uint32_t top)
      : columns_(shape.columns),
        first_row_(matrix * shape.rows + top),
        rows_(column() < columns_ ? static_cast<int>(shape.rows - top) : 0) {}

  static __device__ __forceinline__ uint32_t column() { return threadIdx.x * Values::kLength; }
  [[nodiscard]] __device__ __forceinline__ uint32_t columns() const { return columns_; }
  [[nodiscard]] __device__ __forceinline__ bool has(int row) const { return row < rows_; }

  /// Counts through all matrices.
  [[nodiscard]] __device__ __forceinline__ int64_t index(int row) const { return first_row_ + row; }

  /// From an array like x; or zeros, outside the matrix.
  __device__ __forceinline__ uint4 load(const void* array, int row) const {
    return has(row) ? __ldg(at(static_cast<const uint4*>(array), row)) : uint4{};
  }
  __device__ __forceinline__ void store(void* array, int row, uint4 chunk) const {
    if (has(row)) *at(static_cast<uint4*>(array), row) = chunk;
  }

  [[nodiscard]] __device__ __forceinline__ Reach reach() const {
    return {static_cast<int>(columns_ - column()), true};
  }
  __device__ __forceinline__ Values scale(const Normalized& norm, int64_t tensor) const {
    return Values::of_parameters(norm.scale, norm.parameter_dtype, tensor * columns_ + column(),
                                 reach());
  }

 private:
  template <typename Chunks>
  __device__ __forceinline__ Chunks* at(Chunks* array, int row) const {
    const uint32_t pitch = columns_ / Values::kLength;
    return array + first_row_ * pitch + (row * pitch + threadIdx.x);
  }

  uint32_t columns_;
  int64_t first_row_;
  int rows_;
};

/// Widens a chunk for a second time. The compiler would keep the first, in twice the registers.
template <DType kDType>
__device__ __forceinline__ Chunk<kDType> widened_again(uint4 bits) {
  asm volatile("" : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w));
  return Chunk<kDType>::widened(bits);
}

/// The rows of a thread block of the forward pass. The grid walks them backwards: see amax.cu.
template <DType kDType>
class ForwardRows {
 public:
  /// Loads the rows and stores their statistics. The whole thread block calls this.
  __device__ __forceinline__ ForwardRows(const NormArgs& args, GridOrigin origin, bool normalizes)
      : tensor(origin.z + blockIdx.z),
        matrix(tensor * args.norm.x.shape.batch + origin.y + blockIdx.y),
        top((gridDim.x - 1 - blockIdx.x) * kRows),
        strip(args.norm.x.shape, matrix, top) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) bits_[row] = strip.load(args.norm.x.data, row);
    if (normalizes) scale_ = strip.scale(args.norm, tensor);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Values x = Values::widened(bits_[row]);
#pragma unroll
      for (const float value : x.values) factors_[row] += value * value;
    }
    sum_across_block(factors_, 0, [&](float squares) {
      return rsqrtf(squares / static_cast<float>(strip.columns()) + args.epsilon);
    });
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (threadIdx.x != 0 || !strip.has(row)) break;
      args.norm.inverse_deviation[strip.index(row)] = factors_[row];
    }
  }

  /// Zeros outside the matrix.
  [[nodiscard]] __device__ __forceinline__ uint4 normalized(int row) const {
    if (!strip.has(row)) return {};
    const RowStatistics statistics{0.0F, factors_[row]};
    Values x = widened_again<kDType>(bits_[row]);
#pragma unroll
    for (int i = 0; i < Values::kLength; ++i) {
      x.values[i] = statistics.normalized(x.values[i], scale_.values[i], 0.0F);
    }
    return x.rounded();
  }

  int64_t tensor;
  int64_t matrix;
  uint32_t top;
  Strip<kDType> strip;

 private:
  using Values = Chunk<kDType>;

  uint4 bits_[kRows];
  Values scale_ = {};
  float factors_[kRows] = {};
};

template <DType kDType>
__global__ void __launch_bounds__(kMaxThreads, 3)
    usual_norm_kernel(const __grid_constant__ NormArgs args, GridOrigin origin) {
  const bool normalizes = args.values != nullptr || args.amax != nullptr;
  const ForwardRows<kDType> rows(args, origin, normalizes);
  if (!normalizes) return;
  float amax = 0.0F;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const uint4 y = rows.normalized(row);
    if (args.values != nullptr) rows.strip.store(args.values, row, y);
    uint32_t words[4];
    unpack(y, words);
    amax = fmaxf(amax, finite_packed_amax<kDType, 4>(words));
  }
  if (args.amax != nullptr) raise_maxima({amax}, args.amax + rows.tensor);
}

/// The grid covers the rows of the codes' padding too.
template <Element kElement>
__global__ void __launch_bounds__(kMaxThreads, 3)
    usual_norm_cast_kernel(const __grid_constant__ NormArgs args, const __grid_constant__ Cast cast,
                           uint32_t padded_rows, Peak* peaks, GridOrigin origin) {
  let_next_kernel_start();
  const float amax = cast.amax[origin.z + blockIdx.z];
  const ForwardRows<DType::kBfloat16> rows(args, origin, true);
  const Scale<float> scale = per_tensor_scale(amax, kElement, cast.margin);
  if ((blockIdx.x | blockIdx.y | threadIdx.x) == 0) {
    cast.out.tensor_scales[rows.tensor] = scale.stored;
  }
  const uint32_t columns = rows.strip.columns();
  const uint32_t column = Strip<DType::kBfloat16>::column();
  uint8_t* const codes = cast.out.codes + (rows.matrix * padded_rows + rows.top) * columns + column;
  ChunkPeak finder(false);
#pragma unroll
  for (int row = 0; row < kRows; row += 2) {
    uint4 chunks[] = {rows.normalized(row), rows.normalized(row + 1)};
    finder.measure_and_screen(chunks);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::store_if(column < columns, codes + (row + i) * columns,
                    encode_chunk<kElement>(chunks[i], scale.multiplier));
    }
  }
  publish_peak(finder.value(), peaks + rows.tensor);
}

/// The scale of the block that holds a chunk, whose other chunks lie in the adjacent lanes. In a
/// 1x128 block, this turns infinities into NaN.
template <Element kElement, Scaling kScaling>
__device__ __forceinline__ auto block_scale(uint4& chunk) {
  using Values = Chunk<DType::kBfloat16>;
  constexpr int kLanes = block_length(kScaling) / Values::kLength - 1;
  uint32_t words[4];
  unpack(chunk, words);
  float amax = packed_amax<DType::kBfloat16, 4>(words);
  if constexpr (kScaling == Scaling::kMx) {
    return mx_scale<kElement>(lanes_amax<kLanes>(amax));
  } else {
    if (!(amax < INFINITY)) {
      amax = finite_packed_amax<DType::kBfloat16, 4>(words);
      Values x = Values::widened(chunk);
#pragma unroll
      for (float& value : x.values) value = scale_for_fp8(value, 1.0F);
      chunk = x.rounded();
    }
    return block128_scale(lanes_amax<kLanes>(amax), kElement);
  }
}

/// Likewise for blocks along the rows, which need no scale beforehand.
template <Element kElement, Scaling kScaling>
__global__ void __launch_bounds__(kMaxThreads, 3)
    usual_norm_blocks_kernel(const __grid_constant__ NormArgs args,
                             const __grid_constant__ Copy copy, GridOrigin origin) {
  const ForwardRows<DType::kBfloat16> rows(args, origin, true);
  const uint32_t columns = rows.strip.columns();
  const uint32_t column = Strip<DType::kBfloat16>::column();
  uint8_t* const codes =
      copy.cast.out.codes + rows.matrix * copy.code_bytes + uint64_t{rows.top} * columns + column;
  const int64_t first_scale =
      rows.matrix * copy.scale_count + copy.layout.scale_index<kScaling>(rows.top, column);
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    uint4 chunk = rows.normalized(row);
    const auto scale = block_scale<kElement, kScaling>(chunk);
    ptx::store_if(column < columns, codes + row * columns,
                  encode_chunk<kElement>(chunk, scale.multiplier));
    using Stored = std::remove_const_t<decltype(scale.stored)>;
    ptx::store_if(column < columns && column % block_length(kScaling) == 0,
                  static_cast<Stored*>(copy.cast.out.scales) + first_scale +
                      row * (kTileSide / block_length(kScaling)),
                  scale.stored);
  }
}

/// A thread block walks down a band. Without a residual it has fewer loads in flight, so there the
/// registers are cut to let more threads share a multiprocessor.
template <DType kDType, bool kHasResidual>
__global__ void __launch_bounds__(kHasResidual ? kMaxThreads : kMaxThreads * 5 / 4, 1)
    usual_norm_grad_kernel(const __grid_constant__ NormGradArgs args, GridOrigin origin) {
  using Values = Chunk<kDType>;
  let_next_kernel_start();
  const Normalized& norm = args.norm;
  const int64_t tensor = origin.z + blockIdx.z;
  const int64_t matrix = tensor * norm.x.shape.batch + origin.y + blockIdx.y;
  const Strip<kDType> strip(norm.x.shape, matrix, blockIdx.x * kNormBandRows);
  const Values scale = strip.scale(norm, tensor);
  const float share = 1.0F / static_cast<float>(strip.columns());
  Values scale_sums{};
#pragma unroll 1
  for (int top = 0; top < kNormBandRows; top += kRows) {
    keep_in_register(top);  // Or each array would get a pointer of its own.
    uint4 xs[kRows];
    uint4 dys[kRows];
    uint4 residuals[kRows];
    RowStatistics statistics[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = top + i;
      xs[i] = strip.load(norm.x.data, row);
      dys[i] = strip.load(args.dy, row);
      statistics[i] = {0.0F, strip.has(row) ? norm.inverse_deviation[strip.index(row)] : 0.0F};
      if constexpr (kHasResidual) residuals[i] = strip.load(args.residual_grad, row);
    }
    float means[kRows] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Values x = Values::widened(xs[row]);
      const Values dy = Values::widened(dys[row]);
#pragma unroll
      for (int i = 0; i < Values::kLength; ++i) {
        const float term = dy.values[i] * statistics[row].standardized(x.values[i]);
        scale_sums.values[i] += term;
        means[row] += term * scale.values[i];
      }
    }
    sum_across_block(means, top / kRows % 2, [&](float sum) { return sum * share; });
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      Values x = widened_again<kDType>(xs[row]);
      const Values dy = widened_again<kDType>(dys[row]);
#pragma unroll
      for (int i = 0; i < Values::kLength; ++i) {
        x.values[i] =
            statistics[row].gradient(x.values[i], dy.values[i] * scale.values[i], 0.0F, means[row]);
      }
      uint4 dx = x.rounded();
      if constexpr (kHasResidual) dx = ptx::add_packed<kDType>(dx, residuals[row]);
      strip.store(args.dx, top + row, dx);
    }
  }
  const int64_t band = matrix * gridDim.x + blockIdx.x;
  scale_sums.store_floats(args.scale_sums + band * strip.columns() + strip.column(), strip.reach());
}

/// Launches a thread block for every `block_rows` of `rows`, in each of the matrices of x.
template <typename Launch>
Status launch_rows(const char* op, const ConstView& x, int64_t rows, int block_rows,
                   const Launch& launch) {
  return launch_grid(op, ceil_div(rows, block_rows), x.shape.batch, x.shape.tensors, launch);
}

}  // namespace

bool is_usual(const NormArgs& args) {
  return args.norm.mean == nullptr && args.norm.bias == nullptr && fits_a_block(args.norm.x);
}

Status usual_norm(const NormArgs& args, Stream stream) {
  const ConstView& x = args.norm.x;
  return dispatch(x.dtype, [&]<DType kDType>() {
    return launch_rows("norm", x, x.shape.rows, kRows, [&](dim3 grid, GridOrigin origin) {
      usual_norm_kernel<kDType><<<grid, threads_for(x), 0, stream>>>(args, origin);
    });
  });
}

bool is_usual(const NormGradArgs& args) {
  return args.norm.mean == nullptr && args.bias_sums == nullptr && fits_a_block(args.norm.x);
}

Status usual_norm_grad(const NormGradArgs& args, Stream stream) {
  const ConstView& x = args.norm.x;
  return dispatch(x.dtype, [&]<DType kDType>() {
    auto* const kernel = args.residual_grad != nullptr ? usual_norm_grad_kernel<kDType, true>
                                                       : usual_norm_grad_kernel<kDType, false>;
    return launch_rows("norm_grad", x, x.shape.rows, kNormBandRows,
                       [&](dim3 grid, GridOrigin origin) {
                         kernel<<<grid, threads_for(x), 0, stream>>>(args, origin);
                       });
  });
}

bool is_usual(const FusedArgs& args) {
  if (!args.norm_epsilon || !args.rowwise) return false;
  const bool has_others = args.columnwise || args.groups || args.values != nullptr ||
                          args.amax != nullptr || args.column_sums != nullptr ||
                          args.hadamard_rowwise_amax != nullptr ||
                          args.hadamard_columnwise_amax != nullptr;
  const NormArgs norm = statistics_pass(args);
  const Cast& cast = *args.rowwise;
  const auto [element, scaling] = cast.out.format;
  const bool has_blocks = (scaling == Scaling::kBlock1x128 || scaling == Scaling::kMx) &&
                          element != Element::kE2M1 && cast.sharing == Sharing::kNone &&
                          cast.out.shape.columns % kTileSide == 0;
  return !has_others && is_usual(norm) && norm.norm.x.dtype == DType::kBfloat16 &&
         (args.peaks != nullptr ? scaling == Scaling::kTensor : has_blocks) &&
         Copy(cast).is_plain() && cast.out.layout().columns == cast.out.shape.columns;
}

Status usual_norm_cast(const FusedArgs& args, Stream stream) {
  const NormArgs norm = statistics_pass(args);
  const Copy copy(args.rowwise);
  const auto [element, scaling] = copy.layout.format;
  const auto rows = static_cast<uint32_t>(copy.layout.rows);
  const int threads = threads_for(norm.norm.x);
  const auto launch = [&]<Element kElement>() {
    return launch_rows("fused", norm.norm.x, rows, kRows, [&](dim3 grid, GridOrigin origin) {
      if (scaling == Scaling::kTensor) {
        usual_norm_cast_kernel<kElement>
            <<<grid, threads, 0, stream>>>(norm, copy.cast, rows, args.peaks, origin);
        return;
      }
      auto* const kernel = scaling == Scaling::kMx
                               ? usual_norm_blocks_kernel<kElement, Scaling::kMx>
                               : usual_norm_blocks_kernel<kElement, Scaling::kBlock1x128>;
      kernel<<<grid, threads, 0, stream>>>(norm, copy, origin);
    });
  };
  return element == Element::kE4M3 ? launch.operator()<Element::kE4M3>()
                                   : launch.operator()<Element::kE5M2>();
}

}  // namespace narrowbit::cuda
