#include "core/checks.h"

#include <gmock/gmock.h>

#include <cstring>

#include "core/attention_checks.h"
#include "core/hopper_plan.h"
#include "core/ragged_plan.h"
#include "narrowbit/swiglu_matmul.h"
#include "support/formats.h"
#include "support/minifloat.h"

namespace narrowbit::test {
namespace {

/// The checks look at addresses only, so one small array stands for every buffer.
alignas(kBufferAlignment) float buffer[8];

constexpr Shape kShape{2, 3, 20, 40};

ScaledView scaled(Format format, const Shape& shape) {
  return {format, false, shape, reinterpret_cast<uint8_t*>(buffer), buffer, buffer};
}

AmaxArgs valid_amax() { return {{buffer, DType::kBfloat16, kShape}, buffer}; }

QuantizeArgs valid_quantize() {
  return {valid_amax().input, Cast{scaled(kFp8, kShape), buffer},
          Cast{scaled(kNvfp4, kShape.transposed()), buffer}};
}

DequantizeArgs valid_dequantize() {
  return {scaled(kNvfp4, kShape), {buffer, DType::kFloat32, {2, 3, 24, 64}}};
}

MatmulArgs valid_matmul() {
  return {.lhs = scaled(kFp8, kShape),
          .rhs = scaled(kFp8, {2, 3, 30, 40}),
          .out = {buffer, DType::kBfloat16, {2, 3, 20, 30}},
          .bias = buffer,
          .capability = 90,
          .workspace = buffer,
          .workspace_bytes = int64_t{1} << 30};
}

/// The arguments of a ragged matmul on the cuda back end.
struct RaggedCall : RaggedMatmulArgs {
  ValueOperands& values() { return std::get<ValueOperands>(operands); }
  ScaledOperands& casts() { return std::get<ScaledOperands>(operands); }

  friend Status check(const RaggedCall& call) {
    return check(call, cuda::plan_ragged_matmul(call));
  }
};

/// 200 rows in 3 groups, which take 512 banded rows, go from 37 columns to 21.
RaggedCall valid_ragged(Ragged ragged, bool quantized) {
  const bool rows = ragged == Ragged::kRows;
  RaggedCall call{
      {.ragged = ragged,
       .groups = {reinterpret_cast<int32_t*>(buffer), 3, 200},
       .out = {buffer, DType::kFloat32, rows ? Shape{1, 1, 200, 21} : Shape{3, 1, 37, 21}},
       .workspace = buffer,
       .workspace_bytes = int64_t{1} << 30}};
  if (quantized) {
    call.operands =
        ScaledOperands{scaled(kNvfp4, rows ? Shape{1, 1, 512, 37} : Shape{1, 1, 37, 512}),
                       scaled(kRowBlocks, rows ? Shape{3, 1, 21, 37} : Shape{1, 1, 21, 512})};
  } else {
    call.operands =
        ValueOperands{{buffer, DType::kFloat16, {1, 1, 200, 40}},
                      {buffer, DType::kFloat16, rows ? Shape{3, 1, 37, 24} : Shape{1, 1, 200, 24}}};
  }
  return call;
}

AttentionSpec valid_spec() {
  return {.batch = 2,
          .queries = 5,
          .keys = 7,
          .query_heads = 6,
          .key_heads = 3,
          .key_width = 16,
          .value_width = 8,
          .bias = {1, 6, 5, 7},
          .mask = {2, 1, 1, 7},
          .bias_grad = {2, 6, 5, 7},
          .dropout_rate = 0.5F};
}

/// The arguments of one of attention's passes, for a back end that needs 32 bytes of workspace.
template <typename Args>
struct AttentionCall : Args {
  friend Status check(const AttentionCall& call) { return check(call, 32); }
};

AttentionCall<AttentionArgs> valid_attention() {
  const AttentionInputs inputs{.spec = valid_spec(),
                               .query = buffer,
                               .key = buffer,
                               .value = buffer,
                               .bias = buffer,
                               .mask = reinterpret_cast<uint8_t*>(buffer),
                               .dropout_seeds = reinterpret_cast<uint32_t*>(buffer),
                               .workspace = buffer,
                               .workspace_bytes = 32};
  return {{inputs, nullptr, buffer, buffer}};
}

AttentionCall<AttentionBackwardArgs> valid_attention_backward() {
  return {{valid_attention().inputs, buffer, buffer, buffer, nullptr, buffer, buffer, buffer,
           buffer, buffer}};
}

/// Whether valid arguments pass, but after `change` are refused with `words` in the message.
template <typename Args, typename Change>
testing::AssertionResult refused(Args args, const char* words, const Change& change) {
  if (!check(args).ok()) return testing::AssertionFailure() << check(args).message();
  change(args);
  const Status status = check(args);
  if (status.code() == Status::Code::kInvalidArgument &&
      status.message().find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the message is \"" << status.message() << '"';
}

#define EXPECT_REFUSED(valid, change, words) \
  EXPECT_TRUE(refused(valid, words, [](auto& args) { change; }))

TEST(Checks, RefuseBadViews) {
  EXPECT_REFUSED(valid_amax(), args.input.data = nullptr, "amax: input has null data");
  EXPECT_REFUSED(valid_amax(), args.input.data = buffer + 1, "align the buffer to 16 bytes");
  EXPECT_REFUSED(valid_amax(), args.input.dtype = static_cast<DType>(3), "has dtype 3");
  EXPECT_REFUSED(valid_amax(), args.input.dtype = static_cast<DType>(-1), "has dtype -1");
}

TEST(Checks, RefuseBadShapes) {
  EXPECT_REFUSED(valid_amax(), args.input.shape.batch = -1, "has shape [2, -1, 20, 40]");
  EXPECT_REFUSED(valid_amax(), args.input.shape.rows = kMaxExtent + 1, "keep each extent");
  EXPECT_FALSE(check("x", Shape{kMaxExtent, kMaxExtent, kMaxExtent, kMaxExtent}).ok());
  EXPECT_FALSE(check("x", Shape{0, 1, kMaxExtent, kMaxExtent}).ok());
  EXPECT_TRUE(check("x", Shape{1, 1, kMaxExtent, 1024}).ok());
}

TEST(Checks, RefuseBadGroupsAndResultsOfRaggedMatmuls) {
  for (const Ragged ragged : {Ragged::kRows, Ragged::kDepth}) {
    const RaggedCall valid = valid_ragged(ragged, false);
    EXPECT_REFUSED(valid, args.ragged = static_cast<Ragged>(2), "ragged_matmul: ragged is 2");
    EXPECT_REFUSED(valid, args.groups.sizes = nullptr, "ragged_matmul: groups has null sizes");
    EXPECT_REFUSED(valid, args.groups.count = -1, "groups has count -1");
    EXPECT_REFUSED(valid, args.groups.rows = kMaxExtent, "banded_rows()");
    EXPECT_REFUSED(valid, args.out.shape.tensors = 2, "out has shape [2, 1,");
    EXPECT_REFUSED(valid, args.out.shape.columns = -1, "keep each extent");
    EXPECT_REFUSED(valid, args.out.dtype = static_cast<DType>(3), "out has dtype 3");
    EXPECT_REFUSED(valid, args.out.data = buffer + 1, "out has data at");
  }
}

TEST(Checks, RefuseBadValuesInRaggedMatmuls) {
  const RaggedCall rows = valid_ragged(Ragged::kRows, false);
  const RaggedCall depth = valid_ragged(Ragged::kDepth, false);
  for (const RaggedCall& valid : {rows, depth}) {
    EXPECT_REFUSED(valid, args.values().lhs.dtype = DType::kBfloat16, "make both kBfloat16");
    EXPECT_REFUSED(valid, args.values().lhs.dtype = args.values().rhs.dtype = DType::kFloat32,
                   "make both kBfloat16");
    EXPECT_REFUSED(valid, args.values().lhs.shape.columns = 37, "must be [1, 1, 200, 40]");
    EXPECT_REFUSED(valid, args.values().lhs.shape.rows = 199, "must be [1, 1, 200, 40]");
    EXPECT_REFUSED(valid, args.values().rhs.shape.columns = 32, "rhs has shape");
    EXPECT_REFUSED(valid, args.values().rhs.data = nullptr, "rhs has null data");
  }
  EXPECT_REFUSED(rows, args.values().rhs.shape.tensors = 2, "must be [3, 1, 37, 24]");
  EXPECT_REFUSED(rows, args.values().rhs_depth_last = true, "must be [3, 1, 21, 40]");
  EXPECT_REFUSED(depth, args.values().rhs_depth_last = true, "clear it");
}

TEST(Checks, RefuseBadCastsInRaggedMatmuls) {
  const RaggedCall rows = valid_ragged(Ragged::kRows, true);
  const RaggedCall depth = valid_ragged(Ragged::kDepth, true);
  for (const RaggedCall& valid : {rows, depth}) {
    EXPECT_REFUSED(valid, args.casts().rhs.hadamard = true, "only rhs has the Hadamard transform");
    EXPECT_REFUSED(valid, args.casts().lhs.format.element = Element::kE4M3, "pair kE2M1");
    EXPECT_REFUSED(valid, args.casts().lhs.tensor_scales = nullptr, "lhs has null tensor_scales");
    EXPECT_REFUSED(valid, args.casts().lhs.codes = nullptr, "lhs has null codes");
    EXPECT_REFUSED(valid, args.casts().rhs.scales = nullptr, "rhs has null scales");
    EXPECT_REFUSED(valid, args.casts().rhs.shape.columns = INT64_MAX, "keep each extent");
    EXPECT_REFUSED(valid, args.casts().rhs_depth_last = false, "that takes per-tensor formats");
    EXPECT_REFUSED(valid, args.workspace_bytes = 1024, "plan_ragged_matmul asks for");
    EXPECT_REFUSED(valid, args.workspace = nullptr, "workspace has null data");
  }
  EXPECT_REFUSED(rows, args.casts().lhs.shape.rows = 200, "must be [1, 1, 512, 37]");
  EXPECT_REFUSED(rows, args.casts().rhs.shape.columns = 40, "must be [3, 1, 21, 37]");
  EXPECT_REFUSED(depth, args.casts().rhs.shape.columns = 200, "must be [1, 1, 21, 512]");
}

TEST(Checks, RefuseBadSwigluMatmuls) {
  const SwigluMatmulArgs valid{.operands = {.lhs = {.dtype = DType::kBfloat16}},
                               .x = {buffer, DType::kBfloat16, {1, 1, 200, 48}},
                               .row_weights = buffer,
                               .activated = buffer};
  EXPECT_REFUSED(valid, args.x.dtype = DType::kFloat16, "make both kBfloat16");
  EXPECT_REFUSED(valid, args.x.shape.columns = 40, "pad each half of its columns");
  EXPECT_REFUSED(valid, args.row_weights = nullptr, "null row_weights");
  EXPECT_REFUSED(valid, args.operands.rhs_depth_last = true, "null weight_grads");
}

TEST(RaggedPlan, NeedsNoWorkspaceForValues) {
  const RaggedMatmulPlan plan = cuda::plan_ragged_matmul(valid_ragged(Ragged::kRows, false));
  EXPECT_FALSE(plan.widen);
  EXPECT_EQ(plan.workspace_bytes, 0);
}

TEST(RaggedPlan, WidensBothOperandsToTheShorterPaddedDepth) {
  const RaggedMatmulPlan plan = cuda::plan_ragged_matmul(valid_ragged(Ragged::kRows, true));
  EXPECT_TRUE(plan.widen);
  EXPECT_EQ(plan.workspace_bytes, 2 * 512 * 64 + round_up(2 * 3 * 21 * 64, 1024));
}

TEST(Checks, AcceptNullBuffersForEmptyArrays) {
  const Shape empty{1, 1, 0, 40};
  EXPECT_TRUE(check(QuantizeArgs{{.shape = empty}, Cast{{.format = kMxfp8, .shape = empty}}}).ok());
}

TEST(Checks, AcceptExactlyTheKnownFormats) {
  for (int element = -1; element < 5; ++element) {
    for (int scaling = -1; scaling < 8; ++scaling) {
      const Format format{static_cast<Element>(element), static_cast<Scaling>(scaling)};
      const bool known = testing::Value(kFormats, testing::Contains(format));
      EXPECT_EQ(check("x", format).ok(), known) << element << ", " << scaling;
    }
  }
}

TEST(Checks, RefuseBadCasts) {
  const QuantizeArgs valid = valid_quantize();
  EXPECT_REFUSED(valid, args.input.data = nullptr, "quantize: input has null data");
  EXPECT_REFUSED(valid, args.rowwise->out.format.element = Element::kE2M1, "pair kE2M1 with");
  EXPECT_REFUSED(valid, args.rowwise->out.codes = nullptr, "rowwise has null codes");
  EXPECT_REFUSED(valid, ++args.rowwise->out.codes, "rowwise has codes at");
  EXPECT_REFUSED(valid, args.columnwise->out.scales = nullptr, "columnwise has null scales");
  EXPECT_REFUSED(valid, args.rowwise->out.tensor_scales = nullptr, "null tensor_scales");
  EXPECT_REFUSED(valid, args.columnwise->amax = nullptr, "columnwise has a null amax");
  EXPECT_REFUSED(valid, args.rowwise->out.shape.rows = 21, "it must be [2, 3, 20, 40]");
  EXPECT_REFUSED(valid, args.columnwise->out.shape = kShape, "it must be [2, 3, 40, 20]");
}

TEST(Checks, RefuseMarginsThatWouldNotApply) {
  EXPECT_REFUSED(valid_quantize(), args.rowwise->margin = 127, "has margin 127");
  EXPECT_REFUSED(valid_quantize(), args.rowwise->margin = -127, "has margin -127");
  EXPECT_REFUSED(valid_quantize(), args.columnwise->margin = 1, "takes at most 0");
}

TEST(Checks, RefuseBadDequantizations) {
  const DequantizeArgs valid = valid_dequantize();
  EXPECT_REFUSED(valid, args.input.scales = nullptr, "dequantize: input has null scales");
  EXPECT_REFUSED(valid, args.out.data = nullptr, "dequantize: out has null data");
  EXPECT_REFUSED(valid, args.out.dtype = DType::kFloat16, "out is float16");
  EXPECT_REFUSED(valid, args.out.shape.tensors = 1, "must fit [2, 3, 24, 64]");
  EXPECT_REFUSED(valid, args.out.shape.batch = 4, "must fit");
  EXPECT_REFUSED(valid, args.out.shape.rows = 25, "must fit");
  EXPECT_REFUSED(valid, args.out.shape.columns = 72, "must fit");
  EXPECT_REFUSED(valid, args.out.shape.columns = 60, "a multiple of 8 wide");
}

TEST(Checks, RefuseOperandsThatDisagree) {
  const MatmulArgs valid = valid_matmul();
  EXPECT_REFUSED(valid, args.lhs.tensor_scales = nullptr, "lhs has null tensor_scales");
  EXPECT_REFUSED(valid, args.rhs.codes = nullptr, "rhs has null codes");
  EXPECT_REFUSED(valid, args.rhs.shape.columns = 41, "they must agree");
  EXPECT_REFUSED(valid, args.rhs.shape.batch = 1, "they must agree");
  EXPECT_REFUSED(valid, args.rhs.shape.tensors = 3, "they must agree");
  EXPECT_REFUSED(valid, args.lhs.hadamard = true, "only lhs has the Hadamard transform");
  EXPECT_REFUSED(valid, args.rhs.hadamard = true, "only rhs has the Hadamard transform");
}

TEST(Checks, RefuseAProductTooLargeToPlan) {
  MatmulArgs args = valid_matmul();
  args.lhs.shape = args.rhs.shape = {1 << 16, 1, kMaxExtent, 0};
  EXPECT_THAT(check(args).message(), testing::HasSubstr("the product has shape"));
  EXPECT_EQ(plan_matmul(args.lhs, args.rhs, DType::kBfloat16, 90).workspace_bytes, 0);
  EXPECT_EQ(hopper::plan_matmul(args.lhs, args.rhs, DType::kBfloat16).workspace_bytes, 0);
  EXPECT_FALSE(hopper::beats_cublaslt(args.lhs, args.rhs));
}

TEST(RaggedPlan, AsksNothingForMoreGroupsThanTheOperandsCouldHave) {
  for (const Ragged ragged : {Ragged::kRows, Ragged::kDepth}) {
    RaggedCall call = valid_ragged(ragged, true);
    call.groups.count = kMaxExtent;
    call.casts().lhs = call.casts().rhs = scaled(kMxfp8, {1, 1, kMaxExtent, 1 << 16});
    const RaggedMatmulPlan plan = hopper::plan_ragged_matmul(call);
    EXPECT_EQ(plan.workspace_bytes, 0);
    EXPECT_FALSE(check(call, plan).ok());
  }
}

TEST(Checks, RefuseMatmulsThatDepartFromTheirPlan) {
  const MatmulArgs valid = valid_matmul();
  EXPECT_REFUSED(valid, args.out.shape.columns = 32, "plan_matmul asks for [2, 3, 20, 30]");
  EXPECT_REFUSED(valid, (args.capability = 80, args.out.dtype = DType::kFloat16), "and dtype 2");
  EXPECT_REFUSED(valid, args.out.dtype = DType::kFloat32, "this plan takes no bias");
  EXPECT_REFUSED(valid, args.bias = buffer + 1, "bias has data at");
  EXPECT_REFUSED(valid, args.ceilings = buffer, "this plan gives no ceilings");
  EXPECT_REFUSED(valid, args.workspace_bytes = 8, "workspace_bytes is 8");
  EXPECT_REFUSED(valid, args.workspace = nullptr, "workspace has null data");
}

TEST(Checks, RefuseBadAttentionShapes) {
  EXPECT_REFUSED(valid_spec(), args.queries = -1, "query has shape [2, -1, 6, 16]");
  EXPECT_REFUSED(valid_spec(), args.keys = (1 << 30) + 1, "the lengths are 5 and 1073741825");
  EXPECT_REFUSED(valid_spec(), args.key_heads = 4, "6 query heads and 4 key heads");
  EXPECT_REFUSED(valid_spec(), args.key_heads = 0, "6 query heads and 0 key heads");
  EXPECT_REFUSED(valid_spec(), args.key_width = 257, "width is 257; use 1 to 256");
  EXPECT_REFUSED(valid_spec(), args.value_width = 0, "width is 0");
  EXPECT_REFUSED(valid_spec(), args.bias.heads = 3, "bias has shape [1, 3, 5, 7]");
  EXPECT_REFUSED(valid_spec(), args.mask.keys = 0, "must broadcast to [2, 6, 5, 7]");
  EXPECT_REFUSED(valid_spec(), args.bias_grad.queries = 7, "bias_grad has shape");
  EXPECT_REFUSED(valid_spec(), args.bias = {}, "bias has none");
}

TEST(Checks, RefuseBadAttentionOptions) {
  EXPECT_REFUSED(valid_spec(), args.window_left = kUnbounded + 1, "a side of the window");
  EXPECT_REFUSED(valid_spec(), args.window_right = -kUnbounded - 1, "a side of the window");
  EXPECT_REFUSED(valid_spec(), args.dtype = static_cast<DType>(3), "members of DType");
  EXPECT_REFUSED(valid_spec(), args.bias_dtype = static_cast<DType>(-1), "members of DType");
  EXPECT_REFUSED(valid_spec(), std::memset(&args.sums_query_grad, 2, 1), "each be 0 or 1");
  EXPECT_REFUSED(valid_spec(), args.scale = kInfinity, "scale is inf");
  EXPECT_REFUSED(valid_spec(), args.softcap = -1, "softcap -1");
  EXPECT_REFUSED(valid_spec(), args.softcap = kNan, "must be finite");
  EXPECT_REFUSED(valid_spec(), args.dropout_rate = 1, "dropout_rate is 1");
  EXPECT_REFUSED(valid_spec(), args.dropout_rate = -0.5F, "dropout_rate is -0.5");
  EXPECT_REFUSED(valid_spec(), args.dropout_rate = kNan, "dropout_rate is");
}

TEST(Checks, RefuseBadAttentionBuffers) {
  const auto forward = valid_attention();
  const int32_t ids[1] = {};
  auto with_tokens = forward;
  with_tokens.inputs.key_tokens.positions = ids;
  with_tokens.inputs.spec.has_tokens = true;
  EXPECT_REFUSED(with_tokens, args.inputs.spec.has_tokens = false, "set spec.has_tokens");
  with_tokens.inputs.query_tokens.segments = ids;
  EXPECT_REFUSED(with_tokens, args.inputs.spec.lacks_segments = true, "clear spec.lacks_segments");
  EXPECT_REFUSED(forward, args.inputs.workspace_bytes = 31, "asks for 32");
  EXPECT_REFUSED(forward, args.inputs.workspace = nullptr, "null workspace");
  EXPECT_REFUSED(forward, args.inputs.key = buffer + 1, "align the buffer");
  EXPECT_REFUSED(forward, args.inputs.bias = nullptr, "null bias");
  EXPECT_REFUSED(forward, args.inputs.mask = nullptr, "null mask");
  EXPECT_REFUSED(forward, args.inputs.dropout_seeds = nullptr, "null dropout_seeds");
  EXPECT_REFUSED(forward, args.log_sum_exp = nullptr, "null log_sum_exp");
  const auto backward = valid_attention_backward();
  EXPECT_REFUSED(backward, args.inputs.query = nullptr, "null query");
  EXPECT_REFUSED(backward, args.out_grad = nullptr, "null out_grad");
  EXPECT_REFUSED(backward, args.value_grad = nullptr, "null value_grad");
  EXPECT_REFUSED(backward, args.bias_grad = nullptr, "null bias_grad");
  EXPECT_REFUSED(backward, args.delta = nullptr, "null delta");
  EXPECT_REFUSED(backward, (args.out = nullptr, args.log_sum_exp_grad = nullptr), "null out");
  EXPECT_REFUSED(backward, args.query_grad = nullptr, "null query_grad");
  EXPECT_REFUSED(backward, args.inputs.spec.sums_query_grad = true, "null query_grad_sums");
  EXPECT_REFUSED(backward, args.query_grad_sums = args.delta, "set spec.sums_query_grad");
}

}  // namespace
}  // namespace narrowbit::test
