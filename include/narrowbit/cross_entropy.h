// The softmax cross-entropy of rows of logits, and its gradient. A head's loss runs it on one chunk
// of tokens at a time, between that chunk's matmuls, so that no array of all logits exists.
#pragma once

#include <cstdint>

#include "narrowbit/executor.h"
#include "narrowbit/status.h"
#include "narrowbit/tensor.h"

namespace narrowbit {

/// All that a row's loss and gradient need of its capped logits.
struct RowSummary {
  float largest;
  float powers;    ///< The sum of exp(logit - largest).
  float of_label;  ///< The label's logit, or 0 if another shard has its class.
  float total;     ///< The sum of the logits, with label smoothing; else 0.
};

/// Rows of logits, and what defines their losses. With p = softmax(z), a row's loss is
///
///   -(1 - label_smoothing) log p[label] - label_smoothing mean(log p) + z_loss logsumexp(z)^2.
///
/// A negative label makes the loss and the gradient 0, and one past the vocabulary makes them NaN.
struct CrossEntropy {
  ConstView logits;
  const int32_t* labels = nullptr;  ///< One per row.
  const float* weights = nullptr;   ///< One per row, a factor of its gradient. Null for ones.
  RowSummary* summaries = nullptr;  ///< One per row.
  float softcap = 0.0F;             ///< Unless 0, z = softcap * tanh(logits / softcap).
  float z_loss = 0.0F;
  float label_smoothing = 0.0F;
  int32_t padding = 0;  ///< The last columns, which are no classes. Their gradient is 0.
  /// For a shard of the vocabulary: how many classes the other shards have, and for each tensor
  /// the class of the first column.
  int32_t other_classes = 0;
  const int32_t* first_class = nullptr;
};

/// Writes the summaries of `rows`, and each other result that is not null.
struct CrossEntropyArgs {
  CrossEntropy rows;
  /// Reads the summaries instead. Shards of a vocabulary first write theirs, then merge them, and
  /// call again with this set.
  bool is_summarized = false;
  float* losses = nullptr;  ///< One per row, without its weight.
  /// With the shape and dtype of the logits, whose buffer it may take. `fused` casts it unwritten.
  void* gradient = nullptr;
};

namespace cpu {
Status cross_entropy(const CrossEntropyArgs& args, const ParallelFor& parallel_for);
}

namespace cuda {
Status cross_entropy(const CrossEntropyArgs& args, Stream stream);
}

}  // namespace narrowbit
