// The rule that turns group sizes into rows and bands, in one copy for host and device.
#pragma once

#include <cstdint>

#include "narrowbit/format.h"
#include "narrowbit/groups.h"

namespace narrowbit {

/// Where one group lies.
struct GroupSpan {
  int32_t index = -1;
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t first_band = 0;

  [[nodiscard]] NARROWBIT_INLINE int32_t bands() const {
    return (rows + kBandRows - 1) / kBandRows;
  }

  /// Moves to the next group; from a new span, to the first. The span with the index
  /// `groups.count` holds the rows of no group, and is the last.
  NARROWBIT_INLINE void advance(const Groups& groups) {
    first_band += bands();
    first_row += rows;
    ++index;
    const int32_t left = static_cast<int32_t>(groups.rows) - first_row;
    const int32_t size = index < groups.count ? groups.sizes[index] : left;
    const int32_t claimed = size < 0 ? 0 : size;
    rows = claimed < left ? claimed : left;
  }
};

}  // namespace narrowbit
