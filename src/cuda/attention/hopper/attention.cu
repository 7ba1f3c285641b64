// The Hopper back end's entry points, and its choice of kernels.
#include <algorithm>

#include "core/attention_checks.h"
#include "core/band_plan.h"
#include "cuda/attention/ampere/passes.h"
#include "cuda/attention/fusion.h"
#include "cuda/attention/hopper/backward.cuh"
#include "cuda/attention/hopper/float32/passes.h"
#include "cuda/attention/hopper/tiles.cuh"

namespace narrowbit::hopper {
namespace {

namespace ampere = cuda::ampere;

/// Blocks that walk over more than this, in queries and gradients, drift too far apart to meet in
/// the L2 cache. Split, a block walks over the smaller figure at most.
constexpr int64_t kLongestWalkBytes = int64_t{48} << 20;
constexpr int64_t kSplitWalkBytes = int64_t{16} << 20;

/// Two waves on a whole Hopper chip.
constexpr int64_t kEnoughBlocks = 256;

KeyGradsPlan plan_key_grads(const AttentionSpec& spec) {
  if (spec.deterministic) return {false, 1};
  const int64_t window = spec.window_left + spec.window_right;
  const bool fuses =
      variant_of(spec).key_width <= kMaxFusedKeyWidth && cuda::fusing_query_grad_pays(spec);

  const int64_t row_bytes = (fuses ? 6 : 2) * spec.key_width + 2 * spec.value_width;
  const int64_t head_bytes = std::min(spec.queries, window) * row_bytes;
  const bool walks_far = spec.group() * head_bytes > kLongestWalkBytes;
  const int64_t blocks = spec.batch * spec.key_heads * ceil_div(spec.keys, kKeptRows);
  const auto suffices = [&](int64_t splits) {
    return spec.group() % splits == 0 && blocks * splits >= kEnoughBlocks &&
           (!walks_far || spec.group() / splits * head_bytes <= kSplitWalkBytes);
  };
  int32_t splits = 1;
  while (splits < spec.group() && !suffices(splits)) ++splits;
  return {fuses, splits};
}

Status float32_forward(const AttentionArgs& args, Launch& launch) {
  if (ampere::sm90::pays(args.inputs.spec)) return ampere::sm90::forward(args, launch);
  launch.workspace.take<char>(ampere::forward_workspace_bytes(args.inputs.spec));
  return launch.measures_only ? Status{} : ampere::forward(args, launch.stream);
}

Status float32_backward(const AttentionBackwardArgs& args, Launch& launch) {
  if (ampere::sm90::pays(args.inputs.spec)) return ampere::sm90::backward(args, launch);
  launch.workspace.take<char>(ampere::backward_workspace_bytes(args.inputs.spec));
  return launch.measures_only ? Status{} : ampere::backward(args, launch.stream);
}

Status any_forward(const AttentionArgs& args, Launch& launch) {
  if (args.inputs.spec.dtype == DType::kFloat32) return float32_forward(args, launch);
  if (is_decoding(args.inputs.spec)) return decode(args, launch);
  return is_narrow_band(args.inputs.spec) ? band_forward(args, launch) : forward(args, launch);
}

Status backward(const AttentionBackwardArgs& args, Launch& launch) {
  const AttentionSpec& spec = args.inputs.spec;
  if (spec.dtype == DType::kFloat32) return float32_backward(args, launch);
  // A workspace is sized without the buffers, so it has room for either way.
  if (is_narrow_band(spec) && (args.out != nullptr || launch.measures_only)) {
    NARROWBIT_RETURN_IF_ERROR(band_grads(args, launch));
    if (!launch.measures_only) return {};
  }
  const KeyGradsPlan plan = plan_key_grads(spec);
  const int32_t shift = pack_shift_of(spec, spec.group() / plan.splits);
  const RowStats stats(spec, shift, query_step_rows(variant_of(spec)) >> shift, launch.workspace);
  NARROWBIT_RETURN_IF_ERROR(key_grads(args, stats, plan, launch));
  return plan.with_query_grad ? Status{} : query_grad(args, stats, launch);
}

template <typename Args>
Status run(Status (*kernels)(const Args&, Launch&), const Args& args, Pass pass,
           cudaStream_t stream) {
  NARROWBIT_RETURN_IF_ERROR(check_attention(args.inputs.spec));
  NARROWBIT_RETURN_IF_ERROR(check(args, attention_workspace_bytes(args.inputs.spec, pass)));
  Launch launch{cuda::Workspace(args.inputs.workspace), false, stream};
  int device = 0;
  int major = 0;
  NARROWBIT_RETURN_IF_ERROR(cuda::checked(kOp, cudaGetDevice(&device)));
  const auto read = [&](int& value, cudaDeviceAttr name) {
    return cuda::checked(kOp, cudaDeviceGetAttribute(&value, name, device));
  };
  NARROWBIT_RETURN_IF_ERROR(read(major, cudaDevAttrComputeCapabilityMajor));
  NARROWBIT_RETURN_IF_ERROR(read(launch.processors, cudaDevAttrMultiProcessorCount));
  if (major != 9) {
    return Status::invalid_argument(kOp, ": the hopper back end needs compute capability 9, not ",
                                    major, "; use cuda");
  }
  return kernels(args, launch);
}

}  // namespace

Status check_attention(const AttentionSpec& spec) {
  NARROWBIT_RETURN_IF_ERROR(check(spec));
  const auto refuse = [](const auto&... what) {
    return Status::invalid_argument(kOp, ": the hopper kernels do not take ", what...);
  };
  if (spec.key_width % 8 != 0 || spec.value_width % 8 != 0) {
    return refuse("head widths ", spec.key_width, '/', spec.value_width,
                  "; pad them with zeros to multiples of 8");
  }
  const PairShape full{spec.batch, spec.query_heads, spec.queries, spec.keys};
  if (spec.deterministic && spec.bias_grad.size() != 0 && spec.bias_grad.size() < full.size())
    return refuse(
        "a broadcast bias_grad that is deterministic; give it the full shape and sum it "
        "afterwards");
  // The TMA counts the bytes of a bias's row in 32 bits.
  if (spec.bias.keys > kMaxExtent / 8)
    return refuse("a bias over ", spec.bias.keys, " keys; the cuda ones do");
  if (spec.scale <= 0)
    return refuse("the scale ", spec.scale, ", which is not positive; the cuda ones do");
  const auto fills_whole_shares = [&] {
    return spec.dtype != DType::kFloat32 && plan_key_grads(spec).with_query_grad &&
           spec.key_width % kPanelWidth == 0 && spec.key_width == variant_of(spec).key_width &&
           spec.queries % query_step_rows(variant_of(spec)) == 0;
  };
  if (spec.sums_query_grad && !fills_whole_shares())
    return refuse("query_grad_sums for this call; add up query_grad");
  // Tiles are numbered in 32 bits. No GPU's memory holds this many unless they are nearly empty.
  if (spec.batch * spec.query_heads * ceil_div(std::max(spec.queries, spec.keys), kWarpgroupRows) >
      kMaxExtent) {
    return refuse("more than ", kMaxExtent, " tiles; split the batch");
  }
  return {};
}

int64_t attention_workspace_bytes(const AttentionSpec& spec, Pass pass) {
  if (!check_attention(spec).ok()) return 0;
  Launch launch{};
  // Measuring cannot fail.
  static_cast<void>(pass == Pass::kForward ? any_forward({{spec}}, launch)
                                           : backward({{spec}}, launch));
  return launch.workspace.bytes();
}

Status attention(const AttentionArgs& args, cuda::Stream stream) {
  return run(any_forward, args, Pass::kForward, stream);
}

Status attention_backward(const AttentionBackwardArgs& args, cuda::Stream stream) {
  return run(backward, args, Pass::kBackward, stream);
}

}  // namespace narrowbit::hopper
