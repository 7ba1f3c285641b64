#include <cstdint>
#include <variant>

#include "cuda/fused/activation.cuh"
#include "cuda/fused/streamed.h"
#include "cuda/launch.cuh"

namespace narrowbit::cuda {
namespace {

constexpr const char* kOp = "fused";
constexpr int kWarps = kThreads / kWarpSize;

using Values = Chunk<DType::kBfloat16>;
constexpr int kLanes = kLanesPerTerm<DType::kBfloat16>;

int64_t row_bytes(const ConstView& x) { return x.shape.columns * size_of(x.dtype); }

/// A warp copies a run of chunks from a row of x to all the rows that name it, so x is read once.
/// It also clears that run in its share of the rows that name none.
__global__ void __launch_bounds__(kThreads)
    spread_kernel(Gathered source, uint4* values, uint32_t chunks, uint32_t runs, int64_t turns) {
  const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const int64_t own = warp / runs;
  const uint32_t chunk = static_cast<uint32_t>(warp % runs) * kWarpSize + threadIdx.x % kWarpSize;
  const int64_t all = source.x.shape.rows;
  if (own >= all || chunk >= chunks) return;
  const uint4 bits = __ldg(static_cast<const uint4*>(source.x.data) + own * chunks + chunk);
#pragma unroll 4
  for (int copy = 0; copy < source.copies; ++copy) {
    const int64_t row = __ldg(source.inverse + own * source.copies + copy);
    if (row >= 0 && row < source.rows) values[row * chunks + chunk] = bits;
  }
#pragma unroll 4
  for (int64_t row = own * turns; row < min((own + 1) * turns, source.rows); ++row) {
    const int64_t index = __ldg(source.indices + row);
    if (index < 0 || index >= all) values[row * chunks + chunk] = {};
  }
}

Status spread(const Gathered& source, void* values, cudaStream_t stream) {
  const auto chunks = static_cast<uint32_t>(row_bytes(source.x) / kChunkBytes);
  const auto runs = static_cast<uint32_t>(ceil_div(chunks, kWarpSize));
  const int64_t rows = source.x.shape.rows;
  return launch_grid(kOp, ceil_div(rows * runs, kWarps), 1, 1, [&](dim3 grid, GridOrigin) {
    spread_kernel<<<grid, kThreads, 0, stream>>>(source, static_cast<uint4*>(values), chunks, runs,
                                                 ceil_div(source.rows, rows));
  });
}

/// A thread takes one chunk of each half. `terms` counts a row's terms of its weight's gradient.
__global__ void __launch_bounds__(kThreads)
    gate_grad_kernel(ActivationGrad source, uint4* values, float* weight_grads, uint32_t terms) {
  const Activated& of = source.of;
  const uint32_t term = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
  const int64_t row = term / terms;
  const uint32_t chunk = term % terms * kLanes + threadIdx.x % kLanes;
  const uint32_t chunks = static_cast<uint32_t>(of.x.shape.columns) / (2 * Values::kLength);
  const bool is_inside = row < of.x.shape.matrices() * of.x.shape.rows && chunk < chunks;
  float share = 0.0F;
  if (is_inside) {
    const int64_t gate = 2 * row * chunks + chunk;
    const auto* const input = static_cast<const uint4*>(of.x.data);
    const uint4 bits[] = {__ldg(input + gate), __ldg(input + gate + chunks),
                          __ldg(static_cast<const uint4*>(source.dy) + row * chunks + chunk)};
    const float weight = of.row_weights == nullptr ? 1.0F : __ldg(of.row_weights + row);
    Values x = Values::widened(bits[0]);
    Values up = Values::widened(bits[1]);
    with_activation(of.activation, [&](const Activation& activation) {
      share = replace_by_gradients(activation, weight, Values::widened(bits[2]), x, up);
    });
    values[gate] = x.rounded();
    values[gate + chunks] = up.rounded();
  }
  if (weight_grads == nullptr) return;
  share = weight_grad_term<DType::kBfloat16>(share);
  if (is_inside && threadIdx.x % kLanes == 0) weight_grads[term] = share;
}

int64_t terms_per_row(const ConstView& x) {
  return ceil_div(x.shape.columns / 2, kWeightGradColumns);
}

int64_t all_terms(const ConstView& x) {
  return x.shape.matrices() * x.shape.rows * terms_per_row(x);
}

Status write_gate_grad(const ActivationGrad& source, const FusedArgs& args, cudaStream_t stream) {
  const ConstView& x = source.of.x;
  const int64_t blocks = ceil_div(all_terms(x), kThreads / kLanes);
  return launch_grid(kOp, blocks, 1, 1, [&](dim3 grid, GridOrigin) {
    gate_grad_kernel<<<grid, kThreads, 0, stream>>>(source, static_cast<uint4*>(args.values),
                                                    args.weight_grads, terms_per_row(x));
  });
}

}  // namespace

bool can_stream(const FusedArgs& args) {
  if (args.values == nullptr) return false;
  if (const auto* gathered = std::get_if<Gathered>(&args.source)) {
    const ConstView& x = gathered->x;
    return gathered->inverse != nullptr && x.shape.rows > 0 && row_bytes(x) % kChunkBytes == 0;
  }
  const auto* grad = std::get_if<ActivationGrad>(&args.source);
  if (grad == nullptr || !grad->of.activation.gated) return false;
  const ConstView& x = grad->of.x;
  return x.dtype == DType::kBfloat16 && row_bytes(x) / 2 % kChunkBytes == 0 &&
         all_terms(x) <= kMaxExtent;
}

Status stream_values(const FusedArgs& args, Stream stream) {
  const auto* gathered = std::get_if<Gathered>(&args.source);
  return gathered != nullptr ? spread(*gathered, args.values, stream)
                             : write_gate_grad(std::get<ActivationGrad>(args.source), args, stream);
}

}  // namespace narrowbit::cuda
