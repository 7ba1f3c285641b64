// Group sizes on the host, and where they put each group, worked out apart from the library.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <ostream>
#include <vector>

#include "narrowbit/groups.h"
#include "support/array.h"
#include "support/minifloat.h"

namespace narrowbit::test {

struct Division {
  struct Group {
    int64_t first_row;
    int64_t rows;
    int64_t banded_row;  ///< Its first in a banded copy.

    /// Its rows of `matrix`, and then zeros to the end of their last band.
    [[nodiscard]] Array bands_of(const Array& matrix) const {
      const int64_t columns = matrix.shape.columns;
      Array result{matrix.dtype, {1, 1, round_up(rows, kBandRows), columns}, {}};
      result.values.resize(result.shape.size());
      std::copy_n(matrix.values.begin() + first_row * columns, rows * columns,
                  result.values.begin());
      return result;
    }
  };

  std::vector<int32_t> sizes;
  int64_t rows;

  [[nodiscard]] std::vector<Group> groups() const {
    std::vector<Group> result;
    Group group{};
    for (const int32_t size : sizes) {
      group.first_row += group.rows;
      group.banded_row += round_up(group.rows, kBandRows);
      group.rows = std::clamp<int64_t>(size, 0, rows - group.first_row);
      result.push_back(group);
    }
    return result;
  }

  [[nodiscard]] int64_t banded_rows() const {
    return Groups{nullptr, std::ssize(sizes), rows}.banded_rows();
  }

  /// `matrix` with NaN in the rows of no group.
  [[nodiscard]] Array spoil_unused_rows(Array matrix) const {
    int64_t used = 0;
    for (const Group& group : groups()) used += group.rows;
    std::fill(matrix.values.begin() + used * matrix.shape.columns, matrix.values.end(), kNan);
    return matrix;
  }

  friend std::ostream& operator<<(std::ostream& out, const Division& division) {
    return out << division.rows << " rows in groups of " << testing::PrintToString(division.sizes);
  }
};

/// Groups on either side of every tile's boundary, empty ones, and rows of no group.
inline Division awkward_division() { return {{0, 1, 63, 64, 0, 65, 127, 128, 129, 333, 0}, 1050}; }

/// Nothing to divide, nothing in the groups, and sizes that need clamping.
inline std::vector<Division> degenerate_divisions() {
  constexpr int32_t kMost = std::numeric_limits<int32_t>::max();
  return {{{8, 0, 8, 0}, 16},
          {{0, 0, 0}, 140},
          {{0, 256, 0}, 256},
          {{}, 140},
          {{3, 0}, 0},
          {{-5, 20, -kMost - 1, 30}, 60},
          {{100, 100, 100}, 150},
          {{7, kMost, kMost, kMost, 9}, 200}};
}

/// `count` groups, most of them empty and the others small.
inline Division sparse_division(int count) {
  Division division{{}, 0};
  for (int i = 0; i < count; ++i) {
    const bool has_rows = i % 37 == 16 || i % 128 == 0 || i == count - 1;
    division.rows += division.sizes.emplace_back(has_rows ? 1 + i * 29 % 150 : 0);
  }
  return division;
}

}  // namespace narrowbit::test
