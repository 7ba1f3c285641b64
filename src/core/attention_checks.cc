#include "core/attention_checks.h"

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

#include "core/checks.h"

namespace narrowbit {
namespace {

constexpr const char* kOp = "attention:";

/// Leaves room to add a tile to an index in 32 bits.
constexpr int64_t kMaxLength = int64_t{1} << 30;

struct Buffer {
  const char* name;
  const void* data;
  int64_t size;
};

Status check_buffers(std::initializer_list<Buffer> buffers) {
  for (const Buffer& buffer : buffers) {
    NARROWBIT_RETURN_IF_ERROR(
        check_buffer("attention: a call", buffer.name, buffer.data, buffer.size));
  }
  return {};
}

Status check_pairs(const char* name, const PairShape& shape, const AttentionSpec& spec) {
  const Shape given{shape.batch, shape.heads, shape.queries, shape.keys};
  const Shape full{spec.batch, spec.query_heads, spec.queries, spec.keys};
  const auto fits = [&](int64_t Shape::* extent) {
    return given.*extent == 1 || given.*extent == full.*extent;
  };
  if (given == Shape{0, 0, 0, 0}) return {};
  if (fits(&Shape::tensors) && fits(&Shape::batch) && fits(&Shape::rows) && fits(&Shape::columns)) {
    return check(kOp, given);
  }
  return Status::invalid_argument(kOp, ' ', name, " has shape ", given, "; it must broadcast to ",
                                  full);
}

bool is_dtype(DType dtype) { return dtype >= DType::kBfloat16 && dtype <= DType::kFloat32; }

/// A spec crosses from Python as bytes, and a bool that holds 2 can test both true and false.
bool is_flag(const bool& flag) {
  uint8_t byte = 0;
  std::memcpy(&byte, &flag, sizeof(byte));
  return byte <= 1;
}

Status check_inputs(const AttentionInputs& inputs, int64_t workspace_bytes) {
  const AttentionSpec& spec = inputs.spec;
  const bool has_segments =
      inputs.query_tokens.segments != nullptr || inputs.key_tokens.segments != nullptr;
  const bool has_tokens = has_segments || inputs.query_tokens.positions != nullptr ||
                          inputs.key_tokens.positions != nullptr;
  if (has_tokens && !spec.has_tokens) {
    return Status::invalid_argument(kOp,
                                    " segment ids or positions are given; set spec.has_tokens");
  }
  if (has_segments && spec.lacks_segments)
    return Status::invalid_argument(kOp, " segment ids are given; clear spec.lacks_segments");
  if (inputs.workspace_bytes < workspace_bytes) {
    return Status::invalid_argument(kOp, " workspace_bytes is ", inputs.workspace_bytes,
                                    "; attention_workspace_bytes asks for ", workspace_bytes);
  }
  const int64_t key_rows = spec.batch * spec.keys * spec.key_heads;
  return check_buffers(
      {{"query", inputs.query, spec.batch * spec.queries * spec.query_heads},
       {"key", inputs.key, key_rows},
       {"value", inputs.value, key_rows},
       {"bias", inputs.bias, spec.bias.size()},
       {"mask", inputs.mask, spec.mask.size()},
       {"dropout_seeds", inputs.dropout_seeds, spec.dropout_rate > 0 ? spec.batch : 0},
       {"workspace", inputs.workspace, workspace_bytes}});
}

}  // namespace

Status check(const AttentionSpec& spec) {
  NARROWBIT_RETURN_IF_ERROR(
      check("attention: query", Shape{spec.batch, spec.queries, spec.query_heads, spec.key_width}));
  NARROWBIT_RETURN_IF_ERROR(
      check("attention: value", Shape{spec.batch, spec.keys, spec.key_heads, spec.value_width}));
  if (spec.queries > kMaxLength || spec.keys > kMaxLength) {
    return Status::invalid_argument(kOp, " the lengths are ", spec.queries, " and ", spec.keys,
                                    "; keep each within ", kMaxLength);
  }
  if (spec.key_heads == 0 || spec.query_heads == 0 || spec.query_heads % spec.key_heads != 0) {
    return Status::invalid_argument(kOp, " there are ", spec.query_heads, " query heads and ",
                                    spec.key_heads,
                                    " key heads; make the first a positive multiple of the second");
  }
  for (const int64_t width : {spec.key_width, spec.value_width}) {
    if (width < 1 || width > kMaxHeadWidth) {
      return Status::invalid_argument(kOp, " a head's width is ", width, "; use 1 to ",
                                      kMaxHeadWidth);
    }
  }
  for (const int64_t side : {spec.window_left, spec.window_right}) {
    if (side < -kUnbounded || side > kUnbounded) {
      return Status::invalid_argument(kOp, " a side of the window is ", side,
                                      "; use kUnbounded at most");
    }
  }
  if (!is_dtype(spec.dtype) || !is_dtype(spec.bias_dtype)) {
    return Status::invalid_argument(kOp, " dtype and bias_dtype must be members of DType");
  }
  if (!is_flag(spec.has_tokens) || !is_flag(spec.deterministic) || !is_flag(spec.sums_query_grad) ||
      !is_flag(spec.allows_tf32) || !is_flag(spec.lacks_segments)) {
    return Status::invalid_argument(kOp,
                                    " has_tokens, deterministic, sums_query_grad, allows_tf32 and "
                                    "lacks_segments must each be 0 or 1");
  }
  if (!std::isfinite(spec.scale) || !std::isfinite(spec.softcap) || spec.softcap < 0) {
    return Status::invalid_argument(kOp, " scale is ", spec.scale, " and softcap ", spec.softcap,
                                    "; both must be finite, and softcap not negative");
  }
  if (std::isnan(spec.dropout_rate) || spec.dropout_rate < 0 || spec.dropout_rate >= 1) {
    return Status::invalid_argument(kOp, " dropout_rate is ", spec.dropout_rate,
                                    "; use 0 or more, below 1");
  }
  NARROWBIT_RETURN_IF_ERROR(check_pairs("bias", spec.bias, spec));
  NARROWBIT_RETURN_IF_ERROR(check_pairs("mask", spec.mask, spec));
  NARROWBIT_RETURN_IF_ERROR(check_pairs("bias_grad", spec.bias_grad, spec));
  if (spec.bias_grad.size() > 0 && spec.bias.size() == 0) {
    return Status::invalid_argument(kOp, " bias_grad has a shape, but bias has none; give both");
  }
  return {};
}

Status check(const AttentionArgs& args, int64_t workspace_bytes) {
  NARROWBIT_RETURN_IF_ERROR(check_inputs(args.inputs, workspace_bytes));
  const AttentionSpec& spec = args.inputs.spec;
  const int64_t rows = spec.batch * spec.queries * spec.query_heads;
  return check_buffers({{"out", args.out, rows}, {"log_sum_exp", args.log_sum_exp, rows}});
}

Status check(const AttentionBackwardArgs& args, int64_t workspace_bytes) {
  NARROWBIT_RETURN_IF_ERROR(check_inputs(args.inputs, workspace_bytes));
  const AttentionSpec& spec = args.inputs.spec;
  const int64_t rows = spec.batch * spec.queries * spec.query_heads;
  const int64_t key_rows = spec.batch * spec.keys * spec.key_heads;
  const bool takes_delta = args.out == nullptr && args.log_sum_exp_grad != nullptr;
  const bool only_sums = args.query_grad == nullptr && spec.sums_query_grad;
  if (args.query_grad_sums != nullptr && !spec.sums_query_grad) {
    return Status::invalid_argument(kOp, " query_grad_sums is given; set spec.sums_query_grad");
  }
  return check_buffers({{"out", args.out, takes_delta ? 0 : rows},
                        {"log_sum_exp", args.log_sum_exp, rows},
                        {"out_grad", args.out_grad, rows},
                        {"query_grad", args.query_grad, only_sums ? 0 : rows},
                        {"query_grad_sums", args.query_grad_sums, spec.sums_query_grad ? rows : 0},
                        {"key_grad", args.key_grad, key_rows},
                        {"value_grad", args.value_grad, key_rows},
                        {"bias_grad", args.bias_grad, spec.bias_grad.size()},
                        {"delta", args.delta, rows}});
}

}  // namespace narrowbit
