#include "xla/decode.h"

#include <optional>
#include <string>

namespace narrowbit::ffi {
namespace {

constexpr auto kOperand = Call::Side::kOperand;
constexpr auto kResult = Call::Side::kResult;

ConstView input(Call& call) {
  const View view = call.view(kOperand, "input");
  return {view.data, view.dtype, view.shape};
}

/// A result that is there if the attribute of its name is set.
float* optional_floats(Call& call, const std::string& name, int64_t count) {
  return call.flag(name) ? call.floats(kResult, name, count) : nullptr;
}

AmaxArgs decode_amax(Call& call) {
  AmaxArgs args{input(call)};
  const int64_t tensors = args.input.shape.tensors;
  args.plain = optional_floats(call, "plain", tensors);
  args.hadamard_rowwise = optional_floats(call, "hadamard_rowwise", tensors);
  args.hadamard_columnwise = optional_floats(call, "hadamard_columnwise", tensors);
  return args;
}

std::optional<Cast> decode_cast(Call& call, const std::string& name, const Shape& shape) {
  if (!call.has(name + "_element")) return std::nullopt;
  Cast cast{call.scaled(kResult, name, shape)};
  cast.margin = call.integer(name + "_margin");
  if (has_tensor_scale(cast.out.format.scaling)) {
    cast.amax = call.floats(kOperand, name + " amax", shape.tensors);
  }
  if (call.has(name + "_stream")) {
    cast.stream = call.integer(name + "_stream");
    cast.seed = static_cast<const uint32_t*>(
        call.array(kOperand, name + " seed", DataType::U32, 2 * shape.tensors));
  }
  return cast;
}

QuantizeArgs decode_quantize(Call& call) {
  QuantizeArgs args;
  args.input = input(call);
  const Shape& shape = args.input.shape;
  args.rowwise = decode_cast(call, "rowwise", shape);
  args.columnwise = decode_cast(call, "columnwise", shape.transposed());
  args.amax = optional_floats(call, "amax", shape.tensors);
  args.column_sums = optional_floats(
      call, "column_sums", shape.matrices() * ceil_div(shape.rows, kBandRows) * shape.columns);
  return args;
}

DequantizeArgs decode_dequantize(Call& call) {
  return {call.scaled(kOperand, "input", call.shape("input")), call.view(kResult, "out")};
}

MatmulArgs decode_matmul(Call& call) {
  MatmulArgs args{call.scaled(kOperand, "lhs", call.shape("lhs")),
                  call.scaled(kOperand, "rhs", call.shape("rhs")), call.view(kResult, "out")};
  if (call.flag("bias")) {
    args.bias = call.array(kOperand, "bias", data_type(args.out.dtype), args.out.shape.columns);
  }
  args.fast_accumulation = call.flag("fast_accumulation");
  args.capability = call.integer("capability");
  args.workspace_bytes =
      plan_matmul(args.lhs, args.rhs, args.out.dtype, args.capability).workspace_bytes;
  args.workspace = call.array(kResult, "workspace", DataType::U8, args.workspace_bytes);
  return args;
}

}  // namespace

const Decoder<AmaxArgs> kAmax{"amax", decode_amax};
const Decoder<QuantizeArgs> kQuantize{"quantize", decode_quantize};
const Decoder<DequantizeArgs> kDequantize{"dequantize", decode_dequantize};
const Decoder<MatmulArgs> kMatmul{"matmul", decode_matmul};

}  // namespace narrowbit::ffi
