// A task takes whole rows, and walks along each in lines that stay in the first-level cache.
#include "cpu/cross_entropy.h"

#include <algorithm>
#include <cstdint>

#include "core/cross_entropy.h"
#include "core/cross_entropy_checks.h"
#include "cpu/dtypes.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace narrowbit::cpu {
namespace {

constexpr int kLineLength = 256;
using Line = float[kLineLength];

template <typename Value>
NARROWBIT_INLINE void load(const Value* logits, int count, Line& line) {
#pragma omp simd
  for (int i = 0; i < count; ++i) line[i] = widen(logits[i]);
  std::fill(line + count, std::end(line), 0.0F);
}

template <typename Value>
NARROWBIT_INLINE RowSummary summarize(const CrossEntropy& rows, const Value* logits, int label) {
  const int classes = classes_of(rows);
  const float softcap = rows.softcap;
  float largest = -kFloatMax;
  float of_label = 0.0F;
  double powers = 0.0;
  double total = 0.0;
  for (int column = 0; column < classes; column += kLineLength) {
    const int count = std::min(kLineLength, classes - column);
    Line line;
    load(logits + column, count, line);
    if (softcap != 0.0F) {
      for_each_lane<kLineLength>(0,
                                 [&](int i) { line[i] = capped<SoftmaxMath>(line[i], softcap); });
    }
    if (label >= column && label < column + count) of_label = line[label - column];

    const float earlier = largest;
#pragma omp simd reduction(max : largest)
    for (int i = 0; i < count; ++i) largest = line[i] > largest ? line[i] : largest;
    float line_powers = 0.0F;
    float line_total = 0.0F;
#pragma omp simd reduction(+ : line_powers, line_total)
    for (int i = 0; i < count; ++i) {
      line_powers += vector_exp(line[i] - largest);
      line_total += line[i];
    }
    powers = powers * vector_exp(earlier - largest) + line_powers;
    total += line_total;
  }
  return {largest, static_cast<float>(powers), of_label,
          rows.label_smoothing == 0.0F ? 0.0F : static_cast<float>(total)};
}

template <typename Value>
NARROWBIT_INLINE void write_gradient(const CrossEntropy& rows, const RowGradient& rule,
                                     const Value* logits, Value* gradient) {
  const auto columns = static_cast<int>(rows.logits.shape.columns);
  for (int column = 0; column < columns; column += kLineLength) {
    const int count = std::min(kLineLength, columns - column);
    Line line;
    load(logits + column, count, line);
    rule.apply<SoftmaxMath>(rows.softcap, column, line);
#pragma omp simd
    for (int i = 0; i < count; ++i) store(line[i], gradient[column + i]);
  }
}

template <typename Value>
void run_row(const CrossEntropyArgs& args, const Value* all_logits, int64_t row) {
  const CrossEntropy& rows = args.rows;
  const Shape& shape = rows.logits.shape;
  const int64_t tensor = row / (shape.batch * shape.rows);
  const Value* const logits = all_logits + row * shape.columns;
  RowSummary& summary = rows.summaries[row];
  if (!args.is_summarized) {
    const int label = label_column(rows, tensor, row);
    summary = vectorised([&] { return summarize(rows, logits, label); });
  }
  if (args.losses != nullptr) args.losses[row] = loss_of(rows, rows.labels[row], summary);
  if (args.gradient == nullptr) return;
  const RowGradient rule = RowGradient::of(rows, tensor, row, summary);
  Value* const gradient = static_cast<Value*>(args.gradient) + row * shape.columns;
  vectorised([&] { write_gradient(rows, rule, logits, gradient); });
}

}  // namespace

Status cross_entropy(const CrossEntropyArgs& args, const ParallelFor& parallel_for) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  const Shape& shape = args.rows.logits.shape;
  const auto run_rows = [&](int64_t begin, int64_t end) {
    visit_data(args.rows.logits, [&](const auto* logits) {
      for (int64_t row = begin; row < end; ++row) run_row(args, logits, row);
    });
  };
  for_each_run(shape.matrices() * shape.rows, shape.columns, parallel_for, run_rows);
  return {};
}

}  // namespace narrowbit::cpu
