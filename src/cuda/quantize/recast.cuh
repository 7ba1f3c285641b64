// The check of guessed amaxes: a second launch, which ends at once when all guesses hold.
//
// Its grid is a single wave of thread blocks that take turns at the tiles. A thread block for each
// tile, as in the first launch, would take ten microseconds to find that there is nothing to do.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/guess.h"
#include "cuda/quantize/caster.cuh"
#include "cuda/quantize/tile.cuh"

namespace narrowbit::cuda {

inline constexpr int kRecastBlocksPerProcessor = 3;

class Recast {
 public:
  /// The tiles cover the first `columns` of each row.
  Recast(const QuantizeArgs& args, int64_t columns)
      : casts_(args),
        peaks_(true_peaks(args)),
        tensors_(tensor_count(args.input.shape, args.groups)),
        across_(ceil_div(columns, kTileSide)),
        down_(ceil_div(casts_.input.tiled_shape.rows, kTileSide)) {}

  [[nodiscard]] __device__ const TiledInput& input() const { return casts_.input; }

  /// Launches `kernel(*this, others...)`.
  template <typename... Others>
  Status launch(const char* op, void (*kernel)(Recast, Others...), int shared_bytes,
                cudaStream_t stream, const Others&... others) const {
    constexpr int64_t kProcessors = 132;  // Those of an H100. Any number would work.
    if (tensors_ == 0) return {};
    const dim3 grid(std::clamp<int64_t>(tiles(), 1, kProcessors * kRecastBlocksPerProcessor));
    launch_kernel(kernel, casts_.overlaps(), grid, shared_bytes, stream, *this, others...);
    return checked(op, cudaGetLastError());
  }

  /// Stores the tensor scales, and has the thread block call `visit(place, source)` for its share
  /// of the tiles that must be cast again.
  template <typename Visit>
  __device__ __forceinline__ void for_each_wrong_tile(const Visit& visit) const {
    wait_for_kernel_ahead();
    if (!check_guesses()) return;
#pragma unroll 1
    for (int64_t tile = blockIdx.x; tile < tiles(); tile += gridDim.x) {
      __syncthreads();  // The last tile may still be in use.
      const int64_t band = tile / across_;
      const TilePlace place(input().view.shape, band / down_, band % down_, tile % across_);
      const TileSource source(input(), place);
      if (source.rows == 0) continue;
      if (is_wrong(casts_.rowwise, source.tensor) || is_wrong(casts_.columnwise, source.tensor)) {
        visit(place, source);
      }
    }
  }

  template <DType kDType>
  __device__ __forceinline__ void cast(const Tile<kDType>& tile, const TilePlace& place,
                                       const TileSource& source) const {
    cast_copy<Direction::kRowwise>(casts_.rowwise, tile, place, source);
    cast_copy<Direction::kColumnwise>(casts_.columnwise, tile, place, source);
  }

 private:
  [[nodiscard]] NARROWBIT_INLINE int64_t tiles() const {
    return across_ * down_ * casts_.input.tiled_shape.matrices();
  }

  [[nodiscard]] __device__ __forceinline__ bool is_wrong(const Copy& copy, int64_t tensor) const {
    return copy.cast.is_guess && Verdict(copy.cast, peaks_, tensor).recasts;
  }

  /// Returns whether any is wrong.
  [[nodiscard]] __device__ __forceinline__ bool check_guesses() const {
    bool any = false;
#pragma unroll 1
    for (int64_t tensor = threadIdx.x; tensor < tensors_; tensor += kThreads) {
      const auto check = [&](const Cast& cast) {
        if (!cast.is_guess) return;
        const Verdict verdict(cast, peaks_, tensor);
        if (blockIdx.x == 0) verdict.store(cast, tensor);
        any |= verdict.recasts;
      };
      check(casts_.rowwise.cast);
      check(casts_.columnwise.cast);
    }
    return __syncthreads_or(static_cast<int>(any)) != 0;
  }

  template <Direction kDirection, DType kDType>
  __device__ __forceinline__ void cast_copy(const Copy& copy, const Tile<kDType>& tile,
                                            const TilePlace& place,
                                            const TileSource& source) const {
    if (!is_wrong(copy, source.tensor)) return;
    const auto cast_with = [&](auto caster) {
      TileAmax unused;
      caster.scale_by(peaks_[source.tensor].amax, 0);
      caster.cast(tile, unused);
    };
    if (copy.layout.format.element == Element::kE4M3) {
      cast_with(Caster<kDirection, Element::kE4M3, Scaling::kTensor, false>(copy, place, source));
    } else {
      cast_with(Caster<kDirection, Element::kE5M2, Scaling::kTensor, false>(copy, place, source));
    }
  }

  CastParams casts_;
  const Peak* peaks_;
  int64_t tensors_;
  int64_t across_;  ///< In tiles.
  int64_t down_;
};

}  // namespace narrowbit::cuda
