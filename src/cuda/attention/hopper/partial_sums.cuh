// Float32 buffers in which thread blocks add up a gradient. They are laid out as the consumers hold
// their fragments, so every addition is a coalesced vector; a last kernel puts the sums in order.
#pragma once

#include <cstdint>

#include "cuda/attention/hopper/setup.cuh"
#include "cuda/attention/hopper/tiles.cuh"

namespace narrowbit::hopper {

/// How the two warpgroups divide a tile.
enum class Halves { kByRows, kByColumns };

inline constexpr int kClearedPerBlock = 8 * cuda::kThreads;

/// Unlike a memset, it can overlap the kernels before and after it.
template <typename Vector>
__global__ void __launch_bounds__(cuda::kThreads) clear_sums_kernel(Vector* data, int64_t vectors) {
  cuda::let_next_kernel_start();
  const int64_t first = int64_t{blockIdx.x} * kClearedPerBlock + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kClearedPerBlock; i += cuda::kThreads) {
    if (first + i < vectors) data[first + i] = {};
  }
  // So that the next kernel, in waiting for this one, also waits for the one ahead.
  if (blockIdx.x == gridDim.x - 1) cuda::wait_for_kernel_ahead();
}

/// [batch, packs, tiles] tiles, each a Fragment<columns> of every consumer thread.
struct PartialSums {
  float4* data = nullptr;
  int64_t batch = 0;
  int32_t packs = 0;
  int32_t tiles = 0;
  int64_t vectors = 0;  ///< Those to clear.

  PartialSums() = default;
  PartialSums(int64_t batch, int32_t packs, int32_t tiles, int64_t columns,
              cuda::Workspace& workspace)
      : batch(batch),
        packs(packs),
        tiles(tiles),
        vectors(batch * packs * tiles * columns / 8 * kConsumerThreads) {
    data = workspace.take<float4>(vectors);
  }

  /// Sums that earlier calls began, and that `clear` leaves alone.
  PartialSums(int64_t batch, int32_t packs, int32_t tiles, float* begun)
      : data(reinterpret_cast<float4*>(begun)), batch(batch), packs(packs), tiles(tiles) {}

  /// If it `overlaps` the kernel ahead, that must not touch the sums.
  Status clear(bool overlaps, cudaStream_t stream) const {
    return cuda::launch_grid(
        kOp, ceil_div(vectors, kClearedPerBlock), 1, 1, [&](dim3 grid, cuda::GridOrigin) {
          static_cast<void>(cuda::launch_shaped(clear_sums_kernel<float4>, overlaps, {grid}, stream,
                                                data, vectors));
        });
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t index(int32_t batch_index, int32_t pack,
                                                          int32_t tile) const {
    return (batch_index * packs + pack) * tiles + tile;
  }

  /// Where this thread's values 0 to 3 lie. The next four are kConsumerThreads further on.
  template <int kColumns>
  [[nodiscard]] __device__ __forceinline__ float4* place(uint32_t index) const {
    return data + uint64_t{index} * (kColumns / 8 * kConsumerThreads) + threadIdx.x;
  }

  /// Leaves out the columns from `columns` on, which only pad the head.
  template <int kColumns>
  __device__ __forceinline__ void add(uint32_t index, const Fragment<kColumns>& share,
                                      int columns) const {
    float4* const target = place<kColumns>(index);
    const auto add_up_to = [&](int end) {
#pragma unroll
      for (int i = 0; i < share.kSize; i += 4) {
        if (share.column(i) < end)
          ptx::add_to_global(target + i / 4 * kConsumerThreads, share.values + i);
      }
    };
    // A constant end spares each addition its branch.
    if (columns >= kColumns) {
      add_up_to(kColumns);
    } else {
      add_up_to(columns);
    }
  }

  /// Enqueues the kernel that writes the sums, times `factor`, to `result`, unless that is null.
  template <DType kDType, int kColumns, Halves kHalves>
  Status round_into(const HeadArray& result, int pack_shift, float factor,
                    cudaStream_t stream) const;
};

template <DType kDType, int kColumns, Halves kHalves>
__global__ void __launch_bounds__(kConsumerThreads)
    round_sums_kernel(PartialSums sums, HeadArray result, int pack_shift, float factor,
                      cuda::GridOrigin grid) {
  constexpr bool kByRows = kHalves == Halves::kByRows;
  constexpr int kRows = kByRows ? kKeptRows : kWarpgroupRows;
  __shared__ StoreScratch<> scratch;
  cuda::wait_for_kernel_ahead();
  const auto batch_index = static_cast<int32_t>(grid.z + blockIdx.z);
  const auto pack = static_cast<int32_t>(blockIdx.x);
  const auto tile = static_cast<int32_t>(grid.y + blockIdx.y);
  const float4* const source = sums.place<kColumns>(sums.index(batch_index, pack, tile));
  const int column = warp_row() / kRows * kColumns;
  Fragment<kColumns> fragment;
#pragma unroll
  for (int i = 0; i < fragment.kSize; i += 4) {
    const float4 vector = column + fragment.column(i) < result.width
                              ? __ldcs(source + i / 4 * kConsumerThreads)
                              : float4{};
    memcpy(fragment.values + i, &vector, sizeof(vector));
  }
  scratch.store<kDType>(fragment, {factor, factor}, result,
                        {batch_index, tile * (kRows >> pack_shift), pack << pack_shift}, pack_shift,
                        warp_row() % kRows, column);
}

template <DType kDType, int kColumns, Halves kHalves>
Status PartialSums::round_into(const HeadArray& result, int pack_shift, float factor,
                               cudaStream_t stream) const {
  if (result.data == nullptr) return {};
  return cuda::launch_grid(kOp, packs, tiles, batch, [&](dim3 grid, cuda::GridOrigin origin) {
    static_cast<void>(cuda::launch_shaped(round_sums_kernel<kDType, kColumns, kHalves>, true,
                                          {grid, kConsumerThreads}, stream, *this, result,
                                          pack_shift, factor, origin));
  });
}

}  // namespace narrowbit::hopper
