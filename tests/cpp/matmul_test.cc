#include <cmath>

#include "core/checks.h"
#include "support/cuda_backend.h"
#include "support/formats.h"

namespace narrowbit::test {
namespace {

/// Rounding to bfloat16 alone gives 1.7e-3.
constexpr double kMaxRelativeError = 4e-3;

/// A GPU of this capability has no FP8 units, so every plan for it widens.
constexpr int kAmpere = 80;

/// In the place of a capability, it stands for `hopper::matmul`.
constexpr int kOwnKernel = 0;

constexpr std::pair<Format, Format> kFormatPairs[] = {
    {kFp8, kFp8},
    {kFp8Wide, kFp8},
    {kFp8, kFp8Wide},
    {kFp8Wide, kFp8Wide},
    {kRowBlocks, kRowBlocks},
    {kRowBlocks, kTileBlocks},
    {kTileBlocks, kRowBlocksWide},
    {kTileBlocks, kTileBlocks},
    {kMxfp8, kMxfp8},
    {kMxfp8Wide, kMxfp8},
    {kNvfp4, kNvfp4Tiles},
    {kRowBlocks, kNvfp4},
    {kRows, kRows},
    {kRowBlocksWide, kRows},
    {kRows, kTileBlocks},
    {kMxfp4, kMxfp4},
    {kMxfp8, kMxfp4},
};

struct Product {
  Shape lhs;
  Shape rhs;
  DType dtype = DType::kBfloat16;
  bool bias = false;  ///< Where the plan takes one.
  bool hadamard = false;
  bool fast_accumulation = false;
};

/// Each tensor has a scale of its own, so that mixing two of them up shows.
Quantized operand(const Shape& shape, Format format, bool hadamard) {
  Array array = Array::normal(DType::kFloat32, shape);
  for (int64_t i = 0; i < shape.size(); ++i) {
    const int64_t tensor = i / (shape.size() / shape.tensors);
    const int64_t row = i / shape.columns;
    const int64_t block = i % shape.columns / 128;
    array.values[i] *= static_cast<float>((1 + tensor) * (1 + row % 3) * (1 + block % 2)) / 8;
  }
  return oracle::quantize(array, {format, hadamard});
}

/// One matrix of the result, against the float64 product of the dequantized operands.
void expect_accurate(const Array& out, int64_t matrix, const Product& product, const Array& lhs,
                     const Array& rhs, const Array& bias) {
  const int64_t lhs_matrix = matrix % lhs.shape.matrices();
  const int64_t rhs_matrix = matrix % rhs.shape.matrices();
  double squared_error = 0;
  double squared_norm = 0;
  for (int64_t row = 0; row < product.lhs.rows; ++row) {
    for (int64_t column = 0; column < product.rhs.rows; ++column) {
      double sum = bias.at(0, 0, column);
      for (int64_t k = 0; k < lhs.shape.columns; ++k) {
        sum += double{lhs.at(lhs_matrix, row, k)} * rhs.at(rhs_matrix, column, k);
      }
      squared_error += std::pow(out.at(matrix, row, column) - sum, 2);
      squared_norm += sum * sum;
    }
  }
  EXPECT_LE(std::sqrt(squared_error), kMaxRelativeError * std::sqrt(squared_norm))
      << "in matrix " << matrix;
}

class CudaMatmulTest : public testing::Test {
 protected:
  void SetUp() override {
    if (CudaBackend::capability() == 0) GTEST_SKIP() << "This machine has no GPU";
  }

  /// For every pair of formats, under this GPU's own plan, under one that widens, and on Hopper
  /// with our own kernel.
  void expect_accurate_products(const Product& product) {
    for (const auto& [lhs_format, rhs_format] : kFormatPairs) {
      SCOPED_TRACE(testing::Message() << lhs_format << ' ' << product.lhs << " by " << rhs_format
                                      << ' ' << product.rhs << " to " << product.dtype);
      const Quantized lhs = operand(product.lhs, lhs_format, product.hadamard);
      const Quantized rhs = operand(product.rhs, rhs_format, product.hadamard);
      const bool widened = multiply_and_compare(product, lhs, rhs, CudaBackend::capability());
      if (!widened) multiply_and_compare(product, lhs, rhs, kAmpere);
      if (CudaBackend::capability() == 90) multiply_and_compare(product, lhs, rhs, kOwnKernel);
    }
  }

 private:
  /// Returns whether the plan widens.
  bool multiply_and_compare(const Product& product, const Quantized& lhs, const Quantized& rhs,
                            int capability) {
    SCOPED_TRACE(testing::Message() << "capability " << capability);
    MatmulArgs args{.lhs = gpu_.upload(lhs),
                    .rhs = gpu_.upload(rhs),
                    .fast_accumulation = product.fast_accumulation,
                    .capability = capability};
    const bool is_own = capability == kOwnKernel;
    const MatmulPlan plan = is_own ? hopper::plan_matmul(args.lhs, args.rhs, product.dtype)
                                   : plan_matmul(args.lhs, args.rhs, product.dtype, capability);
    const int64_t tensors = lhs.shape.tensors == 1 ? rhs.shape.tensors : lhs.shape.tensors;
    const Array bias =
        Array::normal(plan.dtype, {1, 1, 1, product.bias && plan.fuses_bias ? rhs.shape.rows : 0});
    args.out =
        gpu_.poisoned(plan.dtype, {tensors, lhs.shape.batch, lhs.shape.rows, rhs.shape.rows});
    args.bias = gpu_.upload(bias).data;
    args.workspace_bytes = plan.workspace_bytes;
    const Status status = gpu_.matmul(args, is_own ? hopper::matmul : cuda::matmul);
    EXPECT_EQ(status.ok(), !(is_own && plan.widen)) << status.message();
    if (!status.ok()) return plan.widen;

    const Array out = gpu_.download(args.out);
    const Array lhs_values = oracle::dequantize(lhs);
    const Array rhs_values = oracle::dequantize(rhs);
    for (int64_t matrix = 0; matrix < out.shape.matrices(); ++matrix) {
      expect_accurate(out, matrix, product, lhs_values, rhs_values, bias);
    }
    return plan.widen;
  }

  CudaBackend gpu_;
};

TEST_F(CudaMatmulTest, MultipliesAlignedShapes) {
  expect_accurate_products({{1, 1, 128, 256}, {1, 1, 256, 256}});
}

TEST_F(CudaMatmulTest, MultipliesUnalignedShapes) {
  expect_accurate_products({{1, 1, 1, 5}, {1, 1, 3, 5}});
  expect_accurate_products({{1, 1, 131, 200}, {1, 1, 137, 200}});
  expect_accurate_products({{1, 1, 9, 8}, {1, 1, 2101, 8}});
  expect_accurate_products({{1, 1, 9, 2051}, {1, 1, 20, 2051}});
}

TEST_F(CudaMatmulTest, WritesEveryDTypeWithAndWithoutBias) {
  for (const DType dtype : kDTypes) {
    for (const bool bias : {false, true}) {
      expect_accurate_products({{1, 1, 19, 72}, {1, 1, 43, 72}, dtype, bias});
    }
  }
}

TEST_F(CudaMatmulTest, MultipliesBatchesAndSeveralTensors) {
  expect_accurate_products({.lhs = {1, 3, 19, 140}, .rhs = {1, 3, 27, 140}, .bias = true});
  expect_accurate_products({.lhs = {3, 2, 19, 140}, .rhs = {3, 2, 27, 140}, .bias = true});
}

TEST_F(CudaMatmulTest, SharesEitherOperandAmongTensors) {
  expect_accurate_products({{3, 2, 19, 40}, {1, 2, 27, 40}});
  expect_accurate_products({{1, 2, 19, 40}, {3, 2, 27, 40}});
}

TEST_F(CudaMatmulTest, SumsOverThePaddingThatTheHadamardTransformFills) {
  expect_accurate_products({.lhs = {1, 1, 19, 37}, .rhs = {1, 1, 27, 37}, .hadamard = true});
}

TEST_F(CudaMatmulTest, AccumulatesFastWithinTheBoundAtSmallDepth) {
  expect_accurate_products(
      {.lhs = {1, 1, 32, 256}, .rhs = {1, 1, 48, 256}, .fast_accumulation = true});
}

TEST_F(CudaMatmulTest, GivesZerosAtZeroDepth) {
  expect_accurate_products({.lhs = {2, 1, 19, 0}, .rhs = {2, 1, 27, 0}, .bias = true});
}

TEST_F(CudaMatmulTest, AcceptsEmptyResults) {
  expect_accurate_products({{1, 1, 0, 40}, {1, 1, 27, 40}});
  expect_accurate_products({{1, 1, 19, 40}, {1, 1, 0, 40}});
  expect_accurate_products({{1, 0, 19, 40}, {1, 0, 27, 40}});
  expect_accurate_products({{0, 1, 19, 40}, {1, 1, 27, 40}});
}

}  // namespace
}  // namespace narrowbit::test
