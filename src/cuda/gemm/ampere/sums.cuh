// A warp's share of a tile of the result: summed in registers, and stored by rows.
#pragma once

#include <cstdint>

#include "cuda/gemm/ampere/operand.cuh"
#include "cuda/ptx/convert.cuh"

namespace narrowbit::cuda::ampere {

class WarpSums {
  /// The rows that pass through shared memory at once. Their padding avoids bank conflicts.
  static constexpr int kStagedRows = 2 * kBlockSide;
  static constexpr int kStagedPitch = kWarpSide + 8;

 public:
  /// What `store` needs for the whole thread block.
  static constexpr int kSharedBytes =
      kThreads / kWarpSize * kStagedRows * kStagedPitch * sizeof(float);

  template <DType kDType>
  __device__ __forceinline__ void add(const OperandBlocks& lhs, const OperandBlocks& rhs) {
#pragma unroll
    for (int row = 0; row < kWarpBlocks; ++row) {
#pragma unroll
      for (int column = 0; column < kWarpBlocks; ++column) {
        ptx::mma<kDType>(sums_[row][2 * column], lhs[row], {rhs[column].x, rhs[column].y});
        ptx::mma<kDType>(sums_[row][2 * column + 1], lhs[row], {rhs[column].z, rhs[column].w});
      }
    }
  }

  /// Stores the sums times `scale`. Nothing else may be using `shared`.
  __device__ __forceinline__ void store(const View& out, const TileTask& task, float scale,
                                        char* shared) const {
    float* const staged =
        reinterpret_cast<float*>(shared) + threadIdx.x / kWarpSize * kStagedRows * kStagedPitch;
    const int64_t column = int64_t{task.rhs.line} + warp_column();
#pragma unroll
    for (int first = 0; first < kWarpSide; first += kStagedRows) {
      stage(first, scale, staged);
      __syncwarp();
      const int row = warp_row() + first;
      const Patch patch{staged, (task.out_row + row) * out.shape.columns + column,
                        min(task.rows - row, kStagedRows),
                        static_cast<int>(out.shape.columns - column)};
      switch (out.dtype) {
        case DType::kBfloat16: store_patch<DType::kBfloat16>(out, patch); break;
        case DType::kFloat16: store_patch<DType::kFloat16>(out, patch); break;
        default: store_patch<DType::kFloat32>(out, patch);
      }
      __syncwarp();
    }
  }

 private:
  /// Staged rows, and where they go.
  struct Patch {
    const float* staged;
    int64_t offset;
    int rows;
    int columns;  ///< May pass the warp's share.
  };

  __device__ __forceinline__ void stage(int first_row, float scale, float* staged) const {
    const uint32_t lane = threadIdx.x % kWarpSize;
    float* const own = staged + lane / 4 * kStagedPitch + lane % 4 * 2;
#pragma unroll
    for (int row = 0; row < kStagedRows; row += 8) {
#pragma unroll
      for (int column = 0; column < kWarpSide; column += 8) {
        const float* pair = sums_[(first_row + row) / kBlockSide][column / 8] + row / 8 % 2 * 2;
        *reinterpret_cast<float2*>(own + row * kStagedPitch + column) = {pair[0] * scale,
                                                                         pair[1] * scale};
      }
    }
  }

  template <DType kDType>
  static __device__ __forceinline__ void store_patch(const View& out, const Patch& patch) {
    auto* const corner = static_cast<Bits<kDType>*>(out.data) + patch.offset;
    if (out.shape.columns % 4 == 0) {
      store_fours<kDType>(corner, out.shape.columns, patch);
    } else {
      store_singly<kDType>(corner, out.shape.columns, patch);
    }
  }

  template <DType kDType>
  static __device__ __forceinline__ void store_fours(Bits<kDType>* corner, uint32_t pitch,
                                                     const Patch& patch) {
    constexpr int kRowLanes = kWarpSide / 4;
    const int first_row = threadIdx.x % kWarpSize / kRowLanes;
    const int column = threadIdx.x % kRowLanes * 4;
    const int rows = column < patch.columns ? patch.rows - first_row : 0;
    const float* const source = patch.staged + first_row * kStagedPitch + column;
    Bits<kDType>* target = corner + uint64_t{pitch} * first_row + column;
#pragma unroll 8
    for (int row = 0; row < kStagedRows; row += kWarpSize / kRowLanes) {
      const float4 four = *reinterpret_cast<const float4*>(source + row * kStagedPitch);
      if constexpr (kDType == DType::kFloat32) {
        ptx::store_if(row < rows, target,
                      uint4{bits_of(four.x), bits_of(four.y), bits_of(four.z), bits_of(four.w)});
      } else {
        ptx::store_if(
            row < rows, target,
            uint2{ptx::to_pair<kDType>(four.x, four.y), ptx::to_pair<kDType>(four.z, four.w)});
      }
      target += uint64_t{pitch} * (kWarpSize / kRowLanes);
    }
  }

  template <DType kDType>
  static __device__ __forceinline__ void store_singly(Bits<kDType>* corner, uint32_t pitch,
                                                      const Patch& patch) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll 2
    for (int row = 0; row < patch.rows; ++row, corner += pitch) {
#pragma unroll
      for (int first = 0; first < kWarpSide; first += kWarpSize) {
        const float value = patch.staged[row * kStagedPitch + first + lane];
        if (first + lane >= patch.columns) continue;
        corner[first + lane] =
            kDType == DType::kFloat32 ? bits_of(value) : ptx::to_pair<kDType>(value, 0.0F);
      }
    }
  }

  /// Of 16x8 matrices, as `ptx::mma` lays them out.
  float sums_[kWarpBlocks][2 * kWarpBlocks][4] = {};
};

}  // namespace narrowbit::cuda::ampere
