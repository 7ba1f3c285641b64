// The moving side's arrays. Tensor cores cut off what they read from shared memory, so a pre-pass
// rounds or splits the values. It lays each tile out as shared memory holds it, with zeros for
// padding, so that one instruction copies a stripe.
#pragma once

#include <cstdint>

#include "cuda/attention/ampere/sweep.cuh"
#include "cuda/attention/hopper/float32/variants.cuh"
#include "cuda/ptx/cluster.cuh"

namespace narrowbit::cuda::ampere::sm90 {

/// [batch, heads, tiles, panels, parts, tokens of a tile, chunks of a panel's row]
struct StagedArray {
  Input source;
  TileAxis axis;
  int64_t batch;
  int32_t heads;
  int32_t stripes;
  int32_t parts;
  int32_t tile_chunks;
  uint4* data;

  StagedArray(const Input& source, const TileAxis& axis, int64_t batch, int32_t parts,
              Workspace& workspace)
      : source(source),
        axis(axis),
        batch(batch),
        heads(static_cast<int32_t>(source.token_stride / source.width)),
        stripes(static_cast<int32_t>(ceil_div(source.width, kStripePanels * kPanelWidth))),
        parts(parts),
        tile_chunks(stripes * kStripePanels * parts * axis.size * kPanelChunks),
        data(workspace.take<uint4>(batch * heads * axis.tiles * tile_chunks)) {}

  /// Enqueues the pre-pass.
  Status fill(cudaStream_t stream) const;

  [[nodiscard]] __device__ __forceinline__ uint4* tile(int64_t batch_index, int32_t head,
                                                       int64_t index) const {
    return data + ((batch_index * heads + head) * axis.tiles + index) * tile_chunks;
  }
};

/// The moving tile of the keys or queries, and that of the values or the output's gradient.
inline constexpr int kKeyLike = 0;
inline constexpr int kValueLike = 1;

struct StagedPair {
  StagedArray arrays[2];  // NOLINT(modernize-use-default-member-init): they come from arguments.

  StagedPair(const Input& key_like, const Input& value_like, const TileAxis& axis, int64_t batch,
             int32_t parts, Workspace& workspace)
      : arrays{{key_like, axis, batch, parts, workspace},
               {value_like, axis, batch, parts, workspace}} {}

  Status fill(cudaStream_t stream) const {
    NARROWBIT_RETURN_IF_ERROR(arrays[kKeyLike].fill(stream));
    return arrays[kValueLike].fill(stream);
  }
};

/// Both moving tiles in shared memory. Each has one buffer, and the next tile arrives while another
/// product runs. A panel holds its tokens' high parts, and then any low ones.
template <typename C>
struct alignas(1024) MovingTiles {
  static constexpr int kPanelBytes = C::kParts * C::kMoving * kPanelRowBytes;
  static constexpr int kStripeBytes = kStripePanels * kPanelBytes;

  char stripes[2][C::kStripes][kStripeBytes];
  hopper::Barrier arrivals[2][C::kStripes];

  /// By all threads, before a __syncthreads.
  __device__ __forceinline__ void initialize() {
    if (threadIdx.x < C::kStripes) arrivals[threadIdx.y][threadIdx.x].initialize(1);
    hopper::publish_to_async();
  }
};

/// Fills one of the moving tiles. Each warp of a team copies a stripe.
template <typename C>
class Fetcher {
 public:
  /// `head` is that of a step's member 0.
  __device__ __forceinline__ Fetcher(MovingTiles<C>& moving, const StagedPair& staged, int which,
                                     int32_t batch_index, int32_t head)
      : array_(staged.arrays[which]),
        stripe_(own_warp()),
        target_(moving.stripes[which][0] + stripe_ * kBytes),
        arrival_(moving.arrivals[which] + stripe_),
        source_(array_.tile(batch_index, head, 0) + stripe_ * (kBytes / kChunkBytes)) {}

  /// Once nobody reads the tile.
  __device__ __forceinline__ void operator()(const Step& step) const {
    if (step.kind == TileKind::kEmpty || stripe_ >= array_.stripes) return;
    const uint32_t tile =
        step.member * array_.axis.tiles + static_cast<uint32_t>(step.first) / C::kMoving;
    const uint4* const source =
        source_ + uint64_t{tile} * static_cast<uint32_t>(array_.tile_chunks);
    if (ptx::elect()) {
      arrival_->expect(kBytes);
      ::cuda::ptx::cp_async_bulk(::cuda::ptx::space_cluster, ::cuda::ptx::space_global, target_,
                                 source, kBytes, &arrival_->state);
    }
  }

 private:
  static constexpr int kBytes = MovingTiles<C>::kStripeBytes;

  const StagedArray& array_;
  int stripe_;
  char* target_;
  hopper::Barrier* arrival_;
  const uint4* source_;
};

}  // namespace narrowbit::cuda::ampere::sm90
