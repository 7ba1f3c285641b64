// The backward pass: one kernel, run once for each side. A thread block keeps a tile of that side
// and owns its gradients, so nothing is summed across thread blocks but a broadcast bias's
// gradient. The price is that both runs compute the probabilities; so where it can, the run that
// keeps keys sums the query gradient too, and the other is left out.
//
//   keeps     moves along   logits     their gradients   sums
//   Q, dO     K, V          Q . K^T    from dO . V^T     dQ += dS . K
//   K, V      Q, dO         K . Q^T    from V . dO^T     dK += dS^T . Q,  dV += P^T . dO
#include <cstdint>
#include <numeric>
#include <type_traits>

#include "cuda/attention/ampere/float32_shares.cuh"
#include "cuda/attention/ampere/passes.h"
#include "cuda/attention/ampere/query_shares.cuh"
#include "cuda/attention/ampere/softmax_grad.cuh"

namespace narrowbit::cuda::ampere {
namespace {

/// Where the run that keeps keys adds up the query gradient; at most one of them is wanted.
struct Shares {
  QueryShares narrow;
  Float32Shares float32;
};

template <Side kSide, int kVariant>
struct Layout {
  static constexpr bool kKeepsQueries = kSide == Side::kQueries;
  static constexpr Tiling kTiling =
      kKeepsQueries ? kVariants[kVariant].query_grad : kVariants[kVariant].key_grad;
  static constexpr int kWords = kVariants[kVariant].words;
  static constexpr int kKeyWidth = kVariants[kVariant].key_width;
  static constexpr int kValueWidth = kVariants[kVariant].value_width;
  static constexpr int kKept = kTiling.kept;
  static constexpr int kMoving = kTiling.moving;
  static constexpr int kSlices = kTiling.slices;
  static constexpr bool kCanShare = !kKeepsQueries && (QueryShares::serves(kVariants[kVariant]) ||
                                                       Float32Shares::serves(kVariants[kVariant]));

  using Kept = TilePair<kKept, kKeyWidth * kWords, kValueWidth * kWords>;
  using Stage = TilePair<kMoving, kKeyWidth * kWords, kValueWidth * kWords>;
  using Stats =
      std::conditional_t<kKeepsQueries, KeptStats<kKept, kMoving>, MovingStats<kKept, kMoving>>;
  static constexpr int kTileBytes = Kept::kBytes + kStages * Stage::kBytes;
  static constexpr int kSharedBytes = kTileBytes + kStages * Stats::kStageBytes;
  static_assert(kSharedBytes <= kVariants[kVariant].max_shared_bytes());
};

template <auto kMath, Side kSide, typename L>
__global__ void __launch_bounds__(kBlockThreads)
    backward_kernel(const __grid_constant__ BackwardParams<kSide> params,
                    const __grid_constant__ Shares shares, GridOrigin origin) {
  const Sweep<kSide>& sweep = params.sweep;
  Place place;
  if (!sweep.find_place(origin, place)) return;
  const int slice = L::kSlices == 1 ? 0 : static_cast<int>(blockIdx.y);
  const int32_t first_moving_head =
      L::kKeepsQueries ? place.head / params.group : place.head * params.group;

  const typename L::Kept kept(shared_memory());
  const auto stage_at = [&](int stage) {
    return typename L::Stage(kept.value_like.end() + stage * L::Stage::kBytes);
  };
  kept.fetch(params.kept.key_like, params.kept.value_like,
             sweep.template kept_rows<L::kKept>(place), place.head);
  const typename L::Stats stats(params.stats, place, shared_memory() + L::kTileBytes);

  Fragment<L::kKept, L::kKeyWidth / L::kSlices> key_like_grad;
  Fragment<L::kKept, L::kValueWidth / L::kSlices> value_grad;
  sweep.template run<L::kMoving>(
      place,
      [&](const Step& step, const TileRows& rows, int stage) {
        const int32_t head = first_moving_head + step.member;
        stage_at(stage).fetch(params.moving.key_like, params.moving.value_like, rows, head);
        if constexpr (!L::kKeepsQueries) {
          stats.fetch(params.stats.data + params.stats.index(place.batch_index, head, step.first),
                      stage);
        }
      },
      [&](const Step& step, int stage) {
        const auto moving = stage_at(stage);
        auto scores = dot_rows<kMath>(kept.key_like, moving.key_like);
        auto grads = dot_rows<kMath>(kept.value_like, moving.value_like);
        differentiate(scores, grads, params, place, step,
                      L::kKeepsQueries ? place.head : first_moving_head + step.member,
                      [&](int row, int column) { return stats(stage, row, column); });
        if constexpr (!L::kKeepsQueries) {
          add_weighted_rows<kMath>(value_grad, scores,
                                   moving.value_like.template slice<L::kSlices>(slice));
        }
        add_weighted_rows<kMath>(key_like_grad, grads,
                                 moving.key_like.template slice<L::kSlices>(slice));
        if constexpr (L::kCanShare && L::kWords == 1) {
          if (!shares.narrow.wanted()) return;
          __syncthreads();  // The gradients of the scores take the place of the output's.
          shares.narrow.template add<kMath>(
              gather<kMath>(grads, moving.value_like.data), kept.key_like,
              params.stats.index(place.batch_index, first_moving_head + step.member, step.first));
        } else if constexpr (L::kCanShare) {
          if (!shares.float32.wanted()) return;
          __syncthreads();
          shares.float32.template add<kMath>(
              grads, moving.value_like.data, kept.key_like.template slice<L::kSlices>(slice),
              slice * L::kKeyWidth / L::kSlices / kPanelFloats,
              sweep.moving().row(place.batch_index), place.batch_index,
              first_moving_head + step.member, step.first);
        }
      });

  const TileRows rows = sweep.template kept_rows<L::kKept>(place);
  const auto store = [&]<int kWidth>(Fragment<L::kKept, kWidth>& grad, float factor, char* space,
                                     const Output& array) {
    grad.for_each([&](float& value, int, int) { value *= factor; });
    gather<kMath>(grad, space)
        .store(array, rows, place.head, sweep.kept().length, slice * kWidth * L::kWords);
  };
  store(key_like_grad, params.scoring.scale(), kept.key_like.data, params.key_like_grad);
  if constexpr (!L::kKeepsQueries) {
    store(value_grad, params.scoring.boost(), kept.value_like.data, params.value_grad);
  }
}

/// All that lives in the workspace.
struct Plan {
  RowStats stats;
  Sweep<Side::kQueries> queries;
  Sweep<Side::kKeys> keys;
  QueryShares query_shares;
  bool shares_float32 = false;

  Plan(const AttentionInputs& inputs, Workspace& workspace)
      : Plan(inputs, variant_of(inputs.spec), workspace) {}

 private:
  Plan(const AttentionInputs& inputs, const Variant& variant, Workspace& workspace)
      : stats(inputs.spec, 0, std::lcm(variant.query_grad.kept, variant.key_grad.moving),
              workspace),
        queries(inputs, variant.query_grad, workspace),
        keys(inputs, variant.key_grad, workspace) {
    const AttentionSpec& spec = inputs.spec;
    if (!sharing_pays(spec)) return;
    if (QueryShares::serves(variant)) query_shares = {spec, stats, workspace};
    shares_float32 = Float32Shares::serves(variant);
  }
};

template <Side kSide>
Status launch(const AttentionBackwardArgs& args, const Sweep<kSide>& sweep, const RowStats& stats,
              const Shares& shares, cudaStream_t stream) {
  return dispatch_variant(args.inputs.spec, [&]<auto kMath, int kVariant>() {
    using L = Layout<kSide, kVariant>;
    return sweep.template launch<L::kSharedBytes>(backward_kernel<kMath, kSide, L>, stream,
                                                  BackwardParams(args, sweep, stats), shares);
  });
}

Status round_shares(const AttentionSpec& spec, const Plan& plan, const Output& query_grad,
                    cudaStream_t stream) {
  auto* const kernel = spec.dtype == DType::kBfloat16 ? round_shares_kernel<DType::kBfloat16>
                                                      : round_shares_kernel<DType::kFloat16>;
  return launch_grid(kOp, spec.query_heads, ceil_div(spec.queries, QueryShares::kRows), spec.batch,
                     [&](dim3 grid, GridOrigin origin) {
                       kernel<<<grid, kBlockThreads, 0, stream>>>(
                           plan.query_shares, plan.stats, query_grad,
                           static_cast<int32_t>(spec.queries), spec.scale, origin);
                     });
}

}  // namespace

int64_t backward_workspace_bytes(const AttentionSpec& spec) {
  Workspace workspace;
  const Plan plan({.spec = spec}, workspace);
  return workspace.bytes();
}

Status backward(const AttentionBackwardArgs& args, Stream stream) {
  const AttentionInputs& inputs = args.inputs;
  const AttentionSpec& spec = inputs.spec;
  Workspace workspace(inputs.workspace);
  const Plan plan(inputs, workspace);
  NARROWBIT_RETURN_IF_ERROR(plan.stats.fill(args, stream));
  NARROWBIT_RETURN_IF_ERROR(clear_sums(args, plan.shares_float32, stream));
  if (plan.query_shares.wanted()) NARROWBIT_RETURN_IF_ERROR(plan.query_shares.clear(stream));

  const HeadArrays arrays(spec);
  const Shares shares{
      plan.query_shares,
      {arrays.like_query(plan.shares_float32 ? args.query_grad : nullptr), spec.scale}};
  NARROWBIT_RETURN_IF_ERROR(launch(args, plan.keys, plan.stats, shares, stream));
  if (plan.shares_float32) return {};
  if (plan.query_shares.wanted()) {
    return round_shares(spec, plan, arrays.like_query(args.query_grad), stream);
  }
  return launch(args, plan.queries, plan.stats, shares, stream);
}

}  // namespace narrowbit::cuda::ampere
