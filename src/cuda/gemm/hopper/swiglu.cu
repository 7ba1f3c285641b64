// The matmul that applies SwiGLU to its product, or finds that activation's gradient.
//
// Two warps take the storer's place. They work through each staged tile and write the results,
// while the consumers sum the next. All warps keep the registers that they start with.
#include <cstdint>

#include "cuda/fused/activation.cuh"
#include "cuda/gemm/hopper/scheduler.cuh"
#include "cuda/gemm/hopper/stores.cuh"
#include "cuda/gemm/hopper/variants.cuh"
#include "cuda/ptx/memory.cuh"

namespace narrowbit::hopper {
namespace {

using Shared = SharedState<NoScales, false>;
using Values = cuda::Chunk<DType::kBfloat16>;

constexpr int kGateThreads = 2 * kWarpSize;

template <ptx::Major kRhs>
__device__ __forceinline__ void consume(Shared& shared, int warpgroup) {
  Steps steps(shared, warpgroup);
  Cursor<1> round;
  shared.for_each_tile([&](Cursor<Shared::kSlots> slot) {
    const Work& work = shared.work[slot.stage];
    const Extent extent(work);
    const bool is_idle = leaves_idle(work, warpgroup);
    shared.tiles.release(slot);
    Sums sums;
    const auto sum = [&]<int kColumns>() {
      leave_unset(sums);
      DirectLoop::sum(
          steps, extent.steps, sums,
          DirectLoop::of_values<DType::kBfloat16, ptx::Major::kDepth, kRhs, kColumns>(sums));
    };
    if (is_idle || extent.steps == 0) {
      steps.skip(extent.steps);
      clear_here(sums);
    } else if (extent.columns > kPartColumns) {
      sum.template operator()<kTileColumns>();
    } else {
      sum.template operator()<kPartColumns>();
    }
    shared.stores.wait_empty(round);
    if (!is_idle) {
#pragma unroll
      for (int i = 0; i < Sums::kSize / 8; ++i) {
        ptx::store_matrices(staged_matrices(shared.out, i),
                            packed_matrices<DType::kBfloat16>([&](int j) { return sums[j]; }, i));
      }
    }
    shared.stores.full[0].arrive();
    round.advance();
  });
}

/// A thread's column of chunks in a tile of the activation. It takes one in each *turn*.
template <bool kGradient>
class GateColumn {
 public:
  __device__ __forceinline__ GateColumn(const Gate& gate, const Work& work)
      : gate_(gate), pitch_(gate.width / Values::kLength) {
    const uint32_t column = work.rhs.row / (kGradient ? 1 : 2) / Values::kLength + chunk();
    const int64_t row = work.out_row + first_row();
    turns_ = uniform(work.columns > 0 ? (work.rows + kRowsPerTurn - 1) / kRowsPerTurn : 0);
    rows_ = column < pitch_ ? work.rows - first_row() : 0;
    x_ = static_cast<uint4*>(gate.x) + 2 * row * pitch_ + column;
    activated_ = static_cast<uint4*>(gate.activated) + row * pitch_ + column;
    weights_ = gate.row_weights + row;
    weight_grads_ = gate.weight_grads + row * terms() + column / kChunksPerTerm;
    load(0);
    prefetch(kBatch);
  }

  __device__ __forceinline__ void work_through(const char* panels) {
#pragma unroll 1
    for (int first = 0; first < turns_; first += kBatch) {
      Loaded loaded[kBatch];
      for (int i = 0; i < kBatch; ++i) loaded[i] = ahead_[i];
      load(first + kBatch);
      prefetch(first + 2 * kBatch);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) take_turn(first + i, loaded[i], panels);
    }
  }

 private:
  static constexpr int kChunksPerRow = kTileColumns / (kGradient ? 1 : 2) / Values::kLength;
  static constexpr int kChunksPerTerm = cuda::lanes_per_term(DType::kBfloat16);
  static constexpr int kRowsPerTurn = kGateThreads / kChunksPerRow;
  /// The turns that load together. A wait for one load is also one for all that started later.
  static constexpr int kBatch = 4;

  struct Loaded {
    uint4 halves[2];
    float weight;
  };

  static __device__ __forceinline__ int chunk() { return threadIdx.x % kChunksPerRow; }
  static __device__ __forceinline__ int first_row() {
    return threadIdx.x % kGateThreads / kChunksPerRow;
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t terms() const {
    return (pitch_ + kChunksPerTerm - 1) / kChunksPerTerm;
  }

  [[nodiscard]] __device__ __forceinline__ uint4* half_of_x(uint32_t row, int half) const {
    return x_ + uint64_t{2 * row + half} * pitch_;
  }

  /// Starts the loads of a batch. Rows outside the tile keep what they held.
  __device__ __forceinline__ void load(int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = (first + i) * kRowsPerTurn;
      if (row < rows_) ahead_[i].weight = __ldg(weights_ + row);
      if constexpr (kGradient) {
        for (int half = 0; half < 2; ++half) {
          if (row < rows_) ahead_[i].halves[half] = __ldcs(half_of_x(row, half));
        }
      }
    }
  }

  /// The eight lanes of a cache line each take it in another half or turn of the batch.
  __device__ __forceinline__ void prefetch(int first) const {
    const int row = (first + lane() / 2 % kBatch) * kRowsPerTurn;
    if (kGradient && row < rows_) ptx::prefetch(half_of_x(row, lane() % 2));
  }

  __device__ __forceinline__ void take_turn(int turn, Loaded loaded, const char* panels) const {
    const int row = turn * kRowsPerTurn;
    const bool is_inside = row < rows_;
    const int panel = chunk() / kPanelChunks;
    const auto staged = [&](int index) {
      return *reinterpret_cast<const uint4*>(panels + index * kOutPanelBytes +
                                             swizzled(first_row() + row, chunk() % kPanelChunks));
    };
    if constexpr (!kGradient) {
      for (int half = 0; half < 2; ++half) {
        loaded.halves[half] = staged(2 * panel + half);
        ptx::store_if(is_inside, half_of_x(row, half), loaded.halves[half]);
      }
    }
    Values x = Values::widened(loaded.halves[0]);
    Values up = Values::widened(loaded.halves[1]);
    Values activated = x;
    cuda::replace_by_activation(cuda::swiglu(), loaded.weight, activated, up);
    ptx::store_if(is_inside && gate_.activated != nullptr, activated_ + uint64_t{pitch_} * row,
                  activated.rounded());
    if constexpr (kGradient) {
      const float share = cuda::replace_by_gradients(cuda::swiglu(), loaded.weight,
                                                     Values::widened(staged(panel)), x, up);
      ptx::store_if(is_inside, half_of_x(row, 0), x.rounded());
      ptx::store_if(is_inside, half_of_x(row, 1), up.rounded());
      ptx::store_if(is_inside && chunk() % kChunksPerTerm == 0, weight_grads_ + terms() * row,
                    cuda::weight_grad_term<DType::kBfloat16>(is_inside ? share : 0.0F));
    }
  }

  const Gate& gate_;
  uint32_t pitch_;  ///< The chunks in a row of the activation.
  int turns_;
  int rows_;  ///< From the thread's first, as are the pointers.
  uint4* x_;
  uint4* activated_;
  const float* weights_;
  float* weight_grads_;
  Loaded ahead_[kBatch] = {};
};

template <bool kGradient>
__device__ __forceinline__ void apply_gate(const Gate& gate, Shared& shared) {
  Cursor<1> round;
  shared.for_each_tile([&](Cursor<Shared::kSlots> slot) {
    GateColumn<kGradient> column(gate, shared.work[slot.stage]);
    shared.tiles.release(slot);
    shared.stores.wait_full(round);
    column.work_through(shared.out);
    shared.stores.release(round);
    round.advance();
  });
}

template <bool kGradient>
__global__ void __cluster_dims__(2) __launch_bounds__(kBlockThreads, 1)
    swiglu_kernel(const __grid_constant__ Params params) {
  constexpr RhsOrder kOrder = kGradient ? RhsOrder::kPlain : RhsOrder::kHalvesInTurn;
  cuda::let_next_kernel_start();
  auto& shared = prepare_cluster<Shared>(kGateThreads);
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kConsumerWarps) {
    consume<kGradient ? ptx::Major::kDepth : ptx::Major::kRows>(shared, warp / 4);
  } else if (warp == kConsumerWarps) {
    if (ptx::elect()) load_operands<kOrder>(params, shared);
  } else if (warp == kConsumerWarps + 1) {
    schedule<kOrder>(params, shared);
  } else {
    apply_gate<kGradient>(params.problem.gate, shared);
  }
  // The other block may yet arrive at this one's barriers.
  ptx::cluster_sync();
}

}  // namespace

Status launch_swiglu(const Params& params, cudaStream_t stream) {
  auto* const kernel = params.problem.rhs.depth_last ? swiglu_kernel<true> : swiglu_kernel<false>;
  return launch_clusters(kernel, sizeof(Shared), params, stream);
}

}  // namespace narrowbit::hopper
