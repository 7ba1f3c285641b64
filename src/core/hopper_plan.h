// Which operands Hopper's matmul multiplies as codes, and the workspace that it takes.
#pragma once

#include <cstdint>

#include "narrowbit/matmul.h"
#include "narrowbit/ragged_matmul.h"

namespace narrowbit::hopper {

constexpr bool multiplies_codes(Format lhs, Format rhs) {
  if (is_block128(lhs.scaling)) return is_block128(rhs.scaling);
  return lhs.scaling == rhs.scaling && !is_nv(lhs.scaling);
}

/// A row of codes whose block scales have been folded into them.
struct FoldedRow {
  float scale;
  float norm;   ///< Of the row, in units of `scale`.
  float error;  ///< The norm of what folding lost, likewise.
};

/// How the kernel folds the four MXFP8 blocks in 128 codes of a row, as it multiplies them.
struct alignas(8) PanelFold {
  uint32_t factors;  ///< An E5M2 byte for each block, which brings it to the largest one's scale.
  float scale;       ///< That scale, in units of the row's.
};

/// Where block scales are folded into their codes.
enum class Folding {
  kNone,
  kBefore,       ///< In a pass over each operand.
  kLhsInKernel,  ///< That spares the pass over lhs, but slows the products by a fifth.
  kRhsInKernel,  ///< Likewise. Only lhs passes through registers, so the operands swap places.
};

/// Counters, which start at zero.
struct Tally {
  uint32_t claimed;        ///< Pairs of tiles that have been handed out.
  uint32_t any_doubtful;   ///< Whether folding put the accuracy of any pair at risk.
  uint32_t claimed_again;  ///< As `claimed`, by the pass that redoes those pairs.
  uint32_t redone;
};

/// The parts of the workspace, as byte offsets. Widened operands come first, if there are any.
struct MatmulLayout {
  explicit MatmulLayout(const RaggedMatmulArgs& args);
  MatmulLayout(const ScaledView& lhs, const ScaledView& rhs);

  struct Folded {
    int64_t data = 0;  ///< Codes, or `PanelFold`s.
    int64_t rows = 0;
  };

  int64_t pairs = 0;  ///< Of tiles, whatever the groups' sizes.
  Folding folding = Folding::kNone;
  int64_t tally = 0;
  int64_t doubtful = 0;
  Folded lhs;
  Folded rhs;
  int64_t end = 0;

 private:
  int64_t take(int64_t bytes);
  /// Each row of an operand is folded in `segments` parts.
  void take_folded(const ScaledOperands& operands, int64_t segments);
};

}  // namespace narrowbit::hopper
