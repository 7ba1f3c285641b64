#include <atomic>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <thread>

#include "support/backend.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace narrowbit::test {
namespace {

/// Makes this thread treat subnormal operands and results as zero, as XLA's threads do.
void flush_subnormals() {
#ifdef __x86_64__
  constexpr uint32_t kFlushResultsAndOperands = 0x8040;
  _mm_setcsr(_mm_getcsr() | kFlushResultsAndOperands);
#elif defined(__aarch64__)
  uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control | uint64_t{1} << 24));
#endif
}

bool flushes_subnormals() {
  const volatile float smallest = std::numeric_limits<float>::denorm_min();
  const volatile float doubled = smallest * 2.0F;
  return doubled == 0.0F;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(bool flushing, cpu::ParallelFor parallel_for = nullptr)
      : flushing_(flushing), parallel_for_(std::move(parallel_for)) {}

  Status amax(const AmaxArgs& args) override { return call(cpu::amax, args); }
  Status quantize(const QuantizeArgs& args) override { return call(cpu::quantize, args); }
  Status dequantize(const DequantizeArgs& args) override { return call(cpu::dequantize, args); }
  Status check_attention(const AttentionSpec& spec) override { return cpu::check_attention(spec); }
  int64_t attention_workspace_bytes(const AttentionSpec& spec, Pass pass) override {
    return cpu::attention_workspace_bytes(spec, pass);
  }
  Status attention(const AttentionArgs& args) override { return call(cpu::attention, args); }
  Status attention_backward(const AttentionBackwardArgs& args) override {
    return call(cpu::attention_backward, args);
  }

 private:
  std::shared_ptr<void> allocate(size_t bytes) override { return {std::malloc(bytes), std::free}; }
  void copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

  /// Runs `body` on a new thread, whose floating-point mode it must leave as it found it.
  std::jthread start(std::function<void()> body) const {
    return std::jthread([this, body = std::move(body)] {
      if (flushing_) flush_subnormals();
      body();
      EXPECT_EQ(flushes_subnormals(), flushing_);
    });
  }

  template <typename Op, typename Args>
  Status call(Op op, const Args& args) const {
    const cpu::ParallelFor on_threads = [this](int64_t count, const auto& task) {
      std::atomic<int64_t> next = 0;
      const auto work = [&] {
        for (int64_t index = next++; index < count; index = next++) task(index);
      };
      const std::jthread workers[] = {start(work), start(work), start(work)};
    };
    Status status;
    start([&] { status = op(args, parallel_for_ ? parallel_for_ : on_threads); }).join();
    return status;
  }

  bool flushing_;
  cpu::ParallelFor parallel_for_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(false); }

std::unique_ptr<Backend> make_cpu_backend_on(cpu::ParallelFor parallel_for) {
  return std::make_unique<CpuBackend>(false, std::move(parallel_for));
}

std::unique_ptr<Backend> make_flushing_cpu_backend() {
#if defined(__x86_64__) || defined(__aarch64__)
  return std::make_unique<CpuBackend>(true);
#else
  return nullptr;
#endif
}

}  // namespace narrowbit::test
