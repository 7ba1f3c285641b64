#include "support/cuda_backend.h"

#include <stdexcept>

namespace narrowbit::test {

void require(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

CudaBackend::CudaBackend()
    : attention_{cuda::check_attention, cuda::attention_workspace_bytes, cuda::attention,
                 cuda::attention_backward} {}

int CudaBackend::capability() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) return 0;
  int major = 0;
  int minor = 0;
  require(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  require(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, 0));
  return 10 * major + minor;
}

Status CudaBackend::matmul(MatmulArgs args, decltype(&cuda::matmul) entry_point) {
  const std::shared_ptr<void> workspace = allocate(args.workspace_bytes);
  require(cudaMemset(workspace.get(), kPoison, args.workspace_bytes));
  if (args.workspace == nullptr) args.workspace = workspace.get();
  return wait(entry_point(args, nullptr));
}

std::shared_ptr<void> CudaBackend::allocate(size_t bytes) {
  void* data = nullptr;
  require(cudaMalloc(&data, bytes));
  return {data, cudaFree};
}

void CudaBackend::copy(void* to, const void* from, size_t bytes) {
  require(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

Status CudaBackend::wait(const Status& launch) {
  require(cudaDeviceSynchronize());
  return launch;
}

std::unique_ptr<Backend> make_cuda_backend() {
  return CudaBackend::capability() > 0 ? std::make_unique<CudaBackend>() : nullptr;
}

std::unique_ptr<Backend> make_hopper_backend() {
  if (CudaBackend::capability() != 90) return nullptr;
  return std::make_unique<CudaBackend>(GpuAttention{hopper::check_attention,
                                                    hopper::attention_workspace_bytes,
                                                    hopper::attention, hopper::attention_backward});
}

}  // namespace narrowbit::test
