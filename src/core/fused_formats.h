// Which copies the GPU's fused kernel makes. Python asks too, to write a source first otherwise.
#pragma once

#include "narrowbit/format.h"

namespace narrowbit {

/// A plain cast has neither the Hadamard transform nor stochastic rounding.
constexpr bool has_fused_kernel(Format format, bool is_plain) {
  if (format.scaling == Scaling::kNv) return true;
  if (format.element == Element::kE2M1) return false;
  const bool has_blocks = format.scaling == Scaling::kBlock1x128 || format.scaling == Scaling::kMx;
  return is_plain && (format.scaling == Scaling::kTensor || has_blocks);
}

}  // namespace narrowbit
