// How staging reads lhs: as values, as codes, or as values that it casts.
//
// `read` gives a thread's runs of a panel times a power of two, exactly. `factor` is the scale that
// a whole row has besides. It would round the values, so it waits for the sums.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/scales.h"
#include "cuda/gemm/few_rows/problem.h"
#include "cuda/values.cuh"

namespace narrowbit::hopper::few_rows {

inline constexpr int kRun = 8;
/// A thread takes every fourth run of a row's panel, which gives it whole chunks to write.
inline constexpr int kThreadsPerPanel = 4;
inline constexpr int kOwnRuns = kPanelDepth / kRun / kThreadsPerPanel;
inline constexpr int kRunStride = kThreadsPerPanel * kRun;
inline constexpr int kOwnWords = kOwnRuns * kRun / 2;
/// In bfloat16, one after the other.
using Runs = uint32_t[kOwnWords];

__device__ __forceinline__ void widen_run(const Runs& runs, int run, float* values) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = cuda::widen<DType::kBfloat16>(runs, run * kRun + i);
}

__device__ __forceinline__ void set_run(Runs& runs, int run, const float* values, float scale) {
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    runs[(run * kRun + i) / 2] = cuda::ptx::to_bfloat16x2(values[i] * scale, values[i + 1] * scale);
  }
}

/// The rows that meet one matrix of weights: a matrix of lhs, or a group.
struct Span {
  int64_t first_row;  ///< In the result.
  int32_t rows;
  uint32_t first_slab;
  int32_t weight_matrix;
  int64_t lhs_matrix;
  int32_t lhs_row;
  int64_t lhs_tensor;
  float tensor_amax = 0.0F;  ///< If a cast needs it.
};

/// Reads bfloat16 rows of any length.
struct ValueReader {
  static constexpr bool kIsBanded = false;
  static constexpr bool kNeedsAmaxes = false;

  const uint16_t* data;
  Shape shape;

  static __device__ __forceinline__ float factor(const Span& /*span*/, int32_t /*row*/) {
    return 1.0F;
  }

  __device__ __forceinline__ void read(const Span& span, int32_t row, int32_t column, float power,
                                       Runs& runs) const {
    const uint16_t* const source =
        data + (span.lhs_matrix * shape.rows + span.lhs_row + row) * shape.columns + column;
    const auto left = static_cast<int32_t>(shape.columns) - column;
    if (shape.columns % kRun == 0) {
#pragma unroll
      for (int run = 0; run < kOwnRuns; ++run) {
        const int first = run * kRunStride;
        cuda::unpack(first < left ? *reinterpret_cast<const uint4*>(source + first) : uint4{},
                     runs + run * kRun / 2);
      }
    } else {
      const auto value = [&](int offset) { return offset < left ? uint32_t{source[offset]} : 0; };
#pragma unroll
      for (int i = 0; i < 2 * kOwnWords; i += 2) {
        const int offset = i / kRun * kRunStride + i % kRun;
        runs[i / 2] = value(offset) | value(offset + 1) << 16;
      }
    }
    if (power == 1.0F) return;
#pragma unroll
    for (int run = 0; run < kOwnRuns; ++run) {
      float values[kRun];
      widen_run(runs, run, values);
      set_run(runs, run, values, power);
    }
  }
};

template <Element kElement, Scaling kScaling>
struct CodeReader {
  static constexpr bool kIsBanded = true;
  static constexpr bool kNeedsAmaxes = false;

  ScaledView view;
  Shape shape;
  ScaledLayout layout;

  __device__ __forceinline__ float factor(const Span& span, int32_t row) const {
    if constexpr (kScaling == Scaling::kRow) return stored_scale(span, row, 0);
    return has_tensor_scale(kScaling) ? view.tensor_scales[span.lhs_tensor] : 1.0F;
  }

  __device__ __forceinline__ float stored_scale(const Span& span, int32_t row,
                                                int32_t column) const {
    constexpr BlockScale kStored = traits_of(kScaling).block_scale;
    const int64_t index = span.lhs_matrix * layout.scale_count() +
                          layout.scale_index<kScaling>(span.lhs_row + row, column);
    const auto* const bytes = static_cast<const uint8_t*>(view.scales);
    if constexpr (kStored == BlockScale::kE8M0) return decode_e8m0(bytes[index]);
    if constexpr (kStored == BlockScale::kE4M3) return decode<Element::kE4M3>(bytes[index]);
    if constexpr (is_block128(kScaling)) return static_cast<const float*>(view.scales)[index];
    return 1.0F;
  }

  __device__ __forceinline__ void read(const Span& span, int32_t row, int32_t column, float power,
                                       Runs& runs) const {
#pragma unroll
    for (int run = 0; run < kOwnRuns; ++run) {
      float values[kRun];
      read_run(span, row, column + run * kRunStride, values);
      set_run(runs, run, values, power);
    }
  }

  __device__ __forceinline__ void read_run(const Span& span, int32_t row, int32_t column,
                                           float (&run)[kRun]) const {
    using Codes = std::conditional_t<kElement == Element::kE2M1, uint32_t, uint64_t>;
    constexpr int kBits = ElementTraits<kElement>::kBits;
    Codes codes = 0;
    float scale = 0.0F;
    // The padding counts, since a Hadamard transform fills some of it.
    if (column < layout.columns) {
      const int64_t stored_row = span.lhs_matrix * layout.rows + span.lhs_row + row;
      codes =
          reinterpret_cast<const Codes*>(view.codes)[(stored_row * layout.columns + column) / kRun];
      scale = kScaling == Scaling::kRow ? 1.0F : stored_scale(span, row, column);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      run[i] = decode<kElement>(static_cast<uint32_t>(codes >> kBits * i) % (1 << kBits)) * scale;
    }
  }
};

/// Gives what `CodeReader` would, had the values been quantized first.
template <Element kElement, Scaling kScaling>
struct CastReader {
  static constexpr bool kIsBanded = false;
  static constexpr bool kNeedsAmaxes = has_tensor_scale(kScaling) || kScaling == Scaling::kRow;

  ValueReader values;
  Shape shape;
  const float* row_amaxes;

  /// For the whole thread block.
  __device__ __forceinline__ float tensor_amax(const Span& span) const {
    if (!has_tensor_scale(kScaling)) return 0.0F;
    const int64_t rows = shape.batch * shape.rows;
    float amax = 0.0F;
    for (int64_t row = threadIdx.x; row < rows; row += cuda::kThreads) {
      amax = fmaxf(amax, row_amaxes[span.lhs_tensor * rows + row]);
    }
    return cuda::block_amax(amax);
  }

  __device__ __forceinline__ float factor(const Span& span, int32_t row) const {
    if constexpr (is_nv(kScaling)) return nv_tensor_scale(span.tensor_amax).stored;
    return kNeedsAmaxes ? whole_scale(span, row).stored : 1.0F;
  }

  __device__ __forceinline__ void read(const Span& span, int32_t row, int32_t column, float power,
                                       Runs& runs) const {
    values.read(span, row, column, 1.0F, runs);
    Scale<float> scale{};
#pragma unroll
    for (int run = 0; run < kOwnRuns; ++run) {
      if (run == 0 || block_length(kScaling) < kPanelDepth) {
        scale = block_scale(span, row, runs + run * kRun / 2);
      }
      float own[kRun];
      widen_run(runs, run, own);
#pragma unroll
      for (float& value : own)
        value = rounded_to_code<kElement>(scale_for_fp8(value, scale.multiplier));
      set_run(runs, run, own, scale.stored * power);
    }
  }

 private:
  __device__ __forceinline__ Scale<float> whole_scale(const Span& span, int32_t row) const {
    const float amax = kScaling == Scaling::kRow ? row_amaxes[span.lhs_matrix * shape.rows + row]
                                                 : span.tensor_amax;
    return per_tensor_scale(amax, kElement, 0);
  }

  /// Of the block that this thread's words are in from `own`, and with its scale decoded.
  __device__ __forceinline__ Scale<float> block_scale(const Span& span, int32_t row,
                                                      const uint32_t* own) const {
    if constexpr (kNeedsAmaxes && !is_nv(kScaling)) {
      return {whole_scale(span, row).multiplier, 1.0F};
    } else {
      float amax = is_block128(kScaling)
                       ? cuda::finite_packed_amax<DType::kBfloat16, kOwnWords>(own)
                       : cuda::packed_amax<DType::kBfloat16, kRun / 2>(own);
      // The warp's other threads may have no row.
      const uint32_t lanes = 0xFU << (threadIdx.x % cuda::kWarpSize & ~3U);
      amax = fold_amax(amax, __shfl_xor_sync(lanes, amax, 1));
      if constexpr (is_nv(kScaling)) {
        const Scale<uint8_t> scale = nv_tensor_scale(span.tensor_amax).block(amax);
        return {scale.multiplier, decode<Element::kE4M3>(scale.stored)};
      }
      amax = fold_amax(amax, __shfl_xor_sync(lanes, amax, 2));
      if constexpr (is_block128(kScaling)) return block128_scale(amax, kElement);
      const Scale<uint8_t> scale = mx_scale<kElement>(amax);
      return {scale.multiplier, decode_e8m0(scale.stored)};
    }
  }
};

}  // namespace narrowbit::hopper::few_rows
