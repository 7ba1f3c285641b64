// The steps of a router for which XLA's sorts are slow: the choice of experts, and of their rows.
#pragma once

#include <cstdint>

#include "narrowbit/executor.h"
#include "narrowbit/status.h"

namespace narrowbit {

inline constexpr int32_t kMaxTopKColumns = 1024;
inline constexpr int32_t kMaxTopKCount = 32;

/// The `count` largest values of each row, the largest first. A tie goes to the lower index.
/// Values are in IEEE's total order, in which a NaN lies beyond the infinity of its sign.
struct TopKArgs {
  const float* values = nullptr;  ///< [rows, columns]
  int64_t rows = 0;
  int32_t columns = 0;
  int32_t count = 0;
  float* best = nullptr;       ///< [rows, count]
  int32_t* indices = nullptr;  ///< [rows, count]
};

inline constexpr int32_t kMaxPlacedExperts = 1024;
inline constexpr int32_t kMaxPlacedChoices = 1 << 30;
inline constexpr int32_t kPlaceWorkspaceRows = 64;

/// Gives each choice of an expert a row. An expert's rows are consecutive and keep the order of
/// its choices, and the experts follow each other without gaps.
struct PlaceArgs {
  const int32_t* experts = nullptr;  ///< [choices]. One that is no expert is dropped.
  int32_t choices = 0;
  int32_t num_experts = 0;
  /// If given, [num_experts]: the most rows of each expert, whose later choices are dropped.
  const int32_t* capacities = nullptr;
  int32_t rows = 0;                  ///< At most `choices`, and enough for all that are kept.
  int32_t* sizes = nullptr;          ///< [num_experts]
  int32_t* row_of_choice = nullptr;  ///< [choices]; `rows` for a dropped one.
  int32_t* choice_of_row = nullptr;  ///< [rows]; `choices` for an unused one.
  int32_t* workspace = nullptr;      ///< [kPlaceWorkspaceRows, num_experts]
};

namespace cuda {
Status top_k(const TopKArgs& args, Stream stream);
Status place(const PlaceArgs& args, Stream stream);
}  // namespace cuda

}  // namespace narrowbit
