#include "core/fused_checks.h"

#include <cstdint>
#include <utility>
#include <variant>

#include "core/checks.h"
#include "core/cross_entropy_checks.h"
#include "core/rotary.h"

namespace narrowbit {
namespace {

/// A GPU covers a row with one launch.
constexpr int64_t kMaxNormColumns = int64_t{1} << 24;

Status check_optional(const char* name, const void* data, int64_t size) {
  return data == nullptr ? Status{} : check_buffer(name, "data", data, size);
}

Status check_source(const char* name, const Normalized& norm) {
  NARROWBIT_RETURN_IF_ERROR(check(name, norm.x));
  const Shape& shape = norm.x.shape;
  if (shape.columns == 0 || shape.columns > kMaxNormColumns) {
    return Status::invalid_argument(name, " has shape ", shape, "; a norm takes from 1 to ",
                                    kMaxNormColumns, " columns");
  }
  if (norm.parameter_dtype < DType::kBfloat16 || norm.parameter_dtype > DType::kFloat32) {
    return Status::invalid_argument(name, " has parameter_dtype ",
                                    static_cast<int>(norm.parameter_dtype),
                                    "; use a member of DType");
  }
  NARROWBIT_RETURN_IF_ERROR(check_buffer(name, "scale", norm.scale, shape.size()));
  if (norm.bias != nullptr) {
    NARROWBIT_RETURN_IF_ERROR(check_buffer(name, "bias", norm.bias, shape.size()));
  }
  return check_buffer(name, "inverse_deviation", norm.inverse_deviation, shape.size());
}

Status check_source(const char* name, const Activated& source) {
  NARROWBIT_RETURN_IF_ERROR(check(name, source.x));
  const Activation& activation = source.activation;
  if (activation.function < Nonlinearity::kGelu || activation.function > Nonlinearity::kSigmoid) {
    return Status::invalid_argument(name, " has function ", static_cast<int>(activation.function),
                                    "; use a member of Nonlinearity");
  }
  if (activation.gated && source.x.shape.columns % 2 != 0) {
    return Status::invalid_argument(name, " has shape ", source.x.shape,
                                    "; a gated activation needs an even number of columns");
  }
  if (activation.alpha != 1.0F && activation.function != Nonlinearity::kSilu) {
    return Status::invalid_argument(name, " has alpha ", activation.alpha, "; only kSilu has one");
  }
  if (activation.offset != 0.0F && !activation.gated) {
    return Status::invalid_argument(name, " has offset ", activation.offset, "; set gated too");
  }
  if (activation.limit > 0.0F) return {};
  return Status::invalid_argument(name, " has limit ", activation.limit, "; make it positive");
}

Status check_source(const char* name, const ActivationGrad& source) {
  NARROWBIT_RETURN_IF_ERROR(check_source(name, source.of));
  return check_buffer(name, "dy", source.dy, source.of.x.shape.size());
}

Status check_source(const char* name, const LogitsGrad& source) { return check(name, source.of); }

Status check_source(const char* name, const Gathered& source) {
  NARROWBIT_RETURN_IF_ERROR(check(name, source.x));
  NARROWBIT_RETURN_IF_ERROR(check(name, matrix_of(source).shape));
  if (source.x.shape.matrices() != 1) {
    return Status::invalid_argument(name, " has shape ", source.x.shape,
                                    "; gather from a single matrix");
  }
  if (source.rows == 0 || source.indices != nullptr) return {};
  return Status::invalid_argument(name, " has null indices; pass ", source.rows);
}

Status check_source(const char* name, const HeadsGrad& source) {
  NARROWBIT_RETURN_IF_ERROR(check(name, source.of, source.dy));
  return check(name, matrix_of(source).shape);
}

Status check_groups(const FusedArgs& args, const Shape& shape) {
  if (!args.groups) return {};
  NARROWBIT_RETURN_IF_ERROR(check("fused: groups", *args.groups));
  if (const Shape divided{1, 1, args.groups->rows, shape.columns}; shape != divided) {
    return Status::invalid_argument("fused: source has shape ", shape, "; its groups divide ",
                                    divided);
  }
  if (args.values == nullptr) return {};
  return Status::invalid_argument("fused: values is given with groups; ask for it without them");
}

Status check_weight_grads(const FusedArgs& args) {
  const auto* grad = std::get_if<ActivationGrad>(&args.source);
  if (args.weight_grads == nullptr || (grad != nullptr && grad->of.row_weights != nullptr)) {
    return {};
  }
  return Status::invalid_argument("fused: weight_grads is given, but the source has none; pass an ",
                                  "ActivationGrad with row_weights");
}

Status check_ceilings(const FusedArgs& args) {
  if (args.x_ceilings == nullptr && args.dy_ceilings == nullptr) return {};
  const auto* grad = std::get_if<ActivationGrad>(&args.source);
  const Activated* of = grad == nullptr ? std::get_if<Activated>(&args.source) : &grad->of;
  if (of == nullptr || of->row_weights != nullptr || args.groups) {
    return Status::invalid_argument("fused: ceilings are given, which serve only an activation ",
                                    "without groups and row weights; pass null");
  }
  if (args.x_ceilings != nullptr && (args.dy_ceilings != nullptr) == (grad != nullptr)) return {};
  return Status::invalid_argument("fused: the ceilings do not match the source; pass x_ceilings, ",
                                  "and for a gradient dy_ceilings too");
}

Status check_norm_epsilon(const FusedArgs& args) {
  if (!args.norm_epsilon) return {};
  if (std::holds_alternative<Normalized>(args.source)) return check(statistics_pass(args));
  return Status::invalid_argument("fused: norm_epsilon is ", *args.norm_epsilon,
                                  ", but the source is no norm; pass a Normalized");
}

}  // namespace

ConstView matrix_of(const Source& source) {
  ConstView matrix;
  if (const auto* norm = std::get_if<Normalized>(&source)) {
    matrix = norm->x;
  } else if (const auto* activated = std::get_if<Activated>(&source)) {
    matrix = activated->x;
    matrix.shape.columns /= activated->activation.gated ? 2 : 1;
  } else if (const auto* loss = std::get_if<LogitsGrad>(&source)) {
    matrix = loss->of.logits;
  } else if (const auto* gathered = std::get_if<Gathered>(&source)) {
    matrix = gathered->x;
    matrix.shape.rows = gathered->rows;
  } else if (const auto* heads = std::get_if<HeadsGrad>(&source)) {
    matrix = heads->of.x;
    matrix.shape.rows *= std::exchange(matrix.shape.batch, 1);
  } else {
    matrix = std::get<ActivationGrad>(source).of.x;
  }
  matrix.data = nullptr;
  return matrix;
}

QuantizeArgs casts_of(const FusedArgs& args) {
  return {matrix_of(args.source), args.rowwise, args.columnwise, args.amax,
          args.column_sums,       args.groups,  args.peaks,      args.measured_peaks};
}

NormArgs statistics_pass(const FusedArgs& args) {
  return {std::get<Normalized>(args.source), args.norm_epsilon.value_or(0.0F)};
}

Shape band_sums_shape(const NormGradArgs& args) {
  const Shape& x = args.norm.x.shape;
  return {x.tensors, 1, x.batch * ceil_div(x.rows, kNormBandRows), x.columns};
}

Status check(const NormArgs& args) {
  NARROWBIT_RETURN_IF_ERROR(check_source("norm: input", args.norm));
  NARROWBIT_RETURN_IF_ERROR(check_optional("norm: values", args.values, args.norm.x.shape.size()));
  if (args.epsilon >= 0.0F) return {};
  return Status::invalid_argument("norm: epsilon is ", args.epsilon, "; pass 0 or more");
}

Status check(const NormGradArgs& args) {
  constexpr const char* kName = "norm_grad: input";
  NARROWBIT_RETURN_IF_ERROR(check_source(kName, args.norm));
  const int64_t size = args.norm.x.shape.size();
  NARROWBIT_RETURN_IF_ERROR(check_buffer(kName, "dy", args.dy, size));
  NARROWBIT_RETURN_IF_ERROR(check_buffer("norm_grad: dx", "data", args.dx, size));
  NARROWBIT_RETURN_IF_ERROR(check_buffer("norm_grad: scale_sums", "data", args.scale_sums, size));
  NARROWBIT_RETURN_IF_ERROR(check_optional("norm_grad: residual_grad", args.residual_grad, size));
  if (args.bias_grad == nullptr)
    return check_optional("norm_grad: bias_sums", args.bias_sums, size);
  return check_buffer("norm_grad: bias_sums", "data", args.bias_sums, size);
}

Status check(const FusedArgs& args) {
  NARROWBIT_RETURN_IF_ERROR(std::visit(
      [](const auto& source) { return check_source("fused: source", source); }, args.source));
  const Shape matrix = matrix_of(args.source).shape;
  NARROWBIT_RETURN_IF_ERROR(check_optional("fused: values", args.values, matrix.size()));
  NARROWBIT_RETURN_IF_ERROR(check_groups(args, matrix));
  NARROWBIT_RETURN_IF_ERROR(check_weight_grads(args));
  NARROWBIT_RETURN_IF_ERROR(check_ceilings(args));
  NARROWBIT_RETURN_IF_ERROR(check_norm_epsilon(args));
  const Shape shape = copy_shape(matrix, args.groups);
  const int64_t tensors = tensor_count(matrix, args.groups);
  if (args.rowwise) {
    NARROWBIT_RETURN_IF_ERROR(check_cast("fused: rowwise", *args.rowwise, shape, tensors));
  }
  if (args.columnwise) {
    NARROWBIT_RETURN_IF_ERROR(
        check_cast("fused: columnwise", *args.columnwise, shape.transposed(), tensors));
  }
  if (args.measured_peaks != nullptr &&
      (args.values != nullptr || args.weight_grads != nullptr ||
       args.hadamard_rowwise_amax != nullptr || args.hadamard_columnwise_amax != nullptr)) {
    return Status::invalid_argument("fused: measured_peaks is given with values, weight_grads or ",
                                    "a Hadamard amax; ask the first call for those");
  }
  return check_peaks("fused", casts_of(args));
}

}  // namespace narrowbit
