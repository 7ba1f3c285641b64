#include "xla/routing.h"

#include <cstdint>
#include <string>

namespace narrowbit::ffi {
namespace {

constexpr auto kOperand = Call::Side::kOperand;
constexpr auto kResult = Call::Side::kResult;

int32_t* integers(Call& call, Call::Side side, const std::string& name, int64_t count) {
  return static_cast<int32_t*>(call.array(side, name, DataType::S32, count));
}

TopKArgs decode_top_k(Call& call) {
  TopKArgs args{.rows = call.integer("rows"),
                .columns = call.integer("columns"),
                .count = call.integer("count")};
  args.values = call.floats(kOperand, "values", args.rows * args.columns);
  args.best = call.floats(kResult, "best", args.rows * args.count);
  args.indices = integers(call, kResult, "indices", args.rows * args.count);
  return args;
}

PlaceArgs decode_place(Call& call) {
  PlaceArgs args{.choices = call.integer("choices"),
                 .num_experts = call.integer("num_experts"),
                 .rows = call.integer("rows")};
  args.experts = integers(call, kOperand, "experts", args.choices);
  if (call.flag("capacities")) {
    args.capacities = integers(call, kOperand, "capacities", args.num_experts);
  }
  args.sizes = integers(call, kResult, "sizes", args.num_experts);
  args.row_of_choice = integers(call, kResult, "row_of_choice", args.choices);
  args.choice_of_row = integers(call, kResult, "choice_of_row", args.rows);
  args.workspace =
      integers(call, kResult, "workspace", int64_t{kPlaceWorkspaceRows} * args.num_experts);
  return args;
}

}  // namespace

const Decoder<TopKArgs> kTopK{"top_k", decode_top_k};
const Decoder<PlaceArgs> kPlace{"place", decode_place};

}  // namespace narrowbit::ffi
