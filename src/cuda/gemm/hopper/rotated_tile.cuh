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

/// One round of a tile, as a lane sees it. Four lanes work on each *set* of alike rows.
template <int kPanels>
class RotatedTile {
 public:
  __device__ __forceinline__ RotatedTile(char* data, const View& out, const Region& region,
                                         int lane)
      : data_(data),
        out_(static_cast<uint16_t*>(out.data)),
        region_(region),
        lane_(lane),
        pitch_(static_cast<uint32_t>(units_per_row(out))),
        lead_(lead_of(set())) {}

  /// Where a unit of the round's row lies.
  [[nodiscard]] __device__ __forceinline__ const char* locate(uint32_t row, uint32_t unit) const {
    return at<char>(row % kChunkUnits, row / kChunkUnits, (unit - lead_of(row)) % kUnits);
  }

  /// By each consumer warp, from its `values(i)` of the round.
  template <DType kDType, typename Values>
  __device__ __forceinline__ void write(const Values& values) const {
    if constexpr (kDType == DType::kFloat32) {
      write_floats(values);
    } else {
      write_pairs<kDType>(values);
    }
  }

  /// By one warp. It calls `meanwhile()` once it has started the copies, and `release()` once it
  /// has read all else. A row that ends within the round has its end in another chunk than its
  /// start.
  template <typename Meanwhile, typename Release>
  __device__ __forceinline__ void send(const CUtensorMap& map, const Meanwhile& meanwhile,
                                       const Release& release) const {
    start_copies(map);
    meanwhile();
#pragma unroll 1
    for (int left = region_.units < kUnits ? 2 : 1; left > 0; --left) {
      store_units(left == 1 ? kChunks - 1 : whole_chunks(), [&] {
        if (left == 1) release();
      });
    }
  }

 private:
  static constexpr int kUnits = kPanels * kPanelUnits;
  static constexpr int kChunks = kPanels * kPanelChunks;

  __device__ __forceinline__ void start_copies(const CUtensorMap& map) const {
    namespace toolkit = ::cuda::ptx;
    const uint32_t row = region_.row + set();
    const Window window(row / kChunkUnits, rows());
    const int32_t own_chunks = rows() > 0 ? whole_chunks() : 0;
    const auto own_start = static_cast<int32_t>(
        (uint64_t{row % kChunkUnits} * pitch_ + region_.unit + lead_) / kChunkUnits);
    const int32_t window_chunks = chunk_window(pitch_) / kChunkUnits;
#pragma unroll 1
    for (int turn = 0; turn < kChunkUnits; ++turn) {
      const auto of_set = [&](int32_t value) { return __shfl_sync(kAllLanes, value, 4 * turn); };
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
                                      data_ + line(turn, done / kPanelChunks) * kPanelRowBytes);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ int set() const { return lane_ / 4; }

  [[nodiscard]] __device__ __forceinline__ uint32_t lead_of(uint32_t row) const {
    return -((region_.row + row) * pitch_) % kChunkUnits;
  }

  [[nodiscard]] __device__ __forceinline__ int rows() const {
    return (region_.rows - set() + kChunkUnits - 1) / kChunkUnits;
  }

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

  template <typename Values>
  __device__ __forceinline__ void write_floats(const Values& values) const {
    using Round = Fragment<kUnits / 2>;
    const uint32_t first = 2 * first_column() - lead_;
#pragma unroll
    for (int i = 0; i < Round::kSize; ++i) {
      const uint32_t unit = (first + 2 * Round::column(i)) % kUnits;
      *at<float>(set(), warp_row() / 8 + Round::half(i), unit) = values(i);
    }
  }

  /// A thread's two rows are alike. So it packs them into one word for its even column and one for
  /// its odd column, and a shuffle of each rotates both rows.
  template <DType kDType, typename Values>
  __device__ __forceinline__ void write_pairs(const Values& values) const {
    const auto rotated = [&](int chunk, uint32_t odd) {
      const auto packed = [&](int from) {
        return ptx::to_pair<kDType>(values(4 * from + odd), values(4 * from + 2 + odd));
      };
      const uint32_t own = packed(chunk);
      const uint32_t next = packed((chunk + 1) % kChunks);
      return __shfl_sync(kAllLanes, first_column() + odd < lead_ ? next : own,
                         lane() + (lead_ + 1 - odd) / 2, 4);
    };
    const uint32_t lower_halves = lead_ % 2 == 0 ? 0x5410 : 0x1054;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      // A narrow tile needs only its first panel and its last chunk.
      if (chunk >= kPanelChunks && chunk < kChunks - 2 && region_.units <= kPanelUnits) continue;
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t even = rotated(chunk + i, 0);
        const uint32_t odd = rotated(chunk + i, 1);
        words[2 * i] = __byte_perm(even, odd, lower_halves);
        words[2 * i + 1] = __byte_perm(even, odd, lower_halves + 0x2222);
      }
      const char* const target = at<char>(lane() % 8, warp_row() / 8 + lane() / 8 % 2,
                                          (chunk + lane() / 16) * kChunkUnits);
      ptx::store_matrices(shared_address(target), {words[0], words[1], words[2], words[3]});
    }
  }

  /// Stores what lies inside the result of one chunk of each of the set's rows.
  template <typename AfterReads>
  __device__ __forceinline__ void store_units(int chunk, const AfterReads& after_reads) const {
    int place = chunk * kChunkUnits + lane_ % 4 * 2;
    cuda::keep_in_register(place);
    uint32_t words[kAlikeRows];
#pragma unroll
    for (int i = 0; i < kAlikeRows / 2; ++i) {
      const uint32_t* const word = at<uint32_t>(set(), i, place);
      words[i] = *word;
      words[i + kAlikeRows / 2] = word[kAlikeRows / 2 * kPanelRowBytes / 4];
    }
    // Else the compiler would wait for each word before it reads the next.
    __syncwarp();
    after_reads();
#pragma unroll 1
    for (int odd = 0; odd < 2; ++odd) {
      const int unit = (place + odd + lead_) % kUnits;
      const int count = unit < region_.units ? rows() : 0;
      uint16_t* target = out_ + int64_t{region_.row + set()} * pitch_ + region_.unit + unit;
#pragma unroll
      for (int i = 0; i < kAlikeRows; ++i, target += uint64_t{pitch_} * kChunkUnits) {
        cuda::keep_in_register(target);
        ptx::store_if(i < count, target, static_cast<uint16_t>(words[i] >> 16 * odd));
      }
    }
  }

  char* data_;
  uint16_t* out_;
  Region region_;
  uint32_t lane_;
  uint32_t pitch_;
  uint32_t lead_;
};

}  // namespace narrowbit::hopper
