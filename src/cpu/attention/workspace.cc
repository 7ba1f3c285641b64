#include "cpu/attention/workspace.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <numeric>

#include "cpu/parallel.h"

namespace narrowbit::cpu {
namespace {

/// Bounds that hold both tiles' tokens: queries that see nothing within them see neither tile.
TileSummary hull(const TileSummary& a, const TileSummary& b) {
  if (a.count == 0 || b.count == 0) return a.count == 0 ? b : a;
  return {std::min(a.min_segment, b.min_segment),
          std::max(a.max_segment, b.max_segment),
          std::min(a.min_position, b.min_position),
          std::max(a.max_position, b.max_position),
          1,
          TileSummary::kIrregular};
}

}  // namespace

int64_t Workspace::bytes(const AttentionSpec& spec, Pass pass) {
  return Workspace(spec, pass, nullptr).bytes_;
}

Workspace::Workspace(const AttentionSpec& spec, Pass pass, void* memory)
    : window_(spec), query_tiles_(tile_count(spec.queries)), key_tiles_(tile_count(spec.keys)) {
  const auto take = [&]<typename Value>(Value*& array, int64_t count) {
    array = memory == nullptr ? nullptr
                              : reinterpret_cast<Value*>(static_cast<std::byte*>(memory) + bytes_);
    bytes_ += round_up(count * int64_t{sizeof(Value)}, kCacheLine);
  };
  take(query_summaries_, spec.batch * query_tiles_);
  take(key_summaries_, spec.batch * key_tiles_);
  take(hulls_from_first_, spec.batch * key_tiles_);
  take(hulls_from_last_, spec.batch * key_tiles_);
  take(key_ranges_, spec.batch * query_tiles_);
  if (pass == Pass::kForward) return;

  const auto take_sums = [&](GradientSums& sums, int64_t rows, int64_t width) {
    sums.pitch = whole_lanes(width);
    take(sums.data, spec.batch * rows * sums.pitch);
  };
  take_sums(query_sums, spec.sums_query_grad ? 0 : spec.query_heads * spec.queries, spec.key_width);
  take_sums(key_sums, spec.key_heads * spec.keys, spec.key_width);
  take_sums(value_sums, spec.key_heads * spec.keys, spec.value_width);
}

Workspace::Workspace(const AttentionInputs& inputs, Pass pass, const ParallelFor& parallel_for)
    : Workspace(inputs.spec, pass, inputs.workspace) {
  const AttentionSpec& spec = inputs.spec;
  for_each_run(spec.batch * key_tiles_, kTileTokens, parallel_for, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto keys = HeadTile::of_keys(inputs, i / key_tiles_, 0, i % key_tiles_);
      key_summaries_[i] = summarize(keys.tokens, keys.first, kTileTokens);
    }
  });
  for (int64_t first = 0; first < spec.batch * key_tiles_; first += key_tiles_) {
    const TileSummary* const begin = key_summaries_ + first;
    const TileSummary* const end = begin + key_tiles_;
    std::partial_sum(begin, end, hulls_from_first_ + first, hull);
    std::partial_sum(std::reverse_iterator(end), std::reverse_iterator(begin),
                     hulls_from_last_ + first, hull);
  }
  const int64_t cost = kTileTokens + key_tiles_;
  for_each_run(spec.batch * query_tiles_, cost, parallel_for, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto queries = HeadTile::of_queries(inputs, i / query_tiles_, 0, i % query_tiles_);
      query_summaries_[i] = summarize(queries.tokens, queries.first, kTileTokens);
      key_ranges_[i] = find_key_tiles(queries);
    }
  });
}

TileKind Workspace::kind(const HeadTile& queries, int64_t key_tile) const {
  return classify(query_summaries_[queries.batch * query_tiles_ + queries.first / kTileTokens],
                  kTileTokens, key_summaries_[queries.batch * key_tiles_ + key_tile], kTileTokens,
                  window_);
}

Range Workspace::find_key_tiles(const HeadTile& queries) const {
  const TileSummary& own =
      query_summaries_[queries.batch * query_tiles_ + queries.first / kTileTokens];
  const auto is_unseen = [&](const TileSummary& keys) {
    return classify(own, kTileTokens, keys, kTileTokens, window_) == TileKind::kEmpty;
  };
  const auto count_unseen = [&](const TileSummary* hulls) {
    const TileSummary* const begin = hulls + queries.batch * key_tiles_;
    return std::partition_point(begin, begin + key_tiles_, is_unseen) - begin;
  };
  const int64_t begin = count_unseen(hulls_from_first_);
  const int64_t end = std::max(begin, key_tiles_ - count_unseen(hulls_from_last_));
  Range range{static_cast<int32_t>(begin), static_cast<int32_t>(end)};
  while (range.begin < range.end && kind(queries, range.begin) == TileKind::kEmpty) ++range.begin;
  while (range.begin < range.end && kind(queries, range.end - 1) == TileKind::kEmpty) --range.end;
  return range;
}

int64_t attention_workspace_bytes(const AttentionSpec& spec, Pass pass) {
  return Workspace::bytes(spec, pass);
}

}  // namespace narrowbit::cpu
