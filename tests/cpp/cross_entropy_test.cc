#include "narrowbit/cross_entropy.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "narrowbit/fused.h"
#include "support/backend.h"
#include "support/formats.h"

namespace narrowbit::test {
namespace {

struct Row {
  double loss;
  std::vector<double> gradient;
};

/// One row of `rows`, from its logits, its label and its weight on the host.
Row exact_row(const CrossEntropy& rows, const float* logits, int label, double weight) {
  const int64_t columns = rows.logits.shape.columns;
  const auto classes = static_cast<int>(columns - rows.padding);
  Row row{0.0, std::vector<double>(columns)};
  if (label < 0) return row;
  const double cap = rows.softcap;
  std::vector<double> capped(logits, logits + classes);
  double sum = 0;
  for (double& logit : capped) {
    if (cap != 0) logit = cap * std::tanh(logit / cap);
    sum += std::exp(logit);
  }
  const double log_sum = std::log(sum);
  const double smoothing = rows.label_smoothing;
  row.loss = rows.z_loss * log_sum * log_sum;
  for (int i = 0; i < classes; ++i) {
    const double wanted = (i == label ? 1 - smoothing : 0) + smoothing / classes;
    const double slope = cap == 0 ? 1 : 1 - std::pow(capped[i] / cap, 2);
    const double share = std::exp(capped[i]) / sum * (1 + 2 * rows.z_loss * log_sum);
    row.loss += wanted * (log_sum - capped[i]);
    row.gradient[i] = weight * slope * (share - wanted);
  }
  return row;
}

void serially(int64_t count, const std::function<void(int64_t)>& task) {
  for (int64_t i = 0; i < count; ++i) task(i);
}

class CrossEntropyTest : public BackendTest {
 protected:
  static Status run(const CrossEntropyArgs& args) {
#ifdef NARROWBIT_TEST_CUDA
    if (GetParam().make == make_cuda_backend) return cuda::cross_entropy(args, nullptr);
#endif
    return cpu::cross_entropy(args, serially);
  }

  static Status run(const FusedArgs& args) {
#ifdef NARROWBIT_TEST_CUDA
    if (GetParam().make == make_cuda_backend) return cuda::fused(args, nullptr);
#endif
    return cpu::fused(args, serially);
  }

  /// `rows` has only its numbers set.
  void expect_exact(const Array& logits, CrossEntropy rows) {
    const Shape& shape = logits.shape;
    const int64_t count = shape.matrices() * shape.rows;
    const auto classes = static_cast<int>(shape.columns - rows.padding);
    std::vector<int32_t> labels(count);
    std::vector<float> weights(count);
    for (int i = 0; i < count; ++i) {
      labels[i] = i % 5 == 4 ? -1 : classes - 1 - i * 37 % classes;
      weights[i] = static_cast<float>(i % 3) - 1.5F;
    }
    rows.logits = backend().upload(logits);
    rows.labels = backend().upload(labels);
    rows.weights = backend().upload(weights);
    rows.summaries = backend().poisoned<RowSummary>(count);
    auto* const losses = backend().poisoned<float>(count);
    ASSERT_TRUE(succeeded(run(CrossEntropyArgs{.rows = rows, .losses = losses})));
    const View at_once = backend().poisoned(logits.dtype, shape);
    ASSERT_TRUE(succeeded(run(CrossEntropyArgs{.rows = rows, .gradient = at_once.data})));
    const View of_source = backend().poisoned(logits.dtype, shape);
    ASSERT_TRUE(succeeded(run(FusedArgs{.source = LogitsGrad{rows}, .values = of_source.data})));
    const View in_place{const_cast<void*>(rows.logits.data), logits.dtype, shape};
    ASSERT_TRUE(succeeded(
        run(CrossEntropyArgs{.rows = rows, .is_summarized = true, .gradient = in_place.data})));

    const std::vector<float> gradient = backend().download(in_place).values;
    EXPECT_TRUE(identical(backend().download(of_source).values, gradient));
    EXPECT_TRUE(identical(backend().download(at_once).values, gradient));
    const std::vector<float> own_losses = backend().download<float>(losses, count);
    const double rounding = logits.dtype == DType::kFloat32 ? 1e-5 : 0x1p-8;
    double excess = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Row row = exact_row(rows, &logits.values[i * shape.columns], labels[i], weights[i]);
      EXPECT_NEAR(own_losses[i], row.loss, 1e-6 * (1 + row.loss));
      for (int64_t j = 0; j < shape.columns; ++j) {
        const double error = std::abs(gradient[i * shape.columns + j] - row.gradient[j]);
        ASSERT_FALSE(std::isnan(error));
        excess = std::max(excess, error - rounding * std::abs(row.gradient[j]));
      }
    }
    EXPECT_LT(excess, 5e-7);
  }
};

TEST_P(CrossEntropyTest, MatchesFloat64OnAwkwardShapes) {
  const CrossEntropy options{.softcap = 4, .z_loss = 0.01F, .label_smoothing = 0.1F, .padding = 1};
  for (const DType dtype : kDTypes) {
    for (const Shape& shape : {Shape{2, 3, 7, 2}, Shape{1, 1, 131, 264}, Shape{1, 1, 5, 9001},
                               Shape{1, 1, 9, 9000}, Shape{2, 1, 0, 40}}) {
      SCOPED_TRACE(testing::Message() << dtype << ", " << shape.columns << " columns");
      expect_exact(Array::normal(dtype, shape, 2), {});
      expect_exact(Array::normal(dtype, shape, 2), options);
    }
  }
}

TEST_P(CrossEntropyTest, MatchesFloat64OnRowsLongerThanSharedMemory) {
  for (const DType dtype : {DType::kBfloat16, DType::kFloat32}) {
    expect_exact(Array::normal(dtype, {1, 1, 5, 131072}, 2), {.padding = 3});
  }
}

TEST_P(CrossEntropyTest, AShardFindsTheLabelAmongItsOwnClasses) {
  const CrossEntropy rows{
      .logits = backend().upload(Array{DType::kFloat32, {2, 1, 1, 2}, {1, 2, 3, 4}}),
      .labels = backend().upload(std::vector{5, 5}),
      .summaries = backend().poisoned<RowSummary>(2),
      .other_classes = 4,
      .first_class = backend().upload(std::vector{2, 4})};
  ASSERT_TRUE(succeeded(run(CrossEntropyArgs{rows})));
  const auto summaries = backend().download<RowSummary>(rows.summaries, 2);
  EXPECT_EQ(summaries[0].of_label, 0);
  EXPECT_EQ(summaries[1].of_label, 4);
  const Status unmerged =
      run(CrossEntropyArgs{.rows = rows, .losses = backend().poisoned<float>(2)});
  EXPECT_NE(unmerged.message().find("set is_summarized"), std::string::npos);
}

TEST_P(CrossEntropyTest, ChecksItsArguments) {
  const auto expect_refused = [&](CrossEntropy rows, const char* words) {
    rows.logits = backend().upload(Array::normal(DType::kFloat32, {1, 1, 1, 4}));
    const Status status = run(CrossEntropyArgs{rows});
    EXPECT_NE(status.message().find(words), std::string::npos) << status.message();
  };
  expect_refused({}, "null labels");
  expect_refused({.softcap = -1}, "softcap -1");
  expect_refused({.z_loss = -1}, "z_loss -1");
  expect_refused({.label_smoothing = 2}, "label_smoothing 2");
  expect_refused({.padding = 4}, "padding 4");
  expect_refused({.other_classes = -1}, "other_classes -1");
}

NARROWBIT_TEST_ON_ALL_BACKENDS(CrossEntropyTest);

}  // namespace
}  // namespace narrowbit::test
