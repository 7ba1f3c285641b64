// The key and value gradients. A block keeps 128 keys and walks along the queries of the heads
// that read them: all of those, unless the plan splits them. Scores are transposed: a row is a key.
//
// The block can also add its share of the query gradient to a float32 buffer. That product spans
// both warpgroups' keys, so it runs one step late, and neither warpgroup waits for the other.
#include <type_traits>

#include "cuda/attention/hopper/backward.cuh"
#include "cuda/attention/hopper/partial_sums.cuh"
#include "cuda/attention/hopper/softmax.cuh"
#include "cuda/attention/hopper/steps.cuh"

namespace narrowbit::hopper {
namespace {

enum class Grads { kKeys, kValues, kKeysAndValues, kAll };

template <DType kType, int kKeys, int kValues, Grads kGrads>
struct Config {
  static constexpr DType kDType = kType;
  static constexpr int kKeyWidth = kKeys;
  static constexpr int kValueWidth = kValues;
  static constexpr bool kKeyGrad = kGrads != Grads::kValues;
  static constexpr bool kValueGrad = kGrads != Grads::kKeys;
  static constexpr bool kQueryGrad = kGrads == Grads::kAll;
  static constexpr int kQueryRows = query_step_rows(kKeys);
  static constexpr int kNarrowStages = kQueryGrad ? 3 : 4;
  static constexpr int kStages = kKeys == 256 ? 2 : kNarrowStages;
  /// The gradients of the scores: being written, being read, and slack if there is room.
  static constexpr int kScoreStages = kKeys == 64 ? 2 : 3;
  /// It reads the rows' statistics twice, which at the other widths costs more than it hides.
  static constexpr bool kOverlapsSoftmax = kKeys == 64 || kKeys == 192;
};

/// The warpgroups halve a step's share of the query gradient, into 64 rows of a panel each.
template <int kKeyWidth>
constexpr Halves kShareHalves = kKeyWidth == kPanelWidth ? Halves::kByRows : Halves::kByColumns;
using QueryShare = Fragment<kPanelWidth>;

/// A gradient, and its buffer if several blocks add to it.
struct Gradient {
  HeadArray result;
  float factor;
  PartialSums sums;
};

struct Params {
  TensorMaps maps;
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
  alignas(16) RowStat stats[kStages][Config::kQueryRows];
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
  }
};

/// The keys of this block, and the query heads that it walks over.
struct Work {
  TileOrigin origin;
  int32_t first_pack;
  int32_t packs;

  /// The first keys are seen by the most queries.
  __device__ __forceinline__ explicit Work(const Params& params) {
    const uint2 item = params.order[blockIdx.x];
    const uint32_t parts = params.key.result.heads * params.splits;
    const auto part = static_cast<int32_t>(item.x % parts);
    origin = {static_cast<int32_t>(item.x / parts), static_cast<int32_t>(item.y * kKeptRows),
              part / params.splits};
    packs = params.stats.packs / parts;
    first_pack = part * packs;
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
  Cursor<Config::kStages> at;
  for_each_step<Side::kKeys>(map, batch_index, summary, range, [&](int32_t first, Step step) {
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
      loader.load(
          shared.ring.full[at.stage], queries.kBytes + out_grads.kBytes + sizeof(shared.stats[0]),
          padded,
          [&](Barrier& barrier) {
            const TileOrigin source{batch_index, first, pack << shift};
            queries.load(params.maps.query, source, barrier);
            out_grads.load(params.maps.out_grad, source, barrier);
            ::cuda::ptx::cp_async_bulk(::cuda::ptx::space_cluster, ::cuda::ptx::space_global,
                                       shared.stats[at.stage], params.stats.data + row,
                                       sizeof(shared.stats[0]), &barrier.state);
          },
          [&] {
            queries.zero_padding(tokens, shift);
            out_grads.zero_padding(tokens, shift);
          });
    }
  });
}

/// A warpgroup's half of the query gradient of the step before.
template <typename Config>
class LateQueryGrad {
 public:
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
  __device__ __forceinline__ void start(QueryShare& share) const {
    constexpr bool kByRows = kShareHalves<Config::kKeyWidth> == Halves::kByRows;
    const ptx::Descriptor a =
        is_due() ? shared_.score_grads[at_.stage].descriptor(0, kByRows ? warpgroup_ : 0)
                 : shared_.keys.descriptor();
    const ptx::Descriptor b = shared_.keys.descriptor(0, kByRows ? 0 : warpgroup_);
#pragma unroll
    for (int key = 0; key < kKeptRows; key += 16) {
      ptx::Wgmma<Config::kDType, kPanelWidth>::template shared<ptx::Major::kRows,
                                                               ptx::Major::kRows>(
          share.values, a.at(key * kPanelRowBytes), b.at(key * kPanelRowBytes), key > 0);
    }
    ptx::wgmma_commit();
  }

  /// After the product: adds it to the buffer, and makes the share numbered `next` the one due.
  __device__ __forceinline__ void finish(QueryShare& share, uint32_t next) {
    ptx::pin(share.values);
    if (is_due()) {
      shared_.score_ring.release(at_);
      at_.advance();
      params_.query.sums.add(due_, share);
    }
    due_ = next;
  }

  __device__ __forceinline__ void flush() {
    QueryShare share;
    wait();
    ptx::wgmma_fence();
    start(share);
    ptx::wgmma_wait<0>();
    finish(share, kNone);
  }

 private:
  static constexpr uint32_t kNone = 0xFFFFFFFF;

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
                                         int warpgroup, uint32_t stage, Step step) {
    constexpr DType kDType = Config::kDType;
    Fragment<Config::kQueryRows> scores;
    Fragment<Config::kQueryRows> grads;
    if constexpr (!Config::kKeyGrad) grads.clear();
    ptx::wgmma_fence();
    start_scores<kDType>(scores, shared.keys, warpgroup, shared.queries[stage]);
    if constexpr (Config::kOverlapsSoftmax) ptx::wgmma_commit();
    if constexpr (Config::kKeyGrad)
      start_scores<kDType>(grads, shared.values, warpgroup, shared.out_grads[stage]);
    ptx::wgmma_commit();
    const Mask<Side::kKeys, Config::kQueryRows> mask(step, shared.key_tokens,
                                                     shared.query_tokens[stage], params.map.window,
                                                     params.stats.pack_shift);
    ptx::wgmma_wait<Config::kOverlapsSoftmax ? 1 : 0>();
    ptx::pin(scores.values);

    // One load brings the statistics of two adjacent columns.
    const auto* stats = reinterpret_cast<const float4*>(shared.stats[stage] + first_column());
    const auto stat_of = [&](int i) {
      const float4 pair = stats[scores.column(i) / 2];
      return i % 2 == 0 ? RowStat{pair.x, pair.y} : RowStat{pair.z, pair.w};
    };
    if constexpr (Config::kOverlapsSoftmax) {
      softmax_backward(scores, grads, mask, params.logits, stat_of, [&] {
        // This barrier is long open. It only holds the next wait in place: see `wgmma_wait`.
        shared.keys_full.wait(0);
        ptx::wgmma_wait<0>();
        ptx::pin(grads.values);
      });
    } else {
      if constexpr (Config::kKeyGrad) ptx::pin(grads.values);
      softmax_backward(scores, grads, mask, params.logits, stat_of);
    }
    probabilities.set(scores);
    score_grads.set(grads);
    if constexpr (Config::kValueGrad) ptx::pin(probabilities.words);
    if constexpr (Config::kKeyGrad) ptx::pin(score_grads.words);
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
  for (Cursor<Config::kStages> at; !is_last; shared.ring.release(at), at.advance()) {
    shared.ring.wait_full(at);
    const Step step = shared.steps[at.stage].of_lane(0);
    is_last = step.is_last;
    if (!Config::kQueryGrad && misses(step, warpgroup)) continue;

    turns.take();
    const StepWeights<Config> weights(params, shared, warpgroup, at.stage, step);
    turns.pass();

    QueryShare share;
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
      gradient.sums.add(gradient.sums.index(origin.batch_index, origin.head, tile), sums);
    } else {
      shared.scratch.template store<Config::kDType, kWidth>(
          sums, {gradient.factor, gradient.factor}, gradient.result, origin, 0);
    }
  };
  if constexpr (Config::kValueGrad) deliver(value_sums, params.value);
  if constexpr (Config::kKeyGrad) deliver(key_sums, params.key);
}

template <typename Config>
__global__ void __launch_bounds__(kBlockThreads, 1)
    key_grads_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_memory<Shared<Config>>();
  // The widest heads need every register that the producer can spare.
  specialize<24>(
      shared, [&] { produce(params, shared); },
      [&](int warpgroup) { consume(params, shared, warpgroup); });
}

template <DType kDType, int kKeyWidth, int kValueWidth>
Status run(const Params& params, bool with_query_grad, const Launch& launch) {
  const auto kernel = [&]<Grads kGrads>() {
    using Chosen = Config<kDType, kKeyWidth, kValueWidth, kGrads>;
    return launch.run(key_grads_kernel<Chosen>, params, params.order.size(),
                      sizeof(Shared<Chosen>));
  };
  if constexpr (kKeyWidth <= kMaxFusedKeyWidth) {
    if (with_query_grad) return kernel.template operator()<Grads::kAll>();
  }
  if constexpr (kKeyWidth + kValueWidth > 320) {
    // Both gradients at once would not fit in the registers.
    NARROWBIT_RETURN_IF_ERROR(kernel.template operator()<Grads::kValues>());
    return kernel.template operator()<Grads::kKeys>();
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
  const int query_rows = query_step_rows(spec.key_width);
  const TileMap map(args.inputs, query_rows >> stats.pack_shift, kKeptRows, Side::kKeys,
                    launch.workspace);
  Gradient query{HeadArray(args.query_grad, spec.queries, spec.query_heads), spec.scale, {}};
  Gradient key{HeadArray(args.key_grad, spec.keys, spec.key_heads), spec.scale, {}};
  Gradient value{HeadArray(args.value_grad, spec.keys, spec.key_heads), 1.0F, {}};
  if (spec.sums_query_grad) {
    query.sums = {spec.batch, stats.packs, map.queries.tiles, args.query_grad_sums};
  } else if (plan.with_query_grad) {
    query.sums = {spec.batch, stats.packs, map.queries.tiles, kPanelWidth, launch.workspace};
  }
  if (plan.splits > 1) {
    key.sums = {spec.batch, key.result.heads, map.keys.tiles, spec.key_width, launch.workspace};
    value.sums = {spec.batch, key.result.heads, map.keys.tiles, spec.value_width, launch.workspace};
  }
  if (launch.measures_only) return {};

  const WorkOrder order(spec.batch * spec.key_heads * plan.splits, map.keys.tiles,
                        launch.processors);
  Params params{{}, map, order, stats, Logits(spec), plan.splits, query, key, value};
  NARROWBIT_RETURN_IF_ERROR(
      params.maps.encode(args.inputs, args.out_grad, stats.pack_shift, query_rows, kKeptRows));
  NARROWBIT_RETURN_IF_ERROR(map.fill(spec.batch, launch.stream));
  for (const Gradient& gradient : {query, key, value})
    NARROWBIT_RETURN_IF_ERROR(gradient.sums.clear(launch.stream));
  return dispatch(spec, [&]<DType kDType, int kKeyWidth, int kValueWidth>() {
    NARROWBIT_RETURN_IF_ERROR(
        (run<kDType, kKeyWidth, kValueWidth>(params, plan.with_query_grad, launch)));
    NARROWBIT_RETURN_IF_ERROR(
        (round_sums<kDType, kKeyWidth, Halves::kByRows>(key, 0, launch.stream)));
    NARROWBIT_RETURN_IF_ERROR(
        (round_sums<kDType, kValueWidth, Halves::kByRows>(value, 0, launch.stream)));
    return round_sums<kDType, kPanelWidth, kShareHalves<kKeyWidth>>(query, stats.pack_shift,
                                                                    launch.stream);
  });
}

}  // namespace narrowbit::hopper
