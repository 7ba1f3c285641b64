// From a stage of weights in shared memory to pairs of bfloat16 values in registers, exactly.
//
// A thread decodes two rows of weights, and the same quarter of every panel of them. A decoder
// gives that quarter in two halves, each of eight pairs to a row.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "core/codes.h"
#include "cuda/bfloat16_pair.cuh"
#include "cuda/gemm/few_rows/problem.h"
#include "cuda/hopper/fragment.cuh"
#include "cuda/ptx/half_codes.cuh"

namespace narrowbit::hopper::few_rows {

using cuda::as_pair;
using cuda::as_word;

inline constexpr int kPairsPerHalf = 8;
using Pairs = uint32_t[2][kPairsPerHalf];

template <typename Decoder, int kColumns>
struct WeightStage {
  /// The scales of 128x128 blocks come as one chunk for so many rows, with those of four panels.
  static constexpr int kRowsPerTileChunk = kColumns % 128 == 0 ? 128 : 64;

  alignas(1024) char codes[kColumns * kStepBytes];
  char scales[Decoder::kPanelsPerStep][kColumns * Decoder::kRowScaleBytes];
};

/// Changes nothing, but keeps the compiler from deriving a value anew in every step.
__device__ __forceinline__ uint32_t kept(uint32_t value) {
  return __shfl_sync(kAllLanes, value, lane());
}

__device__ __forceinline__ bool in_all_lanes(bool holds) {
  return __all_sync(kAllLanes, static_cast<int>(holds)) != 0;
}

/// Where a thread reads. Its second row differs from its first in the lowest bit.
class Seat {
 public:
  /// A warp takes its first rows in the order 0, 5, 2, 7, 8, 13, 10, 15, which spreads its loads
  /// over the banks.
  static __device__ __forceinline__ int first_row() {
    const int index = lane() / 4;
    return warp_row() + index / 4 * 8 + (index & 2) + index % 2 * 5;
  }

  /// A thread's quarter of a panel has `chunks` of 16 bytes.
  __device__ __forceinline__ explicit Seat(int chunks)
      : chunk_(kept(swizzled(first_row(), threadIdx.x % 4 * chunks))),
        quarter_(kept(4 * first_row() + threadIdx.x % 4)) {}

  __device__ __forceinline__ void load_chunk(const char* codes, int row, int chunk,
                                             uint32_t* words) const {
    cuda::unpack(*reinterpret_cast<const uint4*>(codes + (chunk_ ^ swizzled(row, chunk))), words);
  }

  /// The index of this thread's quarter of a row, counted through all rows.
  [[nodiscard]] __device__ __forceinline__ uint32_t quarter(int row) const {
    return quarter_ ^ 4 * row;
  }

  /// Of both rows, each in its half of the word.
  __device__ __forceinline__ uint32_t e8m0_bytes(const char* scales) const {
    const auto* const bytes = reinterpret_cast<const uint8_t*>(scales);
    return bytes[quarter(0)] + bytes[quarter(1)] * 0x10000U;
  }

 private:
  uint32_t chunk_;
  uint32_t quarter_;
};

/// Two floats that are exact in bfloat16, as a pair.
__device__ __forceinline__ uint32_t upper_halves(float2 values) {
  return __byte_perm(bits_of(values.x), bits_of(values.y), 0x7632);
}

/// The byte 0 stands for a subnormal, and 255 for NaN.
__device__ __forceinline__ __nv_bfloat162 e8m0_pair(uint32_t bytes) {
  const __nv_bfloat162 powers = as_pair(__vmaxu2(bytes << 7, 0x00400040));
  return __hfma2(powers, as_pair(0), powers);
}

/// By the lower of two `factors` if `which` is 0, and else by the upper.
__device__ __forceinline__ void multiply(uint32_t (&pairs)[kPairsPerHalf],
                                         const __nv_bfloat162& factors, int which) {
  const __nv_bfloat162 factor = which == 0 ? __low2bfloat162(factors) : __high2bfloat162(factors);
#pragma unroll
  for (uint32_t& pair : pairs) pair = as_word(__hmul2(as_pair(pair), factor));
}

/// Each row by its own of the two `factors`.
template <int kHalves>
__device__ __forceinline__ void multiply_rows(Pairs (&pairs)[kHalves],
                                              const __nv_bfloat162& factors) {
#pragma unroll
  for (int i = 0; i < 2 * kHalves; ++i) multiply(pairs[i / 2][i % 2], factors, i % 2);
}

/// Takes any scaling. A float32 scale would round the values, so it is left to the sums, as their
/// *unit*. If it `splits_scales`, the power of two goes into the values, and the unit is the rest;
/// but a tile's scale of a usual size stays whole, which spares a multiplication for every pair.
class Fp8Decoder {
 public:
  static constexpr int kPanelsPerStep = 1;
  static constexpr int kRowScaleBytes = 4;
  static constexpr int kRegistersToDecodeAhead = 64;  ///< Beside the sums.

  __device__ __forceinline__ Fp8Decoder(const Problem& problem, bool splits_scales)
      : problem_(problem),
        splits_scales_(splits_scales),
        has_powers_(problem.weight_scales.stored == BlockScale::kE8M0) {}

  template <typename Stage>
  __device__ __forceinline__ void start_panel(const Stage& stage, uint32_t step, int /*panel*/) {
    const WeightScales& scales = problem_.weight_scales;
    if (scales.stored == BlockScale::kE8M0) powers_ = e8m0_pair(seat_.e8m0_bytes(stage.scales[0]));
    if (!has_units()) return;
    const auto* const values = reinterpret_cast<const float*>(stage.scales[0]);
    if (scales.by_tile) {
      const float scale = values[seat_.quarter(0) / (4 * Stage::kRowsPerTileChunk) * 4 + step % 4];
      units_ = {scale, scale};
      // After a huge scale, the sums might overflow in a small unit. So all later scales are split.
      const bool stays_whole = !has_powers_ && scale >= kSmallestUnit && scale <= kLargestUnit;
      if (!splits_scales_ || in_all_lanes(stays_whole)) return;
    } else {
      units_ = {values[seat_.quarter(0) / 4], values[seat_.quarter(1) / 4]};
      if (!splits_scales_) return;
    }
    has_powers_ = true;
    powers_ = as_pair(upper_halves({take_power(units_.x), take_power(units_.y)}));
  }

  [[nodiscard]] __device__ __forceinline__ bool has_units() const {
    return problem_.weight_scales.stored == BlockScale::kFloat32;
  }

  /// Of each row.
  [[nodiscard]] __device__ __forceinline__ float2 units() const { return units_; }

  template <typename Stage, int kHalves>
  __device__ __forceinline__ void decode(const Stage& stage, int /*panel*/, int first_half,
                                         Pairs (&pairs)[kHalves]) const {
    uint32_t words[kHalves][2][4];
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      seat_.load_chunk(stage.codes, i % 2, first_half + i / 2, words[i / 2][i % 2]);
    }
    if (problem_.weights.format.element == Element::kE4M3) {
      widen<Element::kE4M3>(words, pairs);
    } else {
      widen<Element::kE5M2>(words, pairs);
    }
    if (has_powers_) multiply_rows(pairs, powers_);
  }

 private:
  /// The scales of real weights' tiles lie between these, and their ratios are harmless.
  static constexpr float kSmallestUnit = 0x1p-24F;
  static constexpr float kLargestUnit = 2.0F;

  /// Leaves `scale` between 1 and 2.
  static __device__ __forceinline__ float take_power(float& scale) {
    const uint32_t bits = bits_of(scale);
    const uint32_t exponent = bits & kExponentMask;
    const bool is_normal = exponent != 0 && exponent != kExponentMask;
    const uint32_t fraction = is_normal ? bits & kMagnitudeMask & ~kExponentMask : 0;
    scale = float_of(bits_of(1.0F) + fraction);
    return float_of(bits - fraction);
  }

  template <Element kElement, int kHalves>
  static __device__ __forceinline__ void widen(const uint32_t (&words)[kHalves][2][4],
                                               Pairs (&pairs)[kHalves]) {
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      uint32_t* const row = pairs[i / 2][i % 2];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const ptx::FourHalves halves = ptx::codes_to_halves<kElement>(words[i / 2][i % 2][word]);
        row[2 * word] = upper_halves(__half22float2(halves.pairs[0]));
        row[2 * word + 1] = upper_halves(__half22float2(halves.pairs[1]));
      }
    }
  }

  const Problem& problem_;
  bool splits_scales_;
  bool has_powers_;
  Seat seat_{2};
  float2 units_{};
  __nv_bfloat162 powers_ = as_pair(0);  ///< Of each row.
};

/// Laid over the low end of bfloat16's exponent, an E2M1 code reads as its value times 2^-126. The
/// scales make up for that.
template <BlockScale kStored>
class Fp4Decoder {
 public:
  static constexpr int kPanelsPerStep = 2;
  static constexpr int kRowScaleBytes = kStored == BlockScale::kE8M0 ? 4 : 8;
  static constexpr int kRegistersToDecodeAhead = kStored == BlockScale::kE8M0 ? 80 : 64;

  __device__ __forceinline__ Fp4Decoder(const Problem& /*problem*/, bool /*splits_scales*/) {}

  static __device__ __forceinline__ bool has_units() { return false; }
  static __device__ __forceinline__ float2 units() { return {1.0F, 1.0F}; }

  template <typename Stage>
  __device__ __forceinline__ void start_panel(const Stage& stage, uint32_t /*step*/, int panel) {
    if constexpr (kStored == BlockScale::kE8M0) {
      bytes_ = seat_.e8m0_bytes(stage.scales[panel]);
      scales_[0] = as_pair((__vminu2(bytes_, kBytesOfTwo) + 126 * 0x10001) << 7);
    } else {
      const auto* const codes = reinterpret_cast<const uint16_t*>(stage.scales[panel]);
      constexpr float kRaise = 0x1p126F / kNvShrinkage;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const __half2 scales =
            ptx::codes_to_halves<Element::kE4M3>(codes[seat_.quarter(i)]).pairs[0];
        scales_[i] = __hmul2(as_pair(upper_halves(__half22float2(scales))),
                             as_pair(upper_halves({kRaise, kRaise})));
      }
    }
  }

  template <typename Stage, int kHalves>
  __device__ __forceinline__ void decode(const Stage& stage, int panel, int first_half,
                                         Pairs (&pairs)[kHalves]) const {
    constexpr bool kIsMx = kStored == BlockScale::kE8M0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      uint32_t words[4];
      seat_.load_chunk(stage.codes, row, 4 * panel, words);
#pragma unroll
      for (int half = first_half; half < first_half + kHalves; ++half) {
        auto& own = pairs[half - first_half][row];
#pragma unroll
        for (int i = 0; i < kPairsPerHalf; ++i)
          own[i] = tiny_fp4_pair(words[2 * half + i / 4], i % 4);
        multiply(own, scales_[kIsMx ? 0 : row], kIsMx ? row : half);
      }
    }
    if constexpr (kIsMx) {
      const uint32_t large = __vmaxu2(bytes_, kBytesOfTwo);
      if (in_all_lanes(large == kBytesOfTwo)) return;
      multiply_rows(pairs, __hmul2(e8m0_pair(large), as_pair(upper_halves({0.5F, 0.5F}))));
    }
  }

 private:
  /// A larger E8M0 scale has no room for the 2^126, and takes a second multiplication.
  static constexpr uint32_t kBytesOfTwo = 128 * 0x10001;

  Seat seat_{1};
  /// E8M0 has one scale for each row, and E4M3 one for each half of a row.
  __nv_bfloat162 scales_[2];
  uint32_t bytes_;
};

}  // namespace narrowbit::hopper::few_rows
