// Short ways to describe a call of attention.
#pragma once

#include <cmath>
#include <cstdint>
#include <tuple>
#include <utility>

#include "support/attention_problem.h"

namespace narrowbit::test {

using Pair = std::pair<int64_t, int64_t>;

inline constexpr Pair kEverything{kUnbounded, kUnbounded};
inline constexpr Pair kCausal{kUnbounded, 0};

/// Each pair is the queries' and the keys', or the window's left and right.
inline AttentionCase make_case(int64_t batch, Pair lengths, Pair heads, Pair window,
                               Segments segments = Segments::kNone,
                               Positions positions = Positions::kNone) {
  return {{.batch = batch,
           .queries = lengths.first,
           .keys = lengths.second,
           .query_heads = heads.first,
           .key_heads = heads.second,
           .window_left = window.first,
           .window_right = window.second,
           .has_tokens = segments != Segments::kNone || positions != Positions::kNone,
           .lacks_segments = segments == Segments::kNone},
          segments,
          positions};
}

/// Until then, `scale` counts in units of 1 / sqrt(key width).
inline AttentionCase with_widths(AttentionCase description, Pair widths) {
  std::tie(description.spec.key_width, description.spec.value_width) = widths;
  description.spec.scale /= std::sqrt(static_cast<float>(widths.first));
  return description;
}

}  // namespace narrowbit::test
