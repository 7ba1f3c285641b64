// The way out. Consumers only leave a tile in shared memory, and turn to the next while a warp of
// its own sends it on. A tile that does not fit there goes in several *rounds*.
#pragma once

#include <cstdint>

#include "cuda/gemm/hopper/main_loops.cuh"
#include "cuda/gemm/hopper/shared.cuh"
#include "cuda/ptx/memory.cuh"

namespace narrowbit::hopper {

/// The storing warp counts in 16-bit *units*, whatever the result's type.
inline constexpr int kPanelUnits = kPanelRowBytes / 2;

template <typename Shared>
__device__ constexpr int rounds_for(DType dtype) {
  return kTileColumns * size_of(dtype) / (Shared::kOutPanels * kPanelRowBytes);
}

/// A consumer's side.
template <typename Shared>
class Stager {
 public:
  __device__ __forceinline__ Stager(Shared& shared, DType dtype) : shared_(shared), dtype_(dtype) {}

  __device__ __forceinline__ void stage(Sums& sums) {
    switch (dtype_) {
      case DType::kBfloat16: return stage_as<DType::kBfloat16>(sums);
      case DType::kFloat16: return stage_as<DType::kFloat16>(sums);
      default: return stage_as<DType::kFloat32>(sums);
    }
  }

  /// For a warpgroup whose rows all lie outside the result.
  __device__ __forceinline__ void skip() {
    for (int round = 0; round < rounds_for<Shared>(dtype_); ++round) take_round([] {});
  }

 private:
  template <typename Write>
  __device__ __forceinline__ void take_round(const Write& write) {
    shared_.stores.wait_empty(at_);
    write();
    shared_.stores.full[0].arrive();
    at_.advance();
  }

  template <DType kDType>
  __device__ __forceinline__ void stage_as(Sums& sums) {
    constexpr int kSumsPerPanel = kPanelRowBytes / size_of(kDType) / 2;
#pragma unroll
    for (int round = 0; round < rounds_for<Shared>(kDType); ++round) {
      take_round([&] {
#pragma unroll
        for (int panel = 0; panel < Shared::kOutPanels; ++panel) {
          write_panel<kDType>(sums.values + (round * Shared::kOutPanels + panel) * kSumsPerPanel,
                              shared_.out + panel * kOutPanelBytes);
        }
      });
    }
  }

  template <DType kDType>
  static __device__ __forceinline__ void write_panel(const float* values, char* panel) {
#pragma unroll
    for (int chunk = 0; chunk < kPanelRowBytes / cuda::kChunkBytes; chunk += 2) {
      if constexpr (kDType == DType::kFloat32) {
        // One at a time: pairs would tie the sums to registers whose banks slow the main loop.
        char* const target = panel + swizzled(first_row(), chunk + lane() / 2 % 2) + lane() % 2 * 8;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          *reinterpret_cast<volatile float*>(target + i / 2 * 8 * kPanelRowBytes + i % 2 * 4) =
              values[2 * chunk + i];
        }
      } else {
        const auto word = [&](int i) {
          return ptx::to_pair<kDType>(values[4 * chunk + 2 * i], values[4 * chunk + 2 * i + 1]);
        };
        const uint32_t offset = swizzled(warp_row() + lane() % 16, chunk + lane() / 16);
        ptx::store_matrices(shared_address(panel) + offset, {word(0), word(1), word(2), word(3)});
      }
    }
  }

  Shared& shared_;
  DType dtype_;
  Cursor<1> at_;
};

/// The part of the result that one round covers.
struct Region {
  int32_t row;
  int32_t rows;
  int32_t unit;
  int32_t units;  ///< Up to the tile's end.
};

template <int kPanels>
__device__ __forceinline__ void store_by_tma(const CUtensorMap& map, const Region& region,
                                             const char* panels) {
  namespace toolkit = ::cuda::ptx;
  publish_to_async();
  if (lane() != 0) return;
  const Window window(region.row, region.rows);
  for (int panel = 0; panel < kPanels && panel * kPanelUnits < region.units; ++panel) {
    const int32_t corner[] = {region.unit + panel * kPanelUnits, window.within, window.end,
                              Window::kLength};
    toolkit::cp_async_bulk_tensor(toolkit::space_global, toolkit::space_shared, &map, corner,
                                  panels + panel * kOutPanelBytes);
  }
  toolkit::cp_async_bulk_commit_group();
  toolkit::cp_async_bulk_wait_group_read(toolkit::n32_t<0>());
}

/// For rows that do not start at multiples of 16 bytes, which the TMA cannot write.
template <int kPanels>
__device__ __forceinline__ void store_by_lanes(uint16_t* out, int32_t pitch, const Region& region,
                                               const char* panels) {
  constexpr int kInFlight = 4;
  uint16_t* target = out + int64_t{region.row} * pitch + region.unit + 2 * lane();
  const int units = region.units - 2 * lane();
#pragma unroll 1
  for (int first = 0; first < region.rows; first += kInFlight) {
    uint32_t words[kInFlight][kPanels];
#pragma unroll
    for (int row = 0; row < kInFlight; ++row) {
      const char* const source = panels + swizzled(first + row, lane() / 4) + lane() % 4 * 4;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        words[row][panel] = *reinterpret_cast<const uint32_t*>(source + panel * kOutPanelBytes);
      }
    }
#pragma unroll
    for (int row = 0; row < kInFlight; ++row, target += pitch) {
      const int own_units = first + row < region.rows ? units : 0;
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i) {
        const int unit = i / 2 * kPanelUnits + i % 2;
        ptx::store_if(unit < own_units, target + unit,
                      static_cast<uint16_t>(words[row][i / 2] >> i % 2 * 16));
      }
    }
  }
}

/// By one warp.
template <typename Shared>
__device__ __forceinline__ void store_tiles(const Params& params, Shared& shared) {
  constexpr int kPanels = Shared::kOutPanels;
  const View& out = params.problem.out;
  const int units_per_value = size_of(out.dtype) / 2;
  Cursor<1> at;
  shared.for_each_tile([&](Cursor<Shared::kSlots> slot) {
    const Work& work = shared.work[slot.stage];
    Region region{work.out_row, work.rows, work.rhs.row * units_per_value,
                  work.columns * units_per_value};
    shared.tiles.release(slot);
#pragma unroll 1
    for (int round = 0; round < rounds_for<Shared>(out.dtype); ++round, at.advance()) {
      shared.stores.wait_full(at);
      if (params.stores_by_tma) {
        store_by_tma<kPanels>(params.out, region, shared.out);
      } else {
        store_by_lanes<kPanels>(static_cast<uint16_t*>(out.data),
                                static_cast<int32_t>(out.shape.columns) * units_per_value, region,
                                shared.out);
      }
      __syncwarp();
      shared.stores.release(at);
      region.unit += kPanels * kPanelUnits;
      region.units -= kPanels * kPanelUnits;
    }
  });
}

}  // namespace narrowbit::hopper
