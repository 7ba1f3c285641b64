#include "core/hopper_plan.h"

#include <algorithm>
#include <variant>

#include "core/checks.h"
#include "core/matmul_plan.h"
#include "core/tile_order.h"

namespace narrowbit::hopper {
namespace {

const ScaledOperands* codes_of(const RaggedMatmulArgs& args) {
  const auto* const scaled = std::get_if<ScaledOperands>(&args.operands);
  const bool served = scaled != nullptr && multiplies_codes(scaled->lhs.format, scaled->rhs.format);
  return served ? scaled : nullptr;
}

int64_t pairs_of_matrices(const Shape& out) {
  return out.matrices() * TileOrder(out.rows, out.columns).pairs();
}

/// Each group, and the rows of none, may end in a partial row of tiles and in a lone tile.
int64_t pairs_of_rows(const Groups& groups, int64_t columns, bool transposed) {
  const int64_t nonempty = std::min(groups.count + 1, groups.rows);
  const int64_t down =
      nonempty + (groups.rows - nonempty) / (transposed ? kTileColumns : kTileRows);
  return (down * ceil_div(columns, transposed ? kTileRows : kTileColumns) + nonempty) / 2;
}

/// Scales for each row of both operands slow the products by a quarter at 128 of the depth, and
/// threefold at 32. Folding them away costs a pass over the operands.
Folding folding_of(const ScaledOperands& operands, int64_t rows, int64_t columns) {
  constexpr int64_t kBreakEven = 1400;
  const Scaling lhs = operands.lhs.format.scaling;
  const bool by_rows = lhs == Scaling::kBlock1x128 && operands.rhs.format.scaling == lhs;
  const bool repays = rows * columns > kBreakEven * (rows + columns);
  return lhs == Scaling::kMx || (by_rows && repays) ? Folding::kBefore : Folding::kNone;
}

/// With few rows to a group, a pass over an operand takes longer than folding it at each use.
Folding folding_of(const RaggedMatmulArgs& args, const ScaledOperands& operands) {
  constexpr int64_t kFewRows = 1280;
  constexpr int64_t kFewColumns = 2560;
  const int64_t group_rows = args.groups.rows / std::max<int64_t>(args.groups.count, 1);
  const Shape& out = args.out.shape;
  const bool by_rows = args.ragged == Ragged::kRows;
  const Format candidate = by_rows ? operands.rhs.format : operands.lhs.format;
  if (candidate == Format{Element::kE4M3, Scaling::kMx} && group_rows <= kFewRows) {
    if (!by_rows && out.columns <= kFewColumns) return Folding::kLhsInKernel;
    const bool can_swap = args.out.dtype == DType::kBfloat16 && out.columns % 8 == 0;
    if (by_rows && can_swap) return Folding::kRhsInKernel;
  }
  return folding_of(operands, by_rows ? group_rows : out.rows, out.columns);
}

/// Planning comes before the checks, and the sizes that they refuse may overflow.
bool is_sized(const RaggedMatmulArgs& args) {
  const auto fits = [](const Shape& shape) { return check("", shape).ok(); };
  return fits(args.out.shape) && fits({args.groups.count, 1, 1, 1}) &&
         fits({1, 1, args.groups.rows, 1}) &&
         std::visit([&](const auto& both) { return fits(both.lhs.shape) && fits(both.rhs.shape); },
                    args.operands);
}

}  // namespace

MatmulLayout::MatmulLayout(const RaggedMatmulArgs& args) {
  const ScaledOperands* const codes = codes_of(args);
  const bool by_rows = args.ragged == Ragged::kRows;
  if (codes != nullptr) folding = folding_of(args, *codes);
  pairs = by_rows
              ? pairs_of_rows(args.groups, args.out.shape.columns, folding == Folding::kRhsInKernel)
              : pairs_of_matrices(args.out.shape);
  if (codes == nullptr) take(cuda::plan_ragged_matmul(args).workspace_bytes);
  tally = take(sizeof(Tally));
  if (codes != nullptr) take_folded(*codes, by_rows ? 1 : args.groups.count);
}

MatmulLayout::MatmulLayout(const ScaledView& lhs, const ScaledView& rhs)
    : pairs(pairs_of_matrices(result_shape(lhs.shape, rhs.shape))),
      folding(folding_of({lhs, rhs}, lhs.shape.rows, rhs.shape.rows)) {
  tally = take(sizeof(Tally));
  take_folded({lhs, rhs}, 1);
}

int64_t MatmulLayout::take(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  const int64_t offset = end;
  end += round_up(bytes, kAlignment);
  return offset;
}

void MatmulLayout::take_folded(const ScaledOperands& operands, int64_t segments) {
  if (folding == Folding::kNone) return;
  const auto take_operand = [&](const ScaledView& operand, bool in_kernel) {
    const int64_t matrices = operand.shape.matrices();
    const ScaledLayout layout = operand.layout();
    const int64_t panel_bytes = layout.scale_count() / 4 * int64_t{sizeof(PanelFold)};
    return Folded{take(matrices * (in_kernel ? panel_bytes : layout.code_bytes())),
                  take(matrices * segments * layout.rows * int64_t{sizeof(FoldedRow)})};
  };
  doubtful = take(pairs);
  lhs = take_operand(operands.lhs, folding == Folding::kLhsInKernel);
  rhs = take_operand(operands.rhs, folding == Folding::kRhsInKernel);
}

MatmulPlan plan_matmul(const ScaledView& lhs, const ScaledView& rhs, DType dtype) {
  return {.widen = !multiplies_codes(lhs.format, rhs.format),
          .dtype = dtype,
          .fuses_bias = true,
          .workspace_bytes = MatmulLayout(lhs, rhs).end};
}

RaggedMatmulPlan plan_ragged_matmul(const RaggedMatmulArgs& args) {
  return {
      .widen = std::holds_alternative<ScaledOperands>(args.operands) && codes_of(args) == nullptr,
      .workspace_bytes = is_sized(args) ? MatmulLayout(args).end : 0};
}

}  // namespace narrowbit::hopper
