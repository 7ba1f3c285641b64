#pragma once

#include "narrowbit/matmul.h"
#include "support/backend.h"

namespace narrowbit::test {

class CudaBackend final : public Backend {
 public:
  /// That of the current device, as 90 for 9.0, or 0 if there is no GPU.
  static int capability();

  Status amax(const AmaxArgs& args) override { return wait(cuda::amax(args, nullptr)); }
  Status quantize(const QuantizeArgs& args) override { return wait(cuda::quantize(args, nullptr)); }
  Status dequantize(const DequantizeArgs& args) override {
    return wait(cuda::dequantize(args, nullptr));
  }

  /// Supplies the workspace, of `args.workspace_bytes`.
  Status matmul(MatmulArgs args);

 private:
  std::shared_ptr<void> allocate(size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes) override;

  /// The outcome of an op, once its kernels have ended.
  static Status wait(const Status& launch);
};

}  // namespace narrowbit::test
