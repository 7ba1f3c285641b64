// What both passes compute for a tile of queries and a tile of keys.
#pragma once

#include "core/visibility.h"
#include "cpu/attention/tiles.h"
#include "narrowbit/attention.h"

namespace narrowbit::cpu {

struct TilePair {
  const AttentionInputs& inputs;
  HeadTile queries;
  HeadTile keys;
  TileKind kind;

  /// The dot products of the keys' rows with the queries' columns.
  void multiply(const TokenMatrix& key_rows, const FeatureMatrix& query_columns, int64_t width,
                PairMatrix& products) const;

  /// Turns q.k into logits, -infinity where hidden. Under a soft cap `slopes`, unless null, gets
  /// the cap's derivatives.
  void make_logits(PairMatrix& products, PairMatrix* slopes) const;

  /// What dropout multiplies each probability by.
  void draw_dropout(PairMatrix& factors) const;

  /// Calls `body(key, query)` for every key and lane. The calls for one key must be independent.
  template <typename Body>
  void for_each_pair(const Body& body) const {
    vectorised([body, count = keys.count(), lanes = queries.lanes()] {
      for (int key = 0; key < count; ++key) {
        for_lanes_below(lanes, [&](int query) { body(key, query); });
      }
    });
  }

  /// Calls `body(key, query, index)` for every pair, with its index in an array of this shape.
  template <typename Body>
  void for_each_index(const PairShape& shape, const Body& body) const {
    const int64_t step = shape.keys == 1 ? 0 : 1;
    const int count = keys.count();
    for (int query = 0; query < queries.count(); ++query) {
      const int64_t row =
          shape.index(queries.batch, queries.head, queries.first + query, keys.first);
      for (int key = 0; key < count; ++key) body(key, query, row + key * step);
    }
  }
};

}  // namespace narrowbit::cpu
