// From run-time types and formats to template arguments.
#pragma once

#include "narrowbit/format.h"

namespace narrowbit {

/// Returns `function.template operator()<kDType>()`.
template <typename Function>
auto dispatch(DType dtype, const Function& function) {
  switch (dtype) {
    case DType::kBfloat16: return function.template operator()<DType::kBfloat16>();
    case DType::kFloat16: return function.template operator()<DType::kFloat16>();
    default: return function.template operator()<DType::kFloat32>();
  }
}

/// Returns `function.template operator()<kElement, kScaling>()`, for a format that passed `check`.
template <typename Function>
auto dispatch(Format format, const Function& function) {
  const auto fp8 = [&]<Scaling kScaling>() {
    return format.element == Element::kE4M3
               ? function.template operator()<Element::kE4M3, kScaling>()
               : function.template operator()<Element::kE5M2, kScaling>();
  };
  switch (format.scaling) {
    case Scaling::kTensor: return fp8.template operator()<Scaling::kTensor>();
    case Scaling::kBlock1x128: return fp8.template operator()<Scaling::kBlock1x128>();
    case Scaling::kBlock128x128: return fp8.template operator()<Scaling::kBlock128x128>();
    case Scaling::kMx: return fp8.template operator()<Scaling::kMx>();
    case Scaling::kNv: return function.template operator()<Element::kE2M1, Scaling::kNv>();
    default: return function.template operator()<Element::kE2M1, Scaling::kNv2d>();
  }
}

}  // namespace narrowbit
