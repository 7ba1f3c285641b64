// A stable counting sort in two launches. Each thread block has a consecutive part of the choices,
// and each of its warps a consecutive run of that part. The first launch counts the parts' choices
// of each expert. From those counts, the second knows where each part's rows start.
#include <algorithm>
#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "core/routing_checks.h"
#include "cuda/launch.cuh"
#include "cuda/values.cuh"
#include "narrowbit/routing.h"
#include "narrowbit/tensor.h"

namespace narrowbit::cuda {
namespace {

constexpr const char* kOp = "place";
constexpr int kWarps = 16;
constexpr int kPlaceThreads = kWarps * kWarpSize;

/// The shared memory of the second launch: a counter for each warp and expert, and then each
/// expert's first row and its end.
constexpr int shared_bytes(int num_experts) {
  return (kWarps + 2) * num_experts * static_cast<int>(sizeof(int32_t));
}

/// Calls `visit(choice, expert)` for this warp's run, a choice for each lane at a time. The expert
/// is -1 if there is none, as past the last choice.
template <typename Visit>
__device__ __forceinline__ void for_each_choice(const PlaceArgs& args, int32_t run_length,
                                                const Visit& visit) {
  const int32_t first = (blockIdx.x * kWarps + threadIdx.x / kWarpSize) * run_length;
  const int32_t lane = threadIdx.x % kWarpSize;
#pragma unroll 2
  for (int32_t done = 0; done < run_length; done += kWarpSize) {
    const int32_t choice = first + done + lane;
    const int32_t expert = choice < args.choices ? __ldg(args.experts + choice) : -1;
    visit(choice, expert >= 0 && expert < args.num_experts ? expert : -1);
  }
}

/// Sets `count` counters to zero, and has each warp count its choices in `own`, some of them.
__device__ __forceinline__ void count_choices(const PlaceArgs& args, int32_t run_length,
                                              int32_t* counters, int count, int32_t* own) {
  for (int i = threadIdx.x; i < count; i += kPlaceThreads) counters[i] = 0;
  __syncthreads();
  for_each_choice(args, run_length, [&](int32_t, int32_t expert) {
    if (expert >= 0) atomicAdd(own + expert, 1);
  });
  __syncthreads();
}

__global__ void __launch_bounds__(kPlaceThreads) count_kernel(PlaceArgs args, int32_t run_length) {
  __shared__ int32_t counts[kMaxPlacedExperts];
  count_choices(args, run_length, counts, args.num_experts, counts);
  for (int expert = threadIdx.x; expert < args.num_experts; expert += kPlaceThreads) {
    args.workspace[blockIdx.x * args.num_experts + expert] = counts[expert];
  }
}

/// Turns the warps' counts of an expert into the ranks of their first choices, among all of that
/// expert's. Returns its size.
__device__ __forceinline__ int32_t rank_runs(const PlaceArgs& args, int expert, int32_t* counters) {
  int32_t load = 0;
  int32_t rank = 0;
#pragma unroll 16
  for (uint32_t part = 0; part < gridDim.x; ++part) {
    const int32_t count = __ldg(args.workspace + part * args.num_experts + expert);
    load += count;
    rank += part < blockIdx.x ? count : 0;
  }
  for (int warp = 0; warp < kWarps; ++warp) {
    int32_t& counter = counters[warp * args.num_experts + expert];
    const int32_t count = counter;
    counter = rank;
    rank += count;
  }
  return args.capacities == nullptr ? load : max(min(load, args.capacities[expert]), 0);
}

__global__ void __launch_bounds__(kPlaceThreads) place_kernel(PlaceArgs args, int32_t run_length) {
  using Scan = cub::BlockScan<int32_t, kPlaceThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  extern __shared__ int32_t counters[];
  const int all_counters = kWarps * args.num_experts;
  const int own_counters = static_cast<int>(threadIdx.x / kWarpSize) * args.num_experts;
  int32_t* const ranks = counters + own_counters;
  int32_t* const first_rows = counters + all_counters;
  int32_t* const sizes = first_rows + args.num_experts;
  count_choices(args, run_length, counters, all_counters, ranks);

  int32_t used_rows = 0;
  for (int first = 0; first < args.num_experts; first += kPlaceThreads) {
    const int expert = first + static_cast<int>(threadIdx.x);
    const int32_t size = expert < args.num_experts ? rank_runs(args, expert, counters) : 0;
    int32_t first_row = 0;
    int32_t rows = 0;
    Scan(scan_storage).ExclusiveSum(size, first_row, rows);
    if (expert < args.num_experts) {
      first_rows[expert] = used_rows + first_row;
      sizes[expert] = size;
      if (blockIdx.x == 0) args.sizes[expert] = size;
    }
    used_rows += rows;
    __syncthreads();
  }

  for_each_choice(args, run_length, [&](int32_t choice, int32_t expert) {
    const uint32_t alike = __match_any_sync(kAllLanes, expert);
    const int earlier = __popc(alike & ((1U << threadIdx.x % kWarpSize) - 1));
    const int32_t rank = expert >= 0 ? ranks[expert] + earlier : 0;
    __syncwarp();
    if (expert >= 0 && earlier == 0) ranks[expert] += __popc(alike);
    __syncwarp();
    const bool is_kept = expert >= 0 && rank < sizes[expert];
    const int32_t row = is_kept ? min(first_rows[expert] + rank, args.rows) : args.rows;
    if (choice < args.choices) args.row_of_choice[choice] = row;
    if (row < args.rows) args.choice_of_row[row] = choice;
    // There are at least as many choices as rows.
    if (choice >= used_rows && choice < args.rows) args.choice_of_row[choice] = args.choices;
  });
}

}  // namespace

Status place(const PlaceArgs& args, Stream stream) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  const int64_t steps = ceil_div(args.choices, int64_t{kPlaceWorkspaceRows} * kPlaceThreads);
  const auto run_length = static_cast<int32_t>(std::max<int64_t>(steps, 1) * kWarpSize);
  const dim3 parts(std::max<int64_t>(ceil_div(args.choices, int64_t{run_length} * kWarps), 1));
  // Always the most, since another thread may be about to launch the same kernel.
  NARROWBIT_RETURN_IF_ERROR(
      allow_shared_memory(kOp, place_kernel, shared_bytes(kMaxPlacedExperts)));
  count_kernel<<<parts, kPlaceThreads, 0, stream>>>(args, run_length);
  place_kernel<<<parts, kPlaceThreads, shared_bytes(args.num_experts), stream>>>(args, run_length);
  return checked(kOp, cudaGetLastError());
}

}  // namespace narrowbit::cuda
