// A word as the two bfloat16 values that it holds.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

namespace narrowbit::cuda {

__device__ __forceinline__ __nv_bfloat162 as_pair(uint32_t word) {
  return reinterpret_cast<const __nv_bfloat162&>(word);
}

__device__ __forceinline__ uint32_t as_word(const __nv_bfloat162& pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

}  // namespace narrowbit::cuda
