#include "narrowbit/quantize.h"

#include <algorithm>
#include <cstdint>

#include "core/checks.h"
#include "cpu/cast.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"

namespace narrowbit::cpu {
namespace {

static_assert(Tile::kSize == kBandRows, "A tile gives the column sums of one band");

void quantize_region(const QuantizeArgs& args, const Region& region) {
  Tile tile(args.input, region);
  if (args.amax != nullptr) merge_amax(args.amax[region.tensor], tile.amax());
  if (args.column_sums != nullptr) {
    const Shape& shape = args.input.shape;
    const int64_t band = region.matrix * ceil_div(shape.rows, kBandRows) + region.row / kBandRows;
    tile.sum_columns(args.column_sums + band * shape.columns + region.column, region.columns);
  }
  if (args.rowwise) {
    Tile transposed = tile.transposed();
    cast_tile(*args.rowwise, region, transposed);
  }
  if (args.columnwise) cast_tile(*args.columnwise, region.transposed(), tile);
}

}  // namespace

Status quantize(const QuantizeArgs& args, const ParallelFor& parallel_for) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  with_ieee_arithmetic([&] {
    if (args.rowwise) write_tensor_scales(*args.rowwise);
    if (args.columnwise) write_tensor_scales(*args.columnwise);
  });
  if (args.amax != nullptr) std::fill_n(args.amax, args.input.shape.tensors, 0.0F);
  for_each_region(args.input.shape, Tile::kSize, Tile::kSize, parallel_for,
                  [&](const Region& region) { quantize_region(args, region); });
  return {};
}

}  // namespace narrowbit::cpu
