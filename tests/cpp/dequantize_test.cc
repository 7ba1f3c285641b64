#include <numeric>

#include "core/checks.h"
#include "core/scalar.h"
#include "support/backend.h"
#include "support/formats.h"

namespace narrowbit::test {
namespace {

/// The top-left part of each matrix, rounded to `dtype`.
std::vector<float> corner(const Array& whole, DType dtype, const Shape& shape) {
  std::vector<float> values;
  for (int64_t row = 0; row < shape.matrices() * shape.rows; ++row) {
    for (int64_t column = 0; column < shape.columns; ++column) {
      const float value = whole.at(row / shape.rows, row % shape.rows, column);
      values.push_back(dtype == DType::kFloat32 ? value : float_of(bfloat16_bits(value) << 16));
    }
  }
  return values;
}

class DequantizeTest : public BackendTest {
 protected:
  /// Asks for the whole padded matrices, and for the least that covers the unpadded ones.
  void expect_oracle_values(const Quantized& input) {
    const Array whole = oracle::dequantize(input);
    const ScaledView view = backend().upload(input);
    Shape least = input.shape;
    least.columns = round_up(least.columns, 8);
    for (const Shape& shape : {whole.shape, least}) {
      for (const DType dtype : {DType::kBfloat16, DType::kFloat32}) {
        const View out = backend().poisoned(dtype, shape);
        ASSERT_TRUE(succeeded(backend().dequantize({view, out})));
        EXPECT_TRUE(identical(backend().download(out).values, corner(whole, dtype, shape)))
            << input.format << ' ' << input.shape << " to " << dtype << ' ' << shape;
      }
    }
  }
};

TEST_P(DequantizeTest, MatchesTheOracleOnAwkwardShapes) {
  for (const Shape& shape : kAwkwardShapes) {
    const Array input = Array::varied(DType::kFloat32, shape);
    for (const Format format : kFormats) expect_oracle_values(oracle::quantize(input, {format}));
  }
}

TEST_P(DequantizeTest, DecodesEveryCodeUnderEveryScaleByte) {
  const Array input = Array::normal(DType::kFloat32, {1, 1, 256, 256});
  for (const Format format : kFormats) {
    Quantized quantized = oracle::quantize(input, {format});
    std::iota(quantized.codes.begin(), quantized.codes.end(), uint8_t{0});
    if (format.scaling == Scaling::kMx || format.scaling == Scaling::kNv) {
      const size_t per_row = 128 / block_length(format.scaling);
      for (size_t i = 0; i < quantized.scales.size(); ++i) quantized.scales[i] = i / per_row % 256;
    }
    expect_oracle_values(quantized);
  }
}

TEST_P(DequantizeTest, KeepsSubnormals) {
  const Array input =
      Array::normal(DType::kFloat32, {1, 1, 130, 300}, subnormal_scale(DType::kFloat32));
  for (const Format format : kFormats) expect_oracle_values(oracle::quantize(input, {format}));
}

TEST_P(DequantizeTest, IsExactInBfloat16WithoutTensorScales) {
  const Array input = Array::varied(DType::kFloat32, {2, 1, 24, 128});
  for (const Format format : kFormats) {
    Quantized quantized = oracle::quantize(input, {format});
    quantized.tensor_scales.clear();
    const View out = backend().poisoned(DType::kBfloat16, input.shape);
    ASSERT_TRUE(succeeded(backend().dequantize({backend().upload(quantized), out})));
    std::vector<float> expected = oracle::dequantize(quantized).values;
    if (format == kRows) {  // Its scales are no powers of two, so it rounds to nearest.
      for (float& value : expected) value = float_of(bfloat16_bits(value) << 16);
    }
    EXPECT_TRUE(identical(backend().download(out).values, expected)) << format;
  }
}

TEST_P(DequantizeTest, ChecksItsArguments) {
  EXPECT_EQ(backend().dequantize({{.format = kFp8, .shape = {1, 1, 8, 8}}, {}}).code(),
            Status::Code::kInvalidArgument);
}

NARROWBIT_TEST_ON_ALL_BACKENDS(DequantizeTest);

}  // namespace
}  // namespace narrowbit::test
