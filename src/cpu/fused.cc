// A source computes a tile where `quantize` would load it.
#include "narrowbit/fused.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <type_traits>
#include <variant>
#include <vector>

#include "core/cross_entropy.h"
#include "core/elementwise.h"
#include "core/fused_checks.h"
#include "cpu/attention/exponential.h"
#include "cpu/cross_entropy.h"
#include "cpu/dtypes.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/tile.h"
#include "cpu/tile_results.h"

namespace narrowbit::cpu {
namespace {

using Line = float[Tile::kSize];

struct Sigmoid {
  NARROWBIT_INLINE static float of(float x) {
    const float small = vector_exp(-std::abs(x));
    return (x < 0.0F ? small : 1.0F) / (1.0F + small);
  }
};

/// Widens `count` elements from `offset` on, and fills the line with zeros.
void load(DType dtype, const void* array, int64_t offset, int count, Line& line) {
  visit_data(dtype, array, [&](const auto* data) {
    vectorised([=, &line] {
#pragma omp simd
      for (int i = 0; i < count; ++i) line[i] = widen(data[offset + i]);
    });
  });
  std::fill(line + count, std::end(line), 0.0F);
}

/// Part of a row of a source's matrix. Rows count through all matrices.
struct Span {
  int64_t tensor;
  int64_t row;
  int64_t column;
  int count;
};

void compute(const Normalized& norm, const Span& span, Line& line) {
  const int64_t columns = norm.x.shape.columns;
  load(norm.x.dtype, norm.x.data, span.row * columns + span.column, span.count, line);
  const int64_t first = span.tensor * columns + span.column;
  Line scale;
  Line bias = {};
  load(norm.parameter_dtype, norm.scale, first, span.count, scale);
  if (norm.bias != nullptr) load(norm.parameter_dtype, norm.bias, first, span.count, bias);
  vectorised([&, statistics = statistics_of(norm, span.row), count = span.count] {
#pragma omp simd
    for (int i = 0; i < count; ++i) line[i] = statistics.normalized(line[i], scale[i], bias[i]);
  });
}

void load_halves(const Activated& source, const Span& span, Line& x, Line& up) {
  const ConstView& input = source.x;
  const int64_t offset = span.row * input.shape.columns + span.column;
  load(input.dtype, input.data, offset, span.count, x);
  if (source.activation.gated) {
    load(input.dtype, input.data, offset + input.shape.columns / 2, span.count, up);
  }
}

void weigh(const Activated& source, int64_t row, Line& line) {
  if (source.row_weights == nullptr) return;
  vectorised([&line, weight = source.row_weights[row]] {
    for (float& value : line) value *= weight;
  });
}

void activate(const Activated& source, const Span& span, Line& line) {
  Line up;
  load_halves(source, span, line, up);
  vectorised([&] { Activator<Tile::kSize, Sigmoid>(source.activation, line).forward(line, up); });
}

void compute(const Activated& source, const Span& span, Line& line) {
  activate(source, span, line);
  weigh(source, span.row, line);
}

void compute(const Gathered& source, const Span& span, Line& line) {
  const Shape& shape = source.x.shape;
  const int64_t row = source.indices[span.row];
  const int count = row >= 0 && row < shape.rows ? span.count : 0;
  load(source.x.dtype, source.x.data, row * shape.columns + span.column, count, line);
}

/// A span may cross from the gradient of x into that of `up`.
void compute(const ActivationGrad& source, const Span& span, Line& line) {
  const int64_t width = matrix_of(source.of).shape.columns;
  for (int done = 0; done < span.count;) {
    Span part = span;
    part.column = (span.column + done) % width;
    part.count = static_cast<int>(std::min<int64_t>(span.count - done, width - part.column));
    Line x;
    Line up;
    Line dy;
    load_halves(source.of, part, x, up);
    load(source.of.x.dtype, source.dy, part.row * width + part.column, part.count, dy);
    weigh(source.of, part.row, dy);
    vectorised(
        [&] { Activator<Tile::kSize, Sigmoid>(source.of.activation, x).backward(x, up, dy); });
    std::copy_n(span.column + done < width ? x : up, part.count, line + done);
    done += part.count;
  }
}

void compute(const LogitsGrad& source, const Span& span, Line& line) {
  const CrossEntropy& rows = source.of;
  const ConstView& logits = rows.logits;
  load(logits.dtype, logits.data, span.row * logits.shape.columns + span.column, span.count, line);
  const RowGradient rule = RowGradient::of(rows, span.tensor, span.row, rows.summaries[span.row]);
  vectorised([&] { rule.apply<SoftmaxMath>(rows.softcap, static_cast<int>(span.column), line); });
}

/// Stores the span's term of its row weight's gradient. A span of `up` has none.
void store_weight_grad(const ActivationGrad& source, Span span, float* weight_grads) {
  static_assert(Tile::kSize == kWeightGradColumns);
  const Shape shape = matrix_of(source.of).shape;
  if (span.column >= shape.columns) return;
  span.count = static_cast<int>(std::min<int64_t>(span.count, shape.columns - span.column));
  Line activation;
  Line dy;
  activate(source.of, span, activation);
  load(source.of.x.dtype, source.dy, span.row * shape.columns + span.column, span.count, dy);
  float sums[kLanes] = {};
  for (int i = 0; i < span.count; ++i) sums[i % kLanes] += activation[i] * dy[i];
  const int64_t terms = ceil_div(shape.columns, kWeightGradColumns);
  weight_grads[span.row * terms + span.column / kWeightGradColumns] =
      std::accumulate(std::begin(sums), std::end(sums), 0.0F);
}

/// Fills the tile with a region of the rounded matrix, and stores that if it is wanted.
void compute_tile(const FusedArgs& args, const ConstView& matrix, const Region& region,
                  Tile& tile) {
  for (int row = 0; row < region.rows; ++row) {
    const Span span{region.tensor, region.matrix * matrix.shape.rows + region.row + row,
                    region.column, region.columns};
    Line line;
    const auto compute_line = [&]<typename Kind>(const Kind& source) {
      if constexpr (!std::is_same_v<Kind, HeadsGrad>) compute(source, span, line);
    };
    std::visit(compute_line, args.source);
    if (args.weight_grads != nullptr) {
      store_weight_grad(std::get<ActivationGrad>(args.source), span, args.weight_grads);
    }
    float* const to = tile.values[row];
    visit_data(matrix.dtype, args.values, [&]<typename Value>(Value* values) {
      Value unwanted[Tile::kSize];
      Value* rounded = values ? values + span.row * matrix.shape.columns + span.column : unwanted;
      vectorised([=, &line] {
#pragma omp simd
        for (int i = 0; i < span.count; ++i) {
          store(line[i], rounded[i]);
          to[i] = widen(rounded[i]);
        }
      });
    });
    std::fill(to + region.columns, to + tile.columns, 0.0F);
  }
  tile.pad_rows(static_cast<int>(round_up(region.rows, kLanes)));
}

}  // namespace

Status fused(const FusedArgs& args, const ParallelFor& parallel_for) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  if (std::holds_alternative<HeadsGrad>(args.source)) {
    return Status::invalid_argument(
        "fused: source is a HeadsGrad, which a CPU lacks; call rotate_grad, and then quantize");
  }
  if (args.norm_epsilon) NARROWBIT_RETURN_IF_ERROR(norm(statistics_pass(args), parallel_for));
  const QuantizeArgs casts = casts_of(args);
  const AmaxArgs transformed{casts.input, nullptr, args.hadamard_rowwise_amax,
                             args.hadamard_columnwise_amax, args.groups};
  const auto pass = [&](const auto& visit) {
    const auto compute_and_visit = [&](const Region& source, const Region& region) {
      Tile tile(source.rows, static_cast<int>(round_up(source.columns, kLanes)));
      compute_tile(args, casts.input, source, tile);
      tile.pad_rows(region.rows);
      visit(region, tile);
    };
    for_each_tile_place(casts.input.shape, args.groups, parallel_for, compute_and_visit);
  };
  if (args.measured_peaks == nullptr) {
    prepare_results(casts);
    prepare_results(transformed);
    pass([&](const Region& region, Tile& tile) {
      if (transformed.hadamard_rowwise != nullptr || transformed.hadamard_columnwise != nullptr) {
        Tile copy = tile;
        merge_tile(transformed, region, copy);
      }
      quantize_tile(casts, region, tile);
    });
  }
  if (const std::vector<float> amaxes = check_guesses(casts); !amaxes.empty()) {
    pass(
        [&](const Region& region, Tile& tile) { recast_tile(casts, amaxes.data(), region, tile); });
  }
  return {};
}

}  // namespace narrowbit::cpu
