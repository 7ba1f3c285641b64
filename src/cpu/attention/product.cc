#include "cpu/attention/product.h"

#include <cstring>

#include "core/scalar.h"
#include "cpu/simd.h"

namespace narrowbit::cpu {
namespace {

template <int kWidth>
struct VectorOf {
  using Type [[gnu::vector_size(kWidth * sizeof(float))]] = float;
};

/// A block of the result that stays in registers. Its sums start from zero and join `out` at the
/// end, so the rounding error of a long sum grows with the number of tiles, not of terms.
template <int kWidth, int kRows, int kVectors>
NARROWBIT_INLINE void multiply_block(const Product& product, int row, int column, bool add,
                                     Rows out) {
  using Vector = VectorOf<kWidth>::Type;
  const float* left = product.left.data + row * product.left.row_stride;
  const float* right = product.right.data + column;
  Vector sums[kRows][kVectors] = {};
  for (int step = 0; step < product.depth; ++step) {
    NARROWBIT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      NARROWBIT_UNROLL
      for (int64_t j = 0; j < kVectors; ++j) {
        Vector factors;
        std::memcpy(&factors, right + j * kWidth, sizeof(Vector));
        sums[i][j] += left[i * product.left.row_stride] * factors;
      }
    }
    left += product.left.column_stride;
    right += product.right.row_stride;
  }
  NARROWBIT_UNROLL
  for (int i = 0; i < kRows; ++i) {
    NARROWBIT_UNROLL
    for (int64_t j = 0; j < kVectors; ++j) {
      float* target = out[row + i] + column + j * kWidth;
      Vector total = {};
      if (add) std::memcpy(&total, target, sizeof(Vector));
      total += sums[i][j];
      std::memcpy(target, &total, sizeof(Vector));
    }
  }
}

template <int kWidth, int kVectors>
NARROWBIT_INLINE void multiply_panel(const Product& product, int column, bool add, Rows out) {
  int row = 0;
  for (; row + 6 <= product.rows; row += 6) {
    multiply_block<kWidth, 6, kVectors>(product, row, column, add, out);
  }
  for (; row + 4 <= product.rows; row += 4) {
    multiply_block<kWidth, 4, kVectors>(product, row, column, add, out);
  }
  for (; row < product.rows; ++row) {
    multiply_block<kWidth, 1, kVectors>(product, row, column, add, out);
  }
}

void multiply(const Product& product, bool add, Rows out) {
  vectorised([=]<int kWidth>() {
    // Six rows of sums fill three quarters of the registers: 32 in AVX-512, otherwise 16.
    constexpr int kVectors = kWidth == 16 ? 4 : 2;
    int column = 0;
    for (; column + kVectors * kWidth <= product.columns; column += kVectors * kWidth) {
      multiply_panel<kWidth, kVectors>(product, column, add, out);
    }
    if constexpr (kVectors * kWidth > kLanes) {
      for (; column < product.columns; column += kWidth) {
        multiply_panel<kWidth, 1>(product, column, add, out);
      }
    }
  });
}

}  // namespace

void Product::store_to(Rows out) const { multiply(*this, false, out); }

void Product::add_to(Rows out) const { multiply(*this, true, out); }

}  // namespace narrowbit::cpu
