// Hopper's matmul must be accurate on any data, and take its fast path on ordinary data.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "core/hopper_plan.h"
#include "support/cuda_backend.h"
#include "support/formats.h"

namespace narrowbit::test {
namespace {

using hopper::Folding;

struct Route {
  Format format;
  Folding folding;
};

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
  uint32_t redone_pairs;
  Array out;
};

class HopperFoldingTest : public testing::TestWithParam<Route> {
 protected:
  void SetUp() override {
    if (CudaBackend::capability() != 90) GTEST_SKIP() << "This machine has no Hopper GPU";
  }

  /// Blocks of 128 are folded only for large results, of which some rows are then checked.
  static int64_t side() { return GetParam().format.scaling == Scaling::kMx ? 512 : 3072; }

  /// Only bfloat16 results let the operands swap places.
  static DType dtype() {
    return GetParam().folding == Folding::kRhsInKernel ? DType::kBfloat16 : DType::kFloat32;
  }

  /// The guard's budget of 2e-3, and the tensor cores' truncation; and in bfloat16 its rounding.
  static double max_row_error() { return dtype() == DType::kFloat32 ? 2.5e-3 : 4e-3; }

  Outcome multiply(const Shaping& lhs_shaping, const Shaping& rhs_shaping) {
    const Quantized lhs = operand(lhs_shaping, 0);
    const Quantized rhs = operand(rhs_shaping, 1);
    const View out = gpu_.poisoned(dtype(), {1, 1, side(), side()});
    const ScaledOperands operands{gpu_.upload(lhs), gpu_.upload(rhs)};
    uint32_t redone = 0;
    if (GetParam().folding == Folding::kBefore) {
      redone = run(MatmulArgs{operands.lhs, operands.rhs, out}, {operands.lhs, operands.rhs},
                   hopper::matmul);
    } else {
      const bool by_rows = GetParam().folding == Folding::kRhsInKernel;
      const int64_t rows = by_rows ? side() : kDepth;
      const RaggedMatmulArgs args{by_rows ? Ragged::kRows : Ragged::kDepth,
                                  gpu_.upload(Division{{static_cast<int32_t>(rows)}, rows}),
                                  operands, out};
      redone = run(args, hopper::MatmulLayout(args), hopper::ragged_matmul);
    }
    const Array values = gpu_.download(out);
    return {worst_row_error(values, oracle::dequantize(lhs), oracle::dequantize(rhs)), redone,
            values};
  }

 private:
  static constexpr int64_t kDepth = 1024;

  /// Returns how many pairs of tiles were done again.
  template <typename Args>
  uint32_t run(Args args, const hopper::MatmulLayout& layout,
               Status (*entry_point)(const Args&, cuda::Stream)) {
    EXPECT_EQ(layout.folding, GetParam().folding);
    auto* const workspace = gpu_.poisoned<uint8_t>(layout.end);
    args.workspace = workspace;
    args.workspace_bytes = layout.end;
    EXPECT_TRUE(succeeded(entry_point(args, nullptr)));
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    return gpu_.download<hopper::Tally>(workspace + layout.tally, 1)[0].redone;
  }

  static Quantized operand(const Shaping& shaping, int64_t which) {
    const Array normal = Array::normal(DType::kFloat32, {1, 2, side(), kDepth});
    Array array{DType::kFloat32, {1, 1, side(), kDepth}, {}};
    for (int64_t i = 0; i < array.shape.size(); ++i) {
      array.values.push_back(
          shaping(normal.at(which, i / kDepth, i % kDepth), i / kDepth, i % kDepth));
    }
    return oracle::quantize(array, {GetParam().format});
  }

  static double worst_row_error(const Array& out, const Array& lhs, const Array& rhs) {
    double worst = 0;
    for (int64_t row = 5; row < side(); row += side() / 16 + 1) {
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
      const double error = std::sqrt(squared_error / squared_norm);
      worst = std::isnan(error) ? error : std::max(worst, error);
    }
    return worst;
  }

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
    for (const Outcome& outcome : {multiply(shaping, unchanged), multiply(unchanged, shaping)}) {
      EXPECT_LE(outcome.worst_row_error, max_row_error());
      EXPECT_EQ(outcome.redone_pairs, 0);
    }
  }
}

TEST_P(HopperFoldingTest, IsAccurateHoweverFarTheScalesRunInOppositeDirections) {
  for (const int exponent : {8, 12, 16, 40}) {
    EXPECT_LE(multiply(ramp(exponent), ramp(-exponent)).worst_row_error, max_row_error())
        << exponent;
  }
}

TEST_P(HopperFoldingTest, RedoesOnlyTheTilesOfARowAtRisk) {
  const Shaping one_row = [](float value, int64_t row, int64_t column) {
    return row == 5 ? ramp(36)(value, row, column) : value;
  };
  const Shaping no_last_blocks = [](float value, int64_t, int64_t column) {
    return column < 256 ? value : 0.0F;
  };
  const Outcome outcome = multiply(one_row, no_last_blocks);
  EXPECT_LE(outcome.worst_row_error, max_row_error());
  EXPECT_EQ(outcome.redone_pairs, side() / 256);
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
  EXPECT_LE(multiply(with_large(-1, 1e-5F), with_large(1, 1)).worst_row_error, max_row_error());
}

TEST_P(HopperFoldingTest, MultipliesHugeValuesByTinyOnes) {
  const auto times = [](float factor) -> Shaping {
    return [=](float value, int64_t, int64_t) { return factor * value; };
  };
  EXPECT_LE(multiply(times(1e36F), times(1e-36F)).worst_row_error, max_row_error());
  EXPECT_LE(multiply(times(1e-36F), times(1e36F)).worst_row_error, max_row_error());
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

constexpr Route kRoutes[] = {
    {kMxfp8, Folding::kBefore},      {kMxfp8Wide, Folding::kBefore},
    {kRowBlocks, Folding::kBefore},  {kMxfp8, Folding::kLhsInKernel},
    {kMxfp8, Folding::kRhsInKernel},
};

INSTANTIATE_TEST_SUITE_P(Routes, HopperFoldingTest, testing::ValuesIn(kRoutes));

}  // namespace
}  // namespace narrowbit::test
