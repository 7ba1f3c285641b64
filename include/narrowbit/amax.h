#pragma once

#include <optional>

#include "narrowbit/executor.h"
#include "narrowbit/groups.h"
#include "narrowbit/status.h"
#include "narrowbit/tensor.h"

namespace narrowbit {

/// The amax of each row of one copy, which a cast to Scaling::kRow derives its scales from.
struct RowAmax {
  /// [matrices, the copy's rows], or null if it is not wanted. With groups, the rowwise copy's rows
  /// are the banded ones, and the columnwise copy has a result for each group.
  float* amax = nullptr;
  bool hadamard = false;  ///< Whether the rows are transformed first.
};

/// The largest magnitude among each tensor's finite values, in one pass; 0 if it has none.
/// Each result holds one float per tensor, or is null if it is not wanted.
struct AmaxArgs {
  ConstView input;
  float* plain = nullptr;
  float* hadamard_rowwise = nullptr;     ///< After the Hadamard transform along rows.
  float* hadamard_columnwise = nullptr;  ///< After the Hadamard transform along columns.
  std::optional<Groups> groups;          ///< Of a single matrix: each counts as a tensor.
  RowAmax rowwise{};                     ///< These two take a pass of their own.
  RowAmax columnwise{};
};

namespace cpu {
Status amax(const AmaxArgs& args, const ParallelFor& parallel_for);
}

namespace cuda {
Status amax(const AmaxArgs& args, Stream stream);
}

}  // namespace narrowbit
