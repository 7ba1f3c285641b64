// Which tiles of queries and keys meet. A thread block keeps a tile of one side and moves along
// the other; it asks `range` where to look, and `classify` what each pair of tiles needs.
//
// With segment ids or positions a pre-pass fills the map, in memory that grows with the length
// alone. Without them everything follows from the indices, and nothing runs or is stored.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/visibility.h"
#include "cuda/attention/workspace.h"

namespace narrowbit::cuda {

/// The queries or the keys, cut into tiles.
struct TileAxis {
  Tokens tokens;
  int32_t length;
  int32_t size;
  int32_t tiles;
  TileSummary* summaries = nullptr;  ///< [batch, tiles]

  TileAxis(const Tokens& tokens, int64_t length, int32_t size)
      : tokens(tokens),
        length(static_cast<int32_t>(length)),
        size(size),
        tiles(static_cast<int32_t>(ceil_div(length, size))) {}

  [[nodiscard]] __device__ __forceinline__ TokenRow row(int32_t batch_index) const {
    return {tokens, batch_index, length};
  }

  /// Of the tile that starts at `first`: a multiple of `size`, or anywhere if there are no tokens.
  [[nodiscard]] __device__ __forceinline__ TileSummary summary(int32_t batch_index,
                                                               int32_t first) const {
    return summaries == nullptr ? plain_summary(first, size, length)
                                : summaries[int64_t{batch_index} * tiles + first / size];
  }
};

enum class Side { kQueries, kKeys };

struct TileMap {
  TileAxis queries;
  TileAxis keys;
  Window window;
  Side kept;
  Range* ranges = nullptr;  ///< [batch, tiles of the kept side]

  TileMap(const AttentionInputs& inputs, int32_t query_size, int32_t key_size, Side kept,
          Workspace& workspace);

  /// Enqueues the pre-pass, if the map needs one.
  Status fill(int64_t batch, cudaStream_t stream) const;

  /// The tokens of the moving side between which all that a kept tile meets lies. The tiles that
  /// hold its first and its last token are not empty. With tokens, it starts where a tile does.
  [[nodiscard]] __device__ __forceinline__ Range range(int32_t batch_index, int32_t tile) const {
    const TileAxis& axis = kept == Side::kQueries ? queries : keys;
    if (ranges != nullptr) return ranges[int64_t{batch_index} * axis.tiles + tile];
    const TileSummary summary = plain_summary(tile * axis.size, axis.size, axis.length);
    return kept == Side::kQueries ? reach(summary, window.lowest, window.highest, keys.length)
                                  : reach(summary, -window.highest, -window.lowest, queries.length);
  }

  [[nodiscard]] __device__ __forceinline__ TileKind classify(const TileSummary& query_tile,
                                                             const TileSummary& key_tile) const {
    return narrowbit::classify(query_tile, queries.size, key_tile, keys.size, window);
  }
};

}  // namespace narrowbit::cuda
