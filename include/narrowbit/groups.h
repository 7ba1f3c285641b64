#pragma once

#include <algorithm>
#include <cstdint>

namespace narrowbit {

/// The rows that one partial column sum covers, and that a quantized group is padded to.
inline constexpr int kBandRows = 128;

/// Consecutive runs of a matrix's rows, such as the tokens of each expert.
///
/// A negative size counts as 0, and a group that passes the last row ends there. Rows after the
/// last group belong to none: whatever they hold, no result depends on it.
///
/// Quantized copies are *banded*: each group starts a new band of `kBandRows` rows, and its last
/// band is filled with zeros, so that no block crosses a group. An empty group has no band. Bands
/// after the last group's are left unwritten.
struct Groups {
  const int32_t* sizes = nullptr;  ///< On the device that the call runs on.
  int64_t count = 0;
  int64_t rows = 0;  ///< Of the matrix that they divide.

  /// The rows of a banded copy: enough for any sizes.
  [[nodiscard]] constexpr int64_t banded_rows() const {
    const int64_t nonempty = std::min(count, rows);
    return nonempty == 0 ? 0 : (nonempty + (rows - nonempty) / kBandRows) * kBandRows;
  }
};

}  // namespace narrowbit
