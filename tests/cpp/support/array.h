// Unquantized test data on the host.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <vector>

#include "narrowbit/tensor.h"

namespace narrowbit::test {

using Bytes = std::vector<uint8_t>;

/// Values that `dtype` holds exactly.
struct Array {
  DType dtype;
  Shape shape;
  std::vector<float> values;

  static Array from_bytes(DType dtype, const Shape& shape, const Bytes& bytes);

  /// Standard normal values times `scale`.
  static Array normal(DType dtype, const Shape& shape, float scale = 1.0F);

  /// Normal values whose scale changes with the tensor, the row and the column, among zeros.
  static Array varied(DType dtype, const Shape& shape);

  /// Zero beyond the last row or column.
  [[nodiscard]] float at(int64_t matrix, int64_t row, int64_t column) const;

  [[nodiscard]] Array transposed() const;
  [[nodiscard]] Bytes bytes() const;
};

/// Shapes on either side of every tile, padding and alignment boundary, and empty ones.
inline constexpr auto kAwkwardShapes = std::to_array<Shape>({{1, 1, 1, 1},
                                                             {1, 1, 128, 128},
                                                             {1, 1, 144, 264},
                                                             {2, 3, 37, 51},
                                                             {1, 1, 259, 130},
                                                             {1, 1, 3, 2051},
                                                             {1, 1, 2051, 8},
                                                             {5, 9, 2, 3},
                                                             {2, 1, 0, 40},
                                                             {2, 1, 40, 0},
                                                             {2, 0, 8, 8},
                                                             {0, 2, 8, 8}});

/// A scale that puts normal values among the subnormals of `dtype`.
float subnormal_scale(DType dtype);

/// Equality bit for bit, except that all NaNs are alike. A failure names the first difference.
testing::AssertionResult identical(const std::vector<float>& actual,
                                   const std::vector<float>& expected);
testing::AssertionResult identical(const Bytes& actual, const Bytes& expected);

}  // namespace narrowbit::test
