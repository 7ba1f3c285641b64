// The whole backward pass of a narrow window, in one pass over the queries and their gradient.
//
// The gradients of the live keys and values stay in registers. With a step's scores that makes 216
// sums a thread, which leaves no registers for a producer warp.
//
// Warpgroup 0 is the value side, and warpgroup 1 the key side, whose warps start most loads.
//
//   Barrier             Buffer               Filled by            Awaited by
//   rows_full           queries, out_grads   the TMA              both sides
//   keys_full           keys                 the TMA              the value side
//   values_full         values               the TMA              the key side
//   leaving_keys_full   leaving_keys         the TMA              the value side
//   of_probabilities    probabilities        the value side       both; both empty it
//   of_score_grads      score_grads          the key side         both; both empty it
#include "cuda/attention/hopper/backward.cuh"
#include "cuda/attention/hopper/band/key_side.cuh"
#include "cuda/attention/hopper/band/value_side.cuh"

namespace narrowbit::hopper {
namespace band {
namespace {

template <DType kDType, int kKeyWidth, int kValueWidth>
__global__ void __launch_bounds__(kConsumerThreads, 1)
    band_backward_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_memory<Shared<kKeyWidth, kValueWidth>>();
  const Chunk chunk(params.plan, blockIdx.x);
  cuda::let_next_kernel_start();
  if (threadIdx.x == 0) shared.start(params, chunk);
  if (threadIdx.x >= ptx::kWarpgroupThreads) {
    const int step = threadIdx.x / kWarpgroupRows % 2;
    const int row = threadIdx.x % kWarpgroupRows;
    const StepRows rows = step == 0 ? StepRows{} : StepRows{}.next(chunk);
    shared.log_sums[step][row] = in_base_two(load_log_sum(params, chunk, rows, row));
  }
  __syncthreads();
  if (uniform(threadIdx.x / ptx::kWarpgroupThreads) == 0) {
    ValueSide<kDType, kKeyWidth, kValueWidth>(params, shared, chunk).run();
  } else {
    KeySide<kDType, kKeyWidth, kValueWidth>(params, shared, chunk).run();
  }
}

template <DType kDType, int kKeyWidth, int kValueWidth>
__global__ void __launch_bounds__(ptx::kWarpgroupThreads)
    seam_kernel(BandPlan plan, Gradient key, Gradient value) {
  cuda::wait_for_kernel_ahead();
  if (blockIdx.z == 0) {
    key.join<kDType, kKeyWidth>(plan, blockIdx.x, blockIdx.y);
  } else {
    value.join<kDType, kValueWidth>(plan, blockIdx.x, blockIdx.y);
  }
}

Status encode_maps(const AttentionBackwardArgs& args, Params& params) {
  const AttentionSpec& spec = args.inputs.spec;
  NARROWBIT_RETURN_IF_ERROR(params.maps.encode_keys(args.inputs, kStretchTokens));
  NARROWBIT_RETURN_IF_ERROR(
      encode_rows(params.maps.query, spec, args.inputs.query, spec.key_width, kWarpgroupRows));
  NARROWBIT_RETURN_IF_ERROR(
      encode_rows(params.maps.out_grad, spec, args.out_grad, spec.value_width, kWarpgroupRows));
  return encode_rows(params.query_grad, spec, args.query_grad, spec.key_width, kWarpRows);
}

template <DType kDType, int kKeyWidth, int kValueWidth>
Status run(const Params& params, const Launch& launch) {
  const BandPlan& plan = params.plan;
  NARROWBIT_RETURN_IF_ERROR(launch.run(band_backward_kernel<kDType, kKeyWidth, kValueWidth>, params,
                                       plan.blocks(), sizeof(Shared<kKeyWidth, kValueWidth>),
                                       kConsumerThreads));
  return cuda::launch_grid(kOp, plan.seams(), kSeamRuns, 2, [&](dim3 grid, cuda::GridOrigin) {
    static_cast<void>(cuda::launch_shaped(seam_kernel<kDType, kKeyWidth, kValueWidth>, true,
                                          {grid, ptx::kWarpgroupThreads}, launch.stream, plan,
                                          params.key, params.value));
  });
}

}  // namespace
}  // namespace band

Status band_grads(const AttentionBackwardArgs& args, Launch& launch) {
  const AttentionSpec& spec = args.inputs.spec;
  const BandPlan plan(spec, 1);
  return dispatch<kBandVariants>(spec, [&]<typename Kernel>(Kernel) {
    const auto gradient = [&](void* result, float factor, int64_t width, int64_t tile_width) {
      return band::Gradient{
          static_cast<uint16_t*>(result), factor, static_cast<int32_t>(width),
          launch.workspace.take<float4>(plan.seams() * band::Gradient::seam_vectors(tile_width))};
    };
    band::Params params{
        .plan = plan,
        .scale = spec.scale,
        .log_sum_exp = args.log_sum_exp,
        .log_sum_exp_grad = args.log_sum_exp_grad,
        .delta = args.delta,
        .key = gradient(args.key_grad, spec.scale, spec.key_width, Kernel::kKeyWidth),
        .value = gradient(args.value_grad, 1.0F, spec.value_width, Kernel::kValueWidth)};
    if (launch.measures_only) return Status{};
    NARROWBIT_RETURN_IF_ERROR(band::encode_maps(args, params));
    return band::run<Kernel::kDType, Kernel::kKeyWidth, Kernel::kValueWidth>(params, launch);
  });
}

}  // namespace narrowbit::hopper
