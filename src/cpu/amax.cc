#include "narrowbit/amax.h"

#include <algorithm>
#include <cstdint>

#include "core/checks.h"
#include "cpu/dtypes.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/tile.h"
#include "cpu/tile_results.h"

namespace narrowbit::cpu {
namespace {

/// Without a transform the shape does not matter, so each tensor is read as one long row.
void find_plain_amax(const ConstView& input, float* amax, const ParallelFor& parallel_for) {
  constexpr int kRegionLength = 1 << 16;
  const Shape& shape = input.shape;
  const Shape flat{shape.tensors, 1, 1, shape.batch * shape.rows * shape.columns};
  for_each_region(flat, 1, kRegionLength, parallel_for, [&](const Region& region) {
    const float largest = visit_data(input, [&](const auto* data) {
      return vectorised([&] { return amax_of(data + region.offset(flat), region.columns); });
    });
    merge_amax(amax[region.tensor], largest);
  });
}

void merge_transformed_amax(float& amax, Tile& tile) {
  tile.apply_hadamard();
  merge_amax(amax, tile.amax());
}

/// Merges the first `count` columns of a tile, which are rows of a copy. It uses the tile up.
void merge_row_amaxes(const RowAmax& result, int64_t first, int count, Tile& tile) {
  if (result.hadamard) tile.apply_hadamard();
  float largest[Tile::kSize] = {};
  vectorised([&] {
    for (int row = 0; row < tile.rows; ++row) {
      for_lanes_below(tile.columns, [&](int column) {
        largest[column] = fold_amax(largest[column], finite_magnitude(tile.values[row][column]));
      });
    }
  });
  for (int i = 0; i < count; ++i) merge_amax(result.amax[first + i], largest[i]);
}

void find_row_amaxes(const AmaxArgs& args, const ParallelFor& parallel_for) {
  const Shape& shape = args.input.shape;
  const RowAmax& rowwise = args.rowwise;
  const RowAmax& columnwise = args.columnwise;
  if (rowwise.amax != nullptr) {
    std::fill_n(rowwise.amax, rowwise_amax_count(shape, args.groups), 0.0F);
  }
  if (columnwise.amax != nullptr) {
    std::fill_n(columnwise.amax, columnwise_amax_count(shape, args.groups), 0.0F);
  }
  for_each_tile(args.input, args.groups, parallel_for, [&](const Region& region, Tile& tile) {
    if (rowwise.amax != nullptr) {
      Tile transposed = tile.transposed();
      merge_row_amaxes(rowwise, region.matrix * shape.rows + region.row, region.rows, transposed);
    }
    if (columnwise.amax != nullptr) {
      const int64_t set = args.groups ? region.tensor : region.matrix;
      merge_row_amaxes(columnwise, set * shape.columns + region.column, region.columns, tile);
    }
  });
}

}  // namespace

void prepare_results(const AmaxArgs& args) {
  for (float* result : {args.plain, args.hadamard_rowwise, args.hadamard_columnwise}) {
    if (result != nullptr) std::fill_n(result, tensor_count(args.input.shape, args.groups), 0.0F);
  }
}

void merge_tile(const AmaxArgs& args, const Region& region, Tile& tile) {
  if (args.plain != nullptr) merge_amax(args.plain[region.tensor], tile.amax());
  if (args.hadamard_rowwise != nullptr) {
    Tile transposed = tile.transposed();
    merge_transformed_amax(args.hadamard_rowwise[region.tensor], transposed);
  }
  if (args.hadamard_columnwise != nullptr) {
    merge_transformed_amax(args.hadamard_columnwise[region.tensor], tile);
  }
}

Status amax(const AmaxArgs& args, const ParallelFor& parallel_for) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  prepare_results(args);
  if (args.rowwise.amax != nullptr || args.columnwise.amax != nullptr) {
    find_row_amaxes(args, parallel_for);
  }
  if ((args.groups && args.plain != nullptr) || args.hadamard_rowwise != nullptr ||
      args.hadamard_columnwise != nullptr) {
    for_each_tile(args.input, args.groups, parallel_for,
                  [&](const Region& region, Tile& tile) { merge_tile(args, region, tile); });
  } else if (args.plain != nullptr) {
    find_plain_amax(args.input, args.plain, parallel_for);
  }
  return {};
}

}  // namespace narrowbit::cpu
