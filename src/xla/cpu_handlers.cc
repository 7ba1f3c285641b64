// The symbols of libnarrowbit_xla_cpu.so: the CPU back end on XLA's thread pool.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <latch>
#include <memory>

#include "xla/attention.h"
#include "xla/decode.h"

namespace narrowbit::ffi {
namespace {

using Task = std::function<void(int64_t)>;

/// The caller takes tasks too, and waits only for those that have started. So a pool whose
/// threads are all busy, perhaps in this very handler, cannot deadlock it.
void run_on_pool(xla::ffi::ThreadPool& pool, int64_t count, const Task& task) {
  struct Progress {
    explicit Progress(int64_t count) : unfinished(count) {}
    std::atomic<int64_t> next = 0;
    std::latch unfinished;
  };
  // A helper may start after the caller has returned; it then finds no task and touches no other.
  const auto progress = std::make_shared<Progress>(count);
  const auto work = [progress, count, &task] {
    for (int64_t index = progress->next++; index < count; index = progress->next++) {
      task(index);
      progress->unfinished.count_down();
    }
  };
  for (int64_t helper = 1; helper < std::min(count, pool.num_threads()); ++helper) {
    pool.Schedule([work] { work(); });
  }
  work();
  progress->unfinished.wait();
}

Status make_copy(const Call::Copy& copy) {
  std::memcpy(copy.to, copy.from, copy.bytes);
  return {};
}

template <const auto& kDecoder, auto kEntryPoint>
xla::ffi::Error handle(xla::ffi::ThreadPool pool, xla::ffi::RemainingArgs operands,
                       xla::ffi::RemainingRets results, xla::ffi::Dictionary attributes) {
  // NOLINTNEXTLINE(readability-redundant-parentheses): Clang adds them to a reference parameter.
  return kDecoder.run(operands, results, attributes, make_copy, [&](const auto& args) {
    return kEntryPoint(args,
                       [&](int64_t count, const Task& task) { run_on_pool(pool, count, task); });
  });
}

auto binding() {
  return xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(narrowbit_amax, (handle<kAmax, cpu::amax>), binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(narrowbit_quantize, (handle<kQuantize, cpu::quantize>), binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(narrowbit_dequantize, (handle<kDequantize, cpu::dequantize>),
                              binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(narrowbit_norm, (handle<kNorm, cpu::norm>), binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(narrowbit_norm_grad, (handle<kNormGrad, cpu::norm_grad>), binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(narrowbit_cross_entropy, (handle<kCrossEntropy, cpu::cross_entropy>),
                              binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(narrowbit_rotate, (handle<kRotate, cpu::rotate>), binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(narrowbit_rotate_grad, (handle<kRotateGrad, cpu::rotate_grad>),
                              binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(narrowbit_fused, (handle<kFused, cpu::fused>), binding());
NARROWBIT_DEFINE_ATTENTION_SYMBOLS(cpu)
#pragma GCC visibility pop

}  // namespace narrowbit::ffi
