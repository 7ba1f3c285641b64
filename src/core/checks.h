// Argument checks, shared by the back ends. A call that passes them touches only its own buffers.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <ostream>

#include "narrowbit/amax.h"
#include "narrowbit/dequantize.h"
#include "narrowbit/groups.h"
#include "narrowbit/matmul.h"
#include "narrowbit/quantize.h"
#include "narrowbit/status.h"

namespace narrowbit {

/// How many floats the `RowAmax` of an input's rowwise copy holds.
inline int64_t rowwise_amax_count(const Shape& input, const std::optional<Groups>& groups) {
  return groups ? groups->banded_rows() : input.matrices() * input.rows;
}

inline int64_t columnwise_amax_count(const Shape& input, const std::optional<Groups>& groups) {
  return (groups ? groups->count : input.matrices()) * input.columns;
}

std::ostream& operator<<(std::ostream& out, const Shape& shape);

bool is_within_limits(const Shape& shape);

/// `name` says whose buffer, shape, format or groups it is, as in "quantize: input".
Status check_buffer(const char* name, const char* part, const void* data, int64_t size);
Status check(const char* name, const Shape& shape);
Status check(const char* name, Format format);
Status check(const char* name, const Groups& groups);
Status check(const char* name, const ConstView& view);
Status check_scaled(const char* name, const ScaledView& view, int64_t tensors);
Status check_cast(const char* name, const Cast& cast, const Shape& expected, int64_t tensors);
/// Whether `peaks` and `measured_peaks` go with the copies.
Status check_peaks(const char* op, const QuantizeArgs& args);

/// The number of amaxes and tensor scales that casting an input gives.
inline int64_t tensor_count(const Shape& input, const std::optional<Groups>& groups) {
  return groups ? groups->count : input.tensors;
}

/// The shape of an input's rowwise copy.
inline Shape copy_shape(const Shape& input, const std::optional<Groups>& groups) {
  return groups ? Shape{1, 1, groups->banded_rows(), input.columns} : input;
}

Status check(const AmaxArgs& args);
Status check(const QuantizeArgs& args);
Status check(const DequantizeArgs& args);
Status check(const MatmulArgs& args);
/// With another plan than that of `plan_matmul`.
Status check(const MatmulArgs& args, const std::function<MatmulPlan()>& make_plan);

}  // namespace narrowbit
