// What only the CPU back end has: its division of work into tasks.
#include <gmock/gmock.h>
#include <sys/mman.h>

#include <algorithm>

#include "core/checks.h"
#include "cpu/parallel.h"
#include "support/backend.h"
#include "support/formats.h"

namespace narrowbit::test {
namespace {

int64_t task_count(const Shape& shape) {
  int64_t tasks = 1;
  cpu::for_each_region(
      shape, 128, 128, [&](int64_t count, const auto&) { tasks = count; }, [](const auto&) {});
  return tasks;
}

TEST(CpuTasks, CoverEveryElementOnce) {
  const cpu::ParallelFor backwards = [](int64_t count, const auto& task) {
    while (count > 0) task(--count);
  };
  for (const Shape& shape : kAwkwardShapes) {
    std::vector<int> visits(shape.size());
    cpu::for_each_region(shape, 5, 48, backwards, [&](const cpu::Region& region) {
      EXPECT_EQ(region.tensor, region.matrix / shape.batch);
      for (int row = 0; row < region.rows; ++row) {
        for (int column = 0; column < region.columns; ++column) {
          ++visits.at(region.offset(shape) + row * shape.columns + column);
        }
      }
    });
    EXPECT_THAT(visits, testing::Each(1)) << shape;
  }
}

TEST(CpuTasks, AreNeitherTooFewNorTooSmall) {
  EXPECT_EQ(task_count({1, 1, 64, 64}), 1);
  for (const Shape& shape : {Shape{1, 1, 8192, 8192}, Shape{100, 100, 4, 4}, Shape{1, 1, 100000, 1},
                             Shape{1, 1, 1, 100000}}) {
    EXPECT_THAT(task_count(shape), testing::AllOf(testing::Ge(16), testing::Le(512))) << shape;
  }
}

/// Zeros that take no memory until they are written.
template <typename Value>
std::shared_ptr<Value[]> sparse_buffer(int64_t count) {
  const size_t bytes = count * sizeof(Value);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<Value*>(data), [bytes](Value* mapped) { munmap(mapped, bytes); }};
}

TEST(CpuTasks, ReachElementsBeyond32BitOffsets) {
  // Only the last task runs, which keeps the test small. It holds the highest offsets.
  const cpu::ParallelFor last_task = [](int64_t count, const auto& task) { task(count - 1); };
  const Shape shape{1, 1, 65536 + 128, 65536};
  const int64_t size = shape.size();
  const auto input = sparse_buffer<float>(size);
  input[size - 1] = -3.0F;
  const ConstView view{input.get(), DType::kFloat32, shape};

  float amax = 0.0F;
  ASSERT_TRUE(succeeded(cpu::amax({view, &amax}, last_task)));
  EXPECT_EQ(amax, 3.0F);

  for (const bool columnwise : {false, true}) {
    const auto codes = sparse_buffer<uint8_t>(size);
    const auto scales = sparse_buffer<uint8_t>(size / 32);
    const auto out = sparse_buffer<float>(size);
    const Shape cast_shape = columnwise ? shape.transposed() : shape;
    const Cast cast{{kMxfp8, false, cast_shape, codes.get(), scales.get()}};
    QuantizeArgs args{view};
    (columnwise ? args.columnwise : args.rowwise) = cast;
    ASSERT_TRUE(succeeded(cpu::quantize(args, last_task)));
    ASSERT_TRUE(succeeded(
        cpu::dequantize({cast.out, {out.get(), DType::kFloat32, cast_shape}}, last_task)));
    EXPECT_EQ(out[size - 1], -3.0F);
  }
}

}  // namespace
}  // namespace narrowbit::test
