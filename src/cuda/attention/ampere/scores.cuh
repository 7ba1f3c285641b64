// From dot products to logits: visibility, the soft cap, the bias, and the dropout mask.
//
// Plain attention needs only `hide_outside_band`. Everything else works on one block at a time,
// behind branches that the whole thread block takes alike.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/dropout.h"
#include "cuda/attention/ampere/fragment.cuh"
#include "cuda/attention/ampere/sweep.cuh"
#include "cuda/attention/row_stats.cuh"

namespace narrowbit::cuda::ampere {

inline constexpr float kHidden = -INFINITY;

/// Hides the scores that a tile of kind kBand does not see.
template <Side kSide, int kKept, int kMoving>
__device__ __forceinline__ void hide_outside_band(Fragment<kKept, kMoving>& scores,
                                                  const Sweep<kSide>& sweep, const Place& place,
                                                  const Step& step) {
  using Scores = Fragment<kKept, kMoving>;
  const TileSummary kept = sweep.kept().summary(place.batch_index, place.tile * kKept);
  const TileSummary moving = sweep.moving().summary(place.batch_index, step.first);
  const auto bound = [](int64_t diagonal) {
    return static_cast<int>(max(min(diagonal, int64_t{kMoving}), int64_t{-kKept}));
  };
  // The bounds on column - row.
  const Window& window = sweep.map().window;
  const int lowest = bound(
      first_diagonal(kept, moving, kSide == Side::kQueries ? window.lowest : -window.highest));
  const int highest =
      bound(last_diagonal(kept, moving, kSide == Side::kQueries ? window.highest : -window.lowest));
  scores.for_each([&](float& score, int lane_row, int column) {
    const int row = Scores::row(lane_row);
    const int end = row < kept.count ? min(row + highest + 1, moving.count) : 0;
    if (column < row + lowest - Scores::first_column() || column >= end - Scores::first_column()) {
      score = kHidden;
    }
  });
}

/// The (query, key) pairs of a lane's block. Sets of them are masks with a bit for each value.
template <Side kSide>
struct Pairs {
  static constexpr bool kKeepsQueries = kSide == Side::kQueries;
  static constexpr uint32_t kAll = (1U << Block::kValues) - 1;

  int32_t batch_index;
  int32_t head;  ///< The query's.
  int32_t query;
  int32_t key;

  template <int kKept, int kMoving>
  static __device__ __forceinline__ Pairs of_block(const Place& place, const Step& step,
                                                   int32_t query_head, int strip, int column) {
    using Scores = Fragment<kKept, kMoving>;
    int32_t kept = place.tile * kKept + Scores::row(2 * strip);
    const int32_t moving = step.first + column + Scores::first_column();
    // Or all that depends on the row is computed ahead, and takes registers from the plain path.
    keep_in_register(kept);
    return {place.batch_index, query_head, kKeepsQueries ? kept : moving,
            kKeepsQueries ? moving : kept};
  }

  static __device__ constexpr int query_offset(int i) {
    return kKeepsQueries ? Block::row(i) : Block::column(i);
  }
  static __device__ constexpr int key_offset(int i) {
    return kKeepsQueries ? Block::column(i) : Block::row(i);
  }

  /// Calls `function(i, index)` for the pairs of `set`, with their indices in an array of `shape`.
  template <typename Function>
  __device__ __forceinline__ void for_each(uint32_t set, const PairShape& shape,
                                           const Function& function) const {
    const int64_t first = shape.index(batch_index, head, query, key);
    const int64_t query_stride = shape.queries == 1 ? 0 : shape.keys;
    const int64_t key_stride = shape.keys == 1 ? 0 : 1;
#pragma unroll
    for (int i = 0; i < Block::kValues; ++i) {
      if (has_bit(set, i))
        function(i, first + query_offset(i) * query_stride + key_offset(i) * key_stride);
    }
  }

  /// Those that segments, positions and the window allow. They all lie within the arrays.
  [[nodiscard]] __device__ __forceinline__ uint32_t seen(const TileMap& map, TileKind kind) const {
    if (kind == TileKind::kFull) return kAll;
    // Indexed by offset, so that each token is read once, and all before the first is needed.
    Token queries[kBlockSize];
    Token keys[kBlockSize];
#pragma unroll
    for (int i = 0; i < Block::kValues; ++i) {
      if (Block::half(i) != 0) continue;
      const int offset = Block::column(i);  // The rows' offsets are among these.
      queries[offset] = map.queries.row(batch_index)[query + offset];
      keys[offset] = map.keys.row(batch_index)[key + offset];
    }
    uint32_t set = 0;
#pragma unroll
    for (int i = 0; i < Block::kValues; ++i) {
      if (sees(queries[query_offset(i)], keys[key_offset(i)], map.window)) set |= 1U << i;
    }
    return set;
  }

  /// Those that dropout keeps. Where rows are keys, neighbouring columns belong to two draws.
  [[nodiscard]] __device__ __forceinline__ uint32_t surviving(const Dropout& dropout) const {
    const RandomWords even = dropout.draw(query, key);
    const RandomWords odd = kKeepsQueries ? even : dropout.draw(query + 1, key);
    // Offsets within the block choose the same bits as indices would, but at compile time.
    const uint32_t parity = kKeepsQueries ? 0 : key & 1;
    uint32_t set = 0;
#pragma unroll
    for (int i = 0; i < Block::kValues; ++i) {
      if (dropout.keeps(i % 2 == 0 ? even : odd, query_offset(i), key_offset(i) | parity)) {
        set |= 1U << i;
      }
    }
    return set;
  }
};

/// A call's rules for turning dot products into logits.
class Scoring {
 public:
  explicit Scoring(const AttentionInputs& inputs)
      : spec_(inputs.spec),
        bias_(spec_.bias.size() == 0 ? nullptr : inputs.bias),
        mask_(spec_.mask.size() == 0 ? nullptr : inputs.mask),
        dropout_seeds_(spec_.dropout_rate == 0 ? nullptr : inputs.dropout_seeds),
        dropout_origins_(inputs.dropout_origins),
        tanh_scale_(spec_.softcap == 0
                        ? 0
                        : std::clamp(spec_.scale / spec_.softcap, -kFloatMax, kFloatMax)),
        boost_(Dropout::boost_at(spec_.dropout_rate)),
        plain_(bias_ == nullptr && mask_ == nullptr && spec_.softcap == 0 && spec_.scale > 0 &&
               spec_.scale <= kMaxPlainScale) {}

  /// Whether the scale alone makes the logits, and may wait to be fused into their exponentials.
  [[nodiscard]] __device__ __forceinline__ bool plain() const { return plain_; }
  [[nodiscard]] __device__ __forceinline__ float scale() const { return spec_.scale; }
  [[nodiscard]] __device__ __forceinline__ bool drops() const { return dropout_seeds_ != nullptr; }

  [[nodiscard]] __device__ __forceinline__ Dropout dropout(int32_t batch_index,
                                                           int32_t head) const {
    return {dropout_seeds_,     batch_index,      head,
            spec_.dropout_rate, dropout_origins_, spec_.query_heads};
  }

  /// What the probabilities that dropout keeps are multiplied by.
  [[nodiscard]] __device__ __forceinline__ float boost() const { return boost_; }

  /// Turns dot products into logits, kHidden outside `seen` and the mask. Returns the soft cap's
  /// derivatives.
  template <Side kSide>
  __device__ __forceinline__ Block to_logits(Block& scores, const Pairs<kSide>& pairs,
                                             uint32_t seen) const {
    Block slopes;
    if (spec_.softcap == 0) {
#pragma unroll
      for (int i = 0; i < Block::kValues; ++i) slopes[i] = 1.0F;
    } else {
#pragma unroll
      for (int i = 0; i < Block::kValues; ++i) {
        scores[i] = tanhf(scores[i] * tanh_scale_);
        slopes[i] = 1.0F - scores[i] * scores[i];
      }
    }
    const float factor = spec_.softcap == 0 ? spec_.scale : spec_.softcap;
    const Block bias = bias_ != nullptr ? load_bias(pairs, seen) : Block{};
#pragma unroll
    for (int i = 0; i < Block::kValues; ++i) scores[i] = fmaf(scores[i], factor, bias[i]);
    if (mask_ != nullptr) {
      uint32_t flags[Block::kValues] = {};
      pairs.for_each(seen, spec_.mask, [&](int i, int64_t at) { flags[i] = __ldg(mask_ + at); });
#pragma unroll
      for (int i = 0; i < Block::kValues; ++i) scores[i] = flags[i] != 0 ? scores[i] : kHidden;
    }
    scores.fill_outside(seen, kHidden);
    return slopes;
  }

 private:
  /// The fused exponent errs by a rounding of the largest logit, which must stay far below 1.
  static constexpr float kMaxPlainScale = 16.0F;

  template <Side kSide>
  [[nodiscard]] __device__ __forceinline__ Block load_bias(const Pairs<kSide>& pairs,
                                                           uint32_t seen) const {
    uint32_t words[Block::kValues] = {};
    if (spec_.bias_dtype == DType::kFloat32) {
      pairs.for_each(seen, spec_.bias, [&](int i, int64_t at) {
        words[i] = __ldg(static_cast<const uint32_t*>(bias_) + at);
      });
    } else {
      pairs.for_each(seen, spec_.bias, [&](int i, int64_t at) {
        words[i] = __ldg(static_cast<const uint16_t*>(bias_) + at);
      });
#pragma unroll
      for (uint32_t& word : words) {
        word = bits_of(spec_.bias_dtype == DType::kBfloat16 ? widen<DType::kBfloat16>(&word, 0)
                                                            : widen<DType::kFloat16>(&word, 0));
      }
    }
    Block bias;
#pragma unroll
    for (int i = 0; i < Block::kValues; ++i) bias[i] = float_of(words[i]);
    return bias;
  }

  AttentionSpec spec_;
  const void* bias_;
  const uint8_t* mask_;
  const uint32_t* dropout_seeds_;
  const DropoutOrigin* dropout_origins_;
  float tanh_scale_;
  float boost_;
  bool plain_;
};

}  // namespace narrowbit::cuda::ampere
