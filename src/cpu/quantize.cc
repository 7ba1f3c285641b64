#include "narrowbit/quantize.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/checks.h"
#include "core/guess.h"
#include "cpu/cast.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "cpu/tile_results.h"

namespace narrowbit::cpu {
namespace {

/// A region's `tensor` chooses its amax. Under Scaling::kRow each matrix has amaxes of its own,
/// unless groups divide the copy's columns.
Region with_amax_index(const Cast& cast, Region region, bool has_grouped_columns) {
  if (cast.out.format.scaling == Scaling::kRow && !has_grouped_columns) {
    region.tensor = region.matrix;
  }
  return region;
}

}  // namespace

void quantize_tile(const QuantizeArgs& args, const Region& region, Tile& tile) {
  if (args.amax != nullptr) merge_amax(args.amax[region.tensor], tile.amax());
  if (args.peaks != nullptr) {
    const Peak peak = tile.peak(args.groups.has_value());
    Peak& merged = args.peaks[region.tensor];
    merge_amax(merged.amax, peak.amax);
    merge_amax(merged.plateau, peak.plateau);
    merge_amax(merged.fineness, peak.fineness);
  }
  if (args.column_sums != nullptr) {
    const Shape& shape = args.input.shape;
    const int64_t band = region.matrix * ceil_div(shape.rows, kBandRows) + region.row / kBandRows;
    tile.sum_columns(args.column_sums + band * shape.columns + region.column, region.columns);
  }
  if (args.rowwise) {
    Tile transposed = tile.transposed();
    cast_tile(*args.rowwise, with_amax_index(*args.rowwise, region, false), transposed);
  }
  if (const auto& cast = args.columnwise) {
    cast_tile(*cast, with_amax_index(*cast, region.transposed(), args.groups.has_value()), tile);
  }
}

void prepare_results(const QuantizeArgs& args) {
  const int64_t tensors = tensor_count(args.input.shape, args.groups);
  with_ieee_arithmetic([&] {
    if (args.rowwise) write_tensor_scales(*args.rowwise, tensors);
    if (args.columnwise) write_tensor_scales(*args.columnwise, tensors);
  });
  if (args.amax != nullptr) std::fill_n(args.amax, tensors, 0.0F);
  if (args.peaks != nullptr) std::fill_n(args.peaks, tensors, Peak{});
  if (args.groups && args.column_sums != nullptr) {
    // No tile visits the bands after the last group's.
    const int64_t bands = args.groups->banded_rows() / kBandRows;
    std::fill_n(args.column_sums, bands * args.input.shape.columns, 0.0F);
  }
}

std::vector<float> check_guesses(const QuantizeArgs& args) {
  const int64_t tensors = tensor_count(args.input.shape, args.groups);
  bool recasts = false;
  with_ieee_arithmetic([&] {
    for (const auto& cast : {args.rowwise, args.columnwise}) {
      if (!cast || !cast->is_guess) continue;
      for (int64_t tensor = 0; tensor < tensors; ++tensor) {
        const Verdict verdict(*cast, true_peaks(args), tensor);
        verdict.store(*cast, tensor);
        recasts |= verdict.recasts;
      }
    }
  });
  if (!recasts) return {};
  std::vector<float> amaxes(tensors);
  std::ranges::transform(std::span(true_peaks(args), tensors), amaxes.begin(), &Peak::amax);
  return amaxes;
}

void recast_tile(const QuantizeArgs& args, const float* amaxes, const Region& region, Tile& tile) {
  const auto corrected = [&](std::optional<Cast> cast) -> std::optional<Cast> {
    if (!cast || !cast->is_guess || !Verdict(*cast, true_peaks(args), region.tensor).recasts) {
      return std::nullopt;
    }
    cast->amax = amaxes;
    cast->margin = 0;
    return cast;
  };
  QuantizeArgs again;
  again.rowwise = corrected(args.rowwise);
  again.columnwise = corrected(args.columnwise);
  quantize_tile(again, region, tile);
}

Status quantize(const QuantizeArgs& args, const ParallelFor& parallel_for) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  const auto pass = [&](const auto& visit) {
    for_each_tile(args.input, args.groups, parallel_for, visit);
  };
  if (args.measured_peaks == nullptr) {
    prepare_results(args);
    pass([&](const Region& region, Tile& tile) { quantize_tile(args, region, tile); });
  }
  if (const std::vector<float> amaxes = check_guesses(args); !amaxes.empty()) {
    pass([&](const Region& region, Tile& tile) { recast_tile(args, amaxes.data(), region, tile); });
  }
  return {};
}

}  // namespace narrowbit::cpu
