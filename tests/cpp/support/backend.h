// One interface over the back ends, so that each test body runs on all of them.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "narrowbit/amax.h"
#include "narrowbit/attention.h"
#include "narrowbit/dequantize.h"
#include "narrowbit/quantize.h"
#include "support/oracle.h"

namespace narrowbit::test {

/// Fills each output beforehand, to expose any byte that an op leaves out.
inline constexpr uint8_t kPoison = 0xA5;

/// Owns the buffers of one test. Each has its exact size, so that sanitizers see any overrun.
/// The ops return when their results are ready.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Status amax(const AmaxArgs& args) = 0;
  virtual Status quantize(const QuantizeArgs& args) = 0;
  virtual Status dequantize(const DequantizeArgs& args) = 0;
  virtual Status check_attention(const AttentionSpec& spec) = 0;
  virtual int64_t attention_workspace_bytes(const AttentionSpec& spec, Pass pass) = 0;
  virtual Status attention(const AttentionArgs& args) = 0;
  virtual Status attention_backward(const AttentionBackwardArgs& args) = 0;

  /// Null if there are no values.
  template <typename Value>
  Value* upload(const std::vector<Value>& values) {
    if (values.empty()) return nullptr;
    void* data = buffers_.emplace_back(allocate(values.size() * sizeof(Value))).get();
    copy(data, values.data(), values.size() * sizeof(Value));
    return static_cast<Value*>(data);
  }

  ConstView upload(const Array& array) { return {upload(array.bytes()), array.dtype, array.shape}; }

  ScaledView upload(const Quantized& array) {
    return {array.format,        array.hadamard,       array.shape,
            upload(array.codes), upload(array.scales), upload(array.tensor_scales)};
  }

  Groups upload(const Division& division) {
    return {upload(division.sizes), std::ssize(division.sizes), division.rows};
  }

  template <typename Value>
  Value* poisoned(int64_t count) {
    return reinterpret_cast<Value*>(upload(Bytes(count * sizeof(Value), kPoison)));
  }

  View poisoned(DType dtype, const Shape& shape) {
    return {poisoned<uint8_t>(shape.size() * size_of(dtype)), dtype, shape};
  }

  template <typename Value>
  std::vector<Value> download(const void* data, int64_t count) {
    std::vector<Value> values(count);
    if (count > 0) copy(values.data(), data, count * sizeof(Value));
    return values;
  }

  Array download(const View& view) {
    return Array::from_bytes(view.dtype, view.shape,
                             download<uint8_t>(view.data, view.shape.size() * size_of(view.dtype)));
  }

 private:
  virtual std::shared_ptr<void> allocate(size_t bytes) = 0;
  virtual void copy(void* to, const void* from, size_t bytes) = 0;

  std::vector<std::shared_ptr<void>> buffers_;
};

inline testing::AssertionResult succeeded(const Status& status) {
  return status.ok() ? testing::AssertionSuccess()
                     : testing::AssertionFailure() << status.message();
}

/// Each gives null where the machine cannot run it.
std::unique_ptr<Backend> make_cpu_backend();
std::unique_ptr<Backend> make_flushing_cpu_backend();
std::unique_ptr<Backend> make_cuda_backend();
/// It differs from the CUDA back end in attention alone.
std::unique_ptr<Backend> make_hopper_backend();

/// The CPU back end, with its tasks left to `parallel_for`.
std::unique_ptr<Backend> make_cpu_backend_on(cpu::ParallelFor parallel_for);

struct BackendFactory {
  const char* name;
  std::unique_ptr<Backend> (*make)();

  friend std::ostream& operator<<(std::ostream& out, const BackendFactory& factory) {
    return out << factory.name;
  }
};

inline constexpr BackendFactory kBackends[] = {
    {"Cpu", make_cpu_backend},
    {"CpuFlushingSubnormals", make_flushing_cpu_backend},
#ifdef NARROWBIT_TEST_CUDA
    {"Cuda", make_cuda_backend},
#endif
};

class BackendTest : public testing::TestWithParam<BackendFactory> {
 protected:
  void SetUp() override {
    backend_ = GetParam().make();
    if (!backend_) GTEST_SKIP() << "This machine cannot run the back end " << GetParam();
  }

  Backend& backend() { return *backend_; }

 private:
  std::unique_ptr<Backend> backend_;
};

}  // namespace narrowbit::test

#define NARROWBIT_TEST_ON_ALL_BACKENDS(suite) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(kBackends), testing::PrintToStringParamName())
