// The kernels for any norm; usual_norm.cu has faster ones for most. A thread block works on one
// whole row at a time, and is no larger than the row needs.
#include <algorithm>
#include <cstdint>

#include "core/dispatch.h"
#include "core/elementwise.h"
#include "core/fused_checks.h"
#include "cuda/clear.cuh"
#include "cuda/fused/band_sums.h"
#include "cuda/fused/chunk.cuh"
#include "cuda/fused/usual_norm.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/packed_add.cuh"
#include "cuda/ptx/prefetch.cuh"
#include "narrowbit/norm.h"

namespace narrowbit::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kForwardChunks = 4;
constexpr int kBackwardChunks = 2;

int threads_for(const ConstView& x, int chunks_per_thread) {
  const int64_t threads =
      ceil_div(x.shape.columns * size_of(x.dtype), kChunkBytes * chunks_per_thread);
  return static_cast<int>(std::min<int64_t>(round_up(threads, kWarpSize), kMaxThreads));
}

/// Combines the threads' values in a fixed order. Successive calls must alternate `turn` between 0
/// and 1, which spares a second barrier.
template <typename Value, typename Combine>
__device__ __forceinline__ Value across_block(Value value, int turn, const Combine& combine) {
  __shared__ Value of_warp[2][kMaxThreads / kWarpSize];
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    if constexpr (sizeof(Value) == sizeof(float)) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
    } else {
      value = combine(value, Value{__shfl_xor_sync(kAllLanes, value.x, bit),
                                   __shfl_xor_sync(kAllLanes, value.y, bit)});
    }
  }
  if (threadIdx.x % kWarpSize == 0) of_warp[turn][threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = of_warp[turn][0];
#pragma unroll 4
  for (uint32_t warp = 1; warp < blockDim.x / kWarpSize; ++warp) {
    value = combine(value, of_warp[turn][warp]);
  }
  return value;
}

/// A row of the forward pass. Its first walk comes from memory, and the others from the L1 cache.
template <DType kDType>
struct Row {
  using Values = Chunk<kDType>;

  const Bits<kDType>* data;
  int columns;

  /// Calls `visit(column, chunk, reach)` for this thread's chunks.
  template <int kInFlight, typename Visit>
  __device__ __forceinline__ void walk(const Visit& visit) const {
    const uint32_t step = blockDim.x * Values::kLength;
    const auto reach = [&](uint32_t column) {
      return Reach{static_cast<int>(columns - column), columns % Values::kLength == 0};
    };
#pragma unroll 1
    for (uint32_t first = threadIdx.x * Values::kLength; first < columns;
         first += kInFlight * step) {
      uint4 bits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        bits[i] = load_chunk(data + first + i * step, reach(first + i * step));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        visit(first + i * step, Values::widened(bits[i]), reach(first + i * step));
      }
    }
  }

  /// The mean of x - `shift`, or of its square.
  template <bool kSquared>
  [[nodiscard]] __device__ __forceinline__ float mean(float shift) const {
    float sum = 0.0F;
    walk<kForwardChunks>([&](uint32_t, Values chunk, Reach reach) {
#pragma unroll
      for (float& value : chunk.values) value -= shift;
      if constexpr (kSquared) chunk.clear_beyond(reach);
#pragma unroll
      for (const float value : chunk.values) sum += kSquared ? value * value : value;
    });
    return across_block(sum, kSquared ? 1 : 0, [](float a, float b) { return a + b; }) /
           static_cast<float>(columns);
  }
};

/// Walks the rows backwards: see amax.cu.
template <DType kDType>
__global__ void __launch_bounds__(kMaxThreads, 2)
    norm_kernel(const __grid_constant__ NormArgs args, GridOrigin origin) {
  using Values = Chunk<kDType>;
  const Normalized& norm = args.norm;
  const Shape& shape = norm.x.shape;
  const int64_t tensor = origin.z + blockIdx.z;
  const int64_t matrix = tensor * shape.batch + origin.y + blockIdx.y;
  const int64_t index = matrix * shape.rows + (gridDim.x - 1 - blockIdx.x);
  const Row<kDType> row{static_cast<const Bits<kDType>*>(norm.x.data) + index * shape.columns,
                        static_cast<int>(shape.columns)};
  const float mean = norm.mean == nullptr ? 0.0F : row.template mean<false>(0.0F);
  const RowStatistics statistics{mean, rsqrtf(row.template mean<true>(mean) + args.epsilon)};
  if (threadIdx.x == 0) {
    if (norm.mean != nullptr) norm.mean[index] = mean;
    norm.inverse_deviation[index] = statistics.inverse_deviation;
  }
  if (args.values == nullptr && args.amax == nullptr) return;

  float amax = 0.0F;
  row.template walk<1>([&](uint32_t column, Values x, Reach reach) {
    const Values scale = Values::of_parameters(norm.scale, norm.parameter_dtype,
                                               tensor * shape.columns + column, reach);
    const Values bias = Values::of_parameters(norm.bias, norm.parameter_dtype,
                                              tensor * shape.columns + column, reach);
#pragma unroll
    for (int i = 0; i < Values::kLength; ++i) {
      x.values[i] = statistics.normalized(x.values[i], scale.values[i], bias.values[i]);
    }
    x.clear_beyond(reach);
    const uint4 y = x.rounded();
    if (args.values != nullptr) {
      store_chunk(static_cast<Bits<kDType>*>(args.values) + index * shape.columns + column, y,
                  reach);
    }
    uint32_t words[4];
    unpack(y, words);
    amax = fold_amax(amax, finite_packed_amax<kDType, 4>(words));
  });
  if (args.amax == nullptr) return;
  amax = across_block(amax, 0, [](float a, float b) { return fold_amax(a, b); });
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<uint32_t*>(args.amax + tensor), bits_of(amax));
}

/// A thread block keeps a slice of the columns in registers, and walks down a band. If a row has
/// several slices, each thread block reads all of them for the row's sums.
template <DType kDType>
class BandGradient {
  /// A thread's chunks of one row of x and dy.
  struct Share {
    uint4 x[kBackwardChunks];
    uint4 dy[kBackwardChunks];
  };

 public:
  __device__ __forceinline__ BandGradient(const NormGradArgs& args, int64_t matrix, uint32_t band,
                                          uint32_t slice)
      : args_(args), shape_(args.norm.x.shape), matrix_(matrix), band_(band), slice_(slice) {}

  __device__ __forceinline__ void run() {
    constexpr int kRowsAhead = 3;
    const int64_t first = matrix_ * shape_.rows + band_ * kNormBandRows;
    const int rows = min(kNormBandRows, static_cast<int>(shape_.rows - band_ * kNormBandRows));
    Share next = load(first, slice_);
    for (int row = 1; row < min(kRowsAhead, rows); ++row) prefetch(first + row);
    RowStatistics next_statistics = statistics_of(args_.norm, first);
#pragma unroll
    for (int i = 0; i < kBackwardChunks; ++i) scale_[i] = scale_of(slice_, i);
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const Share share = next;
      const RowStatistics statistics = next_statistics;
      if (row + 1 < rows) {
        next = load(first + row + 1, slice_);
        next_statistics = statistics_of(args_.norm, first + row + 1);
      }
      if (row + kRowsAhead < rows) prefetch(first + row + kRowsAhead);
      uint4 residual[kBackwardChunks] = {};
#pragma unroll
      for (int i = 0; i < kBackwardChunks && args_.residual_grad != nullptr; ++i) {
        residual[i] = load_chunk(at(args_.residual_grad, first + row, slice_, i), reach(slice_, i));
      }
      finish_row(first + row, share, residual, statistics,
                 row_means(first + row, share, statistics));
    }
    const int64_t sums = (matrix_ * ceil_div(shape_.rows, kNormBandRows) + band_) * shape_.columns;
#pragma unroll
    for (int i = 0; i < kBackwardChunks; ++i) {
      scale_sums_[i].store_floats(args_.scale_sums + sums + column(slice_, i), reach(slice_, i));
      if (args_.bias_sums == nullptr) continue;
      bias_sums_[i].store_floats(args_.bias_sums + sums + column(slice_, i), reach(slice_, i));
    }
  }

 private:
  using Values = Chunk<kDType>;
  using Word = Bits<kDType>;

  static __device__ __forceinline__ uint32_t column(uint32_t slice, int chunk) {
    return ((slice * kBackwardChunks + chunk) * blockDim.x + threadIdx.x) * Values::kLength;
  }
  __device__ __forceinline__ Reach reach(uint32_t slice, int chunk) const {
    return {static_cast<int>(shape_.columns - column(slice, chunk)),
            shape_.columns % Values::kLength == 0};
  }
  __device__ __forceinline__ const Word* at(const void* array, int64_t row, uint32_t slice,
                                            int chunk) const {
    return static_cast<const Word*>(array) + row * shape_.columns + column(slice, chunk);
  }
  __device__ __forceinline__ Values scale_of(uint32_t slice, int chunk) const {
    const int64_t tensor = shape_.tensors == 1 ? 0 : matrix_ / shape_.batch;
    return Values::of_parameters(args_.norm.scale, args_.norm.parameter_dtype,
                                 tensor * shape_.columns + column(slice, chunk),
                                 reach(slice, chunk));
  }

  __device__ __forceinline__ Share load(int64_t row, uint32_t slice) const {
    Share share;
#pragma unroll
    for (int i = 0; i < kBackwardChunks; ++i) {
      share.x[i] = load_chunk(at(args_.norm.x.data, row, slice, i), reach(slice, i));
      share.dy[i] = load_chunk(at(args_.dy, row, slice, i), reach(slice, i));
    }
    return share;
  }

  __device__ __forceinline__ void prefetch(int64_t row) const {
#pragma unroll
    for (int i = 0; i < kBackwardChunks; ++i) {
      if (reach(slice_, i).count <= 0) continue;
      ptx::prefetch(at(args_.norm.x.data, row, slice_, i));
      ptx::prefetch(at(args_.dy, row, slice_, i));
      if (args_.residual_grad != nullptr) ptx::prefetch(at(args_.residual_grad, row, slice_, i));
    }
  }

  static __device__ __forceinline__ void add_terms(float2& sums, uint4 x_bits, uint4 dy_bits,
                                                   const Values& scale, RowStatistics statistics) {
    const Values x = Values::widened(x_bits);
    const Values dy = Values::widened(dy_bits);
#pragma unroll
    for (int i = 0; i < Values::kLength; ++i) {
      const float scaled = dy.values[i] * scale.values[i];
      sums.x += scaled;
      sums.y += scaled * statistics.standardized(x.values[i]);
    }
  }

  /// The two that `RowStatistics::gradient` takes.
  __device__ __forceinline__ float2 row_means(int64_t row, const Share& own,
                                              RowStatistics statistics) const {
    float2 sums{};
#pragma unroll
    for (int i = 0; i < kBackwardChunks; ++i)
      add_terms(sums, own.x[i], own.dy[i], scale_[i], statistics);
    const auto turn = static_cast<int>(row & 1);
    const float share = 1.0F / static_cast<float>(shape_.columns);
#pragma unroll 1
    for (uint32_t slice = 0; slice < gridDim.y; ++slice) {
#pragma unroll 1
      for (int i = 0; i < kBackwardChunks && slice != slice_; ++i) {
        add_terms(sums, load_chunk(at(args_.norm.x.data, row, slice, i), reach(slice, i)),
                  load_chunk(at(args_.dy, row, slice, i), reach(slice, i)), scale_of(slice, i),
                  statistics);
      }
    }
    sums =
        across_block(sums, turn, [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; });
    return {args_.norm.mean == nullptr ? 0.0F : sums.x * share, sums.y * share};
  }

  __device__ __forceinline__ void finish_row(int64_t row, const Share& share,
                                             const uint4 (&residual)[kBackwardChunks],
                                             RowStatistics statistics, float2 means) {
#pragma unroll
    for (int chunk = 0; chunk < kBackwardChunks; ++chunk) {
      Values x = Values::widened(share.x[chunk]);
      const Values dy = Values::widened(share.dy[chunk]);
#pragma unroll
      for (int i = 0; i < Values::kLength; ++i) {
        scale_sums_[chunk].values[i] += dy.values[i] * statistics.standardized(x.values[i]);
        bias_sums_[chunk].values[i] += dy.values[i];
        x.values[i] = statistics.gradient(x.values[i], dy.values[i] * scale_[chunk].values[i],
                                          means.x, means.y);
      }
      uint4 dx = x.rounded();
      if (args_.residual_grad != nullptr) dx = ptx::add_packed<kDType>(dx, residual[chunk]);
      store_chunk(static_cast<Word*>(args_.dx) + row * shape_.columns + column(slice_, chunk), dx,
                  reach(slice_, chunk));
    }
  }

  const NormGradArgs& args_;
  const Shape& shape_;
  int64_t matrix_;
  uint32_t band_;
  uint32_t slice_;
  Values scale_[kBackwardChunks] = {};
  Values scale_sums_[kBackwardChunks] = {};
  Values bias_sums_[kBackwardChunks] = {};
};

template <DType kDType>
__global__ void __launch_bounds__(kMaxThreads, 1)
    norm_grad_kernel(const __grid_constant__ NormGradArgs args, GridOrigin origin) {
  BandGradient<kDType>(args, origin.z + blockIdx.z, blockIdx.x, blockIdx.y).run();
}

Status any_norm_grad(const NormGradArgs& args, Stream stream) {
  const ConstView& x = args.norm.x;
  const int64_t row_bytes = x.shape.columns * size_of(x.dtype);
  const int threads = threads_for(x, kBackwardChunks);
  const int64_t slices = ceil_div(row_bytes, threads * kBackwardChunks * kChunkBytes);
  return dispatch(x.dtype, [&]<DType kDType>() {
    return launch_grid("norm_grad", ceil_div(x.shape.rows, kNormBandRows), slices,
                       x.shape.matrices(), [&](dim3 grid, GridOrigin origin) {
                         norm_grad_kernel<kDType><<<grid, threads, 0, stream>>>(args, origin);
                       });
  });
}

}  // namespace

Status norm(const NormArgs& args, Stream stream) {
  constexpr const char* kOp = "norm";
  NARROWBIT_RETURN_IF_ERROR(check(args));
  const ConstView& x = args.norm.x;
  NARROWBIT_RETURN_IF_ERROR(clear_by_kernel(kOp, args.amax, x.shape.tensors, stream));
  if (is_usual(args)) return usual_norm(args, stream);
  return dispatch(x.dtype, [&]<DType kDType>() {
    return launch_grid(
        kOp, x.shape.rows, x.shape.batch, x.shape.tensors, [&](dim3 grid, GridOrigin origin) {
          norm_kernel<kDType><<<grid, threads_for(x, kForwardChunks), 0, stream>>>(args, origin);
        });
  });
}

Status norm_grad(const NormGradArgs& args, Stream stream) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  NARROWBIT_RETURN_IF_ERROR(is_usual(args) ? usual_norm_grad(args, stream)
                                           : any_norm_grad(args, stream));
  const auto add_up = [&](float* sums, void* total) {
    return add_up_bands("norm_grad", sums, band_sums_shape(args), args.norm.parameter_dtype, total,
                        stream);
  };
  NARROWBIT_RETURN_IF_ERROR(add_up(args.scale_sums, args.scale_grad));
  return add_up(args.bias_sums, args.bias_grad);
}

}  // namespace narrowbit::cuda
