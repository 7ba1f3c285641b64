#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <cfenv>

#include "core/scalar.h"
#include "cpu/simd.h"

namespace narrowbit::cpu {
namespace {

/// Some ten microseconds of work, which repays waking a thread.
constexpr int64_t kMinTaskElements = int64_t{1} << 15;

/// Enough to balance any thread pool; more would only shorten each task's run through memory.
constexpr int64_t kMaxTasks = 512;

}  // namespace

// Out of line, so that the compiler cannot move arithmetic across the switch.
[[gnu::noinline]] void with_ieee_arithmetic(const std::function<void()>& body) {
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);
  body();
  std::fesetenv(&callers);
}

void for_each_run(int64_t count, int64_t cost, const ParallelFor& parallel_for,
                  const std::function<void(int64_t, int64_t)>& visit) {
  if (count == 0) return;
  const int64_t per_task =
      std::max(ceil_div(kMinTaskElements, std::max<int64_t>(cost, 1)), ceil_div(count, kMaxTasks));
  const auto task = [&](int64_t number) {
    with_ieee_arithmetic(
        [&] { visit(number * per_task, std::min(count, (number + 1) * per_task)); });
  };
  if (count <= per_task || !parallel_for) {
    with_ieee_arithmetic([&] { visit(0, count); });
  } else {
    parallel_for(ceil_div(count, per_task), task);
  }
}

void for_each_region(const Shape& shape, int rows, int columns, const ParallelFor& parallel_for,
                     const std::function<void(const Region&)>& visit) {
  if (shape.size() == 0) return;
  const int64_t across = ceil_div(shape.columns, columns);
  const int64_t per_matrix = ceil_div(shape.rows, rows) * across;
  const int64_t count = shape.matrices() * per_matrix;
  const auto region = [&](int64_t index) -> Region {
    const int64_t matrix = index / per_matrix;
    const int64_t row = index % per_matrix / across * rows;
    const int64_t column = index % across * columns;
    return {matrix / shape.batch,
            matrix,
            row,
            column,
            static_cast<int>(std::min<int64_t>(rows, shape.rows - row)),
            static_cast<int>(std::min<int64_t>(columns, shape.columns - column))};
  };

  // A part of a vector costs as much as a whole one.
  const Region largest = region(0);
  const int64_t cost = round_up(largest.rows, kLanes) * round_up(largest.columns, kLanes);
  for_each_run(count, cost, parallel_for, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) visit(region(index));
  });
}

void merge_amax(float& amax, float value) {
  const std::atomic_ref<float> shared(amax);
  float seen = shared.load();
  while (bits_of(fold_amax(seen, value)) != bits_of(seen) &&
         !shared.compare_exchange_weak(seen, fold_amax(seen, value))) {
  }
}

}  // namespace narrowbit::cpu
