#include <gtest/gtest.h>

#include <set>

#include "narrowbit/tensor.h"
#include "support/formats.h"

namespace narrowbit::test {
namespace {

TEST(Layout, PadsRowsTo8AndColumnsTo32) {
  const ScaledLayout layout(kFp8, {1, 1, 9, 33});
  EXPECT_EQ(layout.rows, 16);
  EXPECT_EQ(layout.columns, 64);
  EXPECT_EQ(layout.code_bytes(), 16 * 64);
  EXPECT_EQ(layout.scale_bytes(), 0);
}

TEST(Layout, PadsLongRowsAnd128BlocksTo128) {
  EXPECT_EQ(ScaledLayout(kFp8, {1, 1, 1, 2016}).columns, 2016);
  EXPECT_EQ(ScaledLayout(kFp8, {1, 1, 1, 2049}).columns, 2176);
  EXPECT_EQ(ScaledLayout(kRowBlocks, {1, 1, 1, 1}).columns, 128);
  EXPECT_EQ(ScaledLayout(kTileBlocks, {1, 1, 1, 129}).columns, 256);
}

TEST(Layout, TakesHalfAByteForFp4) {
  EXPECT_EQ(ScaledLayout(kNvfp4, {1, 1, 8, 64}).code_bytes(), 8 * 32);
}

TEST(Layout, CountsScalesInWholeGroupsOf128Columns) {
  const Shape shape{1, 1, 130, 150};
  EXPECT_EQ(ScaledLayout(kRowBlocks, shape).scale_bytes(), 136 * 2 * 4);
  EXPECT_EQ(ScaledLayout(kTileBlocks, shape).scale_bytes(), 2 * 4 * 4);
  EXPECT_EQ(ScaledLayout(kMxfp8, shape).scale_bytes(), 136 * 8);
  EXPECT_EQ(ScaledLayout(kNvfp4, shape).scale_bytes(), 136 * 16);
  EXPECT_EQ(ScaledLayout(kNvfp4Tiles, shape).scale_bytes(), 136 * 16);
}

TEST(Layout, IsEmptyForAnEmptyMatrix) {
  for (const Format format : kFormats) {
    for (const Shape& shape : {Shape{1, 1, 0, 5}, Shape{1, 1, 5, 0}}) {
      EXPECT_EQ(ScaledLayout(format, shape).code_bytes(), 0);
      EXPECT_EQ(ScaledLayout(format, shape).scale_bytes(), 0);
    }
  }
}

template <Scaling kScaling>
void expect_one_slot_per_block(Element element, int height) {
  const ScaledLayout layout({element, kScaling}, {1, 1, 130, 300});
  constexpr int kWidth = block_length(kScaling);
  std::set<int64_t> slots;
  for (int row = 0; row < layout.rows; ++row) {
    for (int column = 0; column < layout.columns; ++column) {
      const int64_t slot = layout.scale_index<kScaling>(row, column);
      ASSERT_EQ(slot, layout.scale_index<kScaling>(row - row % height, column - column % kWidth));
      slots.insert(slot);
    }
  }
  EXPECT_EQ(std::ssize(slots), ceil_div(layout.rows, height) * (layout.columns / kWidth));
  EXPECT_LT(*slots.rbegin(), layout.scale_count());
}

TEST(Layout, GivesEachBlockASlotOfItsOwn) {
  expect_one_slot_per_block<Scaling::kBlock1x128>(Element::kE4M3, 1);
  expect_one_slot_per_block<Scaling::kBlock128x128>(Element::kE4M3, 128);
  expect_one_slot_per_block<Scaling::kMx>(Element::kE4M3, 1);
  expect_one_slot_per_block<Scaling::kNv>(Element::kE2M1, 1);
}

TEST(Layout, OrdersFloatScalesAsCublasDoes) {
  const Shape shape{1, 1, 200, 640};
  EXPECT_EQ(ScaledLayout(kRowBlocks, shape).scale_index<Scaling::kBlock1x128>(7, 300), 2 * 200 + 7);
  EXPECT_EQ(ScaledLayout(kTileBlocks, shape).scale_index<Scaling::kBlock128x128>(130, 300), 8 + 2);
}

TEST(Layout, IndexesScalesBeyond32Bits) {
  constexpr int kExtent = 1 << 20;
  const ScaledLayout layout(kNvfp4, {1, 1, kExtent, kExtent});
  EXPECT_EQ(layout.scale_index<Scaling::kNv>(kExtent - 1, kExtent - 1), (int64_t{1} << 36) - 1);
}

}  // namespace
}  // namespace narrowbit::test
