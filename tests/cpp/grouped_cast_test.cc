#include <algorithm>
#include <cmath>

#include "support/backend.h"
#include "support/formats.h"

namespace narrowbit::test {
namespace {

/// One format of each kind of block, and NVFP4 as a gradient has it.
constexpr CastOptions kTypicalCasts[] = {
    {kFp8}, {kRowBlocks}, {kTileBlocks}, {kMxfp8}, {kNvfp4, true, true}};

Array input_for(const Division& division, DType dtype, int64_t columns) {
  return division.spoil_unused_rows(Array::varied(dtype, {1, 1, division.rows, columns}));
}

/// The slots that pad a row of 128x128 scales belong to no band, so a cast may write them or not.
Bytes without_spare_slots(Bytes scales, const ScaledLayout& layout) {
  if (layout.format.scaling != Scaling::kBlock128x128) return scales;
  for (int64_t byte = 0; byte < std::ssize(scales); ++byte) {
    if (byte / 4 % layout.tile_scale_pitch() >= layout.columns / 128) scales[byte] = 0;
  }
  return scales;
}

class GroupedCastTest : public BackendTest {
 protected:
  void expect_oracle_amaxes(const Array& input, const Division& division) {
    SCOPED_TRACE(testing::Message()
                 << input.dtype << ' ' << input.shape.columns << " wide, " << division);
    AmaxArgs args{.input = backend().upload(input), .groups = backend().upload(division)};
    const int64_t count = args.groups->count;
    for (const bool hadamard : {false, true}) {
      args.plain = backend().poisoned<float>(count);
      if (hadamard) {
        args.hadamard_rowwise = backend().poisoned<float>(count);
        args.hadamard_columnwise = backend().poisoned<float>(count);
      }
      ASSERT_TRUE(succeeded(backend().amax(args)));
      EXPECT_TRUE(holds(args.plain, oracle::group_amax(input, division, false, false)));
    }
    EXPECT_TRUE(holds(args.hadamard_rowwise, oracle::group_amax(input, division, false, true)));
    EXPECT_TRUE(holds(args.hadamard_columnwise, oracle::group_amax(input, division, true, true)));
    for (const bool hadamard : {false, true}) {
      const auto of_rows = oracle::group_row_amax(input, division, false, hadamard);
      const auto of_columns = oracle::group_row_amax(input, division, true, !hadamard);
      const AmaxArgs rows{
          .input = args.input,
          .groups = args.groups,
          .rowwise = {backend().poisoned<float>(std::ssize(of_rows)), hadamard},
          .columnwise = {backend().poisoned<float>(std::ssize(of_columns)), !hadamard}};
      ASSERT_TRUE(succeeded(backend().amax(rows)));
      EXPECT_TRUE(holds(rows.rowwise.amax, of_rows));
      EXPECT_TRUE(holds(rows.columnwise.amax, of_columns));
    }
  }

  /// Asks for everything in one call, and compares every byte, the unwritten ones too.
  void expect_oracle_casts(const Array& input, const Division& division, const CastOptions& rowwise,
                           CastOptions columnwise) {
    SCOPED_TRACE(testing::Message()
                 << input.dtype << ' ' << input.shape.columns << " wide, " << division);
    columnwise.stream = 1;
    const Quantized by_rows = oracle::quantize_groups(input, division, false, rowwise, kPoison);
    const Quantized by_columns =
        oracle::quantize_groups(input, division, true, columnwise, kPoison);
    const int64_t sums = division.banded_rows() / kBandRows * input.shape.columns;
    const auto amaxes = [&](const CastOptions& cast, bool is_columnwise) {
      const auto find = cast.format == kRows ? oracle::group_row_amax : oracle::group_amax;
      return find(input, division, is_columnwise, cast.hadamard);
    };
    const QuantizeArgs args{
        .input = backend().upload(input),
        .rowwise = prepare(by_rows, input, rowwise, amaxes(rowwise, false)),
        .columnwise = prepare(by_columns, input, columnwise, amaxes(columnwise, true)),
        .amax = backend().poisoned<float>(std::ssize(division.sizes)),
        .column_sums = backend().poisoned<float>(sums),
        .groups = backend().upload(division)};
    ASSERT_TRUE(succeeded(backend().quantize(args)));
    expect_copy("rowwise", args.rowwise->out, by_rows);
    expect_copy("columnwise", args.columnwise->out, by_columns);
    EXPECT_TRUE(holds(args.amax, oracle::group_amax(input, division, false, false)));
    expect_column_sums(backend().download<float>(args.column_sums, sums), input, division);
  }

  void expect_oracle_results(const Division& division, DType dtype, int64_t columns) {
    const Array input = input_for(division, dtype, columns);
    expect_oracle_amaxes(input, division);
    for (const CastOptions& cast : kTypicalCasts) expect_oracle_casts(input, division, cast, cast);
  }

 private:
  template <typename Value>
  testing::AssertionResult holds(const Value* data, const std::vector<Value>& expected) {
    return identical(backend().download<Value>(data, std::ssize(expected)), expected);
  }

  Cast prepare(const Quantized& like, const Array& input, const CastOptions& options,
               const std::vector<float>& amaxes) {
    return {{like.format, like.hadamard, like.shape,
             backend().poisoned<uint8_t>(std::ssize(like.codes)),
             backend().poisoned<uint8_t>(std::ssize(like.scales)),
             backend().poisoned<float>(std::ssize(like.tensor_scales))},
            backend().upload(amaxes),
            options.margin,
            backend().upload(oracle::cast_seed(input, options)),
            options.stream};
  }

  void expect_copy(const char* name, const ScaledView& out, const Quantized& expected) {
    SCOPED_TRACE(testing::Message() << name << ' ' << out.format << ", hadamard " << out.hadamard);
    EXPECT_TRUE(holds(out.codes, expected.codes));
    EXPECT_TRUE(holds(out.tensor_scales, expected.tensor_scales));
    const Bytes scales = backend().download<uint8_t>(out.scales, std::ssize(expected.scales));
    EXPECT_TRUE(identical(without_spare_slots(scales, out.layout()),
                          without_spare_slots(expected.scales, out.layout())));
  }

  /// Each may be off by its worst rounding error; those of unused bands must be zero.
  static void expect_column_sums(const std::vector<float>& actual, const Array& input,
                                 const Division& division) {
    const int64_t columns = input.shape.columns;
    std::vector<double> sums(actual.size());
    std::vector<double> magnitudes(actual.size());
    for (const Division::Group& group : division.groups()) {
      for (int64_t i = 0; i < group.rows * columns; ++i) {
        const int64_t slot = (group.banded_row + i / columns) / kBandRows * columns + i % columns;
        const float value = input.values[group.first_row * columns + i];
        sums[slot] += value;
        magnitudes[slot] += std::abs(value);
      }
    }
    for (size_t i = 0; i < actual.size(); ++i) {
      if (std::isnan(sums[i]) && std::isnan(actual[i])) continue;
      ASSERT_NEAR(actual[i], sums[i], magnitudes[i] * kBandRows * 0x1p-24) << "column sum " << i;
    }
  }
};

TEST_P(GroupedCastTest, CastsEachGroupAloneInEveryFormat) {
  const Division division{{0, 129, 1, 0, 70}, 340};
  const Array input = input_for(division, DType::kBfloat16, 40);
  for (const Format format : kFormats) {
    for (const bool hadamard : {false, true}) {
      for (const bool stochastic : {false, true}) {
        const CastOptions cast{format, hadamard, stochastic};
        expect_oracle_casts(input, division, cast, cast);
      }
    }
  }
}

TEST_P(GroupedCastTest, HandlesAwkwardSizes) {
  expect_oracle_results(awkward_division(), DType::kBfloat16, 136);
}

TEST_P(GroupedCastTest, HandlesGroupsThatStartAtAnyAddress) {
  for (const DType dtype : kDTypes) {
    for (const int64_t columns : {0, 1, 259})
      expect_oracle_results({{3, 130, 6}, 141}, dtype, columns);
  }
}

TEST_P(GroupedCastTest, ClampsSizesAndGivesEmptyGroupsTheirScales) {
  for (const Division& division : degenerate_divisions()) {
    expect_oracle_results(division, DType::kFloat16, 24);
  }
}

TEST_P(GroupedCastTest, HandlesHundredsOfGroups) {
  for (const int count : {127, 128, 129, 300}) {
    expect_oracle_results(sparse_division(count), DType::kBfloat16, 8);
  }
}

TEST_P(GroupedCastTest, MixesFormatsBetweenTheCopies) {
  const Division division{{5, 0, 140}, 150};
  const Array input = input_for(division, DType::kFloat32, 40);
  expect_oracle_casts(input, division, {.format = kFp8, .margin = 2}, {kNvfp4, true});
  expect_oracle_casts(input, division, {kMxfp8}, {kFp8Wide});
}

TEST_P(GroupedCastTest, KeepsANanInItsOwnGroup) {
  const Division division{{5, 3, 20}, 28};
  Array input = input_for(division, DType::kBfloat16, 24);
  input.values[5 * 24] = kNan;
  expect_oracle_amaxes(input, division);
  for (const CastOptions& cast : kTypicalCasts) expect_oracle_casts(input, division, cast, cast);
}

NARROWBIT_TEST_ON_ALL_BACKENDS(GroupedCastTest);

}  // namespace
}  // namespace narrowbit::test
