// The matmul of `head_loss`, which turns each tile of logits into its `Stretch`es.
#include <cstdint>
#include <numbers>

#include "cuda/gemm/hopper/main_loops.cuh"
#include "cuda/gemm/hopper/scheduler.cuh"
#include "cuda/gemm/hopper/stores.cuh"
#include "cuda/gemm/hopper/variants.cuh"
#include "cuda/ptx/math.cuh"

namespace narrowbit::hopper {
namespace {

using Shared = SharedState<NoScales, false>;

/// A consumer's two rows of a tile of logits.
class LogitsTile {
 public:
  /// Ahead of the main loop, so that the labels travel meanwhile.
  __device__ __forceinline__ LogitsTile(const Problem& problem, const Work& work)
      : problem_(problem), work_(work) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      labels_[half] = has_row(half) ? __ldg(problem.powers.labels + row(half)) : -1;
  }

  /// Stages the exponentials, with 0 for the label and the padding.
  __device__ __forceinline__ void stage_powers(Sums& sums, Stager<Shared>& stager) const {
    drop_label_and_padding(sums);
    stager.take_round([&] { exponentiate(sums, stager); });
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool has_row(int half) const {
    return first_row() + 8 * half < work_.rows;
  }
  [[nodiscard]] __device__ __forceinline__ int32_t row(int half) const {
    return work_.out_row + first_row() + 8 * half;
  }

  __device__ __forceinline__ void drop_label_and_padding(Sums& sums) const {
    take_label(0, sums);
    take_label(1, sums);
    const int32_t classes = uniform(problem_.powers.classes - work_.rhs.row);
    if (classes >= kTileColumns) return;
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i)
      sums[i] = Sums::column(i) < classes - first_column() ? sums[i] : -INFINITY;
  }

  /// The label's logit stays out of the sum, which keeps a small loss exact.
  __device__ __forceinline__ void take_label(int half, Sums& sums) const {
    const uint32_t column = static_cast<uint32_t>(labels_[half]) - work_.rhs.row;
    const bool is_here = column < kTileColumns;
    if (__any_sync(kAllLanes, static_cast<int>(is_here)) == 0) return;
    const uint32_t own = column - first_column();
    float logit = 0.0F;
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) {
      const bool is_label = Sums::half(i) == half && own == Sums::column(i);
      logit = is_label ? sums[i] : logit;
      sums[i] = is_label ? -INFINITY : sums[i];
    }
    if (is_here && own % 8 < 2) problem_.powers.summaries[row(half)].of_label = logit;
  }

  /// Each power is staged at once, and the sums stay, in case a row needs a second try with a
  /// shift.
  __device__ __forceinline__ void exponentiate(Sums& sums, const Stager<Shared>& stager) const {
#pragma unroll
    for (float& logit : sums.values) logit = multiply(logit, std::numbers::log2e_v<float>);
    const auto of_rows = [&] {
      float terms[4] = {};
      stager.write_plain<DType::kBfloat16>([&](int i) {
        const float power = ptx::exp2(sums[i]);
        terms[i % 4] += power;
        return power;
      });
      return float2{row_sum(terms[0] + terms[1]), row_sum(terms[2] + terms[3])};
    };
    float2 totals = of_rows();
    float2 shifts{};
    const bool are_moderate = is_moderate(totals.x) && is_moderate(totals.y);
    if (__builtin_expect(__all_sync(kAllLanes, static_cast<int>(are_moderate)), 1) == 0) {
      shifts = {shift<0>(totals.x, sums), shift<1>(totals.y, sums)};
      totals = of_rows();
    }
    if (first_column() != 0) return;
    Stretch* const of_tile =
        problem_.powers.stretches + work_.rhs.row / kTileColumns * problem_.out.shape.rows;
    if (has_row(0)) of_tile[row(0)] = {shifts.x, totals.x};
    if (has_row(1)) of_tile[row(1)] = {shifts.y, totals.y};
  }

  /// bfloat16 has the range of float32, so usual logits need no shift ahead of their exponential,
  /// and no search for their largest. Their total tells whether they were such.
  static __device__ __forceinline__ bool is_moderate(float total) {
    return total >= 0x1p-58F && total <= 0x1p58F;
  }

  /// Subtracts a row's largest binary exponent, unless its total is moderate. Returns the shift.
  template <int kHalf>
  static __device__ __forceinline__ float shift(float total, Sums& exponents) {
    float largest = -kFloatMax;
#pragma unroll
    for (int i = 2 * kHalf; i < Sums::kSize; i += 4)
      largest = fmaxf(largest, fmaxf(exponents[i], exponents[i + 1]));
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, bit));
    if (is_moderate(total)) largest = 0.0F;
#pragma unroll
    for (int i = 2 * kHalf; i < Sums::kSize; i += 4) {
      exponents[i] -= largest;
      exponents[i + 1] -= largest;
    }
    return largest * std::numbers::ln2_v<float>;
  }

  const Problem& problem_;
  const Work& work_;
  int32_t labels_[2];
};

__device__ __forceinline__ void consume(const Params& params, Shared& shared, int warpgroup) {
  Steps steps(shared, warpgroup);
  Stager stager(params, shared);
  shared.for_each_tile([&](Cursor<Shared::kSlots> slot) {
    const Work& work = shared.work[slot.stage];
    const Extent extent(work);
    if (leaves_idle(work, warpgroup)) {
      steps.skip(extent.steps);
      stager.skip();
    } else {
      const LogitsTile tile(params.problem, work);
      Sums sums;
      DirectLoop::run(params.problem, steps, extent, sums);
      tile.stage_powers(sums, stager);
    }
    shared.tiles.release(slot);
  });
}

/// The result is far larger than the L2 cache, and would crowd the operands out.
__device__ __forceinline__ void store_in_passing(const Params& params, Shared& shared) {
  for_each_round<true>(params, shared,
                       [&](const Region& region, const auto& /*check*/, const auto& release) {
                         if (ptx::elect())
                           send_aligned<Shared::kOutPanels, true>(params.out, region, shared.out);
                         release();
                       });
}

__global__ void __cluster_dims__(2) __launch_bounds__(kBlockThreads, 1)
    powers_kernel(const __grid_constant__ Params params) {
  cuda::let_next_kernel_start();
  auto& shared = prepare_cluster<Shared>();
  take_roles<40>(
      [&](int warp) {
        if (warp == 0 && ptx::elect()) load_operands(params, shared);
        if (warp == 1) schedule(params, shared);
        if (warp == 3) store_in_passing(params, shared);
      },
      [&](int warpgroup) { consume(params, shared, warpgroup); });
  // The other block may yet arrive at this one's barriers.
  ptx::cluster_sync();
}

}  // namespace

Status launch_powers(const Params& params, cudaStream_t stream) {
  return launch_clusters(powers_kernel, sizeof(Shared), params, stream);
}

}  // namespace narrowbit::hopper
