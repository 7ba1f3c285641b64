// A thread block adds up a *span* of rows, in one sector of columns. Where there are several
// spans, each sum takes the place of its span's first row, and a further launch adds those up.
#include <algorithm>
#include <cstdint>

#include "cuda/fused/band_sums.h"
#include "cuda/launch.cuh"
#include "cuda/overlap.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/values.cuh"

namespace narrowbit::cuda {
namespace {

constexpr int kColumns = 8;
constexpr int kRowsAtOnce = kThreads / kColumns;
constexpr int kSpanRows = 32 * kRowsAtOnce;

struct Terms {
  float* sums;
  Shape shape;
  int64_t tensor_stride;
  int64_t row_stride;
  DType dtype;
  void* total;  ///< Null, if another launch follows.
};

__device__ __forceinline__ void store_total(const Terms& terms, int64_t index, float sum) {
  if (terms.dtype == DType::kFloat32) {
    static_cast<float*>(terms.total)[index] = sum;
    return;
  }
  const uint32_t pair = terms.dtype == DType::kBfloat16 ? ptx::to_pair<DType::kBfloat16>(sum, sum)
                                                        : ptx::to_pair<DType::kFloat16>(sum, sum);
  static_cast<uint16_t*>(terms.total)[index] = static_cast<uint16_t>(pair);
}

__global__ void __launch_bounds__(kThreads)
    band_sums_kernel(const __grid_constant__ Terms terms, GridOrigin origin) {
  __shared__ float of_thread[kThreads];
  const Shape& shape = terms.shape;
  const int64_t tensor = origin.z + blockIdx.z;
  const int64_t column = int64_t{blockIdx.x} * kColumns + threadIdx.x % kColumns;
  const int64_t top = int64_t{origin.y + blockIdx.y} * kSpanRows;
  const int rows =
      column < shape.columns ? static_cast<int>(min(shape.rows - top, int64_t{kSpanRows})) : 0;
  float* const span = terms.sums + tensor * terms.tensor_stride + top * terms.row_stride + column;
  const auto first = static_cast<int>(threadIdx.x / kColumns);
  wait_for_kernel_ahead();
  float sum = 0.0F;
#pragma unroll 16
  for (int row = first; row < rows; row += kRowsAtOnce) sum += span[row * terms.row_stride];
  of_thread[threadIdx.x] = sum;
  __syncthreads();
  if (first != 0 || column >= shape.columns) return;
#pragma unroll
  for (int row = 1; row < kRowsAtOnce; ++row) sum += of_thread[row * kColumns + threadIdx.x];
  if (terms.total == nullptr) {
    *span = sum;
  } else {
    store_total(terms, tensor * shape.columns + column, sum);
  }
}

}  // namespace

Status add_up_bands(const char* op, float* sums, const Shape& shape, DType dtype, void* total,
                    Stream stream) {
  if (total == nullptr) return {};
  Terms terms{sums, shape, shape.rows * shape.columns, shape.columns, dtype, nullptr};
  while (terms.total == nullptr) {
    const int64_t spans = std::max<int64_t>(ceil_div(terms.shape.rows, kSpanRows), 1);
    if (spans == 1) terms.total = total;
    const auto launch = [&](dim3 grid, GridOrigin origin) {
      launch_kernel(band_sums_kernel, /*overlaps=*/true, grid, 0, stream, terms, origin);
    };
    NARROWBIT_RETURN_IF_ERROR(
        launch_grid(op, ceil_div(shape.columns, kColumns), spans, shape.tensors, launch));
    terms.shape.rows = spans;
    terms.row_stride *= kSpanRows;
  }
  return {};
}

}  // namespace narrowbit::cuda
