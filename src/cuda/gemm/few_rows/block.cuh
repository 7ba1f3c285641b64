// A thread block's warps, its shared memory, and its share of the work.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/gemm/few_rows/decoders.cuh"
#include "cuda/overlap.cuh"

namespace narrowbit::hopper::few_rows {

/// The constants of a variant, and its shared memory.
template <typename DecoderType, int kVariant>
struct Block {
  using Decoder = DecoderType;
  static constexpr int kRows = kVariants[kVariant].rows;
  static constexpr int kColumns = kVariants[kVariant].columns;
  static constexpr bool kMayPair = kColumns == kNarrowColumns;
  /// `wgmma` costs about as much for 8 rows as for 32, so the fewest take `mma`.
  static constexpr bool kUsesWgmma = kRows > 8;

  static constexpr int kWarpgroups = kColumns / kWarpgroupRows;
  static constexpr int kCodeLoader = kColumns / kWarpColumns;
  static constexpr int kRowLoader = kCodeLoader + 1;
  static constexpr int kScaleLoader = kCodeLoader + 2;
  static constexpr int kThreads = (kWarpgroups + 1) * ptx::kWarpgroupThreads;
  static constexpr int kLoaderRegisters = 32;
  static constexpr int kStartingRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kStartingRegisters * (kWarpgroups + 1) - kLoaderRegisters) / kWarpgroups / 8 * 8;
  /// ptxas fits each instruction to the starting registers, so more sums take two products.
  static constexpr int kRowsPerProduct = kRows / 2 + 32 <= kStartingRegisters ? kRows : 128;
  /// With small slabs, the count of instructions bounds the time. So a step's rows share its
  /// weights' barriers, and a whole panel is multiplied at once.
  static constexpr bool kHasOneRing = kRows <= 32;
  /// Whether the sums leave registers for decoding half a panel while another is multiplied.
  static constexpr bool kDecodesAhead =
      !kHasOneRing && kConsumerRegisters - kRows / 2 >= Decoder::kRegistersToDecodeAhead;

  /// In a ring of its own, a stage of rows is a panel, or of the largest slabs half of one.
  static constexpr int kOwnHalves = kColumns == kMaxTileColumns ? 2 : 1;
  static constexpr int kOwnStages = kOwnHalves == 1 ? 5 : std::max(256 / kRows, 3);
  static constexpr int kHalvesPerStage = kHasOneRing ? 2 * Decoder::kPanelsPerStep : kOwnHalves;
  static constexpr int kHalfBytes = kRows * kPanelRowBytes;
  static constexpr int kRowStageBytes = kHalvesPerStage * kHalfBytes;
  using Weights = WeightStage<Decoder, kColumns>;
  static constexpr int kRoom = kMaxSharedBytes - 1024;
  static constexpr int kRowStages =
      kHasOneRing ? kRoom / (sizeof(Weights) + kRowStageBytes) : kOwnStages;
  static constexpr int kWeightStages =
      kHasOneRing ? kRowStages : (kRoom - kRowStages * kRowStageBytes) / sizeof(Weights);
  /// These keep memory busy. More would only queue up, ahead of the loads of staging and merging.
  static constexpr int kStepsInFlight = std::min(3, kWeightStages);

  Weights weights[kWeightStages];
  alignas(1024) char rows[kRowStages][kRowStageBytes];
  Ring<kWeightStages> weight_ring;
  Ring<kRowStages> row_ring;

  __device__ __forceinline__ Ring<kRowStages>& ring_of_rows() {
    if constexpr (kHasOneRing) return weight_ring;
    return row_ring;
  }
};

/// What one share sums of one tile.
struct Part {
  uint32_t tile;
  int32_t first_panel;
  int32_t end_panel;
  Shares shares;
};

/// Where this thread block's columns of a tile lie.
struct TilePlace {
  uint32_t slab;
  int32_t first_column;

  __device__ __forceinline__ TilePlace(const Tiling& tiling, uint32_t tile)
      : slab(tile / tiling.tiles_per_slab),
        first_column(static_cast<int32_t>(tile % tiling.tiles_per_slab * tiling.blocks_per_tile +
                                          __clusterRelativeBlockRank()) *
                     tiling.block_columns) {}
};

__device__ __forceinline__ uint32_t count_slabs(const Problem& problem) {
  if (problem.known_slabs != 0) return problem.known_slabs;
  cuda::wait_for_kernel_ahead();
  return *problem.slab_count;
}

__device__ __forceinline__ uint32_t own_share() { return __clusterIdx().x; }

/// Where it can, this starts while the rows are still being staged.
template <typename Block, typename Visit>
__device__ __forceinline__ void for_each_part(const Problem& problem, const Visit& visit) {
  constexpr int kPanelsPerStep = Block::Decoder::kPanelsPerStep;
  const Tiling& tiling = problem.tiling;
  const Shares shares = tiling.shares(count_slabs(problem), problem.most_shares);
  if (own_share() >= shares.count) return;
  const uint32_t end = shares.start(own_share() + 1);
  uint32_t step = shares.start(own_share());
  for (uint32_t round = 0; step < end || round < shares.rounds;) {
    Part part{0, 0, tiling.panels, shares};
    if (step < end) {
      const uint32_t first = step % tiling.steps_per_tile;
      const uint32_t count = min(tiling.steps_per_tile - first, end - step);
      part = {step / tiling.steps_per_tile, static_cast<int32_t>(first * kPanelsPerStep),
              min(static_cast<int32_t>((first + count) * kPanelsPerStep), tiling.panels), shares};
      step += count;
    } else {
      part.tile = shares.steps / tiling.steps_per_tile + round++ * shares.count + own_share();
    }
    visit(part);
  }
}

}  // namespace narrowbit::hopper::few_rows
