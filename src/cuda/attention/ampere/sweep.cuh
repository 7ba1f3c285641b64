// The frame that all three kernels share: which tile a thread block keeps, and its pipelined walk
// over the tiles of the other side that this one meets.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/attention/ampere/tile.cuh"
#include "cuda/attention/tile_map.cuh"
#include "cuda/launch.cuh"

namespace narrowbit::cuda::ampere {

inline constexpr const char* kOp = "attention";

/// One moving tile is in use while the next arrives.
inline constexpr int kStages = 2;

/// The tile that a thread block keeps.
struct Place {
  int32_t batch_index;
  int32_t head;  ///< Of the kept side.
  int32_t tile;
};

/// A visit to a moving tile.
struct Step {
  TileKind kind;   ///< kEmpty after the last step.
  int32_t first;   ///< The tile's first token.
  int32_t member;  ///< Which query head of a kept key head's group; else 0.
};

template <Side kSide>
class Sweep {
 public:
  static constexpr bool kKeepsQueries = kSide == Side::kQueries;

  Sweep(const AttentionInputs& inputs, const Tiling& tiling, Workspace& workspace)
      : map_(inputs, kKeepsQueries ? tiling.kept : tiling.moving,
             kKeepsQueries ? tiling.moving : tiling.kept, kSide, workspace),
        batch_(static_cast<uint32_t>(inputs.spec.batch)),
        heads_(
            static_cast<uint32_t>(kKeepsQueries ? inputs.spec.query_heads : inputs.spec.key_heads)),
        members_(kKeepsQueries ? 1 : static_cast<int32_t>(inputs.spec.group())),
        section_(section_heads(inputs.spec)),
        slices_(tiling.slices) {}

  /// Enqueues the map's pre-pass and `kernel(params..., origin)`, with blockIdx.y as the slice. A
  /// thread block has `kTeams` times four warps, and threadIdx.y is the team.
  template <int kSharedBytes, int kTeams = 1, typename Kernel, typename... Params>
  Status launch(Kernel* kernel, cudaStream_t stream, const Params&... params) const {
    NARROWBIT_RETURN_IF_ERROR(map_.fill(batch_, stream));
    NARROWBIT_RETURN_IF_ERROR(allow_shared_memory(kOp, kernel, kSharedBytes));
    return launch_grid(
        kOp, int64_t{kept().tiles} * section_, slices_,
        ceil_div(int64_t{batch_} * heads_, section_), [&](dim3 grid, GridOrigin origin) {
          kernel<<<grid, dim3(kBlockThreads, kTeams), kSharedBytes, stream>>>(params..., origin);
        });
  }

  [[nodiscard]] NARROWBIT_INLINE const TileMap& map() const { return map_; }
  [[nodiscard]] NARROWBIT_INLINE const TileAxis& kept() const {
    return kKeepsQueries ? map_.queries : map_.keys;
  }
  [[nodiscard]] NARROWBIT_INLINE const TileAxis& moving() const {
    return kKeepsQueries ? map_.keys : map_.queries;
  }

  /// Within a section the tiles that are longest under causality start first, so that short ones
  /// fill the end. Returns false for the spare thread blocks of the last section.
  __device__ __forceinline__ bool find_place(GridOrigin origin, Place& place) const {
    const uint32_t head =
        (static_cast<uint32_t>(origin.z) + blockIdx.z) * section_ + blockIdx.x % section_;
    const auto rank = static_cast<int32_t>(blockIdx.x / section_);
    place = {static_cast<int32_t>(head / heads_), static_cast<int32_t>(head % heads_),
             kKeepsQueries ? kept().tiles - 1 - rank : rank};
    return head < batch_ * heads_;
  }

  template <int kKept>
  [[nodiscard]] __device__ __forceinline__ TileRows kept_rows(const Place& place) const {
    return TileRows::find<kKept>(kept().row(place.batch_index), place.batch_index,
                                 place.tile * kKept, false);
  }

  /// A function that gives a kept tile's next step. Whole warps call it.
  template <int kMoving>
  [[nodiscard]] __device__ __forceinline__ auto steps(const Place& place) const {
    const Range range = map_.range(place.batch_index, place.tile);
    return [this, &place, step = Step{TileKind::kEmpty, 0, members_ - 1},
            cursor = Cursor{range.begin / kMoving, (range.end + kMoving - 1) / kMoving}]() mutable {
      if (!kKeepsQueries && step.member + 1 < members_) {
        ++step.member;
      } else {
        step = next_tile<kMoving>(place, cursor);
      }
      return step;
    };
  }

  /// Calls `fetch(step, rows, stage)`, which starts copies, one step ahead of `use(step, stage)`.
  /// Copies that were started before have landed by the first `use`, and in any case by the end;
  /// then no thread reads shared memory any more.
  template <int kMoving, typename Fetch, typename Use>
  __device__ __forceinline__ void run(const Place& place, const Fetch& fetch,
                                      const Use& use) const {
    auto next_step = steps<kMoving>(place);
    Step step{TileKind::kEmpty, 0, 0};
    for (int stage = 0;; stage ^= 1) {
      const Step next = next_step();
      if (next.kind != TileKind::kEmpty) {
        fetch(next,
              TileRows::find<kMoving>(moving().row(place.batch_index), place.batch_index,
                                      next.first, next.kind == TileKind::kFull),
              stage);
      }
      if (step.kind != TileKind::kEmpty) use(step, stage ^ 1);
      ptx::wait_for_copies();
      __syncthreads();
      if (next.kind == TileKind::kEmpty) return;
      step = next;
    }
  }

 private:
  /// The walk goes from the last tile down, so that under causality the thread blocks that keep
  /// keys all want the same queries at the same time.
  struct Cursor {
    int32_t lowest;
    int32_t base;  ///< The tiles from here on have been classified.
    /// Bit i of each is one bit of the kind of tile base + i, until that has been visited.
    uint32_t low_bits = 0;
    uint32_t high_bits = 0;
  };

  /// How many heads of the kept side run together: as many as have moving rows that fit in L2.
  static int32_t section_heads(const AttentionSpec& spec) {
    constexpr int64_t kCachedWords = int64_t{16} << 20;
    constexpr int64_t kMaxHeads = 64;
    const int64_t rows = kKeepsQueries ? spec.keys / spec.group() : spec.queries * spec.group();
    const int64_t row_words = (spec.key_width + spec.value_width) * variant_of(spec).words;
    const int64_t fitting = kCachedWords / std::max<int64_t>(rows, 1) / row_words;
    const int64_t heads = spec.batch * (kKeepsQueries ? spec.query_heads : spec.key_heads);
    return static_cast<int32_t>(std::clamp<int64_t>(std::min(fitting, heads), 1, kMaxHeads));
  }

  /// Each lane classifies a tile, so that the warp does so once in 32 steps.
  template <int kMoving>
  __device__ __forceinline__ Step next_tile(const Place& place, Cursor& cursor) const {
    static_assert(static_cast<int>(TileKind::kEmpty) == 0);
    while ((cursor.low_bits | cursor.high_bits) == 0) {
      if (cursor.base <= cursor.lowest) return {TileKind::kEmpty, 0, 0};
      cursor.base -= kWarpSize;
      const int32_t tile = cursor.base + static_cast<int32_t>(threadIdx.x % kWarpSize);
      int kind = 0;
      if (tile >= cursor.lowest) {
        const TileSummary own = kept().summary(place.batch_index, place.tile * kept().size);
        const TileSummary other = moving().summary(place.batch_index, tile * kMoving);
        kind =
            static_cast<int>(kKeepsQueries ? map_.classify(own, other) : map_.classify(other, own));
      }
      cursor.low_bits = __ballot_sync(kAllLanes, kind & 1);
      cursor.high_bits = __ballot_sync(kAllLanes, kind & 2);
    }
    const int bit = kWarpSize - 1 - __clz(static_cast<int>(cursor.low_bits | cursor.high_bits));
    const uint32_t kind = (cursor.low_bits >> bit) + 2 * (cursor.high_bits >> bit);
    cursor.low_bits &= ~(1U << bit);
    cursor.high_bits &= ~(1U << bit);
    return {static_cast<TileKind>(kind), (cursor.base + bit) * kMoving, 0};
  }

  TileMap map_;
  uint32_t batch_;
  uint32_t heads_;
  int32_t members_;
  int32_t section_;
  int32_t slices_;
};

}  // namespace narrowbit::cuda::ampere
