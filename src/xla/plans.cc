// Kernel choices for Python, which must know a call's buffers before XLA runs it.
#include <cstdint>

#include "core/hopper_plan.h"
#include "narrowbit/matmul.h"
#include "narrowbit/ragged_matmul.h"

namespace narrowbit {
namespace {

/// An array without its buffers. A negative `dtype` means that it is quantized.
struct PlannedArray {
  Shape shape;
  int64_t dtype;
  int64_t element;
  int64_t scaling;
  int64_t hadamard;

  template <typename Void>
  [[nodiscard]] BasicView<Void> values() const {
    return {nullptr, static_cast<DType>(dtype), shape};
  }

  [[nodiscard]] ScaledView scaled() const {
    return {.format = {static_cast<Element>(element), static_cast<Scaling>(scaling)},
            .hadamard = hadamard != 0,
            .shape = shape};
  }
};

}  // namespace

extern "C" [[gnu::visibility("default")]] void narrowbit_plan_matmul(
    bool on_hopper, const Format* lhs_format, const Shape* lhs_shape, const Format* rhs_format,
    const Shape* rhs_shape, DType dtype, int32_t capability, MatmulPlan* plan) {
  const ScaledView lhs{.format = *lhs_format, .shape = *lhs_shape};
  const ScaledView rhs{.format = *rhs_format, .shape = *rhs_shape};
  *plan =
      on_hopper ? hopper::plan_matmul(lhs, rhs, dtype) : plan_matmul(lhs, rhs, dtype, capability);
}

extern "C" [[gnu::visibility("default")]] bool narrowbit_hopper_beats_cublaslt(
    const Format* lhs_format, const Shape* lhs_shape, const Format* rhs_format,
    const Shape* rhs_shape) {
  return hopper::beats_cublaslt({.format = *lhs_format, .shape = *lhs_shape},
                                {.format = *rhs_format, .shape = *rhs_shape});
}

/// `arrays` holds three PlannedArrays: lhs, rhs and the result.
extern "C" [[gnu::visibility("default")]] void narrowbit_plan_ragged_matmul(
    bool on_hopper, Ragged ragged, int64_t count, int64_t rows, const void* arrays,
    bool rhs_depth_last, bool fast_accumulation, bool may_overwrite_codes, RaggedMatmulPlan* plan) {
  const auto& [lhs, rhs, out] = *static_cast<const PlannedArray(*)[3]>(arrays);
  RaggedMatmulArgs args;
  args.ragged = ragged;
  args.groups = {.count = count, .rows = rows};
  args.out = out.values<void>();
  args.fast_accumulation = fast_accumulation;
  args.may_overwrite_codes = may_overwrite_codes;
  if (lhs.dtype < 0) {
    args.operands = ScaledOperands{lhs.scaled(), rhs.scaled()};
  } else {
    args.operands =
        ValueOperands{lhs.values<const void>(), rhs.values<const void>(), rhs_depth_last};
  }
  *plan = on_hopper ? hopper::plan_ragged_matmul(args) : cuda::plan_ragged_matmul(args);
}

}  // namespace narrowbit
