// What lies between attention's projection and attention, in one pass: splitting the heads into
// queries, keys and values, an RMS norm of each query and key, and the rotary embedding.
#pragma once

#include <cstdint>

#include "narrowbit/executor.h"
#include "narrowbit/status.h"
#include "narrowbit/tensor.h"

namespace narrowbit {

/// Turns features `offset + i` and `offset + pairs + i` of a head by position * frequencies[i].
struct Rotation {
  int32_t pairs = 0;
  int32_t offset = 0;
  const double* frequencies = nullptr;  ///< In radians.
  float amplitude = 1.0F;               ///< Multiplies the features that turn.
  const int32_t* positions = nullptr;   ///< One per row. Null stands for the row's index.
  /// Pairs neighbours instead: features `offset + 2 * i` and `offset + 2 * i + 1`.
  bool is_interleaved = false;
};

/// The heads of a projection. A matrix is a sequence, and a row a token's groups of heads.
struct Heads {
  /// The gradient needs its data only if there are `scales`.
  ConstView x;
  int32_t members = 1;  ///< The heads of a group.
  int32_t features = 0;
  /// Whether each group ends in a key and a value. Otherwise all heads are queries.
  bool splits = false;
  /// [tensors, 2, features]: the scales of the queries' norm and of the keys'. Null for no norm.
  const float* scales = nullptr;
  float epsilon = 0.0F;
  Rotation rotation{};
  /// Whether a row has the first member of every group, then the second, and so on.
  bool is_by_member = false;
};

/// Each is [tensors, batch, rows, heads, features], in the dtype of x.
template <typename Void>
struct SplitHeads {
  Void* query = nullptr;  ///< Null if a group is only a key and a value.
  Void* key = nullptr;    ///< Like `value`, null unless the heads split.
  Void* value = nullptr;
};

struct RotateArgs {
  Heads heads;
  SplitHeads<void> out;
};

/// The rows whose share of the scales' gradient is summed in one place.
inline constexpr int kHeadBandRows = 8;

struct RotateGradArgs {
  Heads heads;
  SplitHeads<const void> dy;
  void* dx = nullptr;
  /// With scales, [matrices, ceil(rows / kHeadBandRows), 2, features], which add up to their
  /// gradient.
  float* scale_sums = nullptr;
};

namespace cpu {
Status rotate(const RotateArgs& args, const ParallelFor& parallel_for);
Status rotate_grad(const RotateGradArgs& args, const ParallelFor& parallel_for);
}  // namespace cpu

namespace cuda {

/// Whether the kernels take these heads: `features`, `pairs` and `offset` must be multiples of 8,
/// and `features` at most 256.
constexpr bool rotates(int32_t features, int32_t pairs, int32_t offset) {
  return features <= 256 && (features | pairs | offset) % 8 == 0;
}

Status rotate(const RotateArgs& args, Stream stream);
Status rotate_grad(const RotateGradArgs& args, Stream stream);

}  // namespace cuda

}  // namespace narrowbit
