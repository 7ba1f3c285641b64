// From a format known at run time to template arguments.
#pragma once

#include <type_traits>

#include "narrowbit/format.h"

namespace narrowbit::cpu {

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

/// Calls `visit(Constant<element>, Constant<scaling>)` for a valid format.
template <typename Visit>
void visit_format(Format format, const Visit& visit) {
  const auto visit_fp8 = [&](auto scaling) {
    if (format.element == Element::kE4M3) return visit(Constant<Element::kE4M3>{}, scaling);
    return visit(Constant<Element::kE5M2>{}, scaling);
  };
  switch (format.scaling) {
    case Scaling::kTensor: return visit_fp8(Constant<Scaling::kTensor>{});
    case Scaling::kBlock1x128: return visit_fp8(Constant<Scaling::kBlock1x128>{});
    case Scaling::kBlock128x128: return visit_fp8(Constant<Scaling::kBlock128x128>{});
    case Scaling::kMx: return visit_fp8(Constant<Scaling::kMx>{});
    case Scaling::kNv: return visit(Constant<Element::kE2M1>{}, Constant<Scaling::kNv>{});
    case Scaling::kNv2d: return visit(Constant<Element::kE2M1>{}, Constant<Scaling::kNv2d>{});
  }
}

}  // namespace narrowbit::cpu
