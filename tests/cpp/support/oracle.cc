#include "support/oracle.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>

#include "core/codes.h"
#include "core/hadamard.h"
#include "core/random.h"
#include "core/scales.h"
#include "support/minifloat.h"

namespace narrowbit::test::oracle {
namespace {

template <typename Visit>
void for_each_index(const Shape& shape, int64_t row_step, int64_t column_step, const Visit& visit) {
  for (int64_t matrix = 0; matrix < shape.matrices(); ++matrix) {
    for (int64_t row = 0; row < shape.rows; row += row_step) {
      for (int64_t column = 0; column < shape.columns; column += column_step) {
        visit(matrix, row, column);
      }
    }
  }
}

Shape padded_shape(const Quantized& array) {
  return {array.shape.tensors, array.shape.batch, array.layout().rows, array.layout().columns};
}

Array transformed(const Array& input) {
  Array result{DType::kBfloat16, input.shape, {}};
  result.shape.columns = round_up(input.shape.columns, kRunLength);
  for_each_index(result.shape, 1, kRunLength, [&](int64_t matrix, int64_t row, int64_t column) {
    float run[kRunLength];
    for (int i = 0; i < kRunLength; ++i) run[i] = input.at(matrix, row, column + i);
    hadamard_transform(run);
    for (const float value : run) result.values.push_back(float_of(bfloat16_bits(value) << 16));
  });
  return result;
}

/// The byte offset of an element's block scale.
int64_t scale_offset(const ScaledLayout& layout, int64_t matrix, int64_t row, int64_t column) {
  const Scaling scaling = layout.format.scaling;
  int64_t index = layout.scale_index<Scaling::kNv>(row, column);
  if (scaling == Scaling::kMx) index = layout.scale_index<Scaling::kMx>(row, column);
  if (scaling == Scaling::kBlock1x128 || scaling == Scaling::kRow)
    index = layout.scale_index<Scaling::kBlock1x128>(row, column);
  if (scaling == Scaling::kBlock128x128) {
    index = layout.scale_index<Scaling::kBlock128x128>(row, column);
  }
  return matrix * layout.scale_bytes() + index * (is_block128(scaling) ? 4 : 1);
}

/// Every block scale is that of zeros, and every code is 0.
Quantized blank(const Shape& shape, const CastOptions& options) {
  const ScaledLayout layout(options.format, shape);
  const int64_t slots = shape.matrices() * layout.scale_count();
  const Array ones{DType::kFloat32, {1, 1, 1, slots}, std::vector(slots, 1.0F)};
  return {options.format,
          options.hadamard,
          shape,
          Bytes(shape.matrices() * layout.code_bytes()),
          is_block128(options.format.scaling) ? ones.bytes() : Bytes(slots),
          {}};
}

/// Where a matrix lies in a larger one.
struct Corner {
  int64_t row = 0;
  int64_t column = 0;
};

template <Element kElement>
class Caster {
 public:
  Caster(const Array& input, const CastOptions& options, Corner corner)
      : options_(options),
        corner_(corner),
        scaling_(options.format.scaling),
        values_(options.hadamard ? transformed(input) : input),
        amax_(cast_amax(input, options)),
        seed_(cast_seed(input, options)),
        out_(blank(input.shape, options)) {}

  Quantized run() {
    for (const float amax : scaling_ == Scaling::kRow ? std::vector<float>{} : amax_) {
      out_.tensor_scales.push_back(is_nv(scaling_) ? nv_tensor_scale(amax).stored
                                                   : tensor_scale(amax).stored);
    }
    const Shape padded = padded_shape(out_);
    const bool square = scaling_ == Scaling::kBlock128x128 || scaling_ == Scaling::kNv2d;
    const int width = block_length(scaling_);
    const int height = square ? width : 1;
    for_each_index(padded, height, width, [&](int64_t matrix, int64_t top, int64_t left) {
      const int64_t bottom = std::min(top + height, padded.rows);
      const int64_t right = std::min(left + width, padded.columns);
      float amax = 0.0F;
      for (int64_t row = top; row < bottom; ++row) {
        for (int64_t column = left; column < right; ++column) {
          const float value = values_.at(matrix, row, column);
          if (std::isfinite(value)) amax = std::max(amax, std::abs(value));
        }
      }
      for (int64_t row = top; row < bottom; ++row) {
        const float multiplier = store_scale(matrix, row, left, marked(amax, matrix, row, left));
        for (int64_t column = left; column < right; ++column) {
          store_code(matrix, row, column, multiplier);
        }
      }
    });
    return out_;
  }

 private:
  [[nodiscard]] Scale<float> tensor_scale(float amax) const {
    return per_tensor_scale(amax, kElement, options_.margin);
  }

  /// Where a block scale can be NaN, it marks the rows of a block that are not finite.
  [[nodiscard]] float marked(float amax, int64_t matrix, int64_t row, int64_t left) const {
    if (is_block128(scaling_)) return amax;
    for (int64_t column = left; column < left + block_length(scaling_); ++column) {
      if (!std::isfinite(values_.at(matrix, row, column))) return kNan;
    }
    return amax;
  }

  /// Returns the multiplier.
  float store_scale(int64_t matrix, int64_t row, int64_t column, float amax) {
    const int64_t tensor = matrix / out_.shape.batch;
    if (scaling_ == Scaling::kTensor) return tensor_scale(amax_[tensor]).multiplier;
    const auto store = [&](auto scale) {
      std::memcpy(&out_.scales.at(scale_offset(out_.layout(), matrix, row, column)), &scale.stored,
                  sizeof(scale.stored));
      return scale.multiplier;
    };
    if (is_nv(scaling_)) return store(nv_tensor_scale(amax_[tensor]).block(amax));
    if (scaling_ == Scaling::kMx) return store(mx_scale<kElement>(amax));
    if (scaling_ == Scaling::kRow) {
      const int64_t rows = out_.shape.rows;
      return store(tensor_scale(row < rows ? amax_[matrix * rows + row] : 0.0F));
    }
    return store(block128_scale(amax, kElement));
  }

  void store_code(int64_t matrix, int64_t row, int64_t column, float multiplier) {
    const float value = values_.at(matrix, row, column);
    const float scaled =
        kElement == Element::kE2M1 ? value * multiplier : scale_for_fp8(value, multiplier);
    const uint32_t code = options_.stochastic
                              ? encode_stochastic<kElement>(scaled, noise(matrix, row, column))
                              : encode<kElement>(scaled);
    const int64_t index = (matrix * out_.layout().rows + row) * out_.layout().columns + column;
    constexpr int kPerByte = codes_per_byte(kElement);
    out_.codes.at(index / kPerByte) |= code << (index % kPerByte * 4);
  }

  [[nodiscard]] uint32_t noise(int64_t matrix, int64_t row, int64_t column) const {
    const int64_t tensor = matrix / out_.shape.batch;
    const RoundingNoise source{{seed_[2 * tensor], seed_[2 * tensor + 1]},
                               options_.stream,
                               static_cast<uint32_t>(matrix % out_.shape.batch)};
    return source.run(corner_.row + row, corner_.column + column).word[column % kRunLength / 4] >>
               (column % 4 * 8) &
           0xFF;
  }

  CastOptions options_;
  Corner corner_;  ///< Random bits depend on it.
  Scaling scaling_;
  Array values_;
  std::vector<float> amax_;
  std::vector<uint32_t> seed_;
  Quantized out_;
};

Quantized quantize_at(const Array& input, const CastOptions& options, Corner corner) {
  const Element element = options.format.element;
  if (element == Element::kE4M3) return Caster<Element::kE4M3>(input, options, corner).run();
  if (element == Element::kE5M2) return Caster<Element::kE5M2>(input, options, corner).run();
  return Caster<Element::kE2M1>(input, options, corner).run();
}

/// Copies the codes and the block scales of one matrix into another.
void paste(const Quantized& part, Corner corner, Quantized& whole) {
  const ScaledLayout from = part.layout();
  const ScaledLayout to = whole.layout();
  const Scaling scaling = from.format.scaling;
  for (int64_t row = 0; row < from.rows && from.columns > 0; ++row) {
    std::memcpy(&whole.codes.at((corner.row + row) * to.row_bytes() +
                                corner.column / codes_per_byte(from.format.element)),
                &part.codes.at(row * from.row_bytes()), from.row_bytes());
  }
  if (scaling == Scaling::kTensor) return;
  const Shape slots{1, 1, from.rows, round_up(from.columns, 128)};
  for_each_index(slots, 1, block_length(scaling), [&](int64_t, int64_t row, int64_t column) {
    std::memcpy(&whole.scales.at(scale_offset(to, 0, corner.row + row, corner.column + column)),
                &part.scales.at(scale_offset(from, 0, row, column)), is_block128(scaling) ? 4 : 1);
  });
}

float block_scale(const Quantized& input, int64_t matrix, int64_t row, int64_t column) {
  const Scaling scaling = input.format.scaling;
  if (scaling == Scaling::kTensor) return 1.0F;
  const uint8_t& stored = input.scales.at(scale_offset(input.layout(), matrix, row, column));
  if (is_nv(scaling)) return minifloat(Element::kE4M3).value(stored);
  if (scaling == Scaling::kMx) return stored == 255 ? kNan : std::ldexp(1.0F, stored - 127);
  float scale = 0.0F;
  std::memcpy(&scale, &stored, sizeof(scale));
  return scale;
}

}  // namespace

std::vector<float> amax(const Array& input, bool hadamard) {
  const Array values = hadamard ? transformed(input) : input;
  std::vector<float> result(input.shape.tensors);
  for_each_index(values.shape, 1, 1, [&](int64_t matrix, int64_t row, int64_t column) {
    float& largest = result[matrix / input.shape.batch];
    const float magnitude = std::abs(values.at(matrix, row, column));
    if (std::isfinite(magnitude) && magnitude > largest) largest = magnitude;
  });
  return result;
}

std::vector<float> row_amax(const Array& input, bool hadamard) {
  Array rows = input;
  rows.shape = {input.shape.matrices() * input.shape.rows, 1, 1, input.shape.columns};
  return amax(rows, hadamard);
}

std::vector<float> cast_amax(const Array& input, const CastOptions& options) {
  if (options.format.scaling == Scaling::kRow) return row_amax(input, options.hadamard);
  if (!has_tensor_scale(options.format.scaling)) return {};
  std::vector<float> result = amax(input, options.hadamard);
  for (float& value : result) value *= options.amax_factor;
  return result;
}

std::vector<uint32_t> cast_seed(const Array& input, const CastOptions& options) {
  std::vector<uint32_t> seed(options.stochastic ? 2 * input.shape.tensors : 0);
  for (uint32_t i = 0; i < seed.size(); ++i) seed[i] = (i + 1) * 0x9E3779B1;
  return seed;
}

Quantized quantize(const Array& input, const CastOptions& options) {
  return quantize_at(input, options, {});
}

std::vector<float> group_amax(const Array& input, const Division& division, bool columnwise,
                              bool hadamard) {
  std::vector<float> result;
  for (const Division::Group& group : division.groups()) {
    const Array alone = group.bands_of(input);
    result.push_back(amax(columnwise ? alone.transposed() : alone, hadamard).front());
  }
  return result;
}

std::vector<float> group_row_amax(const Array& input, const Division& division, bool columnwise,
                                  bool hadamard) {
  std::vector<float> result;
  for (const Division::Group& group : division.groups()) {
    const Array alone = group.bands_of(input);
    std::ranges::copy(row_amax(columnwise ? alone.transposed() : alone, hadamard),
                      std::back_inserter(result));
  }
  if (!columnwise) result.resize(division.banded_rows());
  return result;
}

Quantized quantize_groups(const Array& input, const Division& division, bool columnwise,
                          const CastOptions& options, uint8_t filler) {
  const Shape banded{1, 1, division.banded_rows(), input.shape.columns};
  Quantized whole = blank(columnwise ? banded.transposed() : banded, options);
  std::ranges::fill(whole.codes, filler);
  std::ranges::fill(whole.scales, filler);
  for (const Division::Group& group : division.groups()) {
    const Array alone = group.bands_of(input);
    const Corner corner = columnwise ? Corner{0, group.banded_row} : Corner{group.banded_row, 0};
    const Quantized part = quantize_at(columnwise ? alone.transposed() : alone, options, corner);
    paste(part, corner, whole);
    std::ranges::copy(part.tensor_scales, std::back_inserter(whole.tensor_scales));
  }
  return whole;
}

Array dequantize(const Quantized& input) {
  const Minifloat type = minifloat(input.format.element);
  const size_t per_byte = codes_per_byte(input.format.element);
  Array result{DType::kFloat32, padded_shape(input), {}};
  for_each_index(result.shape, 1, 1, [&](int64_t matrix, int64_t row, int64_t column) {
    const size_t index = result.values.size();
    const uint32_t code = input.codes.at(index / per_byte) >> (index % per_byte * 4);
    const float value = type.value(code) * block_scale(input, matrix, row, column);
    result.values.push_back(input.tensor_scales.empty()
                                ? value
                                : value * input.tensor_scales[matrix / input.shape.batch]);
  });
  return result;
}

}  // namespace narrowbit::test::oracle
