// The layout and the angles of `Heads`, in one copy for host and device, and their checks.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "narrowbit/rotary.h"

namespace narrowbit {

Status check(const RotateArgs& args);
Status check(const RotateGradArgs& args);

/// The first two are also the rows of `Heads::scales`.
enum class HeadKind : uint32_t { kQuery, kKey, kValue };

/// Where one of a token's heads lies among those of its kind.
struct HeadPlace {
  HeadKind kind;
  uint32_t index;
  uint32_t count;

  /// The head's first element. `row` counts through all matrices.
  template <typename Word, typename Void>
  [[nodiscard]] NARROWBIT_INLINE Word* in(const SplitHeads<Void>& arrays, int64_t row,
                                          int32_t features) const {
    Void* const key_or_value = kind == HeadKind::kKey ? arrays.key : arrays.value;
    return static_cast<Word*>(kind == HeadKind::kQuery ? arrays.query : key_or_value) +
           (row * count + index) * features;
  }
};

/// How a token's heads divide into kinds.
class HeadLayout {
 public:
  explicit HeadLayout(const Heads& heads)
      : members_(heads.members),
        queries_(heads.members - (heads.splits ? 2 : 0)),
        groups_(static_cast<uint32_t>(heads.x.shape.columns / heads.features / heads.members)),
        is_by_member_(heads.is_by_member) {}

  [[nodiscard]] NARROWBIT_INLINE uint32_t heads() const { return groups_ * members_; }

  [[nodiscard]] NARROWBIT_INLINE HeadPlace place_of(uint32_t head) const {
    const uint32_t run = is_by_member_ ? groups_ : members_;
    const uint32_t outer = head / run;
    const uint32_t inner = head - outer * run;
    const uint32_t group = is_by_member_ ? inner : outer;
    const uint32_t member = is_by_member_ ? outer : inner;
    if (member < queries_) return {HeadKind::kQuery, group * queries_ + member, groups_ * queries_};
    return {member == queries_ ? HeadKind::kKey : HeadKind::kValue, group, groups_};
  }

 private:
  uint32_t members_;
  uint32_t queries_;
  uint32_t groups_;
  bool is_by_member_;
};

/// The angle of a pair, between -pi and pi. In float32 the product would be off by 0.005 at
/// position 128k.
NARROWBIT_INLINE float angle_of(int32_t position, double frequency) {
  const double turns = position * frequency * (0.5 * std::numbers::inv_pi);
  return static_cast<float>((turns - rint(turns)) * (2 * std::numbers::pi));
}

}  // namespace narrowbit
