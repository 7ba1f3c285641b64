// What the host prepares for any of the kernels.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/attention/hopper/variants.h"
#include "cuda/attention/workspace.h"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/launch.cuh"
#include "cuda/overlap.cuh"
#include "narrowbit/attention.h"

namespace narrowbit::hopper {

inline constexpr const char* kOp = "attention";

/// log2 of how many of `heads` query heads share a tile. The more, the fewer tokens a tile spans,
/// and the fewer keys it computes beyond its window.
inline int32_t pack_shift_of(const AttentionSpec& spec, int64_t heads) {
  return is_pairwise(spec) ? 0 : std::min(std::countr_zero(static_cast<uint64_t>(heads)), 4);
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

  /// A kernel that `overlaps` the one ahead must wait for it: see overlap.cuh.
  template <typename Params>
  Status run(void (*kernel)(Params), const Params& params, uint32_t blocks, int shared_bytes,
             int threads = kBlockThreads, bool overlaps = false) const {
    NARROWBIT_RETURN_IF_ERROR(cuda::allow_shared_memory(kOp, kernel, shared_bytes));
    return cuda::launch_grid(kOp, blocks, 1, 1, [&](dim3 grid, cuda::GridOrigin) {
      const cuda::LaunchShape shape{grid, dim3(threads), static_cast<size_t>(shared_bytes)};
      static_cast<void>(cuda::launch_shaped(kernel, overlaps, shape, stream, params));
    });
  }
};

Status forward(const AttentionArgs& args, Launch& launch);

/// Whether a call has so few queries that reading the keys and values bounds its forward pass.
bool is_decoding(const AttentionSpec& spec);

/// For a spec that `is_decoding`.
Status decode(const AttentionArgs& args, Launch& launch);

/// For a spec that `is_narrow_band`.
Status band_forward(const AttentionArgs& args, Launch& launch);

}  // namespace narrowbit::hopper
