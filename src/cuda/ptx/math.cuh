// The special function unit's approximations.
#pragma once

namespace narrowbit::cuda::ptx {

/// One instruction, good to 2 ulp. Results below the smallest normal number become 0.
__device__ __forceinline__ float exp2(float exponent) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

}  // namespace narrowbit::cuda::ptx
