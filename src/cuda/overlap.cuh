// Lets short launches overlap, such as a cast and its check.
//
// From sm_90, a kernel may start before the one ahead of it has ended, and wait for that only where
// it needs its results. This hides most of the microseconds that each launch takes.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/values.cuh"

namespace narrowbit::cuda {

/// Returns when the kernel ahead has ended and its writes are visible. After an ordinary launch
/// that is at once.
__device__ __forceinline__ void wait_for_kernel_ahead() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// A kernel that was launched to overlap may start once every thread block has called this.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct LaunchShape {
  dim3 grid;
  dim3 threads = kThreads;
  size_t shared_bytes = 0;
  uint32_t cluster_blocks = 1;  ///< For a kernel that does not declare its clusters.
};

/// If it `overlaps`, the kernel must call `wait_for_kernel_ahead` before it reads what that one
/// wrote, and be built for sm_90 or later.
template <typename... Params>
cudaError_t launch_shaped(void (*kernel)(Params...), bool overlaps, const LaunchShape& shape,
                          cudaStream_t stream, const Params&... params) {
  cudaLaunchAttribute attributes[2] = {};
  uint32_t count = 0;
  if (overlaps) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {shape.cluster_blocks, 1, 1};
  }
  const cudaLaunchConfig_t config{shape.grid, shape.threads, shape.shared_bytes,
                                  stream,     attributes,    count};
  return cudaLaunchKernelEx(&config, kernel, params...);
}

/// Likewise for any architecture, in thread blocks of `kThreads`. Like `<<<>>>`, it leaves any
/// error to `cudaGetLastError`.
template <typename... Params>
void launch_kernel(void (*kernel)(Params...), bool overlaps, dim3 grid, int shared_bytes,
                   cudaStream_t stream, const Params&... params) {
  cudaFuncAttributes compiled{};
  if (overlaps && cudaFuncGetAttributes(&compiled, kernel) != cudaSuccess) return;
  // Code for an older architecture does not wait, whichever GPU it runs on.
  const bool waits = compiled.ptxVersion >= 90;
  const LaunchShape shape{grid, kThreads, static_cast<size_t>(shared_bytes)};
  static_cast<void>(launch_shaped(kernel, waits, shape, stream, params...));
}

}  // namespace narrowbit::cuda
