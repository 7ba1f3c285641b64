// The moving side's arrays. Tensor cores cut off what they read from shared memory, so the TMA
// rounds the values on their way there. It can neither split them nor hide padding: for that, a
// pre-pass stages a copy.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/attention/ampere/sweep.cuh"
#include "cuda/attention/hopper/float32/variants.cuh"
#include "cuda/ptx/cluster.cuh"

namespace narrowbit::cuda::ampere::sm90 {

struct StagedArray {
  CUtensorMap map{};  ///< Over columns, tokens, parts, heads and batch rows.
  Input source;
  TileAxis axis;
  int64_t batch;
  int32_t heads;
  int32_t stripes;
  int32_t parts;
  int64_t part_chunks;  ///< Those of the source, or 0 if it cannot need a copy.
  uint4* copy;          ///< Each part is laid out like the source.

  StagedArray(const Input& source, const TileAxis& axis, const AttentionSpec& spec, int32_t parts,
              Workspace& workspace)
      : source(source),
        axis(axis),
        batch(spec.batch),
        heads(static_cast<int32_t>(source.token_stride / source.width)),
        stripes(static_cast<int32_t>(ceil_div(source.width, kStripePanels * kPanelWidth))),
        parts(parts),
        part_chunks(parts > 1 || (spec.has_tokens && !spec.lacks_segments)
                        ? batch * source.batch_stride / kChunkLength
                        : 0),
        copy(workspace.take<uint4>(parts * part_chunks)) {}

  /// Encodes `map`, and enqueues any pre-pass.
  Status prepare(cudaStream_t stream);
};

/// The moving tile of the keys or queries, and that of the values or the output's gradient.
inline constexpr int kKeyLike = 0;
inline constexpr int kValueLike = 1;

struct StagedPair {
  StagedArray arrays[2];  // NOLINT(modernize-use-default-member-init): they come from arguments.

  StagedPair(const Input& key_like, const Input& value_like, const TileAxis& axis,
             const AttentionSpec& spec, int32_t parts, Workspace& workspace)
      : arrays{{key_like, axis, spec, parts, workspace},
               {value_like, axis, spec, parts, workspace}} {}

  Status prepare(cudaStream_t stream) {
    NARROWBIT_RETURN_IF_ERROR(arrays[kKeyLike].prepare(stream));
    return arrays[kValueLike].prepare(stream);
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
        batch_index_(batch_index),
        head_(head) {}

  /// Once nobody reads the tile.
  __device__ __forceinline__ void operator()(const Step& step) const {
    if (step.kind == TileKind::kEmpty || stripe_ >= array_.stripes) return;
    if (ptx::elect()) {
      arrival_->expect(kBytes);
#pragma unroll
      for (int panel = 0; panel < kStripePanels; ++panel) {
        const int32_t corner[] = {stripe_ * kStripeColumns + panel * kPanelFloats, step.first, 0,
                                  head_ + step.member, batch_index_};
        ::cuda::ptx::cp_async_bulk_tensor(::cuda::ptx::space_cluster, ::cuda::ptx::space_global,
                                          target_ + panel * MovingTiles<C>::kPanelBytes,
                                          &array_.map, corner, &arrival_->state);
      }
    }
  }

 private:
  static constexpr int kBytes = MovingTiles<C>::kStripeBytes;

  const StagedArray& array_;
  int stripe_;
  char* target_;
  hopper::Barrier* arrival_;
  int32_t batch_index_;
  int32_t head_;
};

}  // namespace narrowbit::cuda::ampere::sm90
