#include "xla/decode.h"

#include <algorithm>
#include <optional>
#include <string>
#include <variant>

#include "core/checks.h"
#include "core/random.h"
#include "narrowbit/ceilings.h"

namespace narrowbit::ffi {
namespace {

constexpr auto kOperand = Call::Side::kOperand;
constexpr auto kResult = Call::Side::kResult;

ConstView values(Call& call, const std::string& name) {
  const View view = call.view(kOperand, name);
  return {view.data, view.dtype, view.shape};
}

std::optional<Groups> optional_groups(Call& call) {
  return call.has("groups") ? std::optional(call.groups()) : std::nullopt;
}

/// A result that is there if the attribute of its name is set.
float* optional_floats(Call& call, const std::string& name, int64_t count) {
  return call.flag(name) ? call.floats(kResult, name, count) : nullptr;
}

int64_t band_sums(const Shape& shape, int band_rows) {
  return shape.matrices() * ceil_div(shape.rows, band_rows) * shape.columns;
}

RowAmax optional_row_amax(Call& call, const std::string& name, int64_t count) {
  if (!call.optional_flag(name)) return {};
  return {call.floats(kResult, name, count), call.flag(name + "_hadamard")};
}

AmaxArgs decode_amax(Call& call) {
  AmaxArgs args{.input = values(call, "input"), .groups = optional_groups(call)};
  const int64_t tensors = tensor_count(args.input.shape, args.groups);
  args.plain = optional_floats(call, "plain", tensors);
  args.hadamard_rowwise = optional_floats(call, "hadamard_rowwise", tensors);
  args.hadamard_columnwise = optional_floats(call, "hadamard_columnwise", tensors);
  const Shape& shape = args.input.shape;
  args.rowwise = optional_row_amax(call, "rowwise", rowwise_amax_count(shape, args.groups));
  args.columnwise =
      optional_row_amax(call, "columnwise", columnwise_amax_count(shape, args.groups));
  return args;
}

std::optional<Cast> decode_cast(Call& call, const std::string& name, const Shape& shape,
                                const std::optional<Groups>& groups) {
  if (!call.has(name + "_element")) return std::nullopt;
  Cast cast{call.scaled(kResult, name, shape, groups)};
  cast.margin = call.integer(name + "_margin");
  cast.is_guess = call.optional_flag(name + "_is_guess");
  if (cast.is_guess) cast.whole_size = call.integer(name + "_whole_size");
  if (call.optional_flag(name + "_checked_amax")) {
    cast.checked_amax = call.floats(kResult, name + " checked amax", tensor_count(shape, groups));
  }
  if (call.has(name + "_sharing"))
    cast.sharing = static_cast<Sharing>(call.integer(name + "_sharing"));
  if (has_tensor_scale(cast.out.format.scaling)) {
    cast.amax = call.floats(kOperand, name + " amax", tensor_count(shape, groups));
  } else if (cast.out.format.scaling == Scaling::kRow) {
    const int64_t sets = groups && name == "columnwise" ? groups->count : shape.matrices();
    cast.amax = call.floats(kOperand, name + " amax", sets * shape.rows);
  }
  if (call.has(name + "_stream")) {
    cast.stream = call.integer(name + "_stream");
    cast.seed = static_cast<const uint32_t*>(
        call.array(kOperand, name + " seed", DataType::U32, 2 * shape.tensors));
  }
  if (call.optional_flag(name + "_origins")) {
    cast.origins = static_cast<const uint32_t*>(
        call.array(kOperand, name + " origins", DataType::U32, Origins{nullptr, shape}.size()));
  }
  return cast;
}

/// An array of peaks that is there if the attribute of its name is set.
Peak* optional_peaks(Call& call, Call::Side side, const std::string& name, int64_t tensors) {
  if (!call.optional_flag(name)) return nullptr;
  constexpr int64_t kMembers = sizeof(Peak) / sizeof(float);
  return static_cast<Peak*>(call.array(side, name, DataType::F32, kMembers * tensors));
}

/// For a call that only checks guesses, whose last operands are the measured peaks and then the
/// copies as they were written. Returns those peaks.
template <typename Args>
const Peak* decode_check(Call& call, Args& args, int64_t tensors) {
  const Peak* const peaks = optional_peaks(call, kOperand, "measured_peak", tensors);
  if (peaks == nullptr) return nullptr;
  for (std::optional<Cast>* cast : {&args.rowwise, &args.columnwise}) {
    if (!cast->has_value()) continue;
    const ScaledView& out = (*cast)->out;
    const int64_t bytes = out.shape.matrices() * out.layout().code_bytes();
    call.start_as(out.codes, call.array(kOperand, "codes", DataType::U8, bytes), bytes);
    call.floats(kOperand, "tensor scales", tensors);  // The check stores them all anew.
  }
  return peaks;
}

QuantizeArgs decode_quantize(Call& call) {
  QuantizeArgs args;
  args.input = values(call, "input");
  args.groups = optional_groups(call);
  const Shape shape = copy_shape(args.input.shape, args.groups);
  args.rowwise = decode_cast(call, "rowwise", shape, args.groups);
  args.columnwise = decode_cast(call, "columnwise", shape.transposed(), args.groups);
  args.peaks = optional_peaks(call, kResult, "peak", tensor_count(shape, args.groups));
  args.column_sums = optional_floats(call, "column_sums", band_sums(shape, kBandRows));
  args.measured_peaks = decode_check(call, args, tensor_count(shape, args.groups));
  return args;
}

DequantizeArgs decode_dequantize(Call& call) {
  return {call.scaled(kOperand, "input", call.shape("input")), call.view(kResult, "out")};
}

void* array_like(Call& call, Call::Side side, const std::string& name, const ConstView& like) {
  return call.array(side, name, data_type(like.dtype), like.shape.size());
}

void* norm_parameter(Call& call, Call::Side side, const std::string& name, const Normalized& norm) {
  const Shape& shape = norm.x.shape;
  return call.array(side, name, data_type(norm.parameter_dtype), shape.tensors * shape.columns);
}

Normalized decode_normalized(Call& call, Call::Side statistics) {
  Normalized norm{.x = values(call, "x"),
                  .parameter_dtype = static_cast<DType>(call.integer("parameter_dtype"))};
  const int64_t rows = norm.x.shape.matrices() * norm.x.shape.rows;
  norm.scale = norm_parameter(call, kOperand, "scale", norm);
  if (call.flag("bias")) norm.bias = norm_parameter(call, kOperand, "bias", norm);
  if (call.flag("mean")) norm.mean = call.floats(statistics, "mean", rows);
  norm.inverse_deviation = call.floats(statistics, "inverse_deviation", rows);
  return norm;
}

NormArgs decode_norm(Call& call) {
  NormArgs args{decode_normalized(call, kResult), call.real("epsilon")};
  if (call.flag("values")) args.values = array_like(call, kResult, "values", args.norm.x);
  args.amax = optional_floats(call, "amax", args.norm.x.shape.tensors);
  return args;
}

NormGradArgs decode_norm_grad(Call& call) {
  NormGradArgs args{decode_normalized(call, kOperand)};
  const int64_t sums = band_sums(args.norm.x.shape, kNormBandRows);
  args.dy = array_like(call, kOperand, "dy", args.norm.x);
  args.dx = array_like(call, kResult, "dx", args.norm.x);
  args.scale_grad = norm_parameter(call, kResult, "scale_grad", args.norm);
  if (call.flag("bias_sums"))
    args.bias_grad = norm_parameter(call, kResult, "bias_grad", args.norm);
  args.scale_sums = call.floats(kResult, "scale_sums", sums);
  args.bias_sums = optional_floats(call, "bias_sums", sums);
  if (call.flag("residual")) {
    args.residual_grad = array_like(call, kOperand, "residual_grad", args.norm.x);
  }
  return args;
}

Heads decode_heads(Call& call, const ConstView& x) {
  Heads heads{x, call.integer("members"), call.integer("features"), call.flag("splits")};
  heads.is_by_member = call.flag("by_member");
  const Shape& shape = x.shape;
  if (call.flag("scales")) {
    heads.scales = call.floats(kOperand, "scales", shape.tensors * 2 * heads.features);
    heads.epsilon = call.real("epsilon");
  }
  if (!call.has("pairs")) return heads;
  Rotation& rotation = heads.rotation;
  rotation = {call.integer("pairs"), call.integer("offset"), nullptr, call.real("amplitude")};
  rotation.is_interleaved = call.flag("interleaved");
  // JAX has no float64 by default.
  rotation.frequencies = static_cast<const double*>(
      call.array(kOperand, "frequencies", DataType::U32, int64_t{2} * rotation.pairs));
  if (call.flag("positions")) {
    rotation.positions = static_cast<const int32_t*>(
        call.array(kOperand, "positions", DataType::S32, shape.matrices() * shape.rows));
  }
  return heads;
}

template <typename Void>
SplitHeads<Void> decode_split_heads(Call& call, Call::Side side, const Heads& heads) {
  const ConstView& x = heads.x;
  if (!heads.splits) return {array_like(call, side, "query", x)};
  const int64_t of_member = x.shape.size() / std::max(heads.members, 1);
  const DataType type = data_type(x.dtype);
  const int64_t of_queries = x.shape.size() - 2 * of_member;
  return {heads.members > 2 ? call.array(side, "query", type, of_queries) : nullptr,
          call.array(side, "key", type, of_member), call.array(side, "value", type, of_member)};
}

RotateArgs decode_rotate(Call& call) {
  const Heads heads = decode_heads(call, values(call, "x"));
  return {heads, decode_split_heads<void>(call, kResult, heads)};
}

RotateGradArgs decode_rotate_grad(Call& call) {
  const View dx = call.view(kResult, "dx");
  ConstView x{nullptr, dx.dtype, dx.shape};
  if (call.flag("scales")) x.data = array_like(call, kOperand, "x", x);
  const Heads heads = decode_heads(call, x);
  RotateGradArgs args{heads, decode_split_heads<const void>(call, kOperand, heads), dx.data};
  if (call.flag("scales")) {
    const int64_t bands = x.shape.matrices() * ceil_div(x.shape.rows, kHeadBandRows);
    args.scale_sums = call.floats(kResult, "scale_sums", bands * 2 * heads.features);
  }
  return args;
}

CrossEntropy decode_rows_of_logits(Call& call, Call::Side summaries) {
  CrossEntropy rows{.logits = values(call, "logits")};
  const Shape& shape = rows.logits.shape;
  const int64_t count = shape.matrices() * shape.rows;
  const auto integers = [&](const std::string& name, int64_t size) {
    return static_cast<const int32_t*>(call.array(kOperand, name, DataType::S32, size));
  };
  rows.labels = integers("labels", count);
  rows.weights = call.floats(kOperand, "weights", count);
  rows.first_class = integers("first_class", shape.tensors);
  rows.summaries = static_cast<RowSummary*>(call.array(
      summaries, "summaries", DataType::F32, count * int64_t{sizeof(RowSummary) / sizeof(float)}));
  rows.softcap = call.real("softcap");
  rows.z_loss = call.real("z_loss");
  rows.label_smoothing = call.real("label_smoothing");
  rows.padding = call.integer("padding");
  rows.other_classes = call.integer("other_classes");
  return rows;
}

CrossEntropyArgs decode_cross_entropy(Call& call) {
  const bool is_summarized = !call.flag("summaries");
  CrossEntropyArgs args{decode_rows_of_logits(call, is_summarized ? kOperand : kResult),
                        is_summarized};
  const ConstView& logits = args.rows.logits;
  args.losses = optional_floats(call, "losses", logits.shape.matrices() * logits.shape.rows);
  if (call.flag("gradient")) args.gradient = array_like(call, kResult, "gradient", logits);
  return args;
}

Gathered decode_gathered(Call& call) {
  Gathered gathered{.x = values(call, "x"), .rows = call.integer("gathered_rows")};
  gathered.indices =
      static_cast<const int32_t*>(call.array(kOperand, "indices", DataType::S32, gathered.rows));
  gathered.copies = call.integer("copies");
  gathered.inverse = static_cast<const int32_t*>(
      call.array(kOperand, "inverse", DataType::S32, gathered.x.shape.rows * gathered.copies));
  return gathered;
}

/// The values' gradient comes first, and gives the shape.
HeadsGrad decode_heads_grad(Call& call) {
  const ConstView value = values(call, "value");
  ConstView x{nullptr, value.dtype, value.shape};
  x.shape.columns *= call.integer("members");
  const Heads heads = decode_heads(call, x);
  const int64_t queries = x.shape.size() - 2 * value.shape.size();
  return {heads,
          {call.array(kOperand, "query", data_type(x.dtype), queries),
           array_like(call, kOperand, "key", value), value.data}};
}

/// The ceilings of matrices of `shape`, which are there if the attribute of their name is set.
void* optional_ceilings(Call& call, Call::Side side, const std::string& name, const Shape& shape) {
  if (!call.optional_flag(name)) return nullptr;
  return call.array(side, name, DataType::BF16, ceilings_shape(shape).size());
}

Source decode_source(Call& call) {
  if (call.has("gathered_rows")) return decode_gathered(call);
  if (call.has("members")) return decode_heads_grad(call);
  if (call.has("z_loss")) return LogitsGrad{decode_rows_of_logits(call, kOperand)};
  if (call.has("epsilon")) return decode_normalized(call, kResult);
  if (!call.has("function")) return decode_normalized(call, kOperand);
  Activated activated{values(call, "x"),
                      {static_cast<Nonlinearity>(call.integer("function")), call.flag("gated"),
                       call.real("alpha"), call.real("limit"), call.real("offset")}};
  if (const Shape& shape = activated.x.shape; call.optional_flag("row_weights")) {
    activated.row_weights = call.floats(kOperand, "row_weights", shape.matrices() * shape.rows);
  }
  if (!call.flag("gradient")) return activated;
  return ActivationGrad{activated, array_like(call, kOperand, "dy", matrix_of(activated))};
}

FusedArgs decode_fused(Call& call) {
  FusedArgs args;
  args.source = decode_source(call);
  if (call.has("epsilon")) args.norm_epsilon = call.real("epsilon");
  const ConstView matrix = matrix_of(args.source);
  args.groups = optional_groups(call);
  const Shape shape = copy_shape(matrix.shape, args.groups);
  const int64_t tensors = tensor_count(shape, args.groups);
  // A call names only the results that it has.
  const auto floats = [&](const std::string& name, int64_t count) {
    return call.optional_flag(name) ? call.floats(kResult, name, count) : nullptr;
  };
  if (call.optional_flag("values")) args.values = array_like(call, kResult, "values", matrix);
  args.rowwise = decode_cast(call, "rowwise", shape, args.groups);
  args.columnwise = decode_cast(call, "columnwise", shape.transposed(), args.groups);
  args.amax = floats("plain", tensors);
  args.peaks = optional_peaks(call, kResult, "peak", tensors);
  args.hadamard_rowwise_amax = floats("hadamard_rowwise", tensors);
  args.hadamard_columnwise_amax = floats("hadamard_columnwise", tensors);
  args.column_sums = floats("column_sums", band_sums(shape, kBandRows));
  if (const auto* activated = std::get_if<Activated>(&args.source)) {
    args.x_ceilings = optional_ceilings(call, kOperand, "ceilings", activated->x.shape);
  }
  if (const auto* grad = std::get_if<ActivationGrad>(&args.source)) {
    const Shape of = matrix_of(grad->of).shape;
    args.x_ceilings = optional_ceilings(call, kOperand, "ceilings", matrix.shape);
    args.dy_ceilings = optional_ceilings(call, kOperand, "ceilings", of);
    args.weight_grads =
        floats("weight_grads", ceil_div(of.columns, kWeightGradColumns) * of.matrices() * of.rows);
  }
  args.measured_peaks = decode_check(call, args, tensors);
  return args;
}

/// Each back end holds the size against its own plan.
template <typename Args>
void take_workspace(Call& call, Args& args) {
  const auto workspace = call.bytes("workspace");
  args.workspace = workspace.data();
  args.workspace_bytes = std::ssize(workspace);
}

/// For a kernel that overwrites the codes.
void take_updated_codes(Call& call, ScaledView& operand) {
  const int64_t bytes = operand.shape.matrices() * operand.layout().code_bytes();
  operand.codes = static_cast<uint8_t*>(call.updated(operand.codes, "codes", DataType::U8, bytes));
}

MatmulArgs decode_matmul(Call& call) {
  MatmulArgs args{call.scaled(kOperand, "lhs", call.shape("lhs")),
                  call.scaled(kOperand, "rhs", call.shape("rhs")), call.view(kResult, "out")};
  if (call.flag("bias")) {
    args.bias = call.array(kOperand, "bias", data_type(args.out.dtype), args.out.shape.columns);
  }
  args.fast_accumulation = call.flag("fast_accumulation");
  args.capability = call.integer("capability");
  if (call.optional_flag("residual")) {
    args.residual =
        call.array(kOperand, "residual", data_type(args.out.dtype), args.out.shape.size());
  }
  args.ceilings = optional_ceilings(call, kResult, "ceilings", args.out.shape);
  take_workspace(call, args);
  args.may_overwrite_rhs = call.optional_flag("overwrites_rhs");
  if (args.may_overwrite_rhs) take_updated_codes(call, args.rhs);
  return args;
}

RaggedMatmulArgs decode_ragged_matmul(Call& call) {
  RaggedMatmulArgs args;
  args.ragged = static_cast<Ragged>(call.integer("ragged"));
  args.groups = call.groups();
  if (call.has("lhs_element")) {
    args.operands = ScaledOperands{call.scaled(kOperand, "lhs", call.shape("lhs"), args.groups),
                                   call.scaled(kOperand, "rhs", call.shape("rhs"), args.groups),
                                   call.flag("rhs_depth_last")};
  } else {
    args.operands =
        ValueOperands{values(call, "lhs"), values(call, "rhs"), call.flag("rhs_depth_last")};
  }
  args.out = call.view(kResult, "out");
  args.fast_accumulation = call.flag("fast_accumulation");
  take_workspace(call, args);
  args.may_overwrite_codes = call.flag("overwrites_codes");
  if (auto* scaled = std::get_if<ScaledOperands>(&args.operands);
      scaled != nullptr && args.may_overwrite_codes) {
    take_updated_codes(call, scaled->lhs);
    if (args.ragged == Ragged::kRows) take_updated_codes(call, scaled->rhs);
  }
  return args;
}

HeadLossArgs decode_head_loss(Call& call) {
  HeadLossArgs args;
  args.x = values(call, "x");
  args.kernel = values(call, "kernel");
  const int64_t rows = args.x.shape.rows;
  args.transposed = call.flag("transposed");
  args.labels = static_cast<const int32_t*>(call.array(kOperand, "labels", DataType::S32, rows));
  args.weights = call.floats(kOperand, "weights", rows);
  args.z_loss = call.real("z_loss");
  args.padding = call.integer("padding");
  args.losses = call.floats(kResult, "losses", rows);
  args.gradient = call.view(kResult, "gradient");
  args.factors = call.floats(kResult, "factors", rows);
  args.scaled_x = array_like(call, kResult, "scaled_x", args.x);
  args.remainders = array_like(call, kResult, "remainders", args.x);
  args.remainder_classes =
      static_cast<int32_t*>(call.array(kResult, "remainder_classes", DataType::S32, rows));
  take_workspace(call, args);
  return args;
}

SwigluMatmulArgs decode_swiglu_matmul(Call& call) {
  SwigluMatmulArgs args;
  args.groups = call.groups();
  args.operands = {values(call, "lhs"), values(call, "rhs"), call.flag("rhs_depth_last")};
  args.row_weights = call.floats(kOperand, "row_weights", args.groups.rows);
  take_workspace(call, args);
  const int64_t width = call.integer("width");
  if (call.flag("activated")) {
    args.activated = call.array(kResult, "activated", DataType::BF16, args.groups.rows * width);
  }
  if (args.is_gradient()) {
    const int64_t terms = args.groups.rows * ceil_div(width, kWeightGradColumns);
    args.weight_grads = call.floats(kResult, "weight_grads", terms);
  }
  args.x = call.view(kResult, "x");
  if (args.is_gradient()) {
    const ConstView x{args.x.data, args.x.dtype, args.x.shape};
    call.start_as(args.x.data, array_like(call, kOperand, "x", x),
                  x.shape.size() * size_of(x.dtype));
  }
  return args;
}

FewRowsArgs decode_few_rows(Call& call) {
  FewRowsArgs args;
  args.groups = optional_groups(call);
  if (call.has("lhs_element")) {
    args.lhs = call.scaled(kOperand, "lhs", call.shape("lhs"), args.groups);
  } else {
    args.lhs = values(call, "lhs");
  }
  if (call.has("cast_element")) {
    args.cast = {static_cast<Element>(call.integer("cast_element")),
                 static_cast<Scaling>(call.integer("cast_scaling"))};
  }
  args.rhs = call.scaled(kOperand, "rhs", call.shape("rhs"));
  args.out = call.view(kResult, "out");
  if (call.flag("bias")) {
    args.bias = call.array(kOperand, "bias", data_type(args.out.dtype), args.out.shape.columns);
  }
  take_workspace(call, args);
  return args;
}

}  // namespace

const Decoder<AmaxArgs> kAmax{"amax", decode_amax};
const Decoder<QuantizeArgs> kQuantize{"quantize", decode_quantize};
const Decoder<DequantizeArgs> kDequantize{"dequantize", decode_dequantize};
const Decoder<NormArgs> kNorm{"norm", decode_norm};
const Decoder<NormGradArgs> kNormGrad{"norm_grad", decode_norm_grad};
const Decoder<CrossEntropyArgs> kCrossEntropy{"cross_entropy", decode_cross_entropy};
const Decoder<HeadLossArgs> kHeadLoss{"head_loss", decode_head_loss};
const Decoder<RotateArgs> kRotate{"rotate", decode_rotate};
const Decoder<RotateGradArgs> kRotateGrad{"rotate_grad", decode_rotate_grad};
const Decoder<FusedArgs> kFused{"fused", decode_fused};
const Decoder<MatmulArgs> kMatmul{"matmul", decode_matmul};
const Decoder<RaggedMatmulArgs> kRaggedMatmul{"ragged_matmul", decode_ragged_matmul};
const Decoder<SwigluMatmulArgs> kSwigluMatmul{"swiglu_matmul", decode_swiglu_matmul};
const Decoder<FewRowsArgs> kFewRows{"few_rows_matmul", decode_few_rows};

}  // namespace narrowbit::ffi
