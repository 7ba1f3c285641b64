// Sixteen bytes of a row, between memory and float32 registers.
#pragma once

#include <cstdint>

#include "cuda/ptx/convert.cuh"
#include "cuda/values.cuh"

namespace narrowbit::cuda {

/// How much of a chunk lies within its row.
struct Reach {
  int count;     ///< Of elements up to the row's end. It may be negative, or pass the chunk's end.
  bool aligned;  ///< Whether rows hold whole chunks.
};

// Unaligned elements are shifted through the chunk in a rolled loop. Unrolled, they would take
// registers from the aligned path.

/// Gives zeros beyond the reach.
template <typename Word>
__device__ __forceinline__ uint4 load_chunk(const Word* source, Reach reach) {
  constexpr int kBits = 8 * sizeof(Word);
  uint4 chunk{};
  if (reach.aligned) return reach.count > 0 ? __ldg(reinterpret_cast<const uint4*>(source)) : chunk;
#pragma unroll 1
  for (int i = min(reach.count, 8 * kChunkBytes / kBits) - 1; i >= 0; --i) {
    chunk = {__funnelshift_lc(0, chunk.x, kBits) | __ldg(source + i),
             __funnelshift_lc(chunk.x, chunk.y, kBits), __funnelshift_lc(chunk.y, chunk.z, kBits),
             __funnelshift_lc(chunk.z, chunk.w, kBits)};
  }
  return chunk;
}

template <typename Word>
__device__ __forceinline__ void store_chunk(Word* target, uint4 chunk, Reach reach) {
  constexpr int kBits = 8 * sizeof(Word);
  if (reach.aligned) {
    if (reach.count > 0) *reinterpret_cast<uint4*>(target) = chunk;
    return;
  }
#pragma unroll 1
  for (int i = 0; i < min(reach.count, 8 * kChunkBytes / kBits); ++i) {
    target[i] = static_cast<Word>(chunk.x);
    chunk = {__funnelshift_rc(chunk.x, chunk.y, kBits), __funnelshift_rc(chunk.y, chunk.z, kBits),
             __funnelshift_rc(chunk.z, chunk.w, kBits), __funnelshift_rc(chunk.w, 0, kBits)};
  }
}

template <DType kDType>
struct Chunk {
  static constexpr int kLength = kChunkBytes / size_of(kDType);

  float values[kLength];

  static __device__ __forceinline__ Chunk widened(uint4 bits) {
    uint32_t words[4];
    unpack(bits, words);
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kLength; ++i) chunk.values[i] = widen<kDType>(words, i);
    return chunk;
  }

  /// As many float32 parameters as a chunk has elements, from `offset` on. Zeros for null.
  static __device__ __forceinline__ Chunk of_floats(const float* floats, int64_t offset,
                                                    Reach reach) {
    Chunk chunk{};
    if (floats == nullptr) return chunk;
    const auto* source = reinterpret_cast<const uint32_t*>(floats + offset);
#pragma unroll
    for (int first = 0; first < kLength; first += 4) {
      uint32_t words[4];
      unpack(load_chunk(source + first, {reach.count - first, reach.aligned}), words);
#pragma unroll
      for (int i = 0; i < 4; ++i) chunk.values[first + i] = float_of(words[i]);
    }
    return chunk;
  }

  /// Likewise for parameters of any dtype.
  static __device__ __forceinline__ Chunk of_parameters(const void* parameters, DType dtype,
                                                        int64_t offset, Reach reach) {
    if (dtype == DType::kFloat32 || parameters == nullptr)
      return of_floats(static_cast<const float*>(parameters), offset, reach);
    // Beside float32 values, they fill only half a chunk.
    reach = {min(reach.count, kLength), reach.aligned && kDType != DType::kFloat32};
    uint32_t words[4];
    unpack(load_chunk(static_cast<const uint16_t*>(parameters) + offset, reach), words);
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      chunk.values[i] = dtype == DType::kBfloat16 ? widen<DType::kBfloat16>(words, i)
                                                  : widen<DType::kFloat16>(words, i);
    }
    return chunk;
  }

  __device__ __forceinline__ void store_floats(float* target, Reach reach) const {
#pragma unroll
    for (int first = 0; first < kLength; first += 4) {
      const auto word = [&](int i) { return bits_of(values[first + i]); };
      store_chunk(reinterpret_cast<uint32_t*>(target) + first, {word(0), word(1), word(2), word(3)},
                  {reach.count - first, reach.aligned});
    }
  }

  __device__ __forceinline__ void clear_beyond(Reach reach) {
    if (reach.count >= kLength) return;
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] = i < reach.count ? values[i] : 0.0F;
  }

  [[nodiscard]] __device__ __forceinline__ uint4 rounded() const {
    const auto word = [&](int i) {
      if constexpr (kDType == DType::kFloat32) {
        return bits_of(values[i]);
      } else {
        return ptx::to_pair<kDType>(values[2 * i], values[2 * i + 1]);
      }
    };
    return {word(0), word(1), word(2), word(3)};
  }
};

}  // namespace narrowbit::cuda
