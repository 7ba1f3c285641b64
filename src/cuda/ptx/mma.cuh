// Warp-wide tensor-core instructions, for sm_80 and later.
#pragma once

#include <cstdint>

#include "narrowbit/format.h"

namespace narrowbit::cuda::ptx {

/// Loads four 8x8 matrices of 16-bit values from shared memory. Lane 8 * i + r gives the address
/// of row r of matrix i; lane 4 * r + c gets columns 2 * c and 2 * c + 1 of row r of each.
__device__ __forceinline__ uint4 load_matrices(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address));
  return words;
}

__device__ __forceinline__ uint4 load_matrices_transposed(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address));
  return words;
}

/// Adds the product of a 16x16 and a 16x8 matrix to the four `sums` of each lane.
template <DType kDType>
// NOLINTNEXTLINE(readability-non-const-parameter): the assembly writes to it.
__device__ __forceinline__ void mma(float* sums, uint4 left, uint2 right) {
#define NARROWBIT_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y))
  if constexpr (kDType == DType::kBfloat16) {
    NARROWBIT_MMA("bf16");
  } else {
    NARROWBIT_MMA("f16");
  }
#undef NARROWBIT_MMA
}

}  // namespace narrowbit::cuda::ptx
