#include "core/scales.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "support/minifloat.h"

namespace narrowbit::test {
namespace {

/// Every positive finite bfloat16, subnormals included.
std::vector<float> every_amax() {
  std::vector<float> values;
  for (uint32_t code = 1; code <= kBfloat16.largest_code; ++code) {
    values.push_back(kBfloat16.value(code));
  }
  return values;
}

TEST(FoldAmax, TakesMagnitudesAndKeepsNanOnEitherSide) {
  EXPECT_EQ(fold_amax(2.0F, -3.0F), 3.0F);
  EXPECT_EQ(fold_amax(2.0F, 1.0F), 2.0F);
  EXPECT_EQ(fold_amax(kFloatMax, -kInfinity), kInfinity);
  EXPECT_TRUE(std::isnan(fold_amax(kInfinity, -kNan)));
  EXPECT_TRUE(std::isnan(fold_amax(kNan, kInfinity)));
}

TEST(FloatScales, AreOneWithoutAUsableAmax) {
  for (const float amax : {0.0F, kInfinity, kNan}) {
    for (const Scale<float> scale :
         {per_tensor_scale(amax, Element::kE4M3, 2), block128_scale(amax, Element::kE5M2)}) {
      EXPECT_EQ(scale.multiplier, 1.0F);
      EXPECT_EQ(scale.stored, 1.0F);
    }
  }
}

TEST(PerTensorScale, TakesAmaxToTheLargestCodeOrStopsAtTheLargestFloat) {
  for (const float amax : every_amax()) {
    const Scale<float> scale = per_tensor_scale(amax, Element::kE4M3, 0);
    ASSERT_EQ(scale.multiplier, static_cast<float>(std::min<double>(448.0 / amax, kFloatMax)));
    ASSERT_EQ(scale.stored, static_cast<float>(1.0 / scale.multiplier));
  }
}

TEST(PerTensorScale, LeavesAMargin) {
  EXPECT_EQ(per_tensor_scale(7.0F, Element::kE5M2, 3).multiplier, 1024.0F);
  EXPECT_EQ(per_tensor_scale(7.0F, Element::kE4M3, -1).multiplier, 128.0F);
  EXPECT_EQ(per_tensor_scale(7.0F, Element::kE4M3, -126).multiplier, kFloatMax);
}

TEST(Block128Scale, IsTheLargestPowerOfTwoThatDoesNotSaturate) {
  for (const Element element : {Element::kE4M3, Element::kE5M2}) {
    for (const float amax : every_amax()) {
      const int exponent = std::min(std::ilogb(double{max_value(element)} / amax), 127);
      const Scale<float> scale = block128_scale(amax, element);
      ASSERT_EQ(scale.multiplier, std::ldexp(1.0F, exponent)) << amax;
      ASSERT_EQ(scale.stored, std::ldexp(1.0F, -exponent)) << amax;
    }
  }
}

template <Element kElement>
void expect_least_sufficient_mx_scales() {
  for (const float amax : every_amax()) {
    int exponent = -127;
    while (std::ldexp(double{max_value(kElement)}, exponent) < amax) ++exponent;
    const Scale<uint8_t> scale = mx_scale<kElement>(amax);
    ASSERT_EQ(scale.stored, exponent + 127) << amax;
    ASSERT_EQ(scale.multiplier, std::ldexp(1.0F, -exponent)) << amax;
  }
}

TEST(MxScale, IsTheLeastPowerOfTwoThatDoesNotSaturate) {
  expect_least_sufficient_mx_scales<Element::kE4M3>();
  expect_least_sufficient_mx_scales<Element::kE5M2>();
}

TEST(MxScale, IsByte0ForZerosAndNanForNonFiniteValues) {
  EXPECT_EQ(mx_scale<Element::kE4M3>(0.0F).stored, 0);
  EXPECT_EQ(mx_scale<Element::kE4M3>(0.0F).multiplier, 0x1p127F);
  for (const float amax : {kInfinity, kNan}) {
    EXPECT_EQ(mx_scale<Element::kE4M3>(amax).stored, 255);
    EXPECT_TRUE(std::isnan(mx_scale<Element::kE4M3>(amax).multiplier));
  }
}

TEST(NvScale, FollowsTheOrderOfOperationsThatDefinesIt) {
  const Minifloat e4m3 = minifloat(Element::kE4M3);
  for (const float tensor_amax : {1e-30F, 0.37F, 5.25F, 3e37F}) {
    const float multiplier = 2688.0F / tensor_amax;
    const NvTensorScale tensor = nv_tensor_scale(tensor_amax);
    EXPECT_EQ(tensor.stored, tensor_amax / 2688.0F);
    EXPECT_EQ(tensor.block(tensor_amax).stored, e4m3.largest_code);
    for (const float amax : every_amax()) {
      if (amax > tensor_amax) break;
      const uint32_t code = e4m3.nearest(amax * (multiplier * (1.0F / 6)));
      ASSERT_EQ(tensor.block(amax).stored, code) << amax;
      ASSERT_EQ(tensor.block(amax).multiplier,
                std::min(1 / (e4m3.value(code) * (1 / multiplier)), kFloatMax));
    }
  }
}

TEST(NvScale, StaysFiniteForZerosAndTinyTensors) {
  EXPECT_EQ(nv_tensor_scale(0.0F).stored, 0.0F);
  for (const float amax : {0.0F, 1e-38F, 1.0F}) {
    EXPECT_EQ(nv_tensor_scale(amax).block(0.0F).stored, 0);
    EXPECT_TRUE(std::isfinite(nv_tensor_scale(amax).block(0.0F).multiplier));
    EXPECT_TRUE(std::isfinite(nv_tensor_scale(amax).block(amax).multiplier));
  }
}

TEST(NvScale, MarksANonFiniteTensor) {
  EXPECT_TRUE(std::isnan(nv_tensor_scale(kInfinity).stored));
  EXPECT_TRUE(std::isnan(nv_tensor_scale(kNan).stored));
}

}  // namespace
}  // namespace narrowbit::test
