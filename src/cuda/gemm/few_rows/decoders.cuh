// From a stage of weights in shared memory to pairs of bfloat16 values in registers, exactly.
//
// A decoder serves one row of a tile's weights, of which its thread takes the same quarter of every
// panel. It gives that quarter in two halves, each of eight pairs.
#pragma once

#include <cstdint>

#include "core/codes.h"
#include "cuda/gemm/few_rows/problem.h"
#include "cuda/hopper/fragment.cuh"
#include "cuda/ptx/half_codes.cuh"

namespace narrowbit::hopper::few_rows {

inline constexpr int kPairsPerHalf = 8;
using Pairs = uint32_t[kPairsPerHalf];

/// A panel's scales: a word for each row, or two in NVFP4. For 128x128 blocks, each row of them
/// has a chunk instead, with the scales of four panels.
inline constexpr int kPanelScaleBytes = kMaxTileColumns * 8;

struct WeightStage {
  alignas(1024) char codes[kMaxTileColumns * kStepBytes];
  char scales[2][kPanelScaleBytes];

  __device__ __forceinline__ const char* chunk(int row, int index) const {
    return codes + swizzled(row, index);
  }

  template <typename Stored>
  __device__ __forceinline__ Stored scale(int panel, int index) const {
    return reinterpret_cast<const Stored*>(scales[panel])[index];
  }
};

/// The first of a thread's two rows of a tile's weights; the other is the eighth after it. A warp
/// takes its eight in the order 0, 5, 1, 4, 2, 7, 3, 6, which spreads its loads over the banks.
__device__ __forceinline__ int weight_row() {
  const uint32_t index = threadIdx.x % kWarpSize / 4;
  return warp_row() + static_cast<int>(index / 2 ^ index % 2 * 5);
}

__device__ __forceinline__ int quarter() { return threadIdx.x % 4; }

/// Two floats that are exact in bfloat16, as a pair.
__device__ __forceinline__ uint32_t upper_halves(float first, float second) {
  return __byte_perm(bits_of(first), bits_of(second), 0x7632);
}

__device__ __forceinline__ uint32_t e8m0_pair(uint32_t byte) {
  const float scale = decode_e8m0(byte);
  return upper_halves(scale, scale);
}

__device__ __forceinline__ uint32_t multiply_pairs(uint32_t left, uint32_t right) {
  uint32_t product = 0;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(left), "r"(right));
  return product;
}

/// Takes any scaling. A float32 scale would round the values, so only its power of two goes into
/// them, and the row's sums are kept in units of the rest.
template <Element kElement>
class Fp8Decoder {
 public:
  static constexpr int kPanelsPerStep = 1;

  __device__ __forceinline__ void start_panel(const WeightStage& stage, const WeightScales& scales,
                                              int row, uint32_t step, int /*panel*/) {
    if (scales.stored == BlockScale::kE8M0) {
      power_ = e8m0_pair(stage.scale<uint8_t>(0, 4 * row + quarter()));
    } else if (scales.stored == BlockScale::kFloat32) {
      const auto bits = stage.scale<uint32_t>(0, scales.by_tile ? row / 128 * 4 + step % 4 : row);
      const uint32_t exponent = bits & kExponentMask;
      const uint32_t rest = exponent != 0 && exponent != kExponentMask ? bits & kFractionMask : 0;
      power_ = upper_halves(float_of(bits - rest), float_of(bits - rest));
      unit_ = float_of(bits_of(1.0F) + rest);
    }
  }

  [[nodiscard]] __device__ __forceinline__ float unit() const { return unit_; }

  __device__ __forceinline__ void decode(const WeightStage& stage, int row, int /*panel*/, int half,
                                         Pairs& pairs) const {
    uint32_t words[4];
    cuda::unpack(*reinterpret_cast<const uint4*>(stage.chunk(row, 2 * quarter() + half)), words);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const ptx::FourHalves halves = ptx::codes_to_halves<kElement>(words[word]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 values = __half22float2(halves.pairs[i]);
        pairs[2 * word + i] = multiply_pairs(upper_halves(values.x, values.y), power_);
      }
    }
  }

 private:
  static constexpr uint32_t kFractionMask = kMagnitudeMask & ~kExponentMask;

  uint32_t power_ = 0x3F803F80;  // Two ones.
  float unit_ = 1.0F;
};

/// Laid over the low end of bfloat16's exponent, an E2M1 code reads as its value times 2^-126.
template <BlockScale kStored>
class Fp4Decoder {
 public:
  static constexpr int kPanelsPerStep = 2;

  __device__ __forceinline__ void start_panel(const WeightStage& stage,
                                              const WeightScales& /*scales*/, int row,
                                              uint32_t /*step*/, int panel) {
    const int own = 4 * row + quarter();
    if constexpr (kStored == BlockScale::kE8M0) {
      scales_[0] = scales_[1] = e8m0_pair(stage.scale<uint8_t>(panel, own));
    } else {
      constexpr float kRaise = 0x1p126F / kNvShrinkage;
      const float2 scales = __half22float2(
          ptx::codes_to_halves<Element::kE4M3>(stage.scale<uint16_t>(panel, own)).pairs[0]);
      scales_[0] = upper_halves(scales.x * kRaise, scales.x * kRaise);
      scales_[1] = upper_halves(scales.y * kRaise, scales.y * kRaise);
    }
  }

  [[nodiscard]] __device__ __forceinline__ float unit() const { return 1.0F; }

  __device__ __forceinline__ void decode(const WeightStage& stage, int row, int panel, int half,
                                         Pairs& pairs) const {
    const uint2 words =
        reinterpret_cast<const uint2*>(stage.chunk(row, 4 * panel + quarter()))[half];
#pragma unroll
    for (int i = 0; i < kPairsPerHalf; ++i) {
      uint32_t pair = tiny_fp4_pair(i < 4 ? words.x : words.y, i % 4);
      // An E8M0 scale has no room for the 2^126.
      if constexpr (kStored == BlockScale::kE8M0) pair = multiply_pairs(pair, 0x7E807E80);
      pairs[i] = multiply_pairs(pair, scales_[half]);
    }
  }

 private:
  uint32_t scales_[2];
};

}  // namespace narrowbit::hopper::few_rows
