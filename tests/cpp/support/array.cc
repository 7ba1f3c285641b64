#include "support/array.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "support/minifloat.h"

namespace narrowbit::test {
namespace {

Minifloat half_type(DType dtype) { return dtype == DType::kBfloat16 ? kBfloat16 : kFloat16; }

uint32_t half_code(const Minifloat& type, float value) {
  if (std::isnan(value)) return type.sign_bit() - 1;
  return type.nearest(value) + (std::isinf(value) ? 1 : 0);
}

/// `scale(index)` times a normal value that depends only on the shape and the index.
template <typename ScaleAt>
Array scaled_normal(DType dtype, const Shape& shape, const ScaleAt& scale) {
  std::mt19937 generator(shape.size());
  std::normal_distribution<float> normal;
  Array array{dtype, shape, std::vector<float>(shape.size())};
  for (int64_t i = 0; i < shape.size(); ++i) array.values[i] = normal(generator) * scale(i);
  return Array::from_bytes(dtype, shape, array.bytes());
}

template <typename Value, typename Equal>
testing::AssertionResult compare(const std::vector<Value>& actual,
                                 const std::vector<Value>& expected, const Equal& equal) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  const auto [got, wanted] = std::mismatch(actual.begin(), actual.end(), expected.begin(), equal);
  if (got == actual.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "value " << got - actual.begin() << " of " << actual.size()
                                     << " is " << +*got << ", not " << +*wanted;
}

}  // namespace

Array Array::from_bytes(DType dtype, const Shape& shape, const Bytes& bytes) {
  Array array{dtype, shape, std::vector<float>(shape.size())};
  for (int64_t i = 0; i < shape.size(); ++i) {
    uint32_t code = 0;
    std::memcpy(&code, &bytes.at(i * size_of(dtype)), size_of(dtype));
    array.values[i] =
        dtype == DType::kFloat32 ? std::bit_cast<float>(code) : half_type(dtype).value(code);
  }
  return array;
}

Array Array::normal(DType dtype, const Shape& shape, float scale) {
  return scaled_normal(dtype, shape, [=](int64_t) { return scale; });
}

Array Array::varied(DType dtype, const Shape& shape) {
  return scaled_normal(dtype, shape, [&](int64_t index) {
    const int64_t column = index % shape.columns;
    const int64_t row = index / shape.columns % shape.rows;
    const int64_t tensor = index / (shape.batch * shape.rows * shape.columns);
    if (row / 32 % 3 == 1 && column / 32 % 3 == 1) return 0.0F;
    return std::ldexp(1.0F, static_cast<int>(tensor % 5 - row / 5 % 13 - column / 11 % 17));
  });
}

float Array::at(int64_t matrix, int64_t row, int64_t column) const {
  if (row >= shape.rows || column >= shape.columns) return 0.0F;
  return values[(matrix * shape.rows + row) * shape.columns + column];
}

Array Array::transposed() const {
  Array result{dtype, shape.transposed(), {}};
  for (int64_t matrix = 0; matrix < shape.matrices(); ++matrix) {
    for (int64_t column = 0; column < shape.columns; ++column) {
      for (int64_t row = 0; row < shape.rows; ++row) {
        result.values.push_back(at(matrix, row, column));
      }
    }
  }
  return result;
}

Bytes Array::bytes() const {
  Bytes result(values.size() * size_of(dtype));
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t code = dtype == DType::kFloat32 ? std::bit_cast<uint32_t>(values[i])
                                                   : half_code(half_type(dtype), values[i]);
    std::memcpy(&result[i * size_of(dtype)], &code, size_of(dtype));
  }
  return result;
}

float subnormal_scale(DType dtype) { return dtype == DType::kFloat16 ? 0x1p-17F : 0x1p-128F; }

testing::AssertionResult identical(const std::vector<float>& actual,
                                   const std::vector<float>& expected) {
  return compare(actual, expected, [](float a, float b) {
    return std::isnan(a) ? std::isnan(b) : std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b);
  });
}

testing::AssertionResult identical(const Bytes& actual, const Bytes& expected) {
  return compare(actual, expected, std::equal_to<>());
}

}  // namespace narrowbit::test
