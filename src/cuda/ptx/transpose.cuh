// A transposition within a warp's registers.
#pragma once

#include <cstdint>

namespace narrowbit::cuda::ptx {

/// Of an 8x8 matrix of 16-bit values. Lane 4 * r + c holds columns 2 * c and 2 * c + 1 of row r.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace narrowbit::cuda::ptx
