#include "cpu/tile.h"

#include <algorithm>
#include <cstdint>

#include "core/hadamard.h"
#include "cpu/dtypes.h"
#include "cpu/transpose.h"

namespace narrowbit::cpu {

Tile::Tile(const ConstView& input, const Region& region)
    : Tile(region.rows, static_cast<int>(round_up(region.columns, kLanes))) {
  visit_data(input, [&](const auto* data) {
    vectorised([this, data = data + region.offset(input.shape), pitch = input.shape.columns,
                width = region.columns] {
      for (int row = 0; row < rows; ++row) {
        const auto* from = data + row * pitch;
        float* to = values[row];
        if (width < columns) for_each_lane(columns - kLanes, [&](int i) { to[i] = 0.0F; });
#pragma omp simd
        for (int i = 0; i < width; ++i) to[i] = widen(from[i]);
      }
    });
  });
  pad_rows(static_cast<int>(round_up(rows, kLanes)));
}

Tile Tile::transposed() const {
  Tile result(columns, rows);
  vectorised([&] {
    transpose_words(values, sizeof(values[0]), result.values, sizeof(values[0]), rows, columns);
  });
  return result;
}

float Tile::amax() const {
  return vectorised([this] {
    float largest = 0.0F;
    for (int row = 0; row < rows; ++row)
      largest = fold_amax(largest, amax_of(values[row], columns));
    return largest;
  });
}

void Tile::sum_columns(float* sums, int count) const {
  vectorised([=, this] {
    float totals[kSize] = {};
    for (int row = 0; row < rows; ++row) {
      for_lanes_below(columns, [&](int column) { totals[column] += values[row][column]; });
    }
    std::copy_n(totals, count, sums);
  });
}

void Tile::pad_rows(int new_rows) {
  if (rows >= new_rows) return;
  vectorised([=, this] {
    for (int row = rows; row < new_rows; ++row) {
      for_lanes_below(columns, [&](int column) { values[row][column] = 0.0F; });
    }
  });
  rows = new_rows;
}

void Tile::apply_hadamard() {
  vectorised([this] {
    for (int row = 0; row < rows; row += kRunLength) {
      auto* const part = values + row;
      for_lanes_below(columns, [&](int column) {
        float run[kRunLength];
        NARROWBIT_UNROLL
        for (int i = 0; i < kRunLength; ++i) run[i] = part[i][column];
        hadamard_transform(run);
        NARROWBIT_UNROLL
        for (int i = 0; i < kRunLength; ++i)
          part[i][column] = float_of(bfloat16_bits(run[i]) << 16);
      });
    }
  });
}

}  // namespace narrowbit::cpu
