#include "core/visibility.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <limits>
#include <map>
#include <random>
#include <vector>

namespace narrowbit::test {
namespace {

constexpr int32_t kLowest = std::numeric_limits<int32_t>::min();
constexpr int32_t kHighest = std::numeric_limits<int32_t>::max();

Window window_of(int64_t left, int64_t right) {
  return Window({.window_left = left, .window_right = right});
}

std::vector<int32_t> fields(const TileSummary& tile) {
  return {tile.min_segment,  tile.max_segment, tile.min_position,
          tile.max_position, tile.count,       tile.spacing_shift};
}

/// A tile of few and similar tokens, so that every boundary case comes up.
struct RandomTile {
  RandomTile(int32_t size, int32_t spacing, std::mt19937& random) : size(size) {
    const auto below = [&](int32_t limit) { return static_cast<int32_t>(random() % limit); };
    const int32_t segment = below(4) == 0 ? -1 : 1;
    const int32_t start = below(12) - 4;
    const int32_t length = below(3) == 0 ? below(size) : size;
    for (int32_t i = 0; i < length; ++i) {
      segments.push_back(below(10) == 0 ? below(4) - 1 : segment);
      positions.push_back(below(10) == 0 ? below(12) : start + i * spacing);
    }
  }

  [[nodiscard]] TokenRow row() const {
    return {{segments.data(), positions.data()}, 0, std::ssize(segments)};
  }

  int32_t size;
  std::vector<int32_t> segments;
  std::vector<int32_t> positions;
};

TEST(Visibility, AWindowIncludesBothEnds) {
  std::vector<int32_t> seen;
  for (int32_t key = 0; key < 20; ++key) {
    if (sees({1, 10}, {1, key}, window_of(3, 1))) seen.push_back(key);
  }
  EXPECT_THAT(seen, testing::ElementsAre(7, 8, 9, 10, 11));
}

TEST(Visibility, TakesEqualSegmentsThatAreNotPadding) {
  const Window all = window_of(kUnbounded, kUnbounded);
  EXPECT_TRUE(sees({-7, 0}, {-7, 0}, all));
  EXPECT_FALSE(sees({1, 0}, {2, 0}, all));
  EXPECT_FALSE(sees({0, 0}, {0, 0}, all));
}

TEST(Visibility, DistancesDoNotWrap) {
  EXPECT_TRUE(sees({1, kHighest}, {1, kLowest}, window_of(kUnbounded, 0)));
  EXPECT_FALSE(sees({1, kHighest}, {1, kLowest}, window_of(5, 5)));
  const int32_t positions[] = {kHighest, kLowest};
  EXPECT_EQ(summarize({{nullptr, positions}, 0, 2}, 0, 2).spacing_shift, TileSummary::kIrregular);
}

TEST(Visibility, ARowReadsItsOwnBatchAndEndsInPadding) {
  const int32_t segments[] = {1, 2, 3, 4};
  const TokenRow row({segments, nullptr}, 1, 2);
  EXPECT_THAT(row[1], testing::FieldsAre(4, 1));
  EXPECT_EQ(row[2].segment, 0);
}

TEST(Visibility, PlainSummariesMatchThoseOfTheirTokens) {
  const TokenRow row({}, 0, 21);
  for (int32_t first = 0; first < 21; ++first) {
    EXPECT_EQ(fields(plain_summary(first, 8, 21)), fields(summarize(row, first, 8))) << first;
  }
  EXPECT_EQ(plain_summary(24, 8, 21).count, 0);
}

TEST(Visibility, KindsAgreeWithEveryPair) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  const auto side = [&] {
    return random() % 3 == 0 ? kUnbounded : static_cast<int64_t>(random() % 9) - 2;
  };
  std::map<TileKind, int> kinds;
  for (int trial = 0; trial < 20000; ++trial) {
    const RandomTile queries(3, 1 + trial % 4, random);
    const RandomTile keys(4, trial % 5 == 0 ? 1 : 1 + trial % 4, random);
    const Window window = window_of(side(), side());
    const TileSummary rows = summarize(queries.row(), 0, queries.size);
    const TileSummary columns = summarize(keys.row(), 0, keys.size);
    const TileKind kind = classify(rows, queries.size, columns, keys.size, window);
    ++kinds[kind];

    int32_t seen = 0;
    for (int32_t pair = 0; pair < queries.size * keys.size; ++pair) {
      const int32_t i = pair / keys.size;
      const int32_t j = pair % keys.size;
      const bool visible = sees(queries.row()[i], keys.row()[j], window);
      const bool in_band = i < rows.count && j < columns.count &&
                           j - i >= first_diagonal(rows, columns, window.lowest) &&
                           j - i <= last_diagonal(rows, columns, window.highest);
      ASSERT_TRUE(kind != TileKind::kBand || visible == in_band) << trial;
      seen += visible ? 1 : 0;
    }
    ASSERT_EQ(kind == TileKind::kFull, seen == queries.size * keys.size) << trial;
    ASSERT_TRUE(kind != TileKind::kEmpty || seen == 0) << trial;
    // A window narrower than the spacing may fall between the tokens.
    ASSERT_TRUE(kind != TileKind::kBand || seen > 0 ||
                window.highest - window.lowest + 1 < 1 << rows.spacing_shift)
        << trial;
  }
  EXPECT_THAT(kinds, testing::AllOf(testing::SizeIs(4),
                                    testing::Each(testing::Pair(testing::_, testing::Gt(500)))));
}

TEST(Visibility, TokensDealtOutOneByOneMeetInBands) {
  const int32_t positions[] = {2, 6, 10, 14, 3, 7, 11, 15};
  const TokenRow row({nullptr, positions}, 0, 8);
  const TileSummary queries = summarize(row, 0, 4);
  const TileSummary keys = summarize(row, 4, 4);
  EXPECT_EQ(classify(queries, 4, keys, 4, window_of(8, 0)), TileKind::kBand);
  EXPECT_EQ(first_diagonal(queries, keys, -8), -2);
  EXPECT_EQ(last_diagonal(queries, keys, 0), -1);
}

TEST(Visibility, ReachHoldsJustTheKeysThatATileSees) {
  constexpr int32_t kQueries = 14;
  constexpr int32_t kKeys = 10;
  for (const Window& window : {window_of(0, 0), window_of(3, 1), window_of(-2, 5), window_of(6, -4),
                               window_of(kUnbounded, 0), window_of(1, kUnbounded)}) {
    for (int32_t first = 0; first <= 16; first += 4) {
      const Range range =
          reach(plain_summary(first, 4, kQueries), window.lowest, window.highest, kKeys);
      for (int32_t key = -1; key <= kKeys; ++key) {
        bool seen = false;
        for (int32_t query = first; query < std::min(first + 4, kQueries); ++query) {
          seen |= key >= 0 && key < kKeys && sees({1, query}, {1, key}, window);
        }
        EXPECT_EQ(key >= range.begin && key < range.end, seen) << first << ", " << key;
      }
    }
  }
}

}  // namespace
}  // namespace narrowbit::test
