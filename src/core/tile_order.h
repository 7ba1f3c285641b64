// The order in which Hopper's matmul computes the tiles of one result.
#pragma once

#include <cstdint>

#include "narrowbit/format.h"

namespace narrowbit::hopper {

inline constexpr int kTileRows = 128;
inline constexpr int kTileColumns = 256;

struct TilePlace {
  int32_t row;  ///< In tiles.
  int32_t column;
  bool shares_lhs;  ///< With the other tile of its pair; else they share rhs.
};

/// Two thread blocks compute a pair of neighbouring tiles, and load what those share only once.
///
/// A pair lies in one column, which shares the larger operand. An odd last row, as half of all
/// groups have, is paired along the row instead, so that no block idles for it. Pairs go down
/// stripes of about 16 rows, so that those in flight form a square, whose operands fit the L2
/// cache.
struct TileOrder {
  int32_t rows;
  int32_t columns;

  NARROWBIT_INLINE constexpr TileOrder(int64_t result_rows, int64_t result_columns)
      : rows(static_cast<int32_t>((result_rows + kTileRows - 1) / kTileRows)),
        columns(static_cast<int32_t>((result_columns + kTileColumns - 1) / kTileColumns)) {}

  [[nodiscard]] NARROWBIT_INLINE constexpr int64_t pairs() const {
    return (int64_t{rows} * columns + 1) / 2;
  }

  /// Tile `rank` of a pair. The very last may lie one column outside the result.
  [[nodiscard]] NARROWBIT_INLINE constexpr TilePlace place(int32_t pair, int rank) const {
    constexpr int32_t kStripeRows = 16;
    int32_t top = 0;
    int32_t height = rows;
    if (const int32_t stripes = (rows + kStripeRows / 2) / kStripeRows; stripes > 1) {
      const int32_t full_height = (rows + 2 * stripes - 1) / (2 * stripes) * 2;
      const int32_t pairs_per_stripe = full_height / 2 * columns;
      top = pair / pairs_per_stripe * full_height;
      height = rows - top < full_height ? rows - top : full_height;
      pair %= pairs_per_stripe;
    }

    // Two columns of a stripe hold `height` pairs: those of the first, the odd row's, the rest.
    const int32_t left = pair / height * 2;
    const int32_t within = pair % height;
    if (within < height / 2) return {top + 2 * within + rank, left, false};
    if (2 * within + 1 == height) return {top + height - 1, left + rank, true};
    return {top + 2 * (within - (height + 1) / 2) + rank, left + 1, false};
  }
};

}  // namespace narrowbit::hopper
