#include "core/matmul_plan.h"

#include <gtest/gtest.h>

#include "support/formats.h"

namespace narrowbit::test {
namespace {

MatmulPlan plan(Format lhs, Format rhs, int capability, DType dtype = DType::kBfloat16,
                int64_t depth = 40) {
  return plan_matmul({.format = lhs, .shape = {1, 1, 19, depth}},
                     {.format = rhs, .shape = {1, 1, 27, depth}}, dtype, capability);
}

TEST(MatmulPlan, UsesFp8UnitsForPerTensorScalesFromAda) {
  EXPECT_TRUE(plan(kFp8, kFp8, 86).widen);
  for (const int capability : {89, 90, 100, 120}) {
    EXPECT_FALSE(plan(kFp8Wide, kFp8, capability).widen);
    EXPECT_TRUE(plan(kFp8Wide, kFp8Wide, capability).widen);
  }
}

TEST(MatmulPlan, UsesFp8UnitsFor128BlocksOnHopperAlone) {
  EXPECT_FALSE(plan(kRowBlocks, kRowBlocks, 90).widen);
  EXPECT_FALSE(plan(kRowBlocks, kTileBlocks, 90).widen);
  EXPECT_FALSE(plan(kTileBlocks, kRowBlocksWide, 90).widen);
  EXPECT_TRUE(plan(kTileBlocks, kTileBlocks, 90).widen);
  EXPECT_TRUE(plan(kRowBlocks, kTileBlocks, 89).widen);
  EXPECT_TRUE(plan(kRowBlocks, kTileBlocks, 100).widen);
}

TEST(MatmulPlan, WidensTheOtherFormatsAndMixedPairs) {
  EXPECT_TRUE(plan(kMxfp8, kMxfp8, 90).widen);
  EXPECT_TRUE(plan(kNvfp4, kNvfp4Tiles, 90).widen);
  EXPECT_TRUE(plan(kFp8, kRowBlocks, 90).widen);
}

TEST(MatmulPlan, WritesFloat32WhereBfloat16OperandsCannotGiveFloat16) {
  EXPECT_EQ(plan(kFp8, kFp8, 90, DType::kFloat16).dtype, DType::kFloat16);
  EXPECT_EQ(plan(kFp8, kFp8, 80, DType::kFloat16).dtype, DType::kFloat32);
  EXPECT_EQ(plan(kFp8, kFp8, 80, DType::kBfloat16).dtype, DType::kBfloat16);
}

TEST(MatmulPlan, FusesABiasOnlyWhereAKernelTakesIt) {
  EXPECT_TRUE(plan(kFp8, kFp8, 90).fuses_bias);
  EXPECT_TRUE(plan(kFp8, kFp8, 80, DType::kFloat32).fuses_bias);
  EXPECT_FALSE(plan(kFp8, kFp8, 90, DType::kFloat32).fuses_bias);
  EXPECT_FALSE(plan(kFp8, kFp8, 90, DType::kBfloat16, 0).fuses_bias);
}

TEST(MatmulPlan, PadsColumnsAlwaysAndRowsForTheBlockKernel) {
  const auto product = [](Format format, bool widen) {
    return MatmulWorkspace({.format = format, .shape = {1, 1, 19, 40}},
                           {.format = format, .shape = {1, 1, 27, 40}}, DType::kBfloat16, widen)
        .product_shape;
  };
  EXPECT_EQ(product(kFp8, false), (Shape{1, 1, 19, 32}));
  EXPECT_EQ(product(kRowBlocks, false), (Shape{1, 1, 24, 32}));
  EXPECT_EQ(product(kRowBlocks, true), (Shape{1, 1, 19, 32}));
}

TEST(MatmulPlan, KeepsThePartsOfTheWorkspaceApart) {
  const ScaledView lhs{.format = kRowBlocks, .shape = {3, 2, 19, 40}};
  const ScaledView rhs{.format = kNvfp4, .shape = {1, 2, 27, 40}};
  const MatmulWorkspace parts(lhs, rhs, DType::kBfloat16, /*widen=*/true);
  EXPECT_EQ(parts.lhs_shape, (Shape{3, 2, 19, 64}));
  EXPECT_EQ(parts.rhs_shape, (Shape{1, 2, 32, 64}));
  EXPECT_GE(parts.lhs_values, MatmulWorkspace::kCublasBytes);
  EXPECT_GE(parts.rhs_values, parts.lhs_values + 2 * parts.lhs_shape.size());
  EXPECT_GE(parts.product, parts.rhs_values + 2 * parts.rhs_shape.size());
  EXPECT_GE(parts.bias, parts.product + 2 * parts.product_shape.size());
  EXPECT_GE(parts.factors, parts.bias + 2 * parts.product_shape.columns);
  EXPECT_GE(parts.end, parts.factors + 3 * int64_t{sizeof(MatmulWorkspace::Factors)});
  EXPECT_EQ(parts.rhs_values % kBufferAlignment, 0);
  EXPECT_EQ(plan_matmul(lhs, rhs, DType::kBfloat16, 90).workspace_bytes, parts.end);
}

}  // namespace
}  // namespace narrowbit::test
