// The operands of one ragged matmul on the host, and the judge of its result.
#pragma once

#include <optional>
#include <ostream>

#include "narrowbit/ragged_matmul.h"
#include "support/backend.h"

namespace narrowbit::test {

/// What the operands are made of.
struct OperandKind {
  /// Those of lhs and rhs; without them, the operands are values.
  std::optional<std::pair<Format, Format>> formats;
  bool hadamard = false;
  DType dtype = DType::kBfloat16;  ///< Of values.
  bool rhs_depth_last = false;     ///< Of values, for Ragged::kRows.
};

struct RaggedCase {
  Ragged ragged;
  Division division;
  int64_t lhs_columns;  ///< The depth for Ragged::kRows, and the result's rows for kDepth.
  int64_t out_columns;
  DType out_dtype = DType::kBfloat16;
  bool fast_accumulation = false;
  std::optional<int> nan_group;  ///< Its rows hold NaN, as those of no group always do.
  OperandKind kind;

  friend std::ostream& operator<<(std::ostream& out, const RaggedCase& description);
};

class RaggedProblem {
 public:
  explicit RaggedProblem(RaggedCase description);

  /// Before any cast or padding.
  [[nodiscard]] const Array& lhs() const { return lhs_; }
  [[nodiscard]] const Array& rhs() const { return rhs_; }

  /// With a poisoned result, NaN in the bands that no group uses, and no workspace yet.
  RaggedMatmulArgs upload(Backend& backend) const;

  /// Bounds each element's error and that of the whole, against float64 products.
  [[nodiscard]] testing::AssertionResult accepts(const Array& out) const;

 private:
  [[nodiscard]] bool divides_rows() const { return case_.ragged == Ragged::kRows; }

  RaggedCase case_;
  Array lhs_;
  Array rhs_;  ///< [count, 1, n, k] for Ragged::kRows, [rows, n] for kDepth.
  Quantized lhs_cast_{};
  Quantized rhs_cast_{};
};

}  // namespace narrowbit::test
