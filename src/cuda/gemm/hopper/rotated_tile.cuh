// The way out for results whose rows do not start at multiples of 16 bytes.
//
// The TMA moves only aligned chunks. So consumers rotate each row to the left by its *lead*, the
// units before its first aligned address. Its chunks then are those of the result, but for the
// last, which holds both ends and is stored unit by unit. Every eighth row has the same lead, so
// such *alike* rows lie together and leave in one box.
#pragma once

#include <cstdint>

#include "cuda/gemm/hopper/shared.cuh"
#include "cuda/ptx/memory.cuh"

namespace narrowbit::hopper {

inline constexpr int kChunkUnits = cuda::kChunkBytes / 2;
inline constexpr int kPanelChunks = kPanelUnits / kChunkUnits;
inline constexpr int kAlikeRows = kTileRows / kChunkUnits;

/// The contiguous extent of the result's map. A box that starts within it is cut short at its end,
/// and the next dimension, which counts the chunks of eight rows, moves it back into place.
NARROWBIT_INLINE constexpr int32_t chunk_window(int32_t pitch) {
  return pitch < kPanelUnits ? pitch / kChunkUnits * kChunkUnits : kPanelUnits;
}

/// One round of a tile, as a thread sees it. Its four lanes have the set of alike rows `lane() / 4`.
template <int kPanels>
class RotatedTile {
 public:
  __device__ __forceinline__ RotatedTile(char* data, const View& out, const Region& region)
      : data_(data),
        out_(static_cast<uint16_t*>(out.data)),
        region_(region),
        pitch_(static_cast<uint32_t>(units_per_row(out))),
        lead_(-((region.row + set()) * pitch_) % kChunkUnits) {}

  /// By each consumer warp, from its values of the round.
  template <DType kDType>
  __device__ __forceinline__ void write(const float* values) const {
    if constexpr (kDType == DType::kFloat32) {
      write_floats(values);
    } else {
      write_pairs<kDType>(values);
    }
    __syncwarp();
    store_units(kChunks - 1);
    if (region_.units < kUnits) store_units(whole_chunks());
  }

  /// By one warp. Each lane must then wait for its own copies.
  __device__ __forceinline__ void send(const CUtensorMap& map) const {
    namespace toolkit = ::cuda::ptx;
    const uint32_t row = region_.row + set();
    const int rows = (region_.rows - set() + kChunkUnits - 1) / kChunkUnits;
    const Window window(row / kChunkUnits, rows);
    const int32_t own_chunks = rows > 0 ? whole_chunks() : 0;
    const auto own_start = static_cast<int32_t>(
        (uint64_t{row % kChunkUnits} * pitch_ + region_.unit + lead_) / kChunkUnits);
    const int32_t window_chunks = chunk_window(pitch_) / kChunkUnits;
#pragma unroll 1
    for (int set = 0; set < kChunkUnits; ++set) {
      const auto of_set = [&](int32_t value) { return __shfl_sync(kAllLanes, value, 4 * set); };
      const int32_t chunks = of_set(own_chunks);
      const int32_t start = of_set(own_start);
      const int32_t within = of_set(window.within);
      const int32_t end = of_set(window.end);
      if (!ptx::elect()) continue;
#pragma unroll
      for (int done = 0; done < kChunks; done += kPanelChunks) {
        if (done >= chunks) break;
        const int cut = max(window_chunks + done - chunks, 0);
        const int32_t corner[] = {cut * kChunkUnits, start + done - cut, within, end,
                                  Window::kLength};
        toolkit::cp_async_bulk_tensor(toolkit::space_global, toolkit::space_shared, &map, corner,
                                      data_ + line(set, done / kPanelChunks) * kPanelRowBytes);
      }
    }
  }

 private:
  static constexpr int kUnits = kPanels * kPanelUnits;
  static constexpr int kChunks = kPanels * kPanelChunks;

  static __device__ __forceinline__ int set() { return lane() / 4; }

  /// How many of a row's chunks the TMA writes.
  [[nodiscard]] __device__ __forceinline__ int whole_chunks() const {
    return min(max(region_.units - static_cast<int>(lead_), 0) / kChunkUnits, kChunks - 1);
  }

  /// A gap after each set of alike rows gives eight neighbours different swizzles, and so banks.
  static __device__ __forceinline__ uint32_t line(uint32_t set, uint32_t panel) {
    return set * (kPanels * kAlikeRows + 1) + panel * kAlikeRows;
  }

  /// Where a unit of the tile's row `set + 8 * index` lies.
  template <typename Value>
  [[nodiscard]] __device__ __forceinline__ Value* at(uint32_t set, uint32_t index,
                                                     uint32_t unit) const {
    const uint32_t chunk = unit / kChunkUnits % kPanelChunks;
    return reinterpret_cast<Value*>(data_ + swizzled(line(set, 0) + index, chunk) +
                                    line(0, unit / kPanelUnits) * kPanelRowBytes +
                                    unit % kChunkUnits * 2);
  }

  __device__ __forceinline__ void write_floats(const float* values) const {
    using Round = Fragment<kUnits / 2>;
    const uint32_t first = 2 * first_column() - lead_;
#pragma unroll
    for (int i = 0; i < Round::kSize; ++i) {
      const uint32_t unit = (first + 2 * Round::column(i)) % kUnits;
      *at<float>(set(), warp_row() / 8 + Round::half(i), unit) = values[i];
    }
  }

  /// A thread's two rows are alike. So it packs them into one word for its even column and one for
  /// its odd column, and a shuffle of each rotates both rows.
  template <DType kDType>
  __device__ __forceinline__ void write_pairs(const float* values) const {
    const auto rotated = [&](int chunk, uint32_t odd) {
      const auto packed = [&](int from) {
        return ptx::to_pair<kDType>(values[4 * from + odd], values[4 * from + 2 + odd]);
      };
      const uint32_t own = packed(chunk);
      const uint32_t next = packed((chunk + 1) % kChunks);
      return __shfl_sync(kAllLanes, first_column() + odd < lead_ ? next : own,
                         lane() + (lead_ + 1 - odd) / 2, 4);
    };
    const uint32_t upper_row = lead_ % 2 == 0 ? 0x5410 : 0x1054;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t even = rotated(chunk + i, 0);
        const uint32_t odd = rotated(chunk + i, 1);
        words[2 * i] = __byte_perm(even, odd, upper_row);
        words[2 * i + 1] = __byte_perm(even, odd, upper_row + 0x2222);
      }
      const char* const target = at<char>(lane() % 8, warp_row() / 8 + lane() / 8 % 2, (chunk + lane() / 16) * kChunkUnits);
      ptx::store_matrices(shared_address(target), {words[0], words[1], words[2], words[3]});
    }
  }

  /// Stores what lies inside the result of one chunk of the thread's rows.
  __device__ __forceinline__ void store_units(int chunk) const {
    const int place = chunk * kChunkUnits + first_column();
    uint32_t words[2];
    for (int half = 0; half < 2; ++half)
      words[half] = *at<uint32_t>(set(), warp_row() / 8 + half, place);
    for (int half = 0; half < 2; ++half) {
      const int row = first_row() + 8 * half;
      uint16_t* const target = out_ + int64_t{region_.row + row} * pitch_ + region_.unit;
      for (int i = 0; i < 2; ++i) {
        const int unit = (place + i + lead_) % kUnits;
        ptx::store_if(row < region_.rows && unit < region_.units, target + unit,
                      static_cast<uint16_t>(words[half] >> 16 * i));
      }
    }
  }

  char* data_;
  uint16_t* out_;
  Region region_;
  uint32_t pitch_;
  uint32_t lead_;
};

}  // namespace narrowbit::hopper
