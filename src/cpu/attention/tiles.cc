#include "cpu/attention/tiles.h"

#include "cpu/dtypes.h"
#include "cpu/transpose.h"

namespace narrowbit::cpu {

HeadTile HeadTile::of_queries(const AttentionInputs& inputs, int64_t batch, int64_t head,
                              int64_t tile) {
  const AttentionSpec& spec = inputs.spec;
  const TokenRow tokens(inputs.query_tokens, batch, spec.queries);
  return {spec.dtype, tokens, spec.query_heads,
          batch,      head,   static_cast<int32_t>(tile * kTileTokens)};
}

HeadTile HeadTile::of_keys(const AttentionInputs& inputs, int64_t batch, int64_t head,
                           int64_t tile) {
  const AttentionSpec& spec = inputs.spec;
  const TokenRow tokens(inputs.key_tokens, batch, spec.keys);
  return {spec.dtype, tokens, spec.key_heads,
          batch,      head,   static_cast<int32_t>(tile * kTileTokens)};
}

void HeadTile::load(const void* array, int64_t width, TokenMatrix& to) const {
  visit_data(dtype, array, [&](const auto* data) {
    vectorised([&] {
      for (int i = 0; i < lanes(); ++i) {
        const int64_t filled = is_padding(i) ? 0 : width;
        const int64_t start = offset(i, width);
        float* row = to[i];
#pragma omp simd
        for (int64_t j = 0; j < filled; ++j) row[j] = widen(data[start + j]);
        std::fill(row + filled, row + whole_lanes(width), 0.0F);
      }
    });
  });
}

void HeadTile::transpose(const TokenMatrix& from, int64_t width, FeatureMatrix& to) const {
  transpose_words(from[0], sizeof(from.values[0]), to[0], sizeof(to.values[0]), lanes(),
                  whole_lanes(width));
}

void HeadTile::store(Rows from, int64_t width, void* array) const {
  visit_data(dtype, array, [&](auto* data) {
    vectorised([&] {
      for (int i = 0; i < count(); ++i) {
        const bool padding = is_padding(i);
        const float* values = from[i];
        auto* row = data + offset(i, width);
#pragma omp simd
        for (int64_t j = 0; j < width; ++j) cpu::store(values[j], row[j]);
        if (padding) std::fill_n(row, width, std::remove_pointer_t<decltype(row)>{});
      }
    });
  });
}

}  // namespace narrowbit::cpu
