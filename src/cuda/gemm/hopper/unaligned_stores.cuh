// Sends a tile to rows that do not start at multiples of 16 bytes, which the TMA cannot write.
#pragma once

#include <cstdint>

#include "cuda/gemm/hopper/shared.cuh"
#include "cuda/ptx/memory.cuh"

namespace narrowbit::hopper {

/// The storing warp counts in 16-bit *units*, whatever the result's type.
inline constexpr int kPanelUnits = kPanelRowBytes / 2;
inline constexpr int kChunkUnits = cuda::kChunkBytes / 2;

/// The part of the result that one round covers.
struct Region {
  int32_t row;
  int32_t rows;
  int32_t unit;
  int32_t units;  ///< Up to the tile's end.
};

/// Every eighth row of a region, by one warp. Such rows have the same swizzle and the same
/// alignment: `lead` loose units, then whole chunks of the result, then loose units again.
template <int kPanels>
class AlikeRows {
 public:
  static constexpr int kStride = 8;

  __device__ __forceinline__ AlikeRows(uint16_t* out, int32_t pitch, const Region& region,
                                       const char* panels, int first)
      : target_(out + int64_t{region.row + first} * pitch + region.unit),
        panels_(panels),
        pitch_(pitch),
        first_(first),
        count_((region.rows - first + kStride - 1) / kStride),
        units_(min(region.units, kPanels * kPanelUnits)),
        lead_(static_cast<int>(-reinterpret_cast<uintptr_t>(target_) / 2 % kChunkUnits)) {
    // The warp has no registers for all that the compiler would derive from this ahead of time.
    cuda::keep_in_register(lane_);
  }

  __device__ __forceinline__ void store() const {
    switch (lead_ / 2) {
      case 0: store_chunks<0>(); break;
      case 1: store_chunks<1>(); break;
      case 2: store_chunks<2>(); break;
      default: store_chunks<3>();
    }
    store_loose_units();
  }

 private:
  static constexpr int kInFlight = 4;
  static constexpr int kStrideBytes = kStride * kPanelRowBytes;

  [[nodiscard]] __device__ __forceinline__ int chunks() const {
    return max(units_ - lead_, 0) / kChunkUnits;
  }

  /// A unit past the end wraps around, so that every lane may read.
  [[nodiscard]] __device__ __forceinline__ const char* source(uint32_t unit) const {
    return panels_ + unit / kPanelUnits % kPanels * kOutPanelBytes +
           swizzled(first_, unit % kPanelUnits / kChunkUnits) + unit % kChunkUnits * 2;
  }

  /// A lane makes a chunk of the result from five words of two chunks of the tile.
  template <int kFirstWord>
  __device__ __forceinline__ void store_chunks() const {
    const char* const pair[] = {source(lane_ * kChunkUnits), source((lane_ + 1) * kChunkUnits)};
    const int own_count = lane_ < chunks() ? count_ : 0;
    uint16_t* target = target_ + lead_ + lane_ * kChunkUnits;
#pragma unroll 1
    for (int done = 0; done < count_; done += kInFlight) {
      uint32_t words[kInFlight][5];
#pragma unroll
      for (int row = 0; row < kInFlight; ++row) {
#pragma unroll
        for (int i = kFirstWord; i < kFirstWord + 5; ++i) {
          const auto& chunk =
              *reinterpret_cast<const uint4*>(pair[i / 4] + (done + row) * kStrideBytes);
          words[row][i - kFirstWord] = (&chunk.x)[i % 4];
        }
      }
#pragma unroll
      for (int row = 0; row < kInFlight; ++row, target += int64_t{pitch_} * kStride) {
        const auto word = [&](int i) {
          return __funnelshift_r(words[row][i], words[row][i + 1], lead_ % 2 * 16);
        };
        ptx::store_if(done + row < own_count, target, uint4{word(0), word(1), word(2), word(3)});
      }
    }
  }

  /// Half a warp takes a row, and eight lanes each of its ends.
  __device__ __forceinline__ void store_loose_units() const {
    const bool is_tail = lane_ / kChunkUnits % 2 != 0;
    const int unit = lane_ % kChunkUnits + (is_tail ? lead_ + chunks() * kChunkUnits : 0);
    const int first_row = lane_ / (2 * kChunkUnits);
    const int own_count = unit < (is_tail ? units_ : min(lead_, units_)) ? count_ - first_row : 0;
    const char* const own = source(unit) + first_row * kStrideBytes;
    uint16_t values[kTileRows / kStride / 2];
#pragma unroll
    for (int i = 0; i < kTileRows / kStride / 2; ++i)
      values[i] = *reinterpret_cast<const uint16_t*>(own + 2 * i * kStrideBytes);
    uint16_t* target = target_ + int64_t{pitch_} * kStride * first_row + unit;
#pragma unroll
    for (int i = 0; i < kTileRows / kStride / 2; ++i, target += int64_t{pitch_} * kStride * 2)
      ptx::store_if(2 * i < own_count, target, values[i]);
  }

  uint16_t* target_;
  const char* panels_;
  int32_t pitch_;
  int first_;
  int count_;
  int units_;
  int lead_;
  int lane_ = lane();
};

template <int kPanels>
__device__ __forceinline__ void store_by_lanes(uint16_t* out, int32_t pitch, const Region& region,
                                               const char* panels) {
#pragma unroll 1
  for (int first = 0; first < min(region.rows, AlikeRows<kPanels>::kStride); ++first) {
    AlikeRows<kPanels>(out, pitch, region, panels, first).store();
  }
}

}  // namespace narrowbit::hopper
