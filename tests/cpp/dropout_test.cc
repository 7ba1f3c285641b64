#include "core/dropout.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace narrowbit::test {
namespace {

constexpr uint32_t kSeeds[] = {11, 12, 13, 12, 11, 14};
constexpr uint32_t kSide = 256;
constexpr double kPairs = kSide * kSide;

std::vector<bool> mask_of(const Dropout& dropout, uint32_t first_query = 0,
                          uint32_t first_key = 0) {
  std::vector<bool> mask;
  for (uint32_t query = first_query; query < first_query + kSide; ++query) {
    for (uint32_t key = first_key; key < first_key + kSide; ++key) {
      mask.push_back(dropout.keeps(dropout.draw(query, key), query, key));
    }
  }
  return mask;
}

TEST(Dropout, KeepsTheMeanOfTheProbabilities) {
  for (const float rate : {0.0F, 0.1F, 0.5F, 0.97F}) {
    const Dropout dropout(kSeeds, 0, 0, rate);
    const double kept = static_cast<double>(std::ranges::count(mask_of(dropout), true)) / kPairs;
    const double four_deviations = 4 * std::sqrt(rate * (1 - rate) / kPairs);
    EXPECT_NEAR(kept, 1 - rate, four_deviations);
    EXPECT_NEAR(1 / dropout.boost(), 1 - rate, 0x1p-16);
  }
  EXPECT_EQ(Dropout(kSeeds, 0, 0, std::nextafter(1.0F, 0.0F)).boost(), 0x1p16F);
}

TEST(Dropout, EightPairsShareADrawAndEachHasItsOwnBits) {
  const Dropout dropout(kSeeds, 1, 5, 0.5F);
  std::vector<int> fields_read;
  for (const uint32_t key : {50, 51, 58, 59}) {
    for (const uint32_t query : {35, 43}) {
      EXPECT_THAT(dropout.draw(query, key).word,
                  testing::ElementsAreArray(philox({{50, 35, 5, 0}}, 13, 12).word));
      for (int field = 0; field < 8; ++field) {
        RandomWords words{};
        words.word[field / 2] = 0xFFFFU << (field % 2 * 16);
        if (dropout.keeps(words, query, key)) fields_read.push_back(field);
      }
    }
  }
  EXPECT_THAT(fields_read, testing::ElementsAre(0, 2, 1, 3, 4, 6, 5, 7));
}

TEST(Dropout, IsIndependentAcrossBatchRowsHeadsAndNeighbours) {
  const Dropout dropout(kSeeds, 0, 0, 0.5F);
  const std::vector<bool> mask = mask_of(dropout);
  std::vector others{mask_of({kSeeds, 1, 0, 0.5F}), mask_of({kSeeds, 2, 0, 0.5F}),
                     mask_of({kSeeds, 0, 1, 0.5F})};
  for (const uint32_t shift : {1, 2, 8, 9, 16, 1 << 16}) {
    others.push_back(mask_of(dropout, shift, 0));
    others.push_back(mask_of(dropout, 0, shift));
  }
  for (const std::vector<bool>& other : others) {
    int agreements = 0;
    for (size_t i = 0; i < mask.size(); ++i) agreements += mask[i] == other[i] ? 1 : 0;
    // Four standard deviations.
    EXPECT_NEAR(agreements, kPairs / 2, 2 * kSide);
  }
}

}  // namespace
}  // namespace narrowbit::test
