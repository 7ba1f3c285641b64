// What the tasks of one call share. It grows linearly with the lengths.
#pragma once

#include <cstdint>

#include "core/visibility.h"
#include "cpu/attention/tiles.h"
#include "narrowbit/attention.h"

namespace narrowbit::cpu {

/// A gradient's float32 sums, [batch, heads, length, pitch].
struct GradientSums {
  float* data = nullptr;
  int64_t pitch = 0;

  [[nodiscard]] Rows of(const HeadTile& tile) const {
    return {data + tile.head_major_index() * pitch, pitch};
  }
};

class Workspace {
 public:
  static int64_t bytes(const AttentionSpec& spec, Pass pass);

  /// Divides `inputs.workspace`, and finds out which tiles see each other.
  Workspace(const AttentionInputs& inputs, Pass pass, const ParallelFor& parallel_for);

  /// A range of key tiles outside which all are empty for these queries.
  [[nodiscard]] Range key_tiles(const HeadTile& queries) const {
    return key_ranges_[queries.batch * query_tiles_ + queries.first / kTileTokens];
  }

  [[nodiscard]] TileKind kind(const HeadTile& queries, int64_t key_tile) const;

  /// For the backward pass alone. They start with arbitrary values.
  GradientSums query_sums;
  GradientSums key_sums;
  GradientSums value_sums;

 private:
  /// With a null `memory` it only counts the bytes.
  Workspace(const AttentionSpec& spec, Pass pass, void* memory);

  [[nodiscard]] Range find_key_tiles(const HeadTile& queries) const;

  Window window_;
  int64_t query_tiles_;
  int64_t key_tiles_;
  int64_t bytes_ = 0;
  TileSummary* query_summaries_;
  TileSummary* key_summaries_;
  /// Entry i bounds the first, or the last, i + 1 key tiles of its batch row. Bisecting them keeps
  /// the search for a window's or a document's tiles from growing with the square of the length.
  TileSummary* hulls_from_first_;
  TileSummary* hulls_from_last_;
  Range* key_ranges_;
};

}  // namespace narrowbit::cpu
