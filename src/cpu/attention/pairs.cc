#include "cpu/attention/pairs.h"

#include <limits>

#include "core/dropout.h"
#include "cpu/attention/exponential.h"
#include "cpu/dtypes.h"

namespace narrowbit::cpu {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

void scale_and_cap(const TilePair& pair, PairMatrix& logits, PairMatrix* slopes) {
  const float scale = pair.inputs.spec.scale;
  const float cap = pair.inputs.spec.softcap;
  if (cap == 0) {
    pair.for_each_pair([=, &logits](int key, int query) { logits[key][query] *= scale; });
    return;
  }
  pair.for_each_pair([=, &logits](int key, int query) {
    logits[key][query] = vector_tanh(logits[key][query] * scale / cap);
  });
  if (slopes != nullptr) {
    pair.for_each_pair([=, &logits](int key, int query) {
      (*slopes)[key][query] = (1.0F - logits[key][query]) * (1.0F + logits[key][query]);
    });
  }
  pair.for_each_pair([=, &logits](int key, int query) { logits[key][query] *= cap; });
}

/// In two steps, so that an irregular mask costs no mispredicted branches.
void hide_masked(const TilePair& pair, PairMatrix& logits) {
  uint8_t visible[kTileTokens][kTileTokens] = {};
  pair.for_each_index(pair.inputs.spec.mask,
                      [&visible, mask = pair.inputs.mask](int key, int query, int64_t index) {
                        visible[key][query] = mask[index];
                      });
  pair.for_each_pair([&](int key, int query) {
    const float logit = logits[key][query];
    logits[key][query] = visible[key][query] != 0 ? logit : kHidden;
  });
}

/// `sees` in 32-bit lanes: each key is visible to one segment, within a range of positions.
void hide_unseen(const TilePair& pair, PairMatrix& logits) {
  constexpr int64_t kMin = std::numeric_limits<int32_t>::min();
  constexpr int64_t kMax = std::numeric_limits<int32_t>::max();
  const Window window(pair.inputs.spec);
  const int lanes = pair.queries.lanes();
  int32_t segments[kTileTokens];
  int32_t positions[kTileTokens];
  for (int query = 0; query < lanes; ++query) {
    const Token token = pair.queries.token(query);
    segments[query] = token.segment;
    positions[query] = token.position;
  }
  vectorised([&] {
    for (int key = 0; key < pair.keys.count(); ++key) {
      const Token token = pair.keys.token(key);
      const int64_t first = std::max(token.position - window.highest, kMin);
      const int64_t last = std::min(token.position - window.lowest, kMax);
      float* row = logits[key];
      if (token.segment == 0 || first > last) {
        std::fill_n(row, lanes, kHidden);
        continue;
      }
      const auto span = static_cast<uint32_t>(last - first);
      for_lanes_below(lanes, [&](int query) {
        const uint32_t past_first =
            static_cast<uint32_t>(positions[query]) - static_cast<uint32_t>(first);
        const float logit = row[query];
        const float in_window = past_first <= span ? logit : kHidden;
        row[query] = segments[query] == token.segment ? in_window : kHidden;
      });
    }
  });
}

}  // namespace

void TilePair::multiply(const TokenMatrix& key_rows, const FeatureMatrix& query_columns,
                        int64_t width, PairMatrix& products) const {
  Product{key_rows.factor(), query_columns.factor(), keys.count(), queries.lanes(),
          static_cast<int>(width)}
      .store_to(products.rows());
}

void TilePair::make_logits(PairMatrix& products, PairMatrix* slopes) const {
  const AttentionSpec& spec = inputs.spec;
  scale_and_cap(*this, products, slopes);
  if (spec.bias.size() > 0) {
    visit_data(spec.bias_dtype, inputs.bias, [&](const auto* bias) {
      for_each_index(spec.bias, [&](int key, int query, int64_t index) {
        products[key][query] += widen(bias[index]);
      });
    });
  }
  if (spec.mask.size() > 0) hide_masked(*this, products);
  if (kind != TileKind::kFull) hide_unseen(*this, products);
}

void TilePair::draw_dropout(PairMatrix& factors) const {
  const Dropout dropout(inputs.dropout_seeds, queries.batch, queries.head, inputs.spec.dropout_rate,
                        inputs.dropout_origins, queries.heads);
  const float boost = dropout.boost();
  // Eight lanes draw for queries 0 to 7 of a block, which share their draws with queries 8 to 15.
  const auto fill_shared_draws = [&](int key, int first) {
    uint32_t words[4][8];
    for_each_lane<8>(0, [&](int lane) {
      const auto [word] = dropout.draw(queries.first + first + lane, keys.first + key);
      NARROWBIT_UNROLL
      for (int i = 0; i < 4; ++i) words[i][lane] = word[i];
    });
    NARROWBIT_UNROLL
    for (int i = 0; i < 8; ++i) {
      // Blocks are aligned, so a pair's place in its block picks its bits.
      const int down = i % 2 + i / 4 * 8;
      const int across = i / 2 % 2 * 8;
      for (int lane = 0; lane < 8; ++lane) {
        const RandomWords shared{words[0][lane], words[1][lane], words[2][lane], words[3][lane]};
        factors[key + down][first + across + lane] =
            dropout.keeps(shared, across, down) ? boost : 0.0F;
      }
    }
  };
  vectorised([&] {
    for (int block = 0; block < keys.count(); block += 16) {
      for (int key = block; key < block + 8; key += 2) {
        for (int first = 0; first < queries.count(); first += 16) fill_shared_draws(key, first);
      }
    }
  });
}

}  // namespace narrowbit::cpu
