#include "core/codes.h"

#include <gtest/gtest.h>

#include <cmath>
#include <type_traits>

#include "support/array.h"
#include "support/minifloat.h"

namespace narrowbit::test {
namespace {

template <typename ElementConstant>
class CodesTest : public testing::Test {};

using Elements = testing::Types<std::integral_constant<Element, Element::kE4M3>,
                                std::integral_constant<Element, Element::kE5M2>,
                                std::integral_constant<Element, Element::kE2M1>>;
TYPED_TEST_SUITE(CodesTest, Elements);

/// Each finite value of the type, each tie between two, and the floats next to those.
std::vector<float> boundaries(const Minifloat& type) {
  std::vector<float> values;
  for (uint32_t code = 0; code < type.largest_code; ++code) {
    const float low = type.value(code);
    const float high = type.value(code + 1);
    for (const float value : {low, (low + high) / 2, high}) {
      for (const float near :
           {std::nextafter(value, 0.0F), value, std::nextafter(value, 2 * high)}) {
        values.insert(values.end(), {near, -near});
      }
    }
  }
  return values;
}

TYPED_TEST(CodesTest, DecodesEveryCode) {
  const Minifloat type = minifloat(TypeParam::value);
  for (uint32_t code = 0; code < 2 * type.sign_bit(); ++code) {
    EXPECT_TRUE(identical(std::vector{decode<TypeParam::value>(code)}, {type.value(code)})) << code;
  }
  EXPECT_EQ(max_value(TypeParam::value), type.value(type.largest_code));
}

TYPED_TEST(CodesTest, RoundsToNearestWithTiesToEven) {
  const Minifloat type = minifloat(TypeParam::value);
  for (const float value : boundaries(type)) {
    ASSERT_EQ(encode<TypeParam::value>(value), type.nearest(value)) << value;
  }
}

TYPED_TEST(CodesTest, SaturatesAndUnderflowsOverTheWholeRangeOfFloats) {
  const Minifloat type = minifloat(TypeParam::value);
  for (uint32_t code = 0; code < 1 << 16; ++code) {
    const float value = kBfloat16.value(code);
    if (std::isnan(value)) continue;
    ASSERT_EQ(encode<TypeParam::value>(value), type.nearest(value)) << value;
  }
}

TYPED_TEST(CodesTest, StochasticRoundingPicksANeighbourWithoutBias) {
  const Minifloat type = minifloat(TypeParam::value);
  for (uint32_t code = 0; code < type.largest_code; ++code) {
    const float low = type.value(code);
    const float step = type.value(code + 1) - low;
    for (const float chances : {0.0F, 0.4F, 0.6F, 1.0F, 77.0F, 128.0F, 200.3F, 255.0F, 255.7F}) {
      const float value = low + step * chances / 256;
      uint32_t ups = 0;
      for (uint32_t noise = 0; noise < 256; ++noise) {
        const uint32_t rounded = encode_stochastic<TypeParam::value>(value, noise);
        ASSERT_LE(rounded - code, 1U) << value;
        ASSERT_EQ(encode_stochastic<TypeParam::value>(-value, noise), rounded + type.sign_bit());
        ups += rounded - code;
      }
      ASSERT_EQ(ups, std::lround(chances)) << value;
    }
  }
}

TYPED_TEST(CodesTest, StochasticRoundingSaturates) {
  const float largest = max_value(TypeParam::value);
  for (const float value : {largest, largest * 1.01F, kFloatMax, kInfinity}) {
    EXPECT_EQ(encode_stochastic<TypeParam::value>(value, 255),
              minifloat(TypeParam::value).largest_code);
  }
}

TEST(Fp8, KeepsNan) {
  for (const float nan : {kNan, -kNan}) {
    EXPECT_EQ(encode<Element::kE4M3>(nan), kFp8Nan);
    EXPECT_EQ(encode<Element::kE5M2>(nan), kFp8Nan);
    EXPECT_EQ(encode_stochastic<Element::kE4M3>(nan, 255), kFp8Nan);
  }
}

TEST(Fp8, ScalesInfinityToNanButLetsOverflowSaturate) {
  EXPECT_TRUE(std::isnan(scale_for_fp8(kInfinity, 1.0F)));
  EXPECT_TRUE(std::isnan(scale_for_fp8(-kInfinity, 1.0F)));
  EXPECT_EQ(encode<Element::kE4M3>(scale_for_fp8(kFloatMax, 4.0F)), 0x7E);
  EXPECT_EQ(scale_for_fp8(-3.0F, 0.5F), -1.5F);
}

TEST(E8M0, DecodesEveryByte) {
  for (int byte = 0; byte < 255; ++byte) EXPECT_EQ(decode_e8m0(byte), std::ldexp(1.0F, byte - 127));
  EXPECT_TRUE(std::isnan(decode_e8m0(255)));
}

TEST(Bfloat16, RoundsToNearestWithTiesToEven) {
  for (uint32_t code = 0; code < kBfloat16.largest_code; ++code) {
    for (const uint32_t rest : {0x0000, 0x7FFF, 0x8000, 0x8001}) {
      const float value = -float_of(code << 16 | rest);
      ASSERT_EQ(bfloat16_bits(value), kBfloat16.nearest(value)) << value;
    }
  }
}

TEST(Bfloat16, OverflowsToInfinityAndKeepsNan) {
  EXPECT_EQ(kBfloat16.value(bfloat16_bits(kFloatMax)), kInfinity);
  for (const uint32_t nan : {0x7F800001U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(kBfloat16.value(bfloat16_bits(float_of(nan)))));
  }
}

}  // namespace
}  // namespace narrowbit::test
