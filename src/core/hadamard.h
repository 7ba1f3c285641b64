// The random Hadamard transform of NVFP4 training.
#pragma once

#include <cstdint>

#include "core/scalar.h"

namespace narrowbit {

/// The consecutive elements of a row that are transformed, and draw random bits, together.
inline constexpr int kRunLength = 16;

/// Bit i is set if element i is negated first.
inline constexpr uint32_t kHadamardSigns = 0xD7E8;

/// Transforms a run of floats, or of vectors of floats. The caller rounds it to bfloat16.
/// Every back end adds in this order, so they agree even where a sum is inexact.
template <typename Value>
NARROWBIT_INLINE void hadamard_transform(Value (&run)[kRunLength]) {
  NARROWBIT_UNROLL
  for (int i = 0; i < kRunLength; ++i) {
    // Adding zero turns -0 into +0.
    run[i] = run[i] * ((kHadamardSigns >> i & 1) != 0 ? -0.25F : 0.25F) + 0.0F;
  }
  NARROWBIT_UNROLL
  for (int stage = 0; stage < 4; ++stage) {
    NARROWBIT_UNROLL
    for (int i = 0; i < kRunLength; ++i) {
      const int partner = i ^ (1 << stage);
      if (partner < i) continue;
      const Value sum = run[i] + run[partner];
      run[partner] = run[i] - run[partner];
      run[i] = sum;
    }
  }
}

}  // namespace narrowbit
