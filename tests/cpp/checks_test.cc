#include "core/checks.h"

#include <gmock/gmock.h>

#include "support/formats.h"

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
          .out = {buffer, DType::kBfloat16, {2, 3, 20, 32}},
          .bias = buffer,
          .capability = 90,
          .workspace = buffer,
          .workspace_bytes = int64_t{1} << 30};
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

TEST(Checks, RefuseMatmulsThatDepartFromTheirPlan) {
  const MatmulArgs valid = valid_matmul();
  EXPECT_REFUSED(valid, args.out.shape.columns = 30, "plan_matmul asks for [2, 3, 20, 32]");
  EXPECT_REFUSED(valid, (args.capability = 80, args.out.dtype = DType::kFloat16), "and dtype 2");
  EXPECT_REFUSED(valid, args.out.dtype = DType::kFloat32, "this plan takes no bias");
  EXPECT_REFUSED(valid, args.bias = buffer + 1, "bias has data at");
  EXPECT_REFUSED(valid, args.workspace_bytes = 8, "workspace_bytes is 8");
  EXPECT_REFUSED(valid, args.workspace = nullptr, "workspace has null data");
}

}  // namespace
}  // namespace narrowbit::test
