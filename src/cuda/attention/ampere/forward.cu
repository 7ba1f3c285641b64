// The forward pass: a thread block keeps a tile of queries, and folds tiles of keys into a running
// softmax.
#include <cstdint>

#include "cuda/attention/ampere/float32.cuh"
#include "cuda/attention/ampere/passes.h"
#include "cuda/attention/ampere/softmax.cuh"

namespace narrowbit::cuda::ampere {
namespace {

template <int kVariant>
struct Layout {
  static constexpr int kWords = kVariants[kVariant].words;
  static constexpr int kKeyWidth = kVariants[kVariant].key_width;
  static constexpr int kValueWidth = kVariants[kVariant].value_width;
  static constexpr int kKept = kVariants[kVariant].forward.kept;
  static constexpr int kMoving = kVariants[kVariant].forward.moving;
  static_assert(kValueWidth <= kKeyWidth, "the output takes the place of the queries");

  using Queries = Tile<kKept, kKeyWidth * kWords>;
  using Stage = TilePair<kMoving, kKeyWidth * kWords, kValueWidth * kWords>;
  using Sums = Fragment<kKept, kValueWidth>;
  static constexpr int kSharedBytes = Queries::kBytes + kStages * Stage::kBytes;
  static_assert(kSharedBytes <= kVariants[kVariant].max_shared_bytes());
};

template <auto kMath, typename L>
__global__ void __launch_bounds__(kBlockThreads)
    forward_kernel(const __grid_constant__ ForwardParams params, GridOrigin origin) {
  const QuerySweep& sweep = params.sweep;
  Place place;
  if (!sweep.find_place(origin, place)) return;
  const int32_t key_head = place.head / params.group;

  const typename L::Queries queries{shared_memory()};
  const auto stage_at = [&](int stage) {
    return typename L::Stage(queries.end() + stage * L::Stage::kBytes);
  };
  queries.fetch(params.query, sweep.kept_rows<L::kKept>(place), place.head);

  typename L::Sums sums;
  Softmax<L::Sums::kLaneRows> softmax(params.scoring);
  sweep.run<L::kMoving>(
      place,
      [&](const Step&, const TileRows& rows, int stage) {
        stage_at(stage).fetch(params.key, params.value, rows, key_head);
      },
      [&](const Step& step, int stage) {
        const auto [keys, values] = stage_at(stage);
        auto scores = dot_rows<kMath>(queries, keys);
        adjust_scores(scores, params, place, step);
        softmax.weigh(scores, sums);
        if (params.scoring.drops()) drop_weights(scores, params.scoring, place, step);
        add_weighted_rows<kMath>(sums, scores, values);
      });

  normalize(sums, softmax, params, place);
  gather<kMath>(sums, queries.data)
      .store(params.out, sweep.kept_rows<L::kKept>(place), place.head, sweep.kept().length);
}

}  // namespace

int64_t forward_workspace_bytes(const AttentionSpec& spec) {
  Workspace workspace;
  const QuerySweep sweep({.spec = spec}, variant_of(spec).forward, workspace);
  return workspace.bytes();
}

Status forward(const AttentionArgs& args, Stream stream) {
  const AttentionInputs& inputs = args.inputs;
  const AttentionSpec& spec = inputs.spec;
  Workspace workspace(inputs.workspace);
  const ForwardParams params(args, QuerySweep(inputs, variant_of(spec).forward, workspace));
  return dispatch_variant(spec, [&]<auto kMath, int kVariant>() {
    using L = Layout<kVariant>;
    return params.sweep.launch<L::kSharedBytes>(forward_kernel<kMath, L>, stream, params);
  });
}

}  // namespace narrowbit::cuda::ampere
