#include <cuda_runtime_api.h>

#include <memory>

#include "example.h"
#include "narrowbit/amax.h"
#include "narrowbit/matmul.h"
#include "narrowbit/quantize.h"

namespace example::gpu {
namespace {

using example::require;

constexpr CUstream_st* kDefaultStream = nullptr;

void require(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

/// Owns the buffers of one job, since narrowbit allocates nothing.
class Memory {
 public:
  template <typename Value>
  Value* allocate(int64_t count) {
    void* data = nullptr;
    require(cudaMalloc(&data, count * sizeof(Value)));
    buffers_.emplace_back(data, cudaFree);
    return static_cast<Value*>(data);
  }

  const void* upload(const Bfloat16s& values) {
    void* data = allocate<uint16_t>(kShape.size());
    require(cudaMemcpy(data, values.data(), values.size() * sizeof(uint16_t), cudaMemcpyDefault));
    return data;
  }

 private:
  std::vector<std::shared_ptr<void>> buffers_;
};

/// Waits for the default stream.
template <typename Value>
std::vector<Value> download(const Value* data) {
  std::vector<Value> values(kShape.size());
  require(cudaMemcpy(values.data(), data, values.size() * sizeof(Value), cudaMemcpyDefault));
  return values;
}

nb::ScaledView to_fp8(Memory& memory, const Bfloat16s& values) {
  const nb::ConstView input{memory.upload(values), nb::DType::kBfloat16, kShape};
  auto* amax = memory.allocate<float>(1);
  require(nb::cuda::amax({.input = input, .plain = amax}, kDefaultStream));

  nb::ScaledView fp8{.format = kFp8, .shape = kShape};
  fp8.codes = memory.allocate<uint8_t>(fp8.layout().code_bytes());
  fp8.tensor_scales = memory.allocate<float>(1);
  require(nb::cuda::quantize({.input = input, .rowwise = nb::Cast{fp8, amax}}, kDefaultStream));
  return fp8;
}

}  // namespace

int capability() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) return 0;
  cudaDeviceProp device{};
  require(cudaGetDeviceProperties(&device, 0));
  return 10 * device.major + device.minor;
}

Floats multiply(const Bfloat16s& x, const Bfloat16s& w) {
  Memory memory;
  nb::MatmulArgs args{
      .lhs = to_fp8(memory, x), .rhs = to_fp8(memory, w), .capability = capability()};
  const nb::MatmulPlan plan =
      nb::plan_matmul(args.lhs, args.rhs, nb::DType::kFloat32, args.capability);
  auto* out = memory.allocate<float>(kShape.size());
  args.out = {out, plan.dtype, kShape};
  args.workspace = memory.allocate<char>(plan.workspace_bytes);
  args.workspace_bytes = plan.workspace_bytes;
  require(nb::cuda::matmul(args, kDefaultStream));
  return download(out);
}

Bfloat16s attend(const Bfloat16s& query, const Bfloat16s& key, const Bfloat16s& value) {
  Memory memory;
  const int64_t bytes = nb::cuda::attention_workspace_bytes(kCausalHead, nb::Pass::kForward);
  const nb::AttentionInputs inputs{.spec = kCausalHead,
                                   .query = memory.upload(query),
                                   .key = memory.upload(key),
                                   .value = memory.upload(value),
                                   .workspace = memory.allocate<char>(bytes),
                                   .workspace_bytes = bytes};
  auto* out = memory.allocate<uint16_t>(kShape.size());
  auto* log_sum_exp = memory.allocate<float>(kSize);
  require(nb::cuda::attention({.inputs = inputs, .out = out, .log_sum_exp = log_sum_exp},
                              kDefaultStream));
  return download(out);
}

}  // namespace example::gpu
