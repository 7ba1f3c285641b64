// The forward pass of a narrow window. A thread block is one warpgroup and a producer warp, and
// several share a multiprocessor. In each ring the producer fills, and the warpgroup drains.
//
//   Barrier      Buffer    Turns            Empty when
//   query_ring   queries   once a step      the scores are made
//   key_ring     keys      once a stretch   its last scores are made
//   value_ring   values    once a stretch   its last product has ended
#include "cuda/attention/hopper/band/walk.cuh"
#include "cuda/attention/hopper/softmax.cuh"
#include "cuda/ptx/cluster.cuh"

namespace narrowbit::hopper {
namespace band {
namespace {

constexpr int kThreads = ptx::kWarpgroupThreads + kWarpSize;

/// As many as shared memory or the registers hold.
constexpr int resident_blocks(int64_t key_width) { return key_width <= 64 ? 3 : 2; }

struct Params {
  TensorMaps maps;
  CUtensorMap out;
  BandPlan plan;
  Logits logits;
  RowArrays rows;
};

/// In the rings that turn once a stretch.
__device__ __forceinline__ Cursor<1> turn_of(StepRows rows) {
  return {0, static_cast<uint32_t>(rows.stretch) % 2};
}

template <int kKeyWidth, int kValueWidth>
struct Shared {
  SharedTile<kLiveKeys, kKeyWidth> keys;
  SharedTile<kLiveKeys, kValueWidth> values;
  SharedTile<kWarpgroupRows, kKeyWidth> queries;
  SharedTile<kWarpgroupRows, kValueWidth> out;
  Ring<1> query_ring;
  Ring<1> key_ring;
  Ring<1> value_ring;

  __device__ __forceinline__ void initialize() {
    query_ring.initialize(1, ptx::kWarpgroupThreads);
    key_ring.initialize(1, ptx::kWarpgroupThreads);
    value_ring.initialize(1, ptx::kWarpgroupThreads);
    publish_to_async();
  }

  /// By one thread, in the order in which the buffers fall empty.
  __device__ __forceinline__ void produce(const Params& params, const Chunk& chunk) {
    const auto load_queries = [&](StepRows rows) {
      query_ring.full[0].expect(queries.kBytes);
      rows.load(chunk, params.maps.query, queries, query_ring.full[0]);
    };
    load_queries({});
    load_runs(chunk, params.maps.key, 0, kLiveRuns, keys, key_ring.full[0]);
    load_runs(chunk, params.maps.value, 0, kLiveRuns, values, value_ring.full[0]);
    Cursor<1> at;
#pragma unroll 1
    for (StepRows rows = StepRows{}.next(chunk); rows.stretch < chunk.count;
         rows = rows.next(chunk)) {
      at.advance();
      query_ring.wait_empty(at);
      load_queries(rows);
      if (rows.step > 0) continue;
      key_ring.wait_empty(turn_of(rows));
      slide(chunk, params.maps.key, rows.stretch - 1, keys, key_ring.full[0]);
      value_ring.wait_empty(turn_of(rows));
      slide(chunk, params.maps.value, rows.stretch - 1, values, value_ring.full[0]);
    }
  }
};

template <DType kDType, int kKeyWidth, int kValueWidth>
class Walker {
 public:
  using Shared = band::Shared<kKeyWidth, kValueWidth>;

  __device__ __forceinline__ Walker(const Params& params, Shared& shared, const Chunk& chunk)
      : params_(params), shared_(shared), chunk_(chunk) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (; now_.rows.stretch < chunk_.count; now_.end_stretch()) {
      const BandMask visible = now_.mask(chunk_);
#pragma unroll 1
      for (; now_.rows.step < params_.plan.steps; now_.end_step()) attend(visible);
    }
    StepRows::wait_for_stores();
  }

 private:
  __device__ __forceinline__ void attend(const BandMask& visible) {
    const bool is_first = now_.rows.step == 0;
    const bool is_last = now_.rows.step == params_.plan.steps - 1;
    Scores scores;
    if (is_first) shared_.key_ring.wait_full(turn_of(now_.rows));
    shared_.query_ring.wait_full(now_.at);
    ptx::wgmma_fence();
    start_scores<kDType>(scores, shared_.queries, 0, shared_.keys);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(scores.values);
    shared_.query_ring.release(now_.at);
    if (is_last) shared_.key_ring.release(turn_of(now_.rows));

    OnlineSoftmax<> softmax;
    visible.apply(scores);
    softmax.absorb(scores, params_.logits.multiplier);
    NarrowFragment<kDType, kLiveKeys> weights;
    weights.set(scores);
    Fragment<kValueWidth> sums;
    sums.clear();
    if (is_first) shared_.value_ring.wait_full(turn_of(now_.rows));
    ptx::pin(sums.values);
    ptx::pin(weights.words);
    ptx::wgmma_fence();
    start_sums(sums, weights, shared_.values);
    ptx::wgmma_commit();
    float factors[2] = {};
    // The branch keeps this work behind the products' start.
    if (params_.rows.log_sum_exp != nullptr) finish_rows(softmax, factors);
    ptx::wgmma_wait<0>();
    ptx::pin(sums.values);
    ptx::pin(weights.words);
    if (is_last) shared_.value_ring.release(turn_of(now_.rows));
    now_.rows.template store<kDType>(chunk_, params_.out, sums, factors, shared_.out);
  }

  /// Stores the rows' log-sum-exp, and finds the factors of their sums. Of the four lanes that
  /// share two rows, the first two do so for one each.
  __device__ __forceinline__ void finish_rows(const OnlineSoftmax<>& softmax,
                                              float (&factors)[2]) const {
    const bool is_second = lane() % 2 == 1;
    const int row = own_row(lane() % 2);
    const bool exists = now_.rows.has(chunk_, row);
    const float sums[] = {softmax.sum(0), softmax.sum(1)};
    const RowTotal total = RowTotal::of<false>(
        is_second ? softmax.maximum(1) : softmax.maximum(0), is_second ? sums[1] : sums[0],
        params_.rows.sink(exists, now_.rows.head_index(chunk_, row)));
    params_.rows.store_if(exists && lane() % 4 < 2, now_.rows.index(chunk_, row), total);
    for (int half = 0; half < 2; ++half)
      factors[half] = __shfl_sync(kAllLanes, total.factor, half, 4);
  }

  const Params& params_;
  Shared& shared_;
  const Chunk& chunk_;
  Progress<1> now_;
};

template <DType kDType, int kKeyWidth, int kValueWidth>
__global__ void __launch_bounds__(kThreads, resident_blocks(kKeyWidth))
    band_forward_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_memory<Shared<kKeyWidth, kValueWidth>>();
  const Chunk chunk(params.plan, blockIdx.x);
  if (threadIdx.x == 0) shared.initialize();
  __syncthreads();
  if (uniform(threadIdx.x / ptx::kWarpgroupThreads) == 0) {
    Walker<kDType, kKeyWidth, kValueWidth>(params, shared, chunk).run();
  } else if (ptx::elect()) {
    shared.produce(params, chunk);
  }
}

}  // namespace
}  // namespace band

Status band_forward(const AttentionArgs& args, Launch& launch) {
  if (launch.measures_only) return {};
  const AttentionSpec& spec = args.inputs.spec;
  const BandPlan plan(spec, band::resident_blocks(std::max(spec.key_width, spec.value_width)));
  band::Params params{{}, {}, plan, Logits(spec), RowArrays(args)};
  NARROWBIT_RETURN_IF_ERROR(params.maps.encode_keys(args.inputs, kStretchTokens));
  NARROWBIT_RETURN_IF_ERROR(band::encode_rows(params.maps.query, spec, args.inputs.query,
                                              spec.key_width, kWarpgroupRows));
  NARROWBIT_RETURN_IF_ERROR(
      band::encode_rows(params.out, spec, args.out, spec.value_width, band::kWarpRows));
  return dispatch<kBandVariants>(spec, [&]<typename Kernel>(Kernel) {
    return launch.run(
        band::band_forward_kernel<Kernel::kDType, Kernel::kKeyWidth, Kernel::kValueWidth>, params,
        plan.blocks(), sizeof(band::Shared<Kernel::kKeyWidth, Kernel::kValueWidth>),
        band::kThreads);
  });
}

}  // namespace narrowbit::hopper
