// Float32 copies of a tile of tokens, and their ways from and to the caller's arrays.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/visibility.h"
#include "cpu/attention/product.h"
#include "cpu/simd.h"
#include "narrowbit/attention.h"
#include "narrowbit/tensor.h"

namespace narrowbit::cpu {

inline constexpr int kTileTokens = 64;

inline int64_t tile_count(int64_t length) { return ceil_div(length, kTileTokens); }

inline int whole_lanes(int64_t count) { return static_cast<int>(round_up(count, kLanes)); }

template <int kRows, int kColumns>
struct alignas(kCacheLine) Matrix {
  /// An odd number of cache lines, so that a column spreads over all of the cache's sets.
  static constexpr int kPitch = kColumns + kLanes;

  float values[kRows][kPitch];

  float* operator[](int row) { return values[row]; }
  const float* operator[](int row) const { return values[row]; }
  Rows rows() { return {values[0], kPitch}; }
  [[nodiscard]] Strided factor() const { return {values[0], kPitch, 1}; }
};

/// [token][feature]
using TokenMatrix = Matrix<kTileTokens, kMaxHeadWidth>;
/// [feature][token]
using FeatureMatrix = Matrix<kMaxHeadWidth, kTileTokens>;
/// [key][query]. With a query to a lane, the softmax needs no sums across lanes.
using PairMatrix = Matrix<kTileTokens, kTileTokens>;

/// Up to kTileTokens consecutive tokens of one head, on the queries' or on the keys' side.
struct HeadTile {
  DType dtype;
  TokenRow tokens;
  int64_t heads;
  int64_t batch;
  int64_t head;
  int32_t first;

  static HeadTile of_queries(const AttentionInputs& inputs, int64_t batch, int64_t head,
                             int64_t tile);
  static HeadTile of_keys(const AttentionInputs& inputs, int64_t batch, int64_t head, int64_t tile);

  [[nodiscard]] int count() const { return std::min(kTileTokens, tokens.length - first); }
  [[nodiscard]] int lanes() const { return whole_lanes(count()); }
  [[nodiscard]] Token token(int i) const { return tokens[first + i]; }
  [[nodiscard]] bool is_padding(int i) const { return token(i).segment == 0; }

  /// The first token's index in a [batch, heads, length] array.
  [[nodiscard]] int64_t head_major_index() const {
    return (batch * heads + head) * tokens.length + first;
  }

  /// Reads from [batch, length, heads, width]. Zeros stand for padding tokens, and fill both
  /// dimensions up to whole lanes.
  void load(const void* array, int64_t width, TokenMatrix& to) const;

  /// Transposes what `load` gave.
  void transpose(const TokenMatrix& from, int64_t width, FeatureMatrix& to) const;

  /// Writes to [batch, length, heads, width], with zeros for padding tokens.
  void store(Rows from, int64_t width, void* array) const;

 private:
  [[nodiscard]] int64_t offset(int i, int64_t width) const {
    return ((tokens.offset + first + i) * heads + head) * width;
  }
};

}  // namespace narrowbit::cpu
