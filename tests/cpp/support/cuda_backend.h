#pragma once

#include <cuda_runtime_api.h>

#include "narrowbit/matmul.h"
#include "support/backend.h"

namespace narrowbit::test {

/// An exception ends the test, which could not go on without its buffers.
void require(cudaError_t error);

/// The entry points of one GPU back end.
struct GpuAttention {
  decltype(&cuda::check_attention) check;
  decltype(&cuda::attention_workspace_bytes) workspace_bytes;
  decltype(&cuda::attention) forward;
  decltype(&cuda::attention_backward) backward;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend();
  explicit CudaBackend(const GpuAttention& attention) : attention_(attention) {}

  /// That of the current device, as 90 for 9.0, or 0 if there is no GPU.
  static int capability();

  Status amax(const AmaxArgs& args) override { return wait(cuda::amax(args, nullptr)); }
  Status quantize(const QuantizeArgs& args) override { return wait(cuda::quantize(args, nullptr)); }
  Status dequantize(const DequantizeArgs& args) override {
    return wait(cuda::dequantize(args, nullptr));
  }
  Status check_attention(const AttentionSpec& spec) override { return attention_.check(spec); }
  int64_t attention_workspace_bytes(const AttentionSpec& spec, Pass pass) override {
    return attention_.workspace_bytes(spec, pass);
  }
  Status attention(const AttentionArgs& args) override {
    return wait(attention_.forward(args, nullptr));
  }
  Status attention_backward(const AttentionBackwardArgs& args) override {
    return wait(attention_.backward(args, nullptr));
  }

  /// Supplies the workspace, of `args.workspace_bytes`, unless `args` has one.
  Status matmul(MatmulArgs args, decltype(&cuda::matmul) entry_point = cuda::matmul);

 private:
  /// The outcome of an op, once its kernels have ended.
  static Status wait(const Status& launch);

  std::shared_ptr<void> allocate(size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes) override;

  GpuAttention attention_;
};

}  // namespace narrowbit::test
