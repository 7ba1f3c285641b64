// Kernel choices for Python, which must know a call's buffers before XLA runs it.
#include <cstdint>

#include "narrowbit/matmul.h"

namespace narrowbit {

extern "C" [[gnu::visibility("default")]] void narrowbit_plan_matmul(
    const Format* lhs_format, const Shape* lhs_shape, const Format* rhs_format,
    const Shape* rhs_shape, DType dtype, int32_t capability, MatmulPlan* plan) {
  *plan = plan_matmul({.format = *lhs_format, .shape = *lhs_shape},
                      {.format = *rhs_format, .shape = *rhs_shape}, dtype, capability);
}

}  // namespace narrowbit
