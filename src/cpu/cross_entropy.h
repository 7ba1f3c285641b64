// What `cross_entropy` shares with its source in `fused`.
#pragma once

#include "cpu/attention/exponential.h"

namespace narrowbit::cpu {

struct SoftmaxMath {
  NARROWBIT_INLINE static float exp(float x) { return vector_exp(x); }
  NARROWBIT_INLINE static float tanh(float x) { return vector_tanh(x); }
};

}  // namespace narrowbit::cpu
