#include "core/random.h"

#include <gmock/gmock.h>

namespace narrowbit::test {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;

// The known answers that are published with Random123.
TEST(Philox, GivesTheKnownAnswersForTenRounds) {
  EXPECT_THAT(philox<10>({{0, 0, 0, 0}}, 0, 0).word,
              ElementsAre(0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8));
  EXPECT_THAT(philox<10>({{~0U, ~0U, ~0U, ~0U}}, ~0U, ~0U).word,
              ElementsAre(0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD));
  EXPECT_THAT(
      philox<10>({{0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344}}, 0xA4093822, 0x299F31D0).word,
      ElementsAre(0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1));
}

TEST(RoundingNoise, CountsRunsRowsMatricesAndStreams) {
  const RoundingNoise noise{.seed = {11, 12}, .stream = 13, .batch_index = 14};
  EXPECT_THAT(noise.run(5, 3 * kRunLength).word,
              ElementsAreArray(philox<7>({{3, 5, 14, 13}}, 11, 12).word));
}

TEST(Origins, LookUpEverySixteenthIndexAndLeavePaddingAlone) {
  const uint32_t table[] = {7, 9, 160, 320, 48};
  const Origins origins{table, {.batch = 2, .rows = 20, .columns = 16}};
  EXPECT_EQ(origins.size(), 5);
  EXPECT_EQ(origins.batch_index(1), 9);
  EXPECT_EQ(origins.row(3), 163);
  EXPECT_EQ(origins.row(19), 323);
  EXPECT_EQ(origins.column(0), 48);
  EXPECT_EQ(origins.column(16), 16);
  EXPECT_EQ((Origins{nullptr, origins.shape}.row(19)), 19);
}

TEST(RoundingNoise, HasUniformBytes) {
  constexpr uint32_t kRows = 256;
  constexpr uint32_t kColumns = 1024;
  const RoundingNoise noise{};
  int counts[256] = {};
  for (uint32_t row = 0; row < kRows; ++row) {
    for (uint32_t column = 0; column < kColumns; column += kRunLength) {
      for (const uint32_t word : noise.run(row, column).word) {
        for (int shift = 0; shift < 32; shift += 8) ++counts[word >> shift & 0xFF];
      }
    }
  }
  constexpr double kExpected = kRows * kColumns / 256.0;
  double chi_squared = 0;
  for (const int count : counts)
    chi_squared += (count - kExpected) * (count - kExpected) / kExpected;
  // Four standard deviations, at 255 degrees of freedom.
  EXPECT_NEAR(chi_squared, 255, 90);
}

}  // namespace
}  // namespace narrowbit::test
