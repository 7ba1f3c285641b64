// What the host prepares for any of the kernels.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/attention/workspace.h"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/launch.cuh"
#include "narrowbit/attention.h"

namespace narrowbit::hopper {

inline constexpr const char* kOp = "attention";

/// log2 of how many of `heads` query heads share a tile. The more, the fewer tokens a tile spans,
/// and the fewer keys it computes beyond its window.
inline int32_t pack_shift_of(int64_t heads) {
  return std::min(std::countr_zero(static_cast<uint64_t>(heads)), 4);
}

/// Returns `function.template operator()<kDType, kKeyWidth, kValueWidth>()`, for a spec that
/// passed `check_attention`.
template <typename Function>
auto dispatch(const AttentionSpec& spec, const Function& function) {
  const auto typed = [&]<int kKeyWidth, int kValueWidth>() {
    return spec.dtype == DType::kBfloat16
               ? function.template operator()<DType::kBfloat16, kKeyWidth, kValueWidth>()
               : function.template operator()<DType::kFloat16, kKeyWidth, kValueWidth>();
  };
  if (spec.key_width == 64) return typed.template operator()<64, 64>();
  if (spec.key_width == 192) return typed.template operator()<192, 128>();
  if (spec.key_width == 256) return typed.template operator()<256, 256>();
  if (spec.value_width == 64) return typed.template operator()<128, 64>();
  return typed.template operator()<128, 128>();
}

/// The TMA's views of the inputs, for tiles of `query_rows` and `key_rows`.
struct TensorMaps {
  CUtensorMap query;
  CUtensorMap key;
  CUtensorMap value;
  CUtensorMap out_grad;

  /// `out_grad_data` may be null.
  Status encode(const AttentionInputs& inputs, const void* out_grad_data, int pack_shift,
                int query_rows, int key_rows);

  /// `key` and `value` alone.
  Status encode_keys(const AttentionInputs& inputs, int rows);
};

/// One kernel's part in a call. Without a stream to run on, it only takes its workspace.
struct Launch {
  cuda::Workspace workspace;
  bool measures_only = true;
  cudaStream_t stream = nullptr;
  int processors = 1;

  template <typename Params>
  Status run(void (*kernel)(Params), const Params& params, uint32_t blocks, int shared_bytes,
             int threads = kBlockThreads) const {
    NARROWBIT_RETURN_IF_ERROR(cuda::allow_shared_memory(kOp, kernel, shared_bytes));
    return cuda::launch_grid(kOp, blocks, 1, 1, [&](dim3 grid, cuda::GridOrigin) {
      kernel<<<grid, threads, shared_bytes, stream>>>(params);
    });
  }
};

Status forward(const AttentionArgs& args, Launch& launch);

/// For a spec that `is_narrow_band`.
Status band_forward(const AttentionArgs& args, Launch& launch);

}  // namespace narrowbit::hopper
