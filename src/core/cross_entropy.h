// The arithmetic of the cross-entropy, in one copy for host and device.
// `Math::exp` and `Math::tanh` are the back end's.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/elementwise.h"
#include "core/scalar.h"
#include "narrowbit/cross_entropy.h"

namespace narrowbit {

/// The columns that are classes.
NARROWBIT_INLINE int classes_of(const CrossEntropy& rows) {
  return static_cast<int>(rows.logits.shape.columns) - rows.padding;
}

NARROWBIT_INLINE int vocabulary_of(const CrossEntropy& rows) {
  return classes_of(rows) + rows.other_classes;
}

/// The column of a row's label, or -1 if no column is its class. Rows count through all matrices.
NARROWBIT_INLINE int label_column(const CrossEntropy& rows, int64_t tensor, int64_t row) {
  const int64_t first = rows.first_class == nullptr ? 0 : rows.first_class[tensor];
  const int64_t column = rows.labels[row] - first;
  return column >= 0 && column < classes_of(rows) ? static_cast<int>(column) : -1;
}

template <typename Math>
NARROWBIT_INLINE float capped(float logit, float softcap) {
  return multiply(softcap, Math::tanh(multiply(logit, 1.0F / softcap)));
}

NARROWBIT_INLINE float loss_of(const CrossEntropy& rows, int label, const RowSummary& summary) {
  if (label < 0) return 0.0F;
  if (label >= vocabulary_of(rows)) return quiet_nan();
  // The largest logit is subtracted first, since its sum with the logarithm would lose digits.
  const float logarithm = logf(summary.powers);
  const float smoothing = rows.label_smoothing;
  const float mean = summary.total / static_cast<float>(vocabulary_of(rows));
  const float log_sum = summary.largest + logarithm;
  return logarithm + (1.0F - smoothing) * (summary.largest - summary.of_label) +
         smoothing * (summary.largest - mean) + rows.z_loss * log_sum * log_sum;
}

/// A row's gradient. Two kernels compute it and must agree, so every rounding is spelled out.
struct RowGradient {
  float largest;
  float of_power;  ///< The factor of exp(logit - largest).
  float of_class;  ///< What every class loses.
  float of_label;  ///< What the label's class loses besides.
  int label_column;
  int columns;  ///< The gradient is 0 from here on.

  NARROWBIT_INLINE static RowGradient of(const CrossEntropy& rows, int64_t tensor, int64_t row,
                                         const RowSummary& summary) {
    const int label = rows.labels[row];
    float weight = rows.weights == nullptr ? 1.0F : rows.weights[row];
    if (label >= vocabulary_of(rows)) weight = quiet_nan();
    const float log_sum = summary.largest + logf(summary.powers);
    return {summary.largest,
            weight * (1.0F + multiply(2.0F * rows.z_loss, log_sum)) / summary.powers,
            weight * rows.label_smoothing / static_cast<float>(vocabulary_of(rows)),
            weight * (1.0F - rows.label_smoothing),
            narrowbit::label_column(rows, tensor, row),
            label < 0 ? 0 : classes_of(rows)};
  }

  /// Replaces the logits from `column` on by their gradients.
  template <typename Math, int kCount>
  NARROWBIT_INLINE void apply(float softcap, int column, float (&values)[kCount]) const {
    const int label = label_column - column;
    const int count = columns - column;
    if (softcap != 0.0F) {
      NARROWBIT_EACH
      for (int i = 0; i < kCount; ++i) {
        const float unit = Math::tanh(multiply(values[i], 1.0F / softcap));
        const float of_capped =
            plain<Math>(multiply(softcap, unit)) - (i == label ? of_label : 0.0F);
        values[i] = i < count ? multiply(of_capped, 1.0F - multiply(unit, unit)) : 0.0F;
      }
      return;
    }
    NARROWBIT_EACH
    for (int i = 0; i < kCount; ++i) values[i] = plain<Math>(values[i]);
    if (count >= kCount && (label < 0 || label >= kCount)) return;
    NARROWBIT_EACH
    for (int i = 0; i < kCount; ++i) {
      values[i] = i < count ? values[i] - (i == label ? of_label : 0.0F) : 0.0F;
    }
  }

  /// For a class that is not the label.
  template <typename Math>
  [[nodiscard]] NARROWBIT_INLINE float plain(float logit) const {
#ifdef __CUDA_ARCH__
    return fmaf(Math::exp(logit - largest), of_power, -of_class);
#else
    return Math::exp(logit - largest) * of_power - of_class;
#endif
  }
};

}  // namespace narrowbit
