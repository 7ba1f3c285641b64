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
int64_t pairs_of_rows(Groups groups, int64_t columns) {
  ++groups.count;
  const int64_t tiles = groups.banded_rows() / kTileRows * ceil_div(columns, kTileColumns);
  return (tiles + std::min(groups.count, groups.rows)) / 2;
}

/// Scales for each row of both operands slow the products by a quarter at 128 of the depth, and
/// threefold at 32. Folding them away costs a pass over the operands.
bool is_worth_folding(const ScaledOperands& operands, const Shape& out) {
  constexpr int64_t kBreakEven = 1400;
  const auto& [lhs, rhs] = operands;
  if (lhs.format.scaling == Scaling::kMx) return true;
  return lhs.format.scaling == Scaling::kBlock1x128 && rhs.format.scaling == Scaling::kBlock1x128 &&
         out.rows * out.columns > kBreakEven * (out.rows + out.columns);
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

MatmulLayout::MatmulLayout(const RaggedMatmulArgs& args)
    : pairs(args.ragged == Ragged::kRows ? pairs_of_rows(args.groups, args.out.shape.columns)
                                         : pairs_of_matrices(args.out.shape)) {
  const ScaledOperands* const codes = codes_of(args);
  if (codes == nullptr) take(cuda::plan_ragged_matmul(args).workspace_bytes);
  tally = take(sizeof(Tally));
  const int64_t count = std::max<int64_t>(args.groups.count, 1);
  Shape typical = args.out.shape;
  if (args.ragged == Ragged::kRows) typical.rows /= count;
  if (codes != nullptr && is_worth_folding(*codes, typical)) {
    take_folded(*codes, args.ragged == Ragged::kDepth ? count : 1);
  }
}

MatmulLayout::MatmulLayout(const ScaledView& lhs, const ScaledView& rhs)
    : pairs(pairs_of_matrices(result_shape(lhs.shape, rhs.shape))) {
  tally = take(sizeof(Tally));
  if (is_worth_folding({lhs, rhs}, result_shape(lhs.shape, rhs.shape))) take_folded({lhs, rhs}, 1);
}

int64_t MatmulLayout::take(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  const int64_t offset = end;
  end += round_up(bytes, kAlignment);
  return offset;
}

void MatmulLayout::take_folded(const ScaledOperands& operands, int64_t segments) {
  folds = true;
  const auto take_operand = [&](const ScaledView& operand) {
    const int64_t matrices = operand.shape.matrices();
    const ScaledLayout layout = operand.layout();
    return Folded{take(matrices * layout.code_bytes()),
                  take(matrices * segments * layout.rows * int64_t{sizeof(FoldedRow)})};
  };
  doubtful = take(pairs);
  lhs = take_operand(operands.lhs);
  rhs = take_operand(operands.rhs);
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
