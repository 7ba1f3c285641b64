// What the kernels of `fused` are told, and what they make of a tile that they have computed.
#pragma once

#include "cuda/fused/sources.cuh"
#include "cuda/quantize/caster.cuh"
#include "cuda/quantize/peak.cuh"

namespace narrowbit::cuda {

inline constexpr const char* kFusedOp = "fused";

struct FusedParams {
  SourceParams source;
  Lead lead;
  CastParams casts;
  Format format;
  void* values;
  float* hadamard_rowwise_amax;
  float* hadamard_columnwise_amax;

  [[nodiscard]] __host__ __device__ bool has_copies() const {
    return casts.rowwise.wanted || casts.columnwise.wanted;
  }

  /// Whether any result is made from tiles, which `values` and `weight_grads` need not be.
  [[nodiscard]] bool reads_tiles() const {
    return has_copies() || casts.amax != nullptr || casts.peaks != nullptr ||
           casts.column_sums != nullptr || hadamard_rowwise_amax != nullptr ||
           hadamard_columnwise_amax != nullptr;
  }

  /// What the grid covers: a thread block makes a tile of each half.
  [[nodiscard]] Shape tiled_half() const {
    Shape tiled = casts.input.tiled_shape;
    tiled.columns = source.width;
    return tiled;
  }
};

using Bfloat16Tile = Tile<DType::kBfloat16>;

template <Element kElement, Scaling kScaling>
__device__ __forceinline__ void cast_both(const Bfloat16Tile& tile, const CastParams& casts,
                                          const TilePlace& place, const TileSource& rows) {
  constexpr bool kPlain = kScaling != Scaling::kNv;
  if constexpr (is_nv(kScaling)) __syncthreads();  // An earlier cast may be reading its scales.
  Caster<Direction::kRowwise, kElement, kScaling, kPlain> rowwise(casts.rowwise, place, rows);
  Caster<Direction::kColumnwise, kElement, kScaling, kPlain> columnwise(casts.columnwise, place,
                                                                        rows);
  if constexpr (is_nv(kScaling)) __syncthreads();
  TileAmax tile_amax;
  rowwise.cast(tile, tile_amax);
  columnwise.cast(tile, tile_amax);
}

template <Element kElement>
__device__ __forceinline__ void cast_to_fp8(const Bfloat16Tile& tile, const FusedParams& params,
                                            const TilePlace& place, const TileSource& rows) {
  if (params.format.scaling == Scaling::kBlock1x128) {
    cast_both<kElement, Scaling::kBlock1x128>(tile, params.casts, place, rows);
  } else if (params.format.scaling == Scaling::kMx) {
    cast_both<kElement, Scaling::kMx>(tile, params.casts, place, rows);
  } else {
    cast_both<kElement, Scaling::kTensor>(tile, params.casts, place, rows);
  }
}

__device__ __forceinline__ void measure_and_cast(const Bfloat16Tile& tile,
                                                 const FusedParams& params, const TilePlace& place,
                                                 const TileSource& rows) {
  const CastParams& casts = params.casts;
  if (casts.amax != nullptr) {
    publish_amax(thread_amax<Direction::kRowwise>(tile, false), casts.amax + rows.tensor);
  }
  if (casts.peaks != nullptr) publish_peak(tile, casts.input.grouped, casts.peaks + rows.tensor);
  if (params.hadamard_rowwise_amax != nullptr) {
    publish_amax(thread_amax<Direction::kRowwise>(tile, true),
                 params.hadamard_rowwise_amax + rows.tensor);
  }
  if (params.hadamard_columnwise_amax != nullptr) {
    publish_amax(thread_amax<Direction::kColumnwise>(tile, true),
                 params.hadamard_columnwise_amax + rows.tensor);
  }
  if (casts.column_sums != nullptr) sum_columns(tile, casts, place);
  if (!params.has_copies()) return;
  if (has_tensor_scale(params.format.scaling)) store_tensor_scales(casts, place);
  if (params.format.element == Element::kE2M1) {
    cast_both<Element::kE2M1, Scaling::kNv>(tile, casts, place, rows);
  } else if (params.format.element == Element::kE4M3) {
    cast_to_fp8<Element::kE4M3>(tile, params, place, rows);
  } else {
    cast_to_fp8<Element::kE5M2>(tile, params, place, rows);
  }
}

/// The thread block's tile of a half, in a grid over `tiled_half`.
__device__ __forceinline__ TilePlace place_in_grid(const FusedParams& params, GridOrigin origin,
                                                   int half) {
  // A pass without copies goes backwards, which leaves in the L2 cache what a cast reads first.
  int band = params.has_copies() ? blockIdx.y : gridDim.y - 1 - blockIdx.y;
  // Deriving a place anew is cheaper than the registers that all formats' addresses would take.
  keep_in_register(band);
  return {params.casts.input.view.shape, origin.z + blockIdx.z, origin.y + band,
          blockIdx.x + half * gridDim.x};
}

/// Whose amax and tensor scale apply to a tile, or -1 in a band that no group uses.
__device__ __forceinline__ int owner_of(const TileSource& rows) {
  return rows.rows > 0 ? static_cast<int>(rows.tensor) : -1;
}

/// Makes all the results of a tile. One without an `owner` is not read.
__device__ __forceinline__ void finish_tile(const Bfloat16Tile& tile, const FusedParams& params,
                                            const TilePlace& place, int owner) {
  const CastParams& casts = params.casts;
  if (owner >= 0) {
    TileSource rows(casts.input.view.shape, place);
    rows.tensor = owner;
    measure_and_cast(tile, params, place, rows);
    return;
  }
  if (has_tensor_scale(params.format.scaling)) store_tensor_scales(casts, place);
  if (casts.column_sums != nullptr) clear_column_sums(casts, place);
}

/// Launches the kernel for a bfloat16 `Gathered`, which gives all results but `values`.
Status cast_gathered(const FusedParams& params, cudaStream_t stream);

/// Whether `cast_activation` serves a call.
bool is_common_activation(const FusedParams& params);

/// Launches the kernel for the common activations and their gradients.
Status cast_activation(const FusedParams& params, cudaStream_t stream);

}  // namespace narrowbit::cuda
