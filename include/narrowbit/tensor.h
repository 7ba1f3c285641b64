#pragma once

#include <cstdint>

#include "narrowbit/format.h"

namespace narrowbit {

NARROWBIT_INLINE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

NARROWBIT_INLINE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// A stack of independent tensors, each a batch of row-major matrices.
/// A tensor has one amax and one tensor scale; no block crosses a matrix.
struct Shape {
  int64_t tensors = 1;
  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;

  [[nodiscard]] NARROWBIT_INLINE constexpr int64_t matrices() const { return tensors * batch; }
  [[nodiscard]] NARROWBIT_INLINE constexpr int64_t size() const {
    return matrices() * rows * columns;
  }
  [[nodiscard]] constexpr Shape transposed() const { return {tensors, batch, columns, rows}; }

  friend constexpr bool operator==(const Shape&, const Shape&) = default;
};

/// The largest extent of any one dimension. Their product may be far larger.
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 256;

/// Every buffer of values, codes or block scales starts at a multiple of this many bytes.
inline constexpr int kBufferAlignment = 16;

/// A contiguous unquantized array. Views own nothing.
template <typename Void>
struct BasicView {
  Void* data = nullptr;
  DType dtype = DType::kBfloat16;
  Shape shape;
};
using View = BasicView<void>;
using ConstView = BasicView<const void>;

/// Where the codes and block scales of one quantized matrix lie.
///
/// The matrix is padded to `rows` x `columns`, and the padding holds the cast of zeros, so that
/// tensor cores can read it as it is. Block scales are grouped by 128 columns, so that the scales
/// of a tile are contiguous; for the float32 ones that is also cuBLASLt's layout. Slots that
/// belong to no block of the padded matrix hold the scale of a block of zeros.
struct ScaledLayout {
  Format format;
  int64_t rows;
  int64_t columns;

  constexpr ScaledLayout(Format format, const Shape& shape)
      : format(format),
        rows(round_up(shape.rows, 8)),
        // Rows of whole cache lines multiply faster; short rows would waste too much on that.
        columns(round_up(shape.columns,
                         is_block128(format.scaling) || shape.columns > 2048 ? 128 : 32)) {}

  [[nodiscard]] NARROWBIT_INLINE constexpr int64_t row_bytes() const {
    return format.element == Element::kE2M1 ? columns / 2 : columns;
  }
  [[nodiscard]] NARROWBIT_INLINE constexpr int64_t code_bytes() const { return rows * row_bytes(); }

  [[nodiscard]] NARROWBIT_INLINE constexpr int64_t scale_count() const {
    if (format.scaling == Scaling::kTensor) return 0;
    if (format.scaling == Scaling::kBlock128x128) return ceil_div(rows, 128) * tile_scale_pitch();
    return ceil_div(columns, 128) * rows * (128 / block_length(format.scaling));
  }
  [[nodiscard]] NARROWBIT_INLINE constexpr int64_t scale_bytes() const {
    return scale_count() * (is_block128(format.scaling) ? 4 : 1);
  }

  /// The number of slots per row of tiles in kBlock128x128.
  [[nodiscard]] NARROWBIT_INLINE constexpr int64_t tile_scale_pitch() const {
    return round_up(columns / 128, 4);
  }

  /// The slot of the scale that applies to an element.
  template <Scaling kScaling>
  [[nodiscard]] NARROWBIT_INLINE constexpr int64_t scale_index(uint32_t row,
                                                               uint32_t column) const {
    if constexpr (kScaling == Scaling::kBlock128x128) {
      return row / 128 * tile_scale_pitch() + column / 128;
    } else {
      constexpr int kLength = block_length(kScaling);
      return (column / 128 * rows + row) * (128 / kLength) + column % 128 / kLength;
    }
  }
};

/// A quantized array, with blocks along its rows: value = code * block scale * tensor scale.
struct ScaledView {
  Format format{};
  bool hadamard = false;           ///< Whether each run of 16 elements of a row was transformed.
  Shape shape;                     ///< Without padding.
  uint8_t* codes = nullptr;        ///< `layout().code_bytes()` per matrix.
  void* scales = nullptr;          ///< `layout().scale_bytes()` per matrix.
  float* tensor_scales = nullptr;  ///< One per tensor, if the format has them.
  /// Set this if float32 block scales may not be powers of two, as in most checkpoints.
  bool arbitrary_scales = false;

  [[nodiscard]] constexpr ScaledLayout layout() const { return {format, shape}; }

  /// Whether a block scale may change more of a code than its exponent. Such scales cannot be
  /// folded into the codes, and the values do not fit bfloat16 exactly.
  [[nodiscard]] constexpr bool has_arbitrary_scales() const {
    return format.scaling == Scaling::kRow || (arbitrary_scales && is_block128(format.scaling));
  }
};

}  // namespace narrowbit
