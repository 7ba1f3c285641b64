// Zeroes a few results ahead of the kernel that accumulates them.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/overlap.cuh"

namespace narrowbit::cuda {

template <typename Value>
__global__ void __launch_bounds__(kThreads) zeroing_kernel(Value* values, int64_t count) {
  let_next_kernel_start();
  for (int64_t index = threadIdx.x; index < count; index += kThreads) values[index] = {};
}

/// Null is skipped. Between the kernels of a graph, this takes a microsecond and a memset five.
template <typename Value>
Status clear_by_kernel(const char* op, Value* values, int64_t count, cudaStream_t stream) {
  if (values == nullptr || count == 0) return {};
  zeroing_kernel<<<1, kThreads, 0, stream>>>(values, count);
  return checked(op, cudaGetLastError());
}

}  // namespace narrowbit::cuda
