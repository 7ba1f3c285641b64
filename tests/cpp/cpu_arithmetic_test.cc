// The CPU back end's branch-free functions, against their definitions.
#include <gtest/gtest.h>

#include <cmath>

#include "cpu/attention/exponential.h"
#include "cpu/dtypes.h"
#include "support/minifloat.h"

namespace narrowbit::test {
namespace {

uint32_t float16_code(float value) {
  cpu::Float16 narrow{};
  cpu::store(value, narrow);
  return static_cast<uint32_t>(narrow);
}

TEST(Float16, RoundsToNearestWithTiesToEven) {
  for (uint32_t code = 0; code < kFloat16.largest_code; ++code) {
    const float low = kFloat16.value(code);
    const float middle = (low + kFloat16.value(code + 1)) / 2;
    ASSERT_EQ(cpu::widen(static_cast<cpu::Float16>(code)), low);
    for (const float value :
         {low, std::nextafter(middle, 0.0F), -middle, std::nextafter(middle, kInfinity)}) {
      ASSERT_EQ(float16_code(value), kFloat16.nearest(value)) << value;
    }
  }
}

TEST(Float16, OverflowsToInfinityAndKeepsNan) {
  EXPECT_EQ(kFloat16.value(float16_code(65519.0F)), 65504.0F);
  for (const float large : {65520.0F, kFloatMax, kInfinity}) {
    EXPECT_EQ(kFloat16.value(float16_code(-large)), -kInfinity);
  }
  EXPECT_TRUE(std::isnan(kFloat16.value(float16_code(float_of(0x7F800001)))));
}

TEST(Exponential, ExpAndTanhErrByAFewRoundings) {
  for (uint32_t bits = bits_of(0x1p-100F); bits <= bits_of(64.0F); bits += 4099) {
    for (const float x : {float_of(bits), -float_of(bits)}) {
      ASSERT_NEAR(cpu::vector_exp(x) / std::exp(double{x}), 1, 0x1p-23) << x;
      ASSERT_NEAR(cpu::vector_tanh(x) / std::tanh(double{x}), 1, 0x1p-22) << x;
    }
  }
}

TEST(Exponential, ReachesItsLimitsAndKeepsNan) {
  EXPECT_EQ(cpu::vector_exp(0.0F), 1.0F);
  for (const float large : {100.0F, kFloatMax, kInfinity}) {
    EXPECT_EQ(cpu::vector_exp(-large), 0.0F);
    EXPECT_EQ(cpu::vector_tanh(-large), -1.0F);
  }
  EXPECT_TRUE(std::isnan(cpu::vector_exp(kNan)));
  EXPECT_TRUE(std::isnan(cpu::vector_tanh(kNan)));
}

}  // namespace
}  // namespace narrowbit::test
