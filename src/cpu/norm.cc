#include "narrowbit/norm.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "core/elementwise.h"
#include "core/fused_checks.h"
#include "cpu/dtypes.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace narrowbit::cpu {
namespace {

/// The mean of `term(i)` for i below `count`, in the same order on every vector unit.
template <typename Term>
NARROWBIT_INLINE float mean_of(int count, const Term& term) {
  float sums[kLanes] = {};
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) {
    for_each_lane(0, [&](int lane) { sums[lane] += term(first + lane); });
  }
  float sum = 0.0F;
  for (; first < count; ++first) sum += term(first);
  for (const float part : sums) sum += part;
  return sum / static_cast<float>(count);
}

/// A norm's scale or bias in float32. A missing one is zeros.
std::vector<float> widened(const Normalized& norm, const void* parameter) {
  std::vector<float> values(norm.x.shape.tensors * norm.x.shape.columns);
  if (parameter == nullptr || norm.x.shape.size() == 0) return values;
  visit_data(norm.parameter_dtype, parameter, [&](const auto* data) {
    std::transform(data, data + values.size(), values.begin(), [](auto x) { return widen(x); });
  });
  return values;
}

struct Parameters {
  std::vector<float> scale;
  std::vector<float> bias;
};

/// Stores a row's values if they are wanted, and returns their amax.
template <typename Value>
NARROWBIT_INLINE float normalize_row(const NormArgs& args, const Parameters& parameters,
                                     const Value* x, int64_t tensor, int64_t row) {
  constexpr int kPiece = 256;
  const Normalized& norm = args.norm;
  const int64_t columns = norm.x.shape.columns;
  const RowStatistics statistics = statistics_of(norm, row);
  float amax = 0.0F;
  for (int64_t first = 0; first < columns; first += kPiece) {
    Value unwanted[kPiece];
    Value* y = args.values ? static_cast<Value*>(args.values) + row * columns + first : unwanted;
    const float* scale = parameters.scale.data() + tensor * columns + first;
    const float* bias = parameters.bias.data() + tensor * columns + first;
    const auto count = static_cast<int>(std::min<int64_t>(kPiece, columns - first));
#pragma omp simd
    for (int i = 0; i < count; ++i) {
      store(statistics.normalized(widen(x[first + i]), scale[i], bias[i]), y[i]);
    }
    if (args.amax != nullptr) amax = fold_amax(amax, amax_of(y, count));
  }
  return amax;
}

template <typename Value>
NARROWBIT_INLINE void norm_row(const NormArgs& args, const Parameters& parameters,
                               const Value* data, int64_t row) {
  const Normalized& norm = args.norm;
  const Shape& shape = norm.x.shape;
  const auto columns = static_cast<int>(shape.columns);
  const Value* x = data + row * columns;
  float mean = 0.0F;
  if (norm.mean != nullptr) {
    mean = mean_of(columns, [&](int i) { return widen(x[i]); });
    norm.mean[row] = mean;
  }
  const float variance =
      mean_of(columns, [&](int i) { return (widen(x[i]) - mean) * (widen(x[i]) - mean); });
  norm.inverse_deviation[row] = 1.0F / std::sqrt(variance + args.epsilon);
  if (args.values == nullptr && args.amax == nullptr) return;
  const int64_t tensor = row / (shape.batch * shape.rows);
  const float amax = normalize_row(args, parameters, x, tensor, row);
  if (args.amax != nullptr) merge_amax(args.amax[tensor], amax);
}

template <typename Value>
NARROWBIT_INLINE void band_gradient(const NormGradArgs& args, const float* scales,
                                    const Value* data, const Region& band) {
  const Shape& shape = args.norm.x.shape;
  const int columns = band.columns;
  const float* scale = scales + band.tensor * columns;
  const int64_t sums =
      (band.matrix * ceil_div(shape.rows, kNormBandRows) + band.row / kNormBandRows) * columns;
  float* scale_sums = args.scale_sums + sums;
  float* bias_sums = args.bias_sums == nullptr ? nullptr : args.bias_sums + sums;
  std::fill_n(scale_sums, columns, 0.0F);
  if (bias_sums != nullptr) std::fill_n(bias_sums, columns, 0.0F);

  const int64_t first_row = band.matrix * shape.rows + band.row;
  for (int64_t row = first_row; row < first_row + band.rows; ++row) {
    const Value* x = data + row * columns;
    const Value* dy = static_cast<const Value*>(args.dy) + row * columns;
    Value* dx = static_cast<Value*>(args.dx) + row * columns;
    const RowStatistics statistics = statistics_of(args.norm, row);
    const auto scaled = [&](int i) { return widen(dy[i]) * scale[i]; };
    const float of_scaled = args.norm.mean == nullptr ? 0.0F : mean_of(columns, scaled);
    const float of_product =
        mean_of(columns, [&](int i) { return scaled(i) * statistics.standardized(widen(x[i])); });
#pragma omp simd
    for (int i = 0; i < columns; ++i) {
      scale_sums[i] += widen(dy[i]) * statistics.standardized(widen(x[i]));
      store(statistics.gradient(widen(x[i]), scaled(i), of_scaled, of_product), dx[i]);
    }
    if (args.residual_grad != nullptr) {
      const Value* residual = static_cast<const Value*>(args.residual_grad) + row * columns;
#pragma omp simd
      for (int i = 0; i < columns; ++i) store(widen(dx[i]) + widen(residual[i]), dx[i]);
    }
    if (bias_sums == nullptr) continue;
#pragma omp simd
    for (int i = 0; i < columns; ++i) bias_sums[i] += widen(dy[i]);
  }
}

void add_up_bands(const NormGradArgs& args, const float* sums, void* total,
                  const ParallelFor& parallel_for) {
  if (total == nullptr) return;
  constexpr int kPiece = 256;
  const Shape shape = band_sums_shape(args);
  const Shape totals{shape.tensors, 1, 1, shape.columns};
  for_each_region(totals, 1, kPiece, parallel_for, [&](const Region& piece) {
    double wide[kPiece] = {};
    for (int64_t band = 0; band < shape.rows; ++band) {
      const float* const terms = sums + piece.offset(shape) + band * shape.columns;
      for (int i = 0; i < piece.columns; ++i) wide[i] += terms[i];
    }
    visit_data(args.norm.parameter_dtype, total, [&](auto* data) {
      for (int i = 0; i < piece.columns; ++i)
        store(static_cast<float>(wide[i]), data[piece.offset(totals) + i]);
    });
  });
}

}  // namespace

Status norm(const NormArgs& args, const ParallelFor& parallel_for) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  const Shape& shape = args.norm.x.shape;
  if (args.amax != nullptr) std::fill_n(args.amax, shape.tensors, 0.0F);
  const Parameters parameters{widened(args.norm, args.norm.scale),
                              widened(args.norm, args.norm.bias)};
  for_each_run(shape.matrices() * shape.rows, shape.columns, parallel_for,
               [&](int64_t begin, int64_t end) {
                 visit_data(args.norm.x, [&](const auto* data) {
                   vectorised([&] {
                     for (int64_t row = begin; row < end; ++row)
                       norm_row(args, parameters, data, row);
                   });
                 });
               });
  return {};
}

Status norm_grad(const NormGradArgs& args, const ParallelFor& parallel_for) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  const Shape& shape = args.norm.x.shape;
  const auto columns = static_cast<int>(shape.columns);
  const std::vector<float> scales = widened(args.norm, args.norm.scale);
  for_each_region(shape, kNormBandRows, columns, parallel_for, [&](const Region& band) {
    visit_data(args.norm.x, [&](const auto* data) {
      vectorised([&] { band_gradient(args, scales.data(), data, band); });
    });
  });
  add_up_bands(args, args.scale_sums, args.scale_grad, parallel_for);
  add_up_bands(args, args.bias_sums, args.bias_grad, parallel_for);
  return {};
}

}  // namespace narrowbit::cpu
