// The special function unit's approximations.
#pragma once

namespace narrowbit::cuda::ptx {

/// One instruction, good to 2 ulp. Results below the smallest normal number become 0.
__device__ __forceinline__ float exp2(float exponent) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

/// One instruction, good to 1 ulp. Subnormal numbers count as 0.
__device__ __forceinline__ float reciprocal(float value) {
  float inverse = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
  return inverse;
}

/// Good to a unit in the last place.
__device__ __forceinline__ float square_root(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace narrowbit::cuda::ptx
