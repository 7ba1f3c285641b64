// The key and value gradients. A block keeps 128 keys and walks along the queries of the heads
// that read them: all of those, unless the plan splits them. Scores are transposed: a row is a key.
//
// The block can also add its share of the query gradient to a float32 buffer. That product spans
// both warpgroups' keys, so it runs one step late, and neither warpgroup waits for the other.
//
// Warps 0 to 7, two warpgroups, each keep 64 keys. Warp 8 is the producer; 9 to 11 only give up
// their registers.
//
//   Barrier      Buffer                            Filled by        Drained by
//   keys_full    keys, values, key_tokens          the producer     nobody: it is filled once
//   ring         queries, out_grads, stats, steps  the producer     both, at the step's end
//   score_ring   score_grads                       both consumers   both, after the late product
//   bias.rings   a warpgroup's bias                the producer     that warpgroup, once added
//   arrival      a tile with padding tokens        the TMA          the producer, which zeroes rows
//   named 1, 2   the tensor cores                  a warpgroup waits at its own; the other arrives
#include <type_traits>

#include "cuda/attention/hopper/backward.cuh"
#include "cuda/attention/hopper/pairwise.cuh"
#include "cuda/attention/hopper/partial_sums.cuh"
#include "cuda/attention/hopper/softmax.cuh"
#include "cuda/attention/hopper/steps.cuh"

namespace narrowbit::hopper {
namespace {

enum class Grads { kKeys, kValues, kKeysAndValues, kAll };

/// The warpgroups halve a step's share of the query gradient, into 64 rows each.
constexpr Halves share_halves(Variant variant) {
  return query_step_rows(variant) == kKeptRows ? Halves::kByRows : Halves::kByColumns;
}

constexpr int share_columns(Variant variant) {
  const bool halves_a_panel =
      variant.key_width == kPanelWidth && share_halves(variant) == Halves::kByColumns;
  return halves_a_panel ? kPanelWidth / 2 : kPanelWidth;
}

/// As many as shared memory holds.
constexpr int stages(Variant variant, Grads grads) {
  if (variant.value_width > 128) return 2;
  if (variant.is_pairwise && variant.key_width == 64) return 4;
  return (grads == Grads::kAll ? 3 : 4) - (variant.is_pairwise ? 1 : 0);
}

template <typename Kernel, Grads kGrads>
struct Config : Kernel {
  static constexpr bool kKeyGrad = kGrads != Grads::kValues;
  static constexpr bool kValueGrad = kGrads != Grads::kKeys;
  static constexpr bool kQueryGrad = kGrads == Grads::kAll;
  static constexpr int kQueryRows = query_step_rows(Kernel::kVariant);
  static constexpr int kStages = stages(Kernel::kVariant, kGrads);
  /// The gradients of the scores: being written, being read, and slack if there is room.
  static constexpr int kScoreStages = kQueryRows == kKeptRows ? 2 : 3;
  static constexpr int kShareColumns = share_columns(Kernel::kVariant);
  /// It reads the rows' statistics twice, which at the other widths costs more than it hides.
  static constexpr bool kOverlapsSoftmax =
      !Kernel::kPairwise && (Kernel::kKeyWidth == 64 || Kernel::kKeyWidth == 192);
};

/// A gradient, and its buffer if several blocks add to it.
struct Gradient {
  HeadArray result;
  float factor;
  PartialSums sums;
};

struct Params {
  TensorMaps maps;
  PairParams pairs;
  TileMap map;
  WorkOrder order;
  RowStats stats;
  Logits logits;
  int32_t splits;
  Gradient query;
  Gradient key;
  Gradient value;
};

template <typename Config>
struct Shared {
  static constexpr int kStages = Config::kStages;
  using ScoreGrads = SharedTile<kKeptRows, Config::kQueryRows>[Config::kScoreStages];
  struct None {};

  SharedTile<kKeptRows, Config::kKeyWidth> keys;
  // A warp alone reads its 16 rows of the values, and is done with them when it stores.
  union {
    SharedTile<kKeptRows, Config::kValueWidth> values;
    StoreScratch<16> scratch;
  };
  SharedTile<Config::kQueryRows, Config::kKeyWidth> queries[kStages];
  SharedTile<Config::kQueryRows, Config::kValueWidth> out_grads[kStages];
  std::conditional_t<Config::kQueryGrad, ScoreGrads, None> score_grads;
  std::conditional_t<Config::kPairwise, SharedPairs<Side::kKeys, Config::kQueryRows, kStages>,
                     NoPairs>
      pairs;
  alignas(16) RowStat stats[kStages][Config::kQueryRows];
  alignas(16) float max_logits[kStages][Config::kPairwise ? Config::kQueryRows : 1];
  Token key_tokens[kKeptRows];
  Token query_tokens[kStages][Config::kQueryRows];
  Step steps[kStages];
  uint32_t shares[kStages];
  Ring<kStages> ring;
  Ring<Config::kScoreStages> score_ring;
  Barrier keys_full;
  Barrier arrival;

  __device__ __forceinline__ void initialize() {
    ring.initialize();
    score_ring.initialize(kConsumerThreads);
    keys_full.initialize(kWarpSize);
    arrival.initialize(kWarpSize);
    pairs.initialize();
  }
};

/// The keys of this block, and the query heads that it walks over.
struct Work {
  TileOrigin origin;
  int32_t first_pack;
  int32_t packs;

  /// The first keys are seen by the most queries.
  __device__ __forceinline__ explicit Work(const Params& params) {
    const WorkOrder::Item item = params.order[blockIdx.x];
    origin = {item.batch_index, item.rank * kKeptRows, item.head / params.splits};
    packs = params.stats.packs / (params.key.result.heads * params.splits);
    first_pack = item.head * packs;
  }
};

template <typename Config>
__device__ __forceinline__ void produce(const Params& params, Shared<Config>& shared) {
  const TileMap& map = params.map;
  const Work work(params);
  const TileOrigin origin = work.origin;
  const int32_t batch_index = origin.batch_index;
  const Range range = map.range(batch_index, origin.token / kKeptRows);
  if (range.end == 0) return;

  Loader loader(shared.arrival);
  const TileSummary summary = map.keys.summary(batch_index, origin.token);
  if (map.keys.summaries != nullptr)
    copy_tokens(shared.key_tokens, map.keys, batch_index, origin.token);
  loader.load(
      shared.keys_full, shared.keys.kBytes + shared.values.kBytes,
      has_padding(map.keys, origin.token, summary.count),
      [&](Barrier& barrier) {
        shared.keys.load(params.maps.key, origin, barrier);
        shared.values.load(params.maps.value, origin, barrier);
      },
      [&] {
        shared.keys.zero_padding(shared.key_tokens, 0);
        shared.values.zero_padding(shared.key_tokens, 0);
      });

  const int32_t shift = params.stats.pack_shift;
  const int32_t end = work.first_pack + work.packs;
  const bool has_bias = Config::kPairwise && params.pairs.bias.exists;
  uint32_t steps_taken = 0;
  Cursor<Config::kStages> at;
  const auto visit = [&](int32_t first, Step step) {
    const bool padded = has_padding(map.queries, first, step.moving_count);
    const bool is_last_tile = step.is_last;
#pragma unroll 1
    for (int32_t pack = work.first_pack; pack < end; ++pack, at.advance()) {
      auto& queries = shared.queries[at.stage];
      auto& out_grads = shared.out_grads[at.stage];
      Token* const tokens = shared.query_tokens[at.stage];
      const int64_t row = params.stats.index(batch_index, pack, first);
      step.is_last = is_last_tile && pack == end - 1;
      shared.ring.wait_empty(at);
      if (lane() == 0) {
        shared.steps[at.stage] = step;
        if constexpr (Config::kQueryGrad) shared.shares[at.stage] = row / Config::kQueryRows;
      }
      if (padded || step.kind() == TileKind::kGeneral)
        copy_tokens(tokens, map.queries, batch_index, first);
      const TileOrigin source{batch_index, first, pack << shift};
      shared.pairs.describe(params.pairs, at.stage, source, origin.head, origin.token);
      loader.load(
          shared.ring.full[at.stage],
          queries.kBytes + out_grads.kBytes + sizeof(shared.stats[0]) +
              (has_bias ? sizeof(shared.max_logits[0]) : 0),
          padded,
          [&](Barrier& barrier) {
            queries.load(params.maps.query, source, barrier);
            out_grads.load(params.maps.out_grad, source, barrier);
            const auto load_rows = [&](auto& target, const auto* rows) {
              ::cuda::ptx::cp_async_bulk(::cuda::ptx::space_cluster, ::cuda::ptx::space_global,
                                         target, rows + row, sizeof(target), &barrier.state);
            };
            load_rows(shared.stats[at.stage], params.stats.data);
            if (has_bias) load_rows(shared.max_logits[at.stage], params.stats.max_logits);
          },
          [&] {
            queries.zero_padding(tokens, shift);
            out_grads.zero_padding(tokens, shift);
          });
      shared.pairs.load_bias(params.pairs, steps_taken++, source, origin.token);
    }
  };
  for_each_step<Side::kKeys>(
      map, batch_index, summary, range, visit,
      shared.pairs.filter(params.pairs, batch_index, origin.head, origin.token));
}

/// A warpgroup's half of the query gradient of the step before.
template <typename Config>
class LateQueryGrad {
 public:
  using Share = Fragment<Config::kShareColumns>;

  __device__ __forceinline__ LateQueryGrad(const Params& params, Shared<Config>& shared,
                                           int warpgroup)
      : params_(params), shared_(shared), warpgroup_(warpgroup) {}

  /// Offers this step's gradients of the scores to both warpgroups.
  __device__ __forceinline__ void publish(
      const NarrowFragment<Config::kDType, Config::kQueryRows>& grads) {
    Cursor<Config::kScoreStages> at = at_;
    if (is_due()) at.advance();
    shared_.score_ring.wait_empty(at);
    const auto& tile = shared_.score_grads[at.stage];
    const int row = warp_row() + lane() % 16;
#pragma unroll
    for (int i = 0; i < Config::kQueryRows / 4; i += 4) {
      const int column = 4 * i;
      ptx::store_matrices(
          shared_address(tile.bytes) + column / kPanelWidth * tile.kPanelBytes +
              swizzled(row, column % kPanelWidth / 8 + lane() / 16),
          {grads.words[i], grads.words[i + 1], grads.words[i + 2], grads.words[i + 3]});
    }
    publish_to_async();
    shared_.score_ring.full[at.stage].arrive();
  }

  __device__ __forceinline__ void wait() {
    if (is_due()) shared_.score_ring.wait_full(at_);
  }

  /// The first step runs it too, on the keys, and drops it: a branch would serialise the products.
  __device__ __forceinline__ void start(Share& share) const {
    constexpr bool kByRows = Config::kQueryRows == kKeptRows;
    const ptx::Descriptor a =
        is_due() ? shared_.score_grads[at_.stage].descriptor(0, kByRows ? warpgroup_ : 0)
                 : shared_.keys.descriptor();
    const ptx::Descriptor b = shared_.keys.descriptor(0, column() / kPanelWidth);
    const int within = column() % kPanelWidth * 2;
#pragma unroll
    for (int key = 0; key < kKeptRows; key += 16) {
      ptx::Wgmma<Config::kDType, Config::kShareColumns>::template shared<ptx::Major::kRows,
                                                                         ptx::Major::kRows>(
          share.values, a.at(key * kPanelRowBytes), b.at(key * kPanelRowBytes + within), key > 0);
    }
    ptx::wgmma_commit();
  }

  /// After the product: adds it to the buffer, and makes the share numbered `next` the one due.
  __device__ __forceinline__ void finish(Share& share, uint32_t next) {
    ptx::pin(share.values);
    if (is_due()) {
      shared_.score_ring.release(at_);
      at_.advance();
      params_.query.sums.add(due_, share, params_.query.result.width - column());
    }
    due_ = next;
  }

  __device__ __forceinline__ void flush() {
    Share share;
    wait();
    ptx::wgmma_fence();
    start(share);
    ptx::wgmma_wait<0>();
    finish(share, kNone);
  }

 private:
  static constexpr uint32_t kNone = 0xFFFFFFFF;

  /// The first of this warpgroup's.
  __device__ __forceinline__ int column() const {
    return Config::kQueryRows == kKeptRows ? 0 : warpgroup_ * Config::kShareColumns;
  }

  __device__ __forceinline__ bool is_due() const { return due_ != kNone; }

  const Params& params_;
  Shared<Config>& shared_;
  int warpgroup_;
  Cursor<Config::kScoreStages> at_;
  uint32_t due_ = kNone;
};

/// Whether a band passes by all the keys of a warpgroup.
__device__ __forceinline__ bool misses(Step step, int warpgroup) {
  const int first_key = warpgroup * kWarpgroupRows;
  return step.kind() == TileKind::kBand && (first_key + step.lowest >= step.moving_count ||
                                            first_key + kWarpgroupRows + step.highest <= 0);
}

/// A step's probabilities and the gradients of its scores.
template <typename Config>
struct StepWeights {
  NarrowFragment<Config::kDType, Config::kQueryRows> probabilities;
  NarrowFragment<Config::kDType, Config::kQueryRows> score_grads;

  __device__ __forceinline__ StepWeights(const Params& params, Shared<Config>& shared,
                                         int warpgroup, uint32_t stage, Step step,
                                         uint32_t steps_taken,
                                         const Turns<Config::kQueryGrad>& turns) {
    constexpr DType kDType = Config::kDType;
    Fragment<Config::kQueryRows> scores;
    Fragment<Config::kQueryRows> grads;
    turns.take();
    if constexpr (!Config::kKeyGrad) grads.clear();
    ptx::wgmma_fence();
    start_scores<kDType>(scores, shared.keys, warpgroup, shared.queries[stage]);
    if constexpr (Config::kOverlapsSoftmax) ptx::wgmma_commit();
    if constexpr (Config::kKeyGrad)
      start_scores<kDType>(grads, shared.values, warpgroup, shared.out_grads[stage]);
    ptx::wgmma_commit();
    Mask<Side::kKeys, Config::kQueryRows> mask(step, shared.key_tokens, shared.query_tokens[stage],
                                               params.map.window, params.stats.pack_shift);
    const auto await_scores = [&] {
      ptx::wgmma_wait<Config::kOverlapsSoftmax ? 1 : 0>();
      ptx::pin(scores.values);
      if constexpr (Config::kKeyGrad && !Config::kOverlapsSoftmax) ptx::pin(grads.values);
    };

    // One load brings the statistics of two adjacent columns.
    const auto* stats = reinterpret_cast<const float4*>(shared.stats[stage] + first_column());
    const auto stat_of = [&](int i) {
      const float4 pair = stats[scores.column(i) / 2];
      return i % 2 == 0 ? RowStat{pair.x, pair.y} : RowStat{pair.z, pair.w};
    };
    if constexpr (Config::kPairwise) {
      Pairs pairs(params.pairs, shared.pairs, stage, steps_taken, warpgroup, mask);
      pairs.wait_for_bias();
      // This softmax outlasts the other warpgroup's products, so the turn ends before it.
      turns.pass();
      await_scores();
      const auto* max_logits =
          reinterpret_cast<const float2*>(shared.max_logits[stage] + first_column());
      pairs.backward(scores, grads, params.logits, stat_of, [&](int i) {
        const float2 pair = max_logits[scores.column(i) / 2];
        return i % 2 == 0 ? pair.x : pair.y;
      });
    } else if constexpr (Config::kOverlapsSoftmax) {
      await_scores();
      softmax_backward(scores, grads, mask, params.logits, stat_of, [&] {
        // This barrier is long open. It only holds the next wait in place: see `wgmma_wait`.
        shared.keys_full.wait(0);
        ptx::wgmma_wait<0>();
        ptx::pin(grads.values);
      });
    } else {
      await_scores();
      softmax_backward(scores, grads, mask, params.logits, stat_of);
    }
    probabilities.set(scores);
    score_grads.set(grads);
    if constexpr (Config::kValueGrad) ptx::pin(probabilities.words);
    if constexpr (Config::kKeyGrad) ptx::pin(score_grads.words);
    if constexpr (!Config::kPairwise) turns.pass();
  }
};

template <typename Config>
__device__ __forceinline__ void walk(const Params& params, Shared<Config>& shared, int warpgroup,
                                     Fragment<Config::kKeyWidth>& key_sums,
                                     Fragment<Config::kValueWidth>& value_sums) {
  LateQueryGrad<Config> query_grad(params, shared, warpgroup);
  const Turns<Config::kQueryGrad> turns(warpgroup);
  shared.keys_full.wait(0);
  bool is_last = false;
  uint32_t steps_taken = 0;
  for (Cursor<Config::kStages> at; !is_last; shared.ring.release(at), at.advance()) {
    shared.ring.wait_full(at);
    const Step step = shared.steps[at.stage].of_lane(0);
    is_last = step.is_last;
    if (!Config::kQueryGrad && !Config::kPairwise && misses(step, warpgroup)) continue;

    const StepWeights<Config> weights(params, shared, warpgroup, at.stage, step, steps_taken++,
                                      turns);

    typename LateQueryGrad<Config>::Share share;
    if constexpr (Config::kQueryGrad) {
      query_grad.publish(weights.score_grads);
      query_grad.wait();
    }
    ptx::wgmma_fence();
    if constexpr (Config::kQueryGrad) query_grad.start(share);
    if constexpr (Config::kValueGrad)
      start_sums(value_sums, weights.probabilities, shared.out_grads[at.stage]);
    if constexpr (Config::kKeyGrad)
      start_sums(key_sums, weights.score_grads, shared.queries[at.stage]);
    ptx::wgmma_commit();
    if constexpr (Config::kQueryGrad) {
      ptx::wgmma_wait<1>();
      query_grad.finish(share, shared.shares[at.stage]);
    }
    ptx::wgmma_wait<0>();
    if constexpr (Config::kValueGrad) ptx::pin(value_sums.values);
    if constexpr (Config::kKeyGrad) ptx::pin(key_sums.values);
  }
  if constexpr (Config::kQueryGrad) query_grad.flush();
}

template <typename Config>
__device__ __forceinline__ void consume(const Params& params, Shared<Config>& shared,
                                        int warpgroup) {
  Fragment<Config::kKeyWidth> key_sums;
  Fragment<Config::kValueWidth> value_sums;
  key_sums.clear();
  value_sums.clear();
  const TileOrigin origin = Work(params).origin;
  const int32_t tile = origin.token / kKeptRows;
  if (uniform(params.map.range(origin.batch_index, tile).end) != 0) {
    walk(params, shared, warpgroup, key_sums, value_sums);
  } else if (params.splits > 1) {
    return;
  }
  const auto deliver = [&]<int kWidth>(Fragment<kWidth>& sums, const Gradient& gradient) {
    if (params.splits > 1) {
      gradient.sums.add(gradient.sums.index(origin.batch_index, origin.head, tile), sums,
                        gradient.result.width);
    } else {
      shared.scratch.template store<Config::kDType>(sums, {gradient.factor, gradient.factor},
                                                    gradient.result, origin, 0);
    }
  };
  if constexpr (Config::kValueGrad) deliver(value_sums, params.value);
  if constexpr (Config::kKeyGrad) deliver(key_sums, params.key);
}

template <typename Config>
__global__ void __launch_bounds__(kBlockThreads, 1)
    key_grads_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_memory<Shared<Config>>();
  cuda::wait_for_kernel_ahead();
  cuda::let_next_kernel_start();
  // The widest heads need every register that the producer can spare.
  specialize<Config::kPairwise ? 40 : 24>(
      shared, [&] { produce(params, shared); },
      [&](int warpgroup) { consume(params, shared, warpgroup); });
}

/// Without queries there is no pre-pass, and what runs ahead is not ours to overlap.
bool follows_stats(const RowStats& stats) { return stats.queries > 0; }

template <typename Kernel>
Status run(Params params, bool with_query_grad, const Launch& launch) {
  const auto kernel = [&]<Grads kGrads>() {
    using Chosen = Config<Kernel, kGrads>;
    return launch.run(key_grads_kernel<Chosen>, params, params.order.size(), sizeof(Shared<Chosen>),
                      kBlockThreads, follows_stats(params.stats));
  };
  if constexpr (Kernel::kKeyWidth <= kMaxFusedKeyWidth) {
    if (with_query_grad) return kernel.template operator()<Grads::kAll>();
  }
  if constexpr (Kernel::kKeyWidth + Kernel::kValueWidth > 320) {
    // Both gradients at once would not fit in the registers.
    NARROWBIT_RETURN_IF_ERROR(kernel.template operator()<Grads::kKeys>());
    params.pairs.bias_grad = nullptr;
    return kernel.template operator()<Grads::kValues>();
  } else {
    return kernel.template operator()<Grads::kKeysAndValues>();
  }
}

template <DType kDType, int kColumns, Halves kHalves>
Status round_sums(const Gradient& gradient, int pack_shift, cudaStream_t stream) {
  return gradient.sums.round_into<kDType, kColumns, kHalves>(gradient.result, pack_shift,
                                                             gradient.factor, stream);
}

}  // namespace

Status key_grads(const AttentionBackwardArgs& args, const RowStats& stats, KeyGradsPlan plan,
                 Launch& launch) {
  const AttentionSpec& spec = args.inputs.spec;
  const Variant variant = variant_of(spec);
  const int query_rows = query_step_rows(variant);
  const TileMap map(args.inputs, query_rows >> stats.pack_shift, kKeptRows, Side::kKeys,
                    launch.workspace);
  PairParams pairs(args.inputs, map, launch.workspace);
  Gradient query{
      HeadArray(args.query_grad, spec.queries, spec.query_heads, spec.key_width), spec.scale, {}};
  Gradient key{HeadArray(args.key_grad, spec.keys, spec.key_heads, spec.key_width), spec.scale, {}};
  Gradient value{
      HeadArray(args.value_grad, spec.keys, spec.key_heads, spec.value_width), pairs.boost, {}};
  if (spec.sums_query_grad) {
    query.sums = {spec.batch, stats.packs, map.queries.tiles, args.query_grad_sums};
  } else if (plan.with_query_grad) {
    query.sums = {spec.batch, stats.packs, map.queries.tiles, share_columns(variant),
                  launch.workspace};
  }
  if (plan.splits > 1) {
    key.sums = {spec.batch, key.result.heads, map.keys.tiles, variant.key_width, launch.workspace};
    value.sums = {spec.batch, key.result.heads, map.keys.tiles, variant.value_width,
                  launch.workspace};
  }
  if (launch.measures_only) return {};

  if (spec.bias_grad.size() != 0) {
    pairs.bias_grad = args.bias_grad;
    pairs.bias_grad_shape = spec.bias_grad;
    NARROWBIT_RETURN_IF_ERROR(cuda::checked(
        kOp,
        cudaMemsetAsync(args.bias_grad, 0, spec.bias_grad.size() * sizeof(float), launch.stream)));
  }
  NARROWBIT_RETURN_IF_ERROR(pairs.prepare(args.inputs, map, launch.stream));
  const WorkOrder order(spec, spec.key_heads * plan.splits, map.keys.tiles, launch.processors);
  Params params{{}, pairs, map, order, stats, Logits(spec), plan.splits, query, key, value};
  NARROWBIT_RETURN_IF_ERROR(
      params.maps.encode(args.inputs, args.out_grad, stats.pack_shift, query_rows, kKeptRows));
  NARROWBIT_RETURN_IF_ERROR(map.fill(spec.batch, launch.stream));
  NARROWBIT_RETURN_IF_ERROR(stats.fill(args, launch.stream));
  for (const Gradient& gradient : {key, value, query})
    NARROWBIT_RETURN_IF_ERROR(gradient.sums.clear(follows_stats(stats), launch.stream));
  return dispatch(spec, [&]<typename Kernel>(Kernel) {
    constexpr DType kDType = Kernel::kDType;
    NARROWBIT_RETURN_IF_ERROR(run<Kernel>(params, plan.with_query_grad, launch));
    NARROWBIT_RETURN_IF_ERROR(
        (round_sums<kDType, Kernel::kKeyWidth, Halves::kByRows>(key, 0, launch.stream)));
    NARROWBIT_RETURN_IF_ERROR(
        (round_sums<kDType, Kernel::kValueWidth, Halves::kByRows>(value, 0, launch.stream)));
    return round_sums<kDType, share_columns(Kernel::kVariant), share_halves(Kernel::kVariant)>(
        query, stats.pack_shift, launch.stream);
  });
}

}  // namespace narrowbit::hopper
