#include "core/hadamard.h"

#include <gtest/gtest.h>

#include <bit>
#include <string_view>

namespace narrowbit::test {
namespace {

TEST(Hadamard, IsTheSylvesterMatrixWithFixedRowSigns) {
  constexpr std::string_view kSigns = "+++-+------+-+--";
  for (unsigned i = 0; i < kRunLength; ++i) {
    float run[kRunLength] = {};
    run[i] = 1.0F;
    hadamard_transform(run);
    for (unsigned j = 0; j < kRunLength; ++j) {
      const bool negative = (kSigns[i] == '-') != (std::popcount(i & j) % 2 == 1);
      EXPECT_EQ(run[j], negative ? -0.25F : 0.25F) << i << ", " << j;
    }
  }
}

TEST(Hadamard, GivesPositiveZeros) {
  for (const float zero : {0.0F, -0.0F}) {
    float run[kRunLength];
    for (float& value : run) value = zero;
    hadamard_transform(run);
    for (const float value : run) EXPECT_EQ(bits_of(value), 0U);
  }
}

}  // namespace
}  // namespace narrowbit::test
