// The product of wgmma.cuh for TF32 factors.
#pragma once

#include <cstdint>

#include "cuda/ptx/wgmma.cuh"

namespace narrowbit::cuda::ptx {

/// sums[64, kN] (+)= a[64, 8] * b[kN, 8]^T. In shared memory the depth is always contiguous.
/// `shared` takes a from there, and `registers` each warp's rows as `mma_tf32` does.
template <int kN>
struct Tf32Wgmma;

#define NARROWBIT_TF32_PRODUCT(n, adds)  \
  ".reg .pred p; setp.ne.b32 p, %" #adds \
  ", 0;"                                 \
  "wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32 {" NARROWBIT_NAMES_##n "}, "

// i0 to i5 number the operands that follow the sums.
#define NARROWBIT_TF32_WGMMA(n, i0, i1, i2, i3, i4, i5)                                          \
  template <>                                                                                    \
  struct Tf32Wgmma<n> {                                                                          \
    static __device__ __forceinline__ void shared(float* sums, uint32_t a, uint32_t b,           \
                                                  bool adds) {                                   \
      asm volatile("{" NARROWBIT_DESCRIPTOR("a", i0) NARROWBIT_DESCRIPTOR("b", i1)               \
                       NARROWBIT_TF32_PRODUCT(n, i2) "a, b, p, 1, 1;}"                           \
                   : NARROWBIT_SUMS_##n                                                          \
                   : "r"(a), "r"(b), "r"(static_cast<int>(adds)));                               \
    }                                                                                            \
    static __device__ __forceinline__ void registers(float* sums, const uint32_t* a, uint32_t b, \
                                                     bool adds) {                                \
      asm volatile("{" NARROWBIT_DESCRIPTOR("b", i4) NARROWBIT_TF32_PRODUCT(                     \
                       n, i5) "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, b, p, 1, 1;}"           \
                   : NARROWBIT_SUMS_##n                                                          \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b),                         \
                     "r"(static_cast<int>(adds)));                                               \
    }                                                                                            \
  };

// NOLINTBEGIN(readability-non-const-parameter): the assembly writes the sums.
NARROWBIT_TF32_WGMMA(16, 8, 9, 10, 11, 12, 13)
NARROWBIT_TF32_WGMMA(32, 16, 17, 18, 19, 20, 21)
NARROWBIT_TF32_WGMMA(64, 32, 33, 34, 35, 36, 37)
NARROWBIT_TF32_WGMMA(128, 64, 65, 66, 67, 68, 69)
// NOLINTEND(readability-non-const-parameter)

#undef NARROWBIT_TF32_WGMMA
#undef NARROWBIT_TF32_PRODUCT

}  // namespace narrowbit::cuda::ptx
