// `wgmma` in many widths, for a kernel that fits its products to the rows that it is given.
#pragma once

#include <cstdint>

#include "cuda/ptx/wgmma.cuh"

namespace narrowbit::cuda::ptx {

/// All 64 bits of a `Descriptor`. Moving it takes one instruction, and joining its halves anew for
/// every product takes three.
struct WholeDescriptor {
  uint64_t bits;

  __device__ __forceinline__ explicit WholeDescriptor(Descriptor lower) {
    asm("{" NARROWBIT_DESCRIPTOR("whole", 1) "mov.b64 %0, whole; }" : "=l"(bits) : "r"(lower.bits));
  }

  __device__ __forceinline__ uint64_t at(uint32_t bytes) const { return bits + bytes / 16; }
};

/// sums[64, kN] += a[64, 16] * b[kN, 16]^T in bfloat16, with a in four words of each thread.
template <int kN>
__device__ void add_product(float* sums, uint4 a, uint64_t b);

#define NARROWBIT_SUMS_160 NARROWBIT_SUMS_144, NARROWBIT_EIGHT(72)
#define NARROWBIT_SUMS_176 NARROWBIT_SUMS_160, NARROWBIT_EIGHT(80)

// `operands` names those that follow the sums.
#define NARROWBIT_ADD_PRODUCT(n, operands)                                                        \
  template <>                                                                                     \
  __device__ __forceinline__ void add_product<n>(float* sums, uint4 a, uint64_t b) {              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NARROWBIT_NAMES_##n \
                 "}, " operands ", 1, 1, 1, 0;"                                                   \
                 : NARROWBIT_SUMS_##n                                                             \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));                               \
  }

// NOLINTBEGIN(readability-non-const-parameter): the assembly writes the sums.
NARROWBIT_ADD_PRODUCT(16, "{%8, %9, %10, %11}, %12")
NARROWBIT_ADD_PRODUCT(32, "{%16, %17, %18, %19}, %20")
NARROWBIT_ADD_PRODUCT(64, "{%32, %33, %34, %35}, %36")
NARROWBIT_ADD_PRODUCT(80, "{%40, %41, %42, %43}, %44")
NARROWBIT_ADD_PRODUCT(96, "{%48, %49, %50, %51}, %52")
NARROWBIT_ADD_PRODUCT(128, "{%64, %65, %66, %67}, %68")
NARROWBIT_ADD_PRODUCT(144, "{%72, %73, %74, %75}, %76")
NARROWBIT_ADD_PRODUCT(160, "{%80, %81, %82, %83}, %84")
NARROWBIT_ADD_PRODUCT(176, "{%88, %89, %90, %91}, %92")
NARROWBIT_ADD_PRODUCT(192, "{%96, %97, %98, %99}, %100")
NARROWBIT_ADD_PRODUCT(256, "{%128, %129, %130, %131}, %132")
// NOLINTEND(readability-non-const-parameter)

#undef NARROWBIT_ADD_PRODUCT

}  // namespace narrowbit::cuda::ptx
