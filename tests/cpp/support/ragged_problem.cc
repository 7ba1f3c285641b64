#include "support/ragged_problem.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/hadamard.h"
#include "support/formats.h"

namespace narrowbit::test {
namespace {

/// NaN as a code of either FP8 type, and as any block scale.
constexpr uint8_t kNanByte = 0xFF;

/// Rounding to bfloat16 alone gives 1.7e-3.
constexpr double kMaxRelativeError = 4e-3;

/// Neighbouring rows, blocks and matrices differ in scale, so that mixing two scales up shows.
Array operand(DType dtype, const Shape& shape, float scale) {
  Array array = Array::normal(dtype, shape, scale);
  for (int64_t i = 0; i < shape.size(); ++i) {
    const int64_t row = i / shape.columns;
    const int64_t column = i % shape.columns;
    const int64_t exponent =
        (row + column) % 2 + (row / 32 + column / 32) % 2 + (row / 128 + column / 128) % 3;
    array.values[i] *= static_cast<float>(1 << exponent);
  }
  return array;
}

Array with_nans(Array matrix, const RaggedCase& description) {
  if (description.nan_group) {
    const Division::Group group = description.division.groups().at(*description.nan_group);
    const int64_t columns = matrix.shape.columns;
    std::fill_n(matrix.values.begin() + group.first_row * columns, group.rows * columns, kNan);
  }
  return description.division.spoil_unused_rows(std::move(matrix));
}

Array padded(const Array& array) {
  Array result{array.dtype, array.shape, {}};
  const Shape& shape = result.shape;
  result.shape.columns = round_up(shape.columns, 8);
  for (int64_t i = 0; i < shape.size(); ++i) {
    const int64_t row = i / shape.columns;
    result.values.push_back(array.at(row / shape.rows, row % shape.rows, i % shape.columns));
  }
  return result;
}

/// One group's part of an operand, as lines that run along the depth.
struct Lines {
  int64_t depth;
  std::vector<double> values;
  std::vector<double> norms;

  [[nodiscard]] const double* operator[](int64_t line) const {
    return values.data() + line * depth;
  }
};

/// The values that an operand stands for, with the depth last.
class Factor {
 public:
  explicit Factor(Array values) : values_(std::move(values)) {}

  explicit Factor(Quantized cast)
      : scales_(std::exchange(cast.tensor_scales, {})), values_(oracle::dequantize(cast)) {}

  /// `part` is {1, 1, lines, depth}, from (`top`, `left`) of `matrix` on.
  [[nodiscard]] Lines lines(int64_t group, int64_t matrix, int64_t top, int64_t left,
                            const Shape& part) const {
    const double scale = scales_.empty() ? 1.0 : scales_.at(group);
    Lines result{part.columns, {}, {}};
    for (int64_t line = 0; line < part.rows; ++line) {
      double squares = 0;
      for (int64_t k = 0; k < part.columns; ++k) {
        const double value =
            result.values.emplace_back(scale * values_.at(matrix, top + line, left + k));
        squares += value * value;
      }
      result.norms.push_back(std::sqrt(squares));
    }
    return result;
  }

 private:
  std::vector<float> scales_;
  Array values_;
};

/// Compares the products of the groups with their parts of the result, one after the other.
class Judge {
 public:
  Judge(const Array& out, bool quantized)
      : out_(out),
        rounding_(std::array{0x1p-8, 0x1p-11, 0x1p-22}.at(static_cast<int>(out.dtype))),
        // FP8 tensor cores cut each product to 14 bits of the largest, always toward zero.
        summation_(quantized ? 0x1p-10 : 0x1p-18) {}

  void expect_product(const Lines& lhs, const Lines& rhs) {
    for (int64_t row = 0; row < std::ssize(lhs.norms); ++row) {
      for (int64_t column = 0; column < std::ssize(rhs.norms); ++column) {
        expect(std::transform_reduce(lhs[row], lhs[row] + lhs.depth, rhs[column], 0.0),
               lhs.norms[row] * rhs.norms[column]);
      }
    }
  }

  /// What no product has covered must be zero.
  testing::AssertionResult verdict() {
    while (next_ < out_.shape.size()) expect(0, 0);
    if (wrong_ > 0) return testing::AssertionFailure() << wrong_ << " wrong values; " << first_;
    if (std::sqrt(squared_error_) <= kMaxRelativeError * std::sqrt(squared_norm_)) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure()
           << "the relative error is " << std::sqrt(squared_error_ / squared_norm_);
  }

 private:
  /// `reach` bounds every partial sum.
  void expect(double wanted, double reach) {
    const int64_t index = next_++;
    const double actual = out_.values.at(index);
    if (std::isnan(wanted) && std::isnan(actual)) return;
    const double error = std::abs(actual - wanted);
    squared_error_ += error * error;
    squared_norm_ += wanted * wanted;
    const double underflow = reach > 0 && out_.dtype == DType::kFloat16 ? 0x1p-25 : 0;
    if (error <= rounding_ * std::abs(wanted) + summation_ * reach + underflow) return;
    if (wrong_++ > 0) return;
    const Shape& shape = out_.shape;
    first_ << "row " << index / shape.columns % shape.rows << ", column " << index % shape.columns
           << " of matrix " << index / shape.columns / shape.rows << " is " << actual << ", not "
           << wanted;
  }

  const Array& out_;
  double rounding_;
  double summation_;
  int64_t next_ = 0;
  int64_t wrong_ = 0;
  testing::Message first_;
  double squared_error_ = 0;
  double squared_norm_ = 0;
};

}  // namespace

std::ostream& operator<<(std::ostream& out, const RaggedCase& description) {
  const OperandKind& kind = description.kind;
  out << (description.ragged == Ragged::kRows ? "ragged rows, " : "ragged depth, ");
  if (kind.formats) {
    out << kind.formats->first << " by " << kind.formats->second << ", hadamard " << kind.hadamard;
  } else {
    out << kind.dtype << ", rhs_depth_last " << kind.rhs_depth_last;
  }
  return out << ", " << description.lhs_columns << " to " << description.out_columns
             << " columns of " << description.out_dtype << ", " << description.division;
}

RaggedProblem::RaggedProblem(RaggedCase description) : case_(std::move(description)) {
  const OperandKind& kind = case_.kind;
  const Division& division = case_.division;
  // The scales differ so that operands of one shape do.
  lhs_ = with_nans(operand(kind.dtype, {1, 1, division.rows, case_.lhs_columns}, 0.25F), case_);
  rhs_ =
      divides_rows()
          ? operand(kind.dtype,
                    {std::ssize(division.sizes), 1, case_.out_columns, case_.lhs_columns}, -0.1F)
          : with_nans(operand(kind.dtype, {1, 1, division.rows, case_.out_columns}, -0.1F), case_);
  if (!kind.formats) return;
  const CastOptions left{kind.formats->first, kind.hadamard};
  const CastOptions right{kind.formats->second, kind.hadamard};
  lhs_cast_ = oracle::quantize_groups(lhs_, division, !divides_rows(), left, kNanByte);
  rhs_cast_ = divides_rows() ? oracle::quantize(rhs_, right)
                             : oracle::quantize_groups(rhs_, division, true, right, kNanByte);
}

RaggedMatmulArgs RaggedProblem::upload(Backend& backend) const {
  const Groups groups = backend.upload(case_.division);
  const Shape shape = divides_rows() ? Shape{1, 1, groups.rows, case_.out_columns}
                                     : Shape{groups.count, 1, case_.lhs_columns, case_.out_columns};
  RaggedMatmulArgs args{.ragged = case_.ragged,
                        .groups = groups,
                        .out = backend.poisoned(case_.out_dtype, shape),
                        .fast_accumulation = case_.fast_accumulation};
  if (case_.kind.formats) {
    args.operands = ScaledOperands{backend.upload(lhs_cast_), backend.upload(rhs_cast_)};
  } else {
    const bool depth_last = divides_rows() && case_.kind.rhs_depth_last;
    const Array rhs = padded(divides_rows() && !depth_last ? rhs_.transposed() : rhs_);
    args.operands = ValueOperands{backend.upload(padded(lhs_)), backend.upload(rhs), depth_last};
  }
  return args;
}

testing::AssertionResult RaggedProblem::accepts(const Array& out) const {
  const bool quantized = case_.kind.formats.has_value();
  const auto factor = [&](const Array& values, const Quantized& cast) {
    return quantized ? Factor(cast) : Factor(divides_rows() ? values : values.transposed());
  };
  const Factor lhs = factor(lhs_, lhs_cast_);
  const Factor rhs = factor(rhs_, rhs_cast_);
  Judge judge(out, quantized);
  int64_t index = 0;
  for (const Division::Group& group : case_.division.groups()) {
    const int64_t start = quantized ? group.banded_row : group.first_row;
    const int64_t depth = round_up(divides_rows() ? case_.lhs_columns : group.rows,
                                   case_.kind.hadamard ? kRunLength : 1);
    const Shape right{1, 1, case_.out_columns, depth};
    if (divides_rows()) {
      judge.expect_product(lhs.lines(index, 0, start, 0, {1, 1, group.rows, depth}),
                           rhs.lines(index, index, 0, 0, right));
    } else {
      judge.expect_product(lhs.lines(index, 0, 0, start, {1, 1, case_.lhs_columns, depth}),
                           rhs.lines(index, 0, 0, start, right));
    }
    ++index;
  }
  return judge.verdict();
}

}  // namespace narrowbit::test
