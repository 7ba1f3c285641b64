// Host-side plumbing of kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "narrowbit/status.h"

namespace narrowbit::cuda {

inline Status checked(const char* op, cudaError_t error) {
  if (error == cudaSuccess) return {};
  return Status::internal(op, ": CUDA failed with ", cudaGetErrorName(error), ": ",
                          cudaGetErrorString(error));
}

/// What a kernel adds to blockIdx.y and blockIdx.z.
struct GridOrigin {
  uint32_t y;
  int64_t z;
};

/// Calls `launch(grid, origin)` as often as it takes to cover a grid whose y or z may pass the
/// hardware's limit. Unlike a flat grid, this spares every thread the divisions.
template <typename Launch>
Status launch_grid(const char* op, int64_t x, int64_t y, int64_t z, const Launch& launch) {
  constexpr int64_t kLimit = 65535;
  if (x == 0) return {};
  for (int64_t z0 = 0; z0 < z; z0 += kLimit) {
    for (int64_t y0 = 0; y0 < y; y0 += kLimit) {
      launch(dim3(x, std::min(kLimit, y - y0), std::min(kLimit, z - z0)),
             GridOrigin{static_cast<uint32_t>(y0), z0});
      NARROWBIT_RETURN_IF_ERROR(checked(op, cudaGetLastError()));
    }
  }
  return {};
}

/// Lets a kernel take more dynamic shared memory than the default limit.
template <typename Kernel>
Status allow_shared_memory(const char* op, Kernel* kernel, int bytes) {
  if (bytes < 48 * 1024) return {};
  return checked(op,
                 cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

/// Readies results that thread blocks raise with an atomic maximum. Null is skipped.
inline Status clear_maxima(const char* op, float* maxima, int64_t count, cudaStream_t stream) {
  if (maxima == nullptr || count == 0) return {};
  return checked(op, cudaMemsetAsync(maxima, 0, count * sizeof(float), stream));
}

}  // namespace narrowbit::cuda
