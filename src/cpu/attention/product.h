// Products of float32 matrices that fit in the cache.
#pragma once

#include <cstdint>

namespace narrowbit::cpu {

/// A left factor. It is read one element at a time, so its transpose costs nothing.
struct Strided {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;

  [[nodiscard]] Strided transposed() const { return {data, column_stride, row_stride}; }
};

/// Contiguous rows, `pitch` floats apart.
struct Rows {
  float* data;
  int64_t pitch;

  float* operator[](int64_t row) const { return data + row * pitch; }
};

/// `rows` x `depth` times `depth` x `columns`. The columns are a multiple of kLanes.
struct Product {
  Strided left;
  Strided right;  ///< Its rows are contiguous.
  int rows;
  int columns;
  int depth;

  void store_to(Rows out) const;
  void add_to(Rows out) const;
};

}  // namespace narrowbit::cpu
