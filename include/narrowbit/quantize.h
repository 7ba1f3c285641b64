#pragma once

#include <cstdint>
#include <optional>

#include "narrowbit/executor.h"
#include "narrowbit/groups.h"
#include "narrowbit/status.h"
#include "narrowbit/tensor.h"

namespace narrowbit {

/// Lets a block of Scaling::kMx take the largest scale of its neighbours wherever that changes no
/// value. Few blocks then keep their own, which Hopper's matmul has to fold.
enum class Sharing : int32_t {
  kNone,
  kPanels,  ///< Those in its 128 columns of its row.
  kTiles,   ///< Those in its 128x128 tile, unless their amax is 32 times the block's.
};

/// What a guessed amax is checked against: how large a tensor's finite values get, alone and
/// together, and how finely they are spread. Shards combine each member by its maximum.
struct Peak {
  float amax;
  /// The largest magnitude that one patch of 2 rows and 16 columns reaches in all of its parts: the
  /// even and the odd columns of each half of each row. No single row or column raises it. With
  /// groups, which shards may cut anywhere, each row is a patch by itself.
  float plateau;
  /// How far down the values lie closer together than FP8 codes can. A half has a *fine gap* if the
  /// amaxes of its two parts do. The bits of this are those of the largest float less those of the
  /// lowest such amax, so that it too is a maximum. It is 0 without a fine gap.
  float fineness;
};

/// One quantized copy of the input.
struct Cast {
  ScaledView out;
  /// What the tensor scale is derived from, one per tensor, if the format has one: the result of
  /// `amax` for current scaling, or an earlier step's for delayed scaling. For Scaling::kRow, the
  /// copy's `RowAmax`.
  const float* amax = nullptr;
  /// Powers of two of headroom above `amax`, for Scaling::kTensor.
  int32_t margin = 0;
  /// Two words per tensor make rounding stochastic; null rounds to nearest.
  const uint32_t* seed = nullptr;
  /// Casts that share a seed draw independent bits if their streams differ.
  uint32_t stream = 0;
  /// Makes a shard draw the bits that it would draw as part of its whole array. It holds the index
  /// there of each matrix of the batch, then of every 16th row of `out`, then of every 16th column.
  /// Null for a whole array.
  const uint32_t* origins = nullptr;
  Sharing sharing = Sharing::kNone;
  /// Has `amax` checked against the `Peak` that the call measures, for Scaling::kTensor. A tensor
  /// that it would serve badly is cast again: with its own amax and no margin.
  bool is_guess = false;
  /// For that check, the elements of a tensor on all shards; with groups, of a usual group.
  /// The default errs toward casting again.
  int64_t whole_size = 256;
  /// Optionally, a result of that check for each tensor: the amax with which a later cast gives the
  /// same scale, with no check and no margin.
  float* checked_amax = nullptr;
};

/// Everything that is wanted of the input, from one pass over it. Each result is optional.
struct QuantizeArgs {
  ConstView input;
  std::optional<Cast> rowwise;     ///< Has the input's shape.
  std::optional<Cast> columnwise;  ///< The rowwise cast of the transposed input.
  float* amax = nullptr;           ///< Of the input's finite values, one per tensor.
  /// [matrices, ceil(rows / kBandRows), columns]. The bands add up to a bias gradient, which
  /// thus needs no atomics and repeats bit for bit.
  float* column_sums = nullptr;
  /// Casts each group of a single matrix as a tensor of its own. The copies and the column sums
  /// are then those of the banded matrix; amaxes and tensor scales are one per group, empty ones
  /// included; and a seed is still two words.
  std::optional<Groups> groups;
  Peak* peaks = nullptr;  ///< One per tensor. A copy with `is_guess` needs them.
  /// Makes the call only the check of the copies that have `is_guess`, for shards that share their
  /// scales. Each first casts without `is_guess`. It then passes the same copies again, and here
  /// the largest `peaks` of all shards.
  const Peak* measured_peaks = nullptr;
};

namespace cpu {
Status quantize(const QuantizeArgs& args, const ParallelFor& parallel_for);
}

namespace cuda {
Status quantize(const QuantizeArgs& args, Stream stream);
}

}  // namespace narrowbit
