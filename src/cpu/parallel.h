// Splits an array into tasks, and runs them with IEEE arithmetic.
#pragma once

#include <cstdint>
#include <functional>

#include "narrowbit/executor.h"
#include "narrowbit/tensor.h"

namespace narrowbit::cpu {

/// A rectangle within one matrix of an array.
struct Region {
  int64_t tensor;
  int64_t matrix;  ///< Counted through all tensors.
  int64_t row;
  int64_t column;
  int rows;
  int columns;

  [[nodiscard]] Region transposed() const { return {tensor, matrix, column, row, columns, rows}; }

  /// The index of the first element, in an array of this shape.
  [[nodiscard]] int64_t offset(const Shape& shape) const {
    return (matrix * shape.rows + row) * shape.columns + column;
  }

  /// The byte of the first code, in a quantized array of this layout.
  [[nodiscard]] int64_t code_offset(const ScaledLayout& layout) const {
    return (matrix * layout.rows + row) * layout.row_bytes() +
           column / codes_per_byte(layout.format.element);
  }
};

/// Runs `body` in the default floating-point environment, then restores the caller's. The formats
/// need subnormals, which XLA's threads flush to zero.
void with_ieee_arithmetic(const std::function<void()>& body);

/// Cuts the indices below `count` into runs, and calls `visit(begin, end)` on them in parallel,
/// with IEEE arithmetic. An index takes about as long as a pass over `cost` elements.
void for_each_run(int64_t count, int64_t cost, const ParallelFor& parallel_for,
                  const std::function<void(int64_t, int64_t)>& visit);

/// Cuts every matrix into regions of `rows` x `columns`, smaller at its edges, and visits them in
/// parallel, with IEEE arithmetic.
void for_each_region(const Shape& shape, int rows, int columns, const ParallelFor& parallel_for,
                     const std::function<void(const Region&)>& visit);

/// Folds `value` into an amax that other tasks may be updating.
void merge_amax(float& amax, float value);

}  // namespace narrowbit::cpu
