#pragma once

#include <cstdint>
#include <limits>

#include "narrowbit/executor.h"
#include "narrowbit/format.h"
#include "narrowbit/status.h"

namespace narrowbit {

/// A side of a window that hides nothing.
inline constexpr int64_t kUnbounded = int64_t{1} << 40;

/// The log-sum-exp of a query that sees nothing: finite, so that merging partial results is safe.
inline constexpr float kEmptyLogSumExp = -0.7F * std::numeric_limits<float>::max();

inline constexpr int kMaxHeadWidth = 256;

/// How a [batch, query_heads, queries, keys] array is broadcast: each extent is the full one or 1.
/// All zero means that there is no such array.
struct PairShape {
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;

  [[nodiscard]] NARROWBIT_INLINE constexpr int64_t size() const {
    return batch * heads * queries * keys;
  }
  [[nodiscard]] NARROWBIT_INLINE constexpr int64_t index(int64_t b, int64_t h, int64_t q,
                                                         int64_t k) const {
    const int64_t matrix = (batch == 1 ? 0 : b) * heads + (heads == 1 ? 0 : h);
    return (matrix * queries + (queries == 1 ? 0 : q)) * keys + (keys == 1 ? 0 : k);
  }
};

/// All about an attention call but its buffers: enough to choose a kernel and size its workspace.
///
///   logit = softcap * tanh(scale * q.k / softcap) + bias
///
/// A query sees a key if their segment ids are equal and not 0, the mask is set, and
/// -window_left <= key position - query position <= window_right. Causality is window_right = 0.
/// Query head h reads key and value head h / (query_heads / key_heads).
struct AttentionSpec {
  int64_t batch = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t query_heads = 0;
  int64_t key_heads = 0;
  int64_t key_width = 0;
  int64_t value_width = 0;
  int64_t window_left = kUnbounded;
  int64_t window_right = kUnbounded;
  PairShape bias;
  PairShape mask;
  /// Backward only: the bias's shape or a less broadcast one. A GPU sums over broadcast axes in no
  /// fixed order, so there `deterministic` takes the full shape.
  PairShape bias_grad;
  DType dtype = DType::kBfloat16;
  DType bias_dtype = DType::kBfloat16;
  float scale = 1.0F;
  float softcap = 0.0F;  ///< 0 for none.
  float dropout_rate = 0.0F;
  bool has_tokens = false;     ///< Whether any segment ids or positions are given.
  bool deterministic = false;  ///< Whether the gradients must repeat bit for bit.
  /// Backward only: whether `query_grad_sums` is given. A back end that would gain nothing refuses.
  bool sums_query_grad = false;
  /// Whether a GPU may round the factors of float32 products to TF32, which is three times as fast.
  bool allows_tf32 = false;
  /// A promise that neither side has segment ids, and so no padding. It can shrink the workspace.
  bool lacks_segments = false;

  [[nodiscard]] NARROWBIT_INLINE constexpr int64_t group() const { return query_heads / key_heads; }
};

/// The tokens of one side, each array [batch, length].
/// Nothing depends on the rows of a padding token, be they NaN; their results are zeros.
struct Tokens {
  const int32_t* segments = nullptr;   ///< 0 is padding. Null stands for all 1.
  const int32_t* positions = nullptr;  ///< Null stands for the index.
};

/// Where a head and its first tokens lie in a larger call, whose dropout mask they then draw.
struct DropoutOrigin {
  uint32_t head;
  uint32_t query;  ///< A multiple of 16.
  uint32_t key;    ///< A multiple of 16.
};

/// What both passes read. Arrays are contiguous.
struct AttentionInputs {
  AttentionSpec spec;
  const void* query = nullptr;  ///< [batch, queries, query_heads, key_width]
  const void* key = nullptr;    ///< [batch, keys, key_heads, key_width]
  const void* value = nullptr;  ///< [batch, keys, key_heads, value_width]
  Tokens query_tokens;
  Tokens key_tokens;
  const void* bias = nullptr;
  const uint8_t* mask = nullptr;            ///< Nonzero is visible.
  const uint32_t* dropout_seeds = nullptr;  ///< [batch, 2], if spec.dropout_rate is not 0.
  void* workspace = nullptr;
  int64_t workspace_bytes = 0;
  /// [batch, query_heads], or null if the call is no part of a larger one.
  const DropoutOrigin* dropout_origins = nullptr;
};

/// A row's log-sum-exp in two parts. Their sum loses the second where a bias of -1e9, say, makes
/// the first huge. A row that sees nothing has -infinity and 0.
struct alignas(8) RowSoftmax {
  /// The largest visible logit, sinks excluded, rounded as the backward pass rounds it. On a GPU
  /// that is fma(scale, q.k, bias), or with a soft cap fma(softcap, tanh(...), bias).
  float max_logit;
  float log_sum;  ///< log_sum_exp - max_logit, computed without rounding log_sum_exp.
};

struct AttentionArgs {
  AttentionInputs inputs;
  /// [batch, query_heads], or null: one more logit for every query, which has no value.
  const float* sinks = nullptr;
  void* out = nullptr;  ///< [batch, queries, query_heads, value_width]
  /// [batch, query_heads, queries], sinks included and dropout not.
  float* log_sum_exp = nullptr;
  RowSoftmax* row_softmax = nullptr;  ///< [batch, query_heads, queries], or null.
};

struct AttentionBackwardArgs {
  AttentionInputs inputs;
  /// Null if the keys are one block of several. Then `log_sum_exp` is that over all the blocks, and
  /// `log_sum_exp_grad` is their -delta.
  const void* out = nullptr;
  const float* log_sum_exp = nullptr;
  const void* out_grad = nullptr;
  const float* log_sum_exp_grad = nullptr;  ///< Null stands for zeros.
  void* query_grad = nullptr;
  void* key_grad = nullptr;
  void* value_grad = nullptr;
  float* bias_grad = nullptr;  ///< Of shape spec.bias_grad.
  /// [batch, query_heads, queries]: out . out_grad - log_sum_exp_grad, with 0 for the first term
  /// at a padding query. A sink's gradient is the sum of -exp(sink - log_sum_exp) * delta.
  float* delta = nullptr;
  /// With spec.sums_query_grad: as many floats as the query has elements, in an order that the back
  /// end and the spec decide. They start as zeros, and each call adds its block's gradient.
  /// `query_grad` then gets the total so far, or is null.
  float* query_grad_sums = nullptr;
  /// The forward pass's, or null. Give it if there is a bias: then a probability is
  /// exp((logit - max_logit) - log_sum), which is right however large the bias is.
  const RowSoftmax* row_softmax = nullptr;
};

enum class Pass : int32_t { kForward, kBackward };

// Each back end has the same four functions. `check_attention` says why it cannot serve a call.

namespace cpu {
Status check_attention(const AttentionSpec& spec);
int64_t attention_workspace_bytes(const AttentionSpec& spec, Pass pass);
Status attention(const AttentionArgs& args, const ParallelFor& parallel_for);
Status attention_backward(const AttentionBackwardArgs& args, const ParallelFor& parallel_for);
}  // namespace cpu

namespace cuda {
Status check_attention(const AttentionSpec& spec);
int64_t attention_workspace_bytes(const AttentionSpec& spec, Pass pass);
Status attention(const AttentionArgs& args, Stream stream);
Status attention_backward(const AttentionBackwardArgs& args, Stream stream);
}  // namespace cuda

/// For compute capability 9.0 alone.
namespace hopper {
Status check_attention(const AttentionSpec& spec);
int64_t attention_workspace_bytes(const AttentionSpec& spec, Pass pass);
Status attention(const AttentionArgs& args, cuda::Stream stream);
Status attention_backward(const AttentionBackwardArgs& args, cuda::Stream stream);
}  // namespace hopper

}  // namespace narrowbit
