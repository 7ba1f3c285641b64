// The main loop of the warps that decode weights and sum their products with a slab.
#pragma once

#include <cstdint>

#include "cuda/gemm/few_rows/block.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma_widths.cuh"

namespace narrowbit::hopper::few_rows {

template <typename Block>
class Consumer {
 public:
  using Sums = Fragment<Block::kRows>;

  __device__ __forceinline__ Consumer(const Problem& problem, Block& block)
      : problem_(problem), block_(block), decoder_(problem, Block::kUsesWgmma) {}

  __device__ __forceinline__ Sums& sum(const Part& part) {
    constexpr int kPanelsPerStep = Block::Decoder::kPanelsPerStep;
    sums_.clear();
    totals_.clear();
    ptx::pin(sums_.values);
    units_ = {1.0F, 1.0F};
#pragma unroll 1
    for (int32_t panel = part.first_panel; panel < part.end_panel; panel += kPanelsPerStep) {
      block_.weight_ring.wait_full(weights_at_);
      const auto& stage = block_.weights[weights_at_.stage];
#pragma unroll
      for (int i = 0; i < kPanelsPerStep; ++i) {
        if (i > 0 && panel + i == part.end_panel) break;
        decoder_.start_panel(stage, panel / kPanelsPerStep, i);
        if constexpr (Block::kHasOneRing) {
          add_panel(stage, i);
        } else {
          add_half(stage, i, 0, i > 0 || panel != part.first_panel);
          add_half(stage, i, 1, true);
        }
      }
      if (ptx::elect()) block_.weight_ring.release(weights_at_);
      weights_at_.advance();
    }
    finish_products();
    if (Block::kDecodesAhead) release_rows(true);
    use_units({1.0F, 1.0F});
    return Block::kUsesWgmma ? sums_ : totals_;
  }

 private:
  static constexpr int kSlices = kPairsPerHalf / 2;
  static constexpr int kSliceBytes = kPanelRowBytes / kSlices;

  __device__ __forceinline__ void add_panel(const Block::Weights& stage, int panel) {
    Pairs pairs[2];
    decoder_.decode(stage, panel, 0, pairs);
    if (decoder_.has_units()) use_units(decoder_.units());
    const uint32_t rows = shared_address(block_.rows[weights_at_.stage]);
    if constexpr (Block::kUsesWgmma) {
      start_products(pairs, rows, 2 * panel);
      finish_products();
    } else {
      multiply_in_warp(pairs[0], rows + 2 * panel * Block::kHalfBytes);
      multiply_in_warp(pairs[1], rows + (2 * panel + 1) * Block::kHalfBytes);
    }
  }

  /// If the block decodes ahead, these products still run when this returns, and so each stage of
  /// rows is released one half later.
  __device__ __forceinline__ void add_half(const Block::Weights& stage, int panel, int half,
                                           bool follows_another) {
    const int place = half % Block::kHalvesPerStage;
    Pairs pairs[1];
    decoder_.decode(stage, panel, half, pairs);
    if (half == 0 && decoder_.has_units()) use_units(decoder_.units());
    if (place == 0) block_.row_ring.wait_full(rows_at_);
    start_products(pairs, shared_address(block_.rows[rows_at_.stage]), place);
    if constexpr (Block::kDecodesAhead) {
      ptx::wgmma_wait<1>();
      if (place == 0) release_rows(follows_another);
    } else {
      finish_products();
    }
    if (place + 1 < Block::kHalvesPerStage) return;
    used_rows_ = rows_at_.stage;
    rows_at_.advance();
    if (!Block::kDecodesAhead) release_rows(true);
  }

  /// The left operand of a product, which is 16 deep.
  static __device__ __forceinline__ uint4 slice_of(const Pairs& pairs, int slice) {
    return {pairs[0][2 * slice], pairs[1][2 * slice], pairs[0][2 * slice + 1],
            pairs[1][2 * slice + 1]};
  }

  __device__ __forceinline__ void multiply_in_warp(const Pairs& pairs, uint32_t rows) {
#pragma unroll
    for (int slice = 0; slice < kSlices; slice += 2) {
#pragma unroll
      for (int row = 0; row < Block::kRows; row += 8) {
        const uint4 values =
            ptx::load_matrices(rows + row * kPanelRowBytes + (own_chunk_ ^ slice * kSliceBytes));
        float* const sums = sums_.values + row / 2;
        ptx::mma<DType::kBfloat16>(sums, slice_of(pairs, slice), {values.x, values.y});
        ptx::mma<DType::kBfloat16>(sums, slice_of(pairs, slice + 1), {values.z, values.w});
      }
    }
  }

  /// With the halves of a stage of `rows` from `first_half` on.
  template <int kHalves>
  __device__ __forceinline__ void start_products(Pairs (&pairs)[kHalves], uint32_t rows,
                                                 int first_half) {
    const ptx::WholeDescriptor descriptor({rows, Block::kHalfBytes});
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) ptx::pin(pairs[i / 2][i % 2]);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kHalves * kSlices; ++i) {
      const int half = i / kSlices;
      const int slice = i % kSlices;
      add_rows<0>(slice_of(pairs[half], slice),
                  descriptor.at((first_half + half) * Block::kHalfBytes + slice * kSliceBytes));
    }
    ptx::wgmma_commit();
  }

  template <int kFirst>
  __device__ __forceinline__ void add_rows(uint4 weights, uint64_t descriptor) {
    constexpr int kCount = kFirst == 0 ? Block::kRowsPerProduct : Block::kRows - kFirst;
    ptx::add_product<kCount>(sums_.values + kFirst / 2, weights,
                             descriptor + kFirst * kPanelRowBytes / 16);
    if constexpr (kFirst + kCount < Block::kRows) add_rows<kFirst + kCount>(weights, descriptor);
  }

  __device__ __forceinline__ void finish_products() {
    if (!Block::kUsesWgmma) return;
    ptx::wgmma_wait<0>();
    ptx::pin(sums_.values);
  }

  /// Tells each block of the cluster, since each loads rows for both.
  __device__ __forceinline__ void release_rows(bool wanted) {
    Barrier& empty = block_.row_ring.empty[used_rows_];
    if constexpr (Block::kMayPair) {
      const int blocks = problem_.tiling.blocks_per_tile;
      ptx::arrive_remotely_if(wanted && lane() < blocks,
                              ptx::in_block(shared_address(&empty), lane() & (blocks - 1)));
    } else if (ptx::elect() && wanted) {
      empty.arrive();
    }
  }

  /// For the products that follow.
  __device__ __forceinline__ void use_units(float2 units) {
    if constexpr (Block::kUsesWgmma) {
      convert_sums(units);
    } else {
#pragma unroll
      for (int i = 0; i < Sums::kSize; ++i) {
        totals_[i] += sums_[i] * (Sums::half(i) == 0 ? units_.x : units_.y);
      }
      sums_.clear();
    }
    units_ = units;
  }

  /// Many sums leave no room for totals. The decoder keeps the ratios of their units moderate.
  __device__ __forceinline__ void convert_sums(float2 units) {
    if (in_all_lanes(units.x == units_.x && units.y == units_.y)) return;
    finish_products();
    // Exactly 1 where nothing changes, or one column's scales would round another's sums.
    const auto ratio = [](float from, float to) {
      return from == to ? 1.0F : __fdividef(from, to);
    };
    const float ratios[] = {ratio(units_.x, units.x), ratio(units_.y, units.y)};
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) sums_[i] *= ratios[Sums::half(i)];
    ptx::pin(sums_.values);
  }

  const Problem& problem_;
  Block& block_;
  Block::Decoder decoder_;
  Cursor<Block::kWeightStages> weights_at_;
  Cursor<Block::kRowStages> rows_at_;
  uint32_t used_rows_ = 0;  ///< The stage before `rows_at_`.
  /// This lane's address for `load_matrices`.
  uint32_t own_chunk_ = kept(swizzled(lane() % 8, lane() / 8));
  Sums sums_;    ///< In `units_`.
  Sums totals_;  ///< Without `wgmma`, those of earlier units.
  float2 units_;
};

}  // namespace narrowbit::hopper::few_rows
