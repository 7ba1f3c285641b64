#include "core/checks.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iterator>
#include <optional>

#include "core/guess.h"
#include "core/matmul_plan.h"

namespace narrowbit {
namespace {

constexpr int kMaxMargin = 126;

template <typename Void>
Status check_view(const char* name, const BasicView<Void>& view) {
  if (view.dtype < DType::kBfloat16 || view.dtype > DType::kFloat32) {
    return Status::invalid_argument(name, " has dtype ", static_cast<int>(view.dtype),
                                    "; use a member of DType");
  }
  NARROWBIT_RETURN_IF_ERROR(check(name, view.shape));
  return check_buffer(name, "data", view.data, view.shape.size());
}

Status check_codes_and_blocks(const char* name, const ScaledView& view) {
  NARROWBIT_RETURN_IF_ERROR(check(name, view.format));
  NARROWBIT_RETURN_IF_ERROR(check(name, view.shape));
  const int64_t matrices = view.shape.matrices();
  NARROWBIT_RETURN_IF_ERROR(
      check_buffer(name, "codes", view.codes, matrices * view.layout().code_bytes()));
  return check_buffer(name, "scales", view.scales, matrices * view.layout().scale_bytes());
}

Status check_input(const char* name, const ConstView& input, const char* groups_name,
                   const std::optional<Groups>& groups) {
  NARROWBIT_RETURN_IF_ERROR(check_view(name, input));
  if (!groups) return {};
  NARROWBIT_RETURN_IF_ERROR(check(groups_name, *groups));
  const Shape matrix{1, 1, groups->rows, input.shape.columns};
  if (input.shape == matrix) return {};
  return Status::invalid_argument(name, " has shape ", input.shape, "; its groups divide ", matrix);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  return out << '[' << shape.tensors << ", " << shape.batch << ", " << shape.rows << ", "
             << shape.columns << ']';
}

Status check_buffer(const char* name, const char* part, const void* data, int64_t size) {
  if (size == 0) return {};
  if (data == nullptr) return Status::invalid_argument(name, " has null ", part, "; pass a buffer");
  if (reinterpret_cast<uintptr_t>(data) % kBufferAlignment != 0) {
    return Status::invalid_argument(name, " has ", part, " at ", data, "; align the buffer to ",
                                    kBufferAlignment, " bytes");
  }
  return {};
}

bool is_within_limits(const Shape& shape) {
  // Leaves room for padding and for four bytes an element in 64-bit offsets.
  constexpr double kMaxSize = 0x1p48;
  double size = 1;
  for (const int64_t extent : {shape.tensors, shape.batch, shape.rows, shape.columns}) {
    size *= static_cast<double>(std::max<int64_t>(extent, 1));
    if (extent < 0 || extent > kMaxExtent || size > kMaxSize) return false;
  }
  return true;
}

Status check(const char* name, const Shape& shape) {
  if (is_within_limits(shape)) return {};
  return Status::invalid_argument(name, " has shape ", shape, "; keep each extent from 0 to ",
                                  kMaxExtent, " and their product within 2^48");
}

Status check(const char* name, Format format) {
  if (std::ranges::find(kAllFormats, format) != std::end(kAllFormats)) return {};
  return Status::invalid_argument(name, " has element ", static_cast<int>(format.element),
                                  " with scaling ", static_cast<int>(format.scaling),
                                  "; pair kE2M1 with kMx, kNv or kNv2d, or see kAllFormats");
}

Status check(const char* name, const Groups& groups) {
  if (std::min(groups.count, groups.rows) < 0 || std::max(groups.count, groups.rows) > kMaxExtent ||
      groups.banded_rows() > kMaxExtent) {
    return Status::invalid_argument(name, " has count ", groups.count, " and rows ", groups.rows,
                                    "; keep both, and banded_rows(), from 0 to ", kMaxExtent);
  }
  if (groups.count > 0 && groups.sizes == nullptr) {
    return Status::invalid_argument(name, " has null sizes; pass ", groups.count);
  }
  return {};
}

Status check(const char* name, const ConstView& view) { return check_view(name, view); }

Status check_scaled(const char* name, const ScaledView& view, int64_t tensors) {
  NARROWBIT_RETURN_IF_ERROR(check_codes_and_blocks(name, view));
  if (has_tensor_scale(view.format.scaling) && tensors > 0 && view.tensor_scales == nullptr) {
    return Status::invalid_argument(name, " has null tensor_scales; its format needs one a tensor");
  }
  return {};
}

Status check_cast(const char* name, const Cast& cast, const Shape& expected, int64_t tensors) {
  NARROWBIT_RETURN_IF_ERROR(check_scaled(name, cast.out, tensors));
  if (cast.out.shape != expected) {
    return Status::invalid_argument(name, " has shape ", cast.out.shape, "; it must be ", expected);
  }
  const Scaling scaling = cast.out.format.scaling;
  const bool reads_amax =
      scaling == Scaling::kRow ? expected.size() > 0 : has_tensor_scale(scaling) && tensors > 0;
  if (reads_amax && cast.amax == nullptr) {
    return Status::invalid_argument(name, " has a null amax; pass the result of amax()");
  }
  if (cast.sharing < Sharing::kNone || cast.sharing > Sharing::kTiles) {
    return Status::invalid_argument(name, " has sharing ", static_cast<int>(cast.sharing),
                                    "; use a member of Sharing");
  }
  if (cast.is_guess && (scaling != Scaling::kTensor || cast.out.hadamard)) {
    return Status::invalid_argument(name, " has is_guess set; only Scaling::kTensor without the ",
                                    "Hadamard transform can check its amax");
  }
  if (cast.checked_amax != nullptr && !cast.is_guess) {
    return Status::invalid_argument(name, " has a checked_amax but no guess; set is_guess too");
  }
  const int limit = scaling == Scaling::kTensor ? kMaxMargin : 0;
  if (cast.margin < -limit || cast.margin > limit) {
    return Status::invalid_argument(name, " has margin ", cast.margin,
                                    "; its format takes at most ", limit, " either way");
  }
  return {};
}

Status check_peaks(const char* op, const QuantizeArgs& args) {
  if (args.measured_peaks != nullptr &&
      (args.amax != nullptr || args.peaks != nullptr || args.column_sums != nullptr)) {
    return Status::invalid_argument(op, ": measured_peaks is given with amax, peaks or ",
                                    "column_sums; ask the first call for those");
  }
  if (has_guess(args) && true_peaks(args) == nullptr &&
      tensor_count(args.input.shape, args.groups) > 0) {
    return Status::invalid_argument(op, ": a copy has is_guess set, but peaks is null; pass a ",
                                    "buffer for what the guess is checked against");
  }
  return {};
}

Status check(const AmaxArgs& args) {
  return check_input("amax: input", args.input, "amax: groups", args.groups);
}

Status check(const QuantizeArgs& args) {
  NARROWBIT_RETURN_IF_ERROR(
      check_input("quantize: input", args.input, "quantize: groups", args.groups));
  const Shape shape = copy_shape(args.input.shape, args.groups);
  const int64_t tensors = tensor_count(args.input.shape, args.groups);
  if (args.rowwise) {
    NARROWBIT_RETURN_IF_ERROR(check_cast("quantize: rowwise", *args.rowwise, shape, tensors));
  }
  if (args.columnwise) {
    NARROWBIT_RETURN_IF_ERROR(
        check_cast("quantize: columnwise", *args.columnwise, shape.transposed(), tensors));
  }
  return check_peaks("quantize", args);
}

Status check(const DequantizeArgs& args) {
  NARROWBIT_RETURN_IF_ERROR(check_codes_and_blocks("dequantize: input", args.input));
  NARROWBIT_RETURN_IF_ERROR(check_view("dequantize: out", args.out));
  if (args.out.dtype == DType::kFloat16) {
    return Status::invalid_argument("dequantize: out is float16; use bfloat16 or float32");
  }
  const ScaledLayout layout = args.input.layout();
  const Shape padded{args.input.shape.tensors, args.input.shape.batch, layout.rows, layout.columns};
  const Shape& out = args.out.shape;
  if (out.tensors != padded.tensors || out.batch != padded.batch || out.rows > padded.rows ||
      out.columns > padded.columns || out.columns % 8 != 0) {
    return Status::invalid_argument("dequantize: out has shape ", out, "; its matrices must fit ",
                                    padded, " and be a multiple of 8 wide");
  }
  return {};
}

Status check(const MatmulArgs& args) {
  return check(args,
               [&] { return plan_matmul(args.lhs, args.rhs, args.out.dtype, args.capability); });
}

Status check(const MatmulArgs& args, const std::function<MatmulPlan()>& make_plan) {
  NARROWBIT_RETURN_IF_ERROR(check_scaled("matmul: lhs", args.lhs, args.lhs.shape.tensors));
  NARROWBIT_RETURN_IF_ERROR(check_scaled("matmul: rhs", args.rhs, args.rhs.shape.tensors));
  NARROWBIT_RETURN_IF_ERROR(check_view("matmul: out", args.out));
  const Shape& lhs = args.lhs.shape;
  const Shape& rhs = args.rhs.shape;
  if (lhs.columns != rhs.columns || lhs.batch != rhs.batch ||
      (lhs.tensors != rhs.tensors && lhs.tensors != 1 && rhs.tensors != 1)) {
    return Status::invalid_argument("matmul: lhs has shape ", lhs, " and rhs ", rhs,
                                    "; they must agree in all but their rows");
  }
  if (args.lhs.hadamard != args.rhs.hadamard) {
    return Status::invalid_argument("matmul: only ", args.lhs.hadamard ? "lhs" : "rhs",
                                    " has the Hadamard transform; apply it to both or to neither");
  }
  const Shape expected = result_shape(lhs, rhs);
  NARROWBIT_RETURN_IF_ERROR(check("matmul: the product", expected));
  const MatmulPlan plan = make_plan();
  if (args.out.shape != expected || args.out.dtype != plan.dtype) {
    return Status::invalid_argument("matmul: out has shape ", args.out.shape, " and dtype ",
                                    static_cast<int>(args.out.dtype), "; plan_matmul asks for ",
                                    expected, " and dtype ", static_cast<int>(plan.dtype));
  }
  if (args.bias != nullptr) {
    if (!plan.fuses_bias) {
      return Status::invalid_argument("matmul: this plan takes no bias; add it to the result");
    }
    NARROWBIT_RETURN_IF_ERROR(check_buffer("matmul: bias", "data", args.bias, rhs.rows));
  }
  if (args.residual != nullptr) {
    if (!plan.fuses_residual) {
      return Status::invalid_argument("matmul: this plan takes no residual; add it to the result");
    }
    NARROWBIT_RETURN_IF_ERROR(
        check_buffer("matmul: residual", "data", args.residual, expected.size()));
  }
  if (args.ceilings != nullptr && !plan.gives_ceilings) {
    return Status::invalid_argument("matmul: this plan gives no ceilings; pass null");
  }
  if (args.workspace_bytes < plan.workspace_bytes) {
    return Status::invalid_argument("matmul: workspace_bytes is ", args.workspace_bytes,
                                    "; plan_matmul asks for ", plan.workspace_bytes);
  }
  return check_buffer("matmul: workspace", "data", args.workspace, plan.workspace_bytes);
}

}  // namespace narrowbit
