#include "xla/call.h"

#include <cstring>

#include "core/checks.h"

namespace narrowbit::ffi {

int32_t Call::integer(const std::string& attribute) {
  const auto value = attributes_.get<int32_t>(attribute);
  if (value.has_value()) return *value;
  accept(Status::invalid_argument(op_, ": attribute ", attribute, " is missing or not an int32"));
  return 0;
}

float Call::real(const std::string& attribute) {
  const auto value = attributes_.get<float>(attribute);
  if (value.has_value()) return *value;
  accept(Status::invalid_argument(op_, ": attribute ", attribute, " is missing or not a float32"));
  return 0.0F;
}

bool Call::flag(const std::string& attribute) {
  const int32_t value = integer(attribute);
  if (value != 0 && value != 1) {
    accept(
        Status::invalid_argument(op_, ": attribute ", attribute, " is ", value, "; pass 0 or 1"));
  }
  return value == 1;
}

void Call::words(const std::string& attribute, void* object, size_t size) {
  const auto value = attributes_.get<xla::ffi::Span<const int64_t>>(attribute);
  if (value.has_value() && value->size() * sizeof(int64_t) == size) {
    std::memcpy(object, value->begin(), size);
  } else {
    accept(Status::invalid_argument(op_, ": attribute ", attribute, " is missing or not ", size,
                                    " bytes of int64; build the library again"));
  }
}

View Call::view(Side side, const std::string& name) {
  const auto buffer = next(side, name);
  if (!buffer) return {};
  const auto extents = buffer->dimensions();
  for (const DType dtype : {DType::kBfloat16, DType::kFloat16, DType::kFloat32}) {
    if (extents.size() != 4 || buffer->element_type() != data_type(dtype)) continue;
    const Shape shape{extents[0], extents[1], extents[2], extents[3]};
    if (!accept(check(op_, shape))) return {};
    return {buffer->untyped_data(), dtype, shape};
  }
  accept(Status::invalid_argument(op_, ": ", name, " has rank ", extents.size(), " and type ",
                                  buffer->element_type(), "; pass rank 4 and BF16, F16 or F32"));
  return {};
}

ScaledView Call::scaled(Side side, const std::string& name, const Shape& shape,
                        const std::optional<Groups>& groups) {
  ScaledView view{.format = {static_cast<Element>(integer(name + "_element")),
                             static_cast<Scaling>(integer(name + "_scaling"))},
                  .hadamard = flag(name + "_hadamard"),
                  .shape = shape,
                  .arbitrary_scales = optional_flag(name + "_arbitrary_scales")};
  if (!accept(check(op_, view.format))) return {};
  const Scaling scaling = view.format.scaling;
  view.codes = static_cast<uint8_t*>(
      array(side, name + " codes", DataType::U8, shape.matrices() * view.layout().code_bytes()));
  if (scaling != Scaling::kTensor) {
    view.scales = array(side, name + " scales", is_block128(scaling) ? DataType::F32 : DataType::U8,
                        shape.matrices() * view.layout().scale_count());
  }
  if (has_tensor_scale(scaling)) {
    view.tensor_scales = floats(side, name + " tensor scales", tensor_count(shape, groups));
  }
  return view;
}

Groups Call::groups() {
  Groups groups{.count = integer("groups"), .rows = integer("grouped_rows")};
  groups.sizes =
      static_cast<const int32_t*>(array(Side::kOperand, "sizes", DataType::S32, groups.count));
  return accept(check(op_, groups)) ? groups : Groups{};
}

Shape Call::shape(const std::string& name) {
  const Shape shape{integer(name + "_tensors"), integer(name + "_batch"), integer(name + "_rows"),
                    integer(name + "_columns")};
  return accept(check(op_, shape)) ? shape : Shape{};
}

void* Call::array(Side side, const std::string& name, DataType type, int64_t count) {
  const auto buffer = next(side, name);
  if (!buffer) return nullptr;
  if (buffer->element_type() == type && static_cast<int64_t>(buffer->element_count()) == count) {
    return buffer->untyped_data();
  }
  accept(Status::invalid_argument(op_, ": ", name, " has ", buffer->element_count(), " of ",
                                  buffer->element_type(), "; pass ", count, " of ", type));
  return nullptr;
}

std::span<std::byte> Call::bytes(const std::string& name) {
  const auto buffer = next(Side::kResult, name);
  if (!buffer) return {};
  if (buffer->element_type() == DataType::U8) {
    return {static_cast<std::byte*>(buffer->untyped_data()), buffer->size_bytes()};
  }
  accept(
      Status::invalid_argument(op_, ": ", name, " has type ", buffer->element_type(), "; pass U8"));
  return {};
}

void* Call::updated(const void* operand, const std::string& name, DataType type, int64_t count) {
  void* const result = array(Side::kResult, name, type, count);
  start_as(result, operand, count * xla::ffi::ByteWidth(type));
  return result;
}

void Call::start_as(void* result, const void* operand, size_t bytes) {
  if (result != operand && bytes > 0) due_copies_.push_back({result, operand, bytes});
}

Status Call::finish() {
  if (operands_taken_ != operands_.size() || results_taken_ != results_.size()) {
    accept(Status::invalid_argument(op_, ": got ", operands_.size(), " operands and ",
                                    results_.size(), " results; its attributes ask for ",
                                    operands_taken_, " and ", results_taken_));
  }
  return status_;
}

std::optional<xla::ffi::AnyBuffer> Call::next(Side side, const std::string& name) {
  if (side == Side::kOperand) {
    const auto buffer = operands_.get<xla::ffi::AnyBuffer>(operands_taken_++);
    if (buffer.has_value()) return *buffer;
  } else {
    auto buffer = results_.get<xla::ffi::AnyBuffer>(results_taken_++);
    if (buffer.has_value()) return **buffer;
  }
  accept(Status::invalid_argument(op_, ": the buffer for ", name, " is missing"));
  return std::nullopt;
}

bool Call::accept(const Status& status) {
  if (status_.ok()) status_ = status;
  return status.ok();
}

DataType data_type(DType dtype) {
  if (dtype == DType::kFloat32) return DataType::F32;
  return dtype == DType::kFloat16 ? DataType::F16 : DataType::BF16;
}

xla::ffi::Error to_error(const Status& status) {
  if (status.ok()) return xla::ffi::Error::Success();
  return status.code() == Status::Code::kInvalidArgument
             ? xla::ffi::Error::InvalidArgument("narrowbit " + status.message())
             : xla::ffi::Error::Internal("narrowbit " + status.message());
}

}  // namespace narrowbit::ffi
