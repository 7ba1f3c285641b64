// Hopper's matmul must be accurate on any data, and take its fast path on ordinary data.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "core/hopper_plan.h"
#include "support/cuda_backend.h"
#include "support/formats.h"

namespace narrowbit::test {
namespace {

/// The guard's budget of 3e-3, and the tensor cores' truncation, in a float32 result.
constexpr double kMaxRowError = 3.5e-3;

/// Likewise, with the budget of 6e-3.
constexpr double kMaxColumnError = 6.5e-3;
constexpr int64_t kWatchedColumn = 259;

/// From a normal value, and its row and column, to an element.
using Shaping = std::function<float(float, int64_t, int64_t)>;

float unchanged(float value, int64_t /*row*/, int64_t /*column*/) { return value; }

/// Blocks of 128 whose sizes rise to 2^exponent along a row of 1024, or fall if it is negative.
Shaping ramp(int exponent) {
  return [=](float value, int64_t, int64_t column) {
    return std::ldexp(value, static_cast<int>(column / 128) * exponent / 7);
  };
}

struct Outcome {
  double worst_row_error;
  double watched_column_error;
  double redone_share;
  Array out;
};

class HopperFoldingTest : public testing::TestWithParam<Format> {
 protected:
  void SetUp() override {
    if (CudaBackend::capability() != 90) GTEST_SKIP() << "This machine has no Hopper GPU";
  }

  [[nodiscard]] int64_t side() const { return side_; }
  void set_side(int64_t side) { side_ = side; }

  /// With `foreign_scales`, those of rhs are no powers of two, and its view does not say so.
  Outcome multiply(const Shaping& lhs_shaping, const Shaping& rhs_shaping,
                   bool foreign_scales = false) {
    const Quantized lhs = operand(lhs_shaping, 0, GetParam());
    const Format rhs_format = GetParam() == kTileBlocks ? kRowBlocks : GetParam();
    Quantized rhs = operand(rhs_shaping, 1, foreign_scales ? kRows : rhs_format);
    rhs.format = rhs_format;
    MatmulArgs args{gpu_.upload(lhs), gpu_.upload(rhs),
                    gpu_.poisoned(DType::kFloat32, {1, 1, side(), side()})};
    const hopper::MatmulLayout layout(args.lhs, args.rhs);
    EXPECT_TRUE(layout.folds);
    auto* const workspace = gpu_.poisoned<uint8_t>(layout.end);
    args.workspace = workspace;
    args.workspace_bytes = layout.end;
    EXPECT_TRUE(succeeded(gpu_.matmul(args, hopper::matmul)));
    const uint32_t redone = gpu_.download<hopper::Tally>(workspace + layout.tally, 1)[0].redone;
    const Array out = gpu_.download(args.out);
    const Array lhs_values = oracle::dequantize(lhs);
    const Array rhs_values = oracle::dequantize(rhs);
    return {worst_row_error(out, lhs_values, rhs_values),
            line_error(out.transposed(), rhs_values, lhs_values, kWatchedColumn),
            redone / static_cast<double>(layout.pairs), out};
  }

 private:
  static constexpr int64_t kDepth = 1024;

  [[nodiscard]] Quantized operand(const Shaping& shaping, int64_t which, Format format) const {
    const Array normal = Array::normal(DType::kFloat32, {1, 2, side(), kDepth});
    Array array{DType::kFloat32, {1, 1, side(), kDepth}, {}};
    for (int64_t i = 0; i < array.shape.size(); ++i) {
      array.values.push_back(
          shaping(normal.at(which, i / kDepth, i % kDepth), i / kDepth, i % kDepth));
    }
    return oracle::quantize(array, {format});
  }

  /// Of a row of `out`.
  [[nodiscard]] double line_error(const Array& out, const Array& lhs, const Array& rhs,
                                  int64_t row) const {
    double squared_error = 0;
    double squared_norm = std::numeric_limits<double>::min();
    for (int64_t column = 0; column < side(); ++column) {
      double sum = 0;
      for (int64_t k = 0; k < kDepth; ++k) {
        sum += double{lhs.values[row * kDepth + k]} * rhs.values[column * kDepth + k];
      }
      squared_error += std::pow(out.at(0, row, column) - sum, 2);
      squared_norm += sum * sum;
    }
    return std::sqrt(squared_error / squared_norm);
  }

  [[nodiscard]] double worst_row_error(const Array& out, const Array& lhs, const Array& rhs) const {
    double worst = 0;
    for (int64_t row = 5; row < side(); row += side() / 16 + 1) {
      const double error = line_error(out, lhs, rhs, row);
      worst = std::isnan(error) ? error : std::max(worst, error);
    }
    return worst;
  }

  /// Blocks of 128 are folded only for large results, of which some rows are then checked.
  int64_t side_ = GetParam() == kRowBlocks || GetParam() == kTileBlocks ? 3072 : 512;
  CudaBackend gpu_;
};

TEST_P(HopperFoldingTest, KeepsOrdinaryDataOnTheFastPath) {
  const Shaping outlier_channels = [](float value, int64_t, int64_t column) {
    return column % 97 == 0 ? 30 * value : value;
  };
  const Shaping tiny_among_zeros = [](float value, int64_t row, int64_t column) {
    return row % 3 == 0 || column / 128 == 2 ? 0.0F : 1e-7F * value;
  };
  for (const Shaping& shaping : {Shaping(unchanged), outlier_channels, tiny_among_zeros}) {
    const Outcome outcome = multiply(shaping, unchanged);
    EXPECT_LE(outcome.worst_row_error, kMaxRowError);
    EXPECT_EQ(outcome.redone_share, 0);
  }
}

TEST_P(HopperFoldingTest, IsAccurateHoweverFarTheScalesRunInOppositeDirections) {
  for (const int exponent : {8, 12, 16, 40}) {
    EXPECT_LE(multiply(ramp(exponent), ramp(-exponent)).worst_row_error, kMaxRowError) << exponent;
  }
}

TEST_P(HopperFoldingTest, RedoesOnlyTheTilesOfARowAtRisk) {
  const Shaping one_row = [](float value, int64_t row, int64_t column) {
    return row == 5 ? ramp(36)(value, row, column) : value;
  };
  const Shaping no_last_blocks = [](float value, int64_t, int64_t column) {
    return column < 256 ? value : 0.0F;
  };
  if (GetParam() == kTileBlocks) GTEST_SKIP() << "A row of these has no scales of its own";
  const Outcome outcome = multiply(one_row, no_last_blocks);
  EXPECT_LE(outcome.worst_row_error, kMaxRowError);
  EXPECT_DOUBLE_EQ(outcome.redone_share, 256.0 / static_cast<double>(side()));
}

TEST_P(HopperFoldingTest, RedoesOnlyTheTilesOfAColumnAtRisk) {
  const Shaping faint_half = [](float value, int64_t, int64_t column) {
    return column < 512 ? value : std::ldexp(value, -31);
  };
  const Shaping one_reads_it = [](float value, int64_t row, int64_t column) {
    return row == kWatchedColumn && column < 512 ? 0.0F : value;
  };
  const Outcome outcome = multiply(faint_half, one_reads_it);
  EXPECT_LE(outcome.worst_row_error, kMaxRowError);
  EXPECT_LE(outcome.watched_column_error, kMaxColumnError);
  EXPECT_DOUBLE_EQ(outcome.redone_share, 256.0 / static_cast<double>(side()));
}

TEST_P(HopperFoldingTest, KeepsZeroAndTinyColumnsOnTheFastPath) {
  const Shaping zero_and_tiny_rows = [](float value, int64_t row, int64_t) {
    return row % 3 == 2 ? 0.0F : std::ldexp(value, -static_cast<int>(row % 50));
  };
  const Outcome outcome = multiply(unchanged, zero_and_tiny_rows);
  EXPECT_LE(outcome.watched_column_error, kMaxColumnError);
  EXPECT_EQ(outcome.redone_share, 0);
}

TEST_P(HopperFoldingTest, SeesTheErrorThatCancellationUncovers) {
  // The large blocks cancel exactly, and leave what folding would lose.
  const auto with_large = [](float second_sign, float rest) -> Shaping {
    return [=](float value, int64_t, int64_t column) {
      const float sign = column < 128 ? 1.0F : second_sign;
      if (column >= 256) return rest * value;
      return column % 128 == 0 ? sign : 0.0F;
    };
  };
  EXPECT_LE(multiply(with_large(-1, 1e-5F), with_large(1, 1)).worst_row_error, kMaxRowError);
}

TEST_P(HopperFoldingTest, MultipliesHugeValuesByTinyOnes) {
  const auto times = [](float factor) -> Shaping {
    return [=](float value, int64_t, int64_t) { return factor * value; };
  };
  EXPECT_LE(multiply(times(1e36F), times(1e-36F)).worst_row_error, kMaxRowError);
  EXPECT_LE(multiply(times(1e-36F), times(1e36F)).worst_row_error, kMaxRowError);
}

TEST_P(HopperFoldingTest, KeepsInfinityToItsRowAndColumn) {
  const Shaping one_infinity = [](float value, int64_t row, int64_t column) {
    return row == 7 && column == 300 ? std::numeric_limits<float>::infinity() : value;
  };
  const Array out = multiply(one_infinity, one_infinity).out;
  for (int64_t i = 0; i < out.shape.size(); ++i) {
    ASSERT_EQ(std::isfinite(out.values[i]), i / side() != 7 && i % side() != 7) << i;
  }
}

TEST_P(HopperFoldingTest, IgnoresWhatANarrowTileFindsInSharedMemory) {
  if (GetParam() != kMxfp8) GTEST_SKIP() << "One format is enough";
  multiply(unchanged, [](float, int64_t, int64_t) { return kNan; });
  set_side(384);
  EXPECT_EQ(multiply(unchanged, unchanged).redone_share, 0);
}

INSTANTIATE_TEST_SUITE_P(Formats, HopperFoldingTest,
                         testing::Values(kMxfp8, kMxfp8Wide, kRowBlocks, kTileBlocks));

using HopperUndeclaredScalesTest = HopperFoldingTest;

TEST_P(HopperUndeclaredScalesTest, RedoesTheTilesOfScalesThatAreNoPowersOfTwo) {
  const Outcome outcome = multiply(unchanged, unchanged, true);
  EXPECT_LE(outcome.worst_row_error, kMaxRowError);
  EXPECT_EQ(outcome.redone_share, 1);
}

INSTANTIATE_TEST_SUITE_P(Formats, HopperUndeclaredScalesTest, testing::Values(kRowBlocks));

using HopperRowScalesTest = HopperFoldingTest;

TEST_P(HopperRowScalesTest, StaysOnTheFastPath) {
  const Shaping zero_and_tiny_rows = [](float value, int64_t row, int64_t) {
    return row % 3 == 2 ? 0.0F : std::ldexp(value, -static_cast<int>(row % 50));
  };
  const Outcome outcome = multiply(zero_and_tiny_rows, zero_and_tiny_rows);
  EXPECT_LE(outcome.worst_row_error, kMaxRowError);
  EXPECT_LE(outcome.watched_column_error, kMaxColumnError);
  EXPECT_EQ(outcome.redone_share, 0);
}

INSTANTIATE_TEST_SUITE_P(Formats, HopperRowScalesTest, testing::Values(kRows));

}  // namespace
}  // namespace narrowbit::test
