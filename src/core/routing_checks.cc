#include "core/routing_checks.h"

#include <algorithm>
#include <cstdint>

#include "core/checks.h"

namespace narrowbit {

Status check(const TopKArgs& args) {
  NARROWBIT_RETURN_IF_ERROR(check("top_k: values", Shape{1, 1, args.rows, args.columns}));
  if (args.count < 0 || args.count > std::min(args.columns, kMaxTopKCount) ||
      args.columns > kMaxTopKColumns) {
    return Status::invalid_argument("top_k: count is ", args.count, " and columns is ",
                                    args.columns, "; pick at most ", kMaxTopKCount, " of at most ",
                                    kMaxTopKColumns, ", and no more than there are");
  }
  const int64_t results = args.rows * args.count;
  NARROWBIT_RETURN_IF_ERROR(check_buffer("top_k: values", "data", args.values, results));
  NARROWBIT_RETURN_IF_ERROR(check_buffer("top_k: best", "data", args.best, results));
  return check_buffer("top_k: indices", "data", args.indices, results);
}

Status check(const PlaceArgs& args) {
  if (args.num_experts < 1 || args.num_experts > kMaxPlacedExperts) {
    return Status::invalid_argument("place: num_experts is ", args.num_experts, "; pass from 1 to ",
                                    kMaxPlacedExperts);
  }
  if (args.rows < 0 || args.rows > args.choices || args.choices > kMaxPlacedChoices) {
    return Status::invalid_argument("place: rows is ", args.rows, " and choices is ", args.choices,
                                    "; keep 0 <= rows <= choices <= ", kMaxPlacedChoices);
  }
  constexpr const char* kName = "place: the call";
  NARROWBIT_RETURN_IF_ERROR(check_buffer(kName, "experts", args.experts, args.choices));
  NARROWBIT_RETURN_IF_ERROR(check_buffer(kName, "sizes", args.sizes, args.num_experts));
  NARROWBIT_RETURN_IF_ERROR(check_buffer(kName, "row_of_choice", args.row_of_choice, args.choices));
  NARROWBIT_RETURN_IF_ERROR(check_buffer(kName, "choice_of_row", args.choice_of_row, args.rows));
  return check_buffer(kName, "workspace", args.workspace, args.num_experts);
}

}  // namespace narrowbit
