// How a consumer warpgroup sums its 64 rows of a tile. A loop takes at least one step, and ignores
// what the sums held.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/gemm/hopper/loads.cuh"
#include "cuda/gemm/hopper/shared.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace narrowbit::hopper {

using Sums = Fragment<kTileColumns>;

/// A *part* is half of a tile's columns. One that lies outside the result is not multiplied.
inline constexpr int kPartColumns = kTileColumns / 2;

/// A product takes this many bytes of the depth, and so a step four products.
inline constexpr int kSliceBytes = 32;
inline constexpr int kSlices = kPanelRowBytes / kSliceBytes;

/// The fields of a `Work` that bound a loop, as uniform values.
struct Extent {
  int32_t steps;
  int32_t depth;
  int32_t columns;

  __device__ __forceinline__ explicit Extent(const Work& work)
      : steps(uniform(work.steps)), depth(uniform(work.depth)), columns(uniform(work.columns)) {}
};

/// Whether none of a tile falls to this warpgroup. It must still pass through the tile's steps.
__device__ __forceinline__ bool leaves_idle(const Work& work, int warpgroup) {
  const bool is_idle = work.columns <= 0 || work.rows <= warpgroup * kWarpgroupRows;
  return uniform(static_cast<int>(is_idle)) != 0;
}

/// In a cluster, an address also holds its block's rank, for which a descriptor has no room.
__device__ __forceinline__ uint32_t local_address(const void* shared) {
  return shared_address(shared) & 0x3FFFF;
}

/// A consumer's place among the stages.
template <typename Shared>
class Steps {
 public:
  __device__ __forceinline__ Steps(Shared& shared, int warpgroup)
      : shared_(shared),
        lhs_(local_address(shared.stages[0].lhs) + warpgroup * kBoxBytes, kBoxBytes),
        rhs_(local_address(shared.stages[0].rhs), kBoxBytes),
        others_empty_(uniform(in_other_block(shared.steps.empty))) {}

  __device__ __forceinline__ void wait() const { shared_.steps.wait_full(at_); }
  __device__ __forceinline__ ptx::Descriptor lhs() const { return lhs_; }
  __device__ __forceinline__ ptx::Descriptor rhs() const { return rhs_; }
  __device__ __forceinline__ uint32_t stage() const { return at_.stage; }
  __device__ __forceinline__ const auto& scales() const { return shared_.scales[at_.stage]; }

  /// Returns the stage that it leaves.
  __device__ __forceinline__ uint32_t advance() {
    constexpr int kStageUnits = sizeof(typename Shared::Stage) / 16;
    const uint32_t stage = at_.stage;
    at_.advance();
    const int units = at_.stage == 0 ? (1 - Shared::kStages) * kStageUnits : kStageUnits;
    lhs_.bits += units;
    rhs_.bits += units;
    return stage;
  }

  __device__ __forceinline__ void release(uint32_t stage) const {
    shared_.steps.empty[stage].arrive();
    ptx::arrive_remotely_if(ptx::elect(), others_empty_ + stage * sizeof(Barrier));
  }

  /// For a warpgroup whose rows all lie outside the result.
  __device__ __forceinline__ void skip(int32_t count) {
#pragma unroll 1
    for (; count > 0; --count) {
      wait();
      release(advance());
    }
  }

 private:
  Shared& shared_;
  Cursor<Shared::kStages> at_;
  ptx::Descriptor lhs_;
  ptx::Descriptor rhs_;
  uint32_t others_empty_;
};

/// Returns `function.template operator()<kLhs, kRhs>()` for the operands' FP8 types. Choosing among
/// short loops inside the kernel spares compiling all the rest four times.
template <typename Function>
__device__ __forceinline__ void with_elements(const Problem& problem, const Function& function) {
  const auto with_lhs = [&]<Element kLhs>() {
    if (problem.rhs.element == Element::kE4M3) {
      function.template operator()<kLhs, Element::kE4M3>();
    } else {
      function.template operator()<kLhs, Element::kE5M2>();
    }
  };
  if (problem.lhs.element == Element::kE4M3) {
    with_lhs.template operator()<Element::kE4M3>();
  } else {
    with_lhs.template operator()<Element::kE5M2>();
  }
}

/// The compiler would clear the sums ahead of a branch, also for the side that has no need.
__device__ __forceinline__ void clear_here(Sums& sums) {
  sums.clear();
  ptx::pin(sums.values);
}

/// Gives the sums any values, at no cost, ahead of a product that does not add to them.
__device__ __forceinline__ void leave_unset(Sums& sums) {
#pragma unroll
  for (float& value : sums.values) asm volatile("" : "=f"(value));
}

/// The tensor cores keep the sums. While one warpgroup turns to the next step, they work for the
/// other.
struct DirectLoop {
  using Scales = NoScales;

  template <typename Steps>
  static __device__ __forceinline__ void run(const Problem& problem, Steps& steps, Extent extent,
                                             Sums& sums) {
    leave_unset(sums);
    if (extent.columns > kPartColumns) {
      of_width<kTileColumns>(problem, steps, extent.steps, sums);
    } else {
      of_width<kPartColumns>(problem, steps, extent.steps, sums);
    }
  }

  template <int kColumns, typename Steps>
  static __device__ __forceinline__ void of_width(const Problem& problem, Steps& steps,
                                                  int32_t count, Sums& sums) {
    using ptx::Major;
    const auto of_dtype = [&]<DType kDType>() {
      if (!problem.lhs.depth_last) {
        sum(steps, count, sums, of_values<kDType, Major::kRows, Major::kRows, kColumns>(sums));
      } else if (!problem.rhs.depth_last) {
        sum(steps, count, sums, of_values<kDType, Major::kDepth, Major::kRows, kColumns>(sums));
      } else {
        sum(steps, count, sums, of_values<kDType, Major::kDepth, Major::kDepth, kColumns>(sums));
      }
    };
    if (problem.loop == MainLoop::kFast) {
      with_elements(problem, [&]<Element kLhs, Element kRhs>() {
        sum(steps, count, sums, of_codes<kLhs, kRhs, kColumns>(sums));
      });
    } else if (problem.dtype == DType::kBfloat16) {
      of_dtype.template operator()<DType::kBfloat16>();
    } else {
      of_dtype.template operator()<DType::kFloat16>();
    }
  }

  template <DType kDType, ptx::Major kLhs, ptx::Major kRhs, int kColumns>
  static __device__ __forceinline__ auto of_values(Sums& sums) {
    return [&](ptx::Descriptor lhs, ptx::Descriptor rhs, int slice, bool adds) {
      const auto offset = [&](ptx::Major major) {
        return slice * (major == ptx::Major::kDepth ? kSliceBytes : kBoxBytes / kSlices);
      };
      ptx::Wgmma<kDType, kColumns>::template shared<kLhs, kRhs>(sums.values, lhs.at(offset(kLhs)),
                                                                rhs.at(offset(kRhs)), adds);
    };
  }

  template <Element kLhs, Element kRhs, int kColumns>
  static __device__ __forceinline__ auto of_codes(Sums& sums) {
    return [&](ptx::Descriptor lhs, ptx::Descriptor rhs, int slice, bool adds) {
      ptx::Fp8Wgmma<kLhs, kRhs, kColumns>::shared(sums.values, lhs.at(slice * kSliceBytes),
                                                  rhs.at(slice * kSliceBytes), adds);
    };
  }

  template <typename Steps, typename Multiply>
  static __device__ __forceinline__ void sum(Steps& steps, int32_t count, Sums& sums,
                                             const Multiply& multiply) {
    ptx::pin(sums.values);
#pragma unroll 1
    for (int32_t step = 0; step < count; ++step) {
      steps.wait();
      ptx::wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        multiply(steps.lhs(), steps.rhs(), slice, slice > 0 || step > 0);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      steps.release(steps.advance());
    }
    ptx::pin(sums.values);
  }
};

// FP8 tensor cores truncate long sums. So in the loops below they sum only a block of the depth,
// and the warpgroup adds that to float32 sums, times the block's scales. Its registers hold such
// partial sums for one part. While it adds, the other warpgroup has the tensor cores.
using Partial = Fragment<kPartColumns>;

/// Starts a part's products of `kCount` slices, from slice `first`.
template <Element kLhs, Element kRhs, int kCount, typename Steps>
__device__ __forceinline__ void start_part(const Steps& steps, int part, int first,
                                           Partial& partial) {
  ptx::wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < kCount; ++slice) {
    const int offset = (first + slice) * kSliceBytes;
    ptx::Fp8Wgmma<kLhs, kRhs, kPartColumns>::shared(
        partial.values, steps.lhs().at(offset),
        steps.rhs().at(part * kPartColumns * kPanelRowBytes + offset), slice > 0);
  }
  ptx::wgmma_commit();
}

__device__ __forceinline__ void await(Partial& partial) {
  ptx::wgmma_wait<0>();
  ptx::pin(partial.values);
}

/// Adds `term(i)` to sum i of a part, here and not after the next products have started.
template <typename Term>
__device__ __forceinline__ void add_to_part(Sums& sums, int part, const Term& term) {
  auto& own = *reinterpret_cast<float (*)[Partial::kSize]>(sums.values + part * Partial::kSize);
#pragma unroll
  for (int i = 0; i < Partial::kSize; ++i) own[i] += term(i);
  ptx::pin(own);
}

/// Has the compiler keep each sum in the other register bank than its partial sum, so that one
/// instruction reads both at once. Only stores tie registers so, and these never run.
__device__ __forceinline__ void separate_banks(const Problem& problem, const Sums& sums) {
  if (problem.pairs >= 0) return;
#pragma unroll
  for (int i = 0; i < Sums::kSize; i += 2) {
    asm volatile("st.volatile.shared.v2.f32 [%0], {%1, %2};" ::"r"(problem.depth),
                 "f"(sums.values[i + 1]), "f"(sums.values[i]));
  }
}

/// The factors of a thread's partial sums. It reads a step's scales during the step before.
template <typename Scales>
struct StepFactors {
  float next[4] = {};
  float of_parts[2][2] = {};

  __device__ __forceinline__ void read(const Scales& scales) {
    for (int half = 0; half < 2; ++half) next[half] = scales.lhs[first_row() + 8 * half];
    for (int part = 0; part < 2; ++part) next[2 + part] = scales.rhs[part];
  }
  __device__ __forceinline__ void take() {
    for (int i = 0; i < 4; ++i) of_parts[i / 2][i % 2] = next[i % 2] * next[2 + i / 2];
  }
  [[nodiscard]] __device__ __forceinline__ float times(float sum, int part, int i) const {
    return sum * of_parts[part][Partial::half(i)];
  }
};

/// A third register for each addition to read slows the loop by 6%. These factors are the same for
/// a whole warp, so they fit uniform registers.
template <>
struct StepFactors<WeightFactors> {
  float next[2] = {};
  float of_parts[2] = {};

  __device__ __forceinline__ void read(const WeightFactors& scales) {
    for (int part = 0; part < 2; ++part) next[part] = scales.rhs[part];
  }
  __device__ __forceinline__ void take() {
    for (int part = 0; part < 2; ++part) of_parts[part] = next[part];
  }
  [[nodiscard]] __device__ __forceinline__ float times(float sum, int part, int /*i*/) const {
    return sum * of_parts[part];
  }
};

template <>
struct StepFactors<NoScales> {
  __device__ __forceinline__ void read(const NoScales& /*scales*/) {}
  __device__ __forceinline__ void take() {}
  static __device__ __forceinline__ float times(float sum, int /*part*/, int /*i*/) { return sum; }
};

/// For no block scales, or those that are the same along a part's rows.
///
/// The products take nearly all of shared memory's bandwidth, so any other read of it is slow. The
/// loop therefore waits for a stage, and reads its scales, a part ahead.
template <typename BlockScales>
struct PromotingLoop {
  using Scales = BlockScales;

  template <typename Steps>
  static __device__ __forceinline__ void run(const Problem& problem, Steps& steps, Extent extent,
                                             Sums& sums) {
    with_elements(problem,
                  [&]<Element kLhs, Element kRhs>() { sum<kLhs, kRhs>(steps, extent, sums); });
    if constexpr (Scales::kLoaded) separate_banks(problem, sums);
  }

  template <Element kLhs, Element kRhs, typename Steps>
  static __device__ __forceinline__ void sum(Steps& steps, Extent extent, Sums& sums) {
    constexpr bool kHasScales = !std::is_same_v<Scales, NoScales>;
    StepFactors<Scales> factors;
    const auto look_ahead = [&] {
      steps.wait();
      factors.read(steps.scales());
    };
    const auto add = [&](int part, Partial& partial) {
      add_to_part(sums, part, [&](int i) { return factors.times(partial[i], part, i); });
    };
    const auto step = [&]<int kCount>(bool is_last) {
      Partial partial;
      start_part<kLhs, kRhs, kCount>(steps, 0, 0, partial);
      factors.take();
      await(partial);
      add(0, partial);
      if (extent.columns > kPartColumns) start_part<kLhs, kRhs, kCount>(steps, 1, 0, partial);
      const uint32_t stage = steps.advance();
      if (!is_last) look_ahead();
      await(partial);
      steps.release(stage);
      add(1, partial);
    };
    int32_t left = extent.depth;
    if constexpr (kHasScales) {
      sums.clear();
    } else if (extent.columns <= kPartColumns) {
      // The other part is not loaded, and the guard would see any NaN that its stage held.
      clear_here(sums);
    } else {
      // The first block's products go straight to the sums.
      leave_unset(sums);
      DirectLoop::sum(steps, 1, sums, DirectLoop::of_codes<kLhs, kRhs, kTileColumns>(sums));
      left -= kPanelRowBytes;
      if (left <= 0) return;
    }
    look_ahead();
#pragma unroll 1
    for (; left > kSliceBytes; left -= kPanelRowBytes) {
      step.template operator()<kSlices>(left <= kPanelRowBytes);
    }
    // A depth just past a step would otherwise cost a whole one more.
    if (left > 0) step.template operator()<1>(true);
  }
};

/// For a scale for each row of either operand, which takes twice the arithmetic.
template <typename BlockScales>
struct OuterScalesLoop {
  using Scales = BlockScales;
  static constexpr int kBlockSlices = kSlices / Scales::kBlocks;

  template <typename Steps>
  static __device__ __forceinline__ void run(const Problem& problem, Steps& steps, Extent extent,
                                             Sums& sums) {
    sums.clear();
    with_elements(problem, [&]<Element kLhs, Element kRhs>() {
      Partial partial;
      partial.clear();
#pragma unroll 1
      for (int32_t count = extent.steps; count > 0; --count) {
        steps.wait();
#pragma unroll 1
        for (int block = 0; block < Scales::kBlocks; ++block) {
          const float* const of_rows = steps.scales().lhs + block * kTileRows + first_row();
          const float* const of_columns = steps.scales().rhs + block * kTileColumns;
#pragma unroll
          for (int part = 0; part < 2; ++part) {
            // The branch also keeps the compiler from awaiting scales between the products.
            if (part * kPartColumns < extent.columns) {
              start_part<kLhs, kRhs, kBlockSlices>(steps, part, block * kBlockSlices, partial);
            }
            add(sums, part, partial, of_rows, of_columns + part * kPartColumns);
          }
        }
        steps.release(steps.advance());
      }
    });
  }

  static __device__ __forceinline__ void add(Sums& sums, int part, Partial& partial,
                                             const float* of_rows, const float* of_columns) {
    constexpr int kQuads = kPartColumns / 16;
    constexpr int kAhead = 4;
    const float row_scales[] = {of_rows[0], of_rows[8]};
    float quads[kQuads][4];
    const auto read = [&](int quad) {
      *reinterpret_cast<float4*>(quads[quad]) =
          reinterpret_cast<const float4*>(of_columns)[4 * quad + threadIdx.x % 4];
    };
#pragma unroll
    for (int quad = 0; quad < kAhead; ++quad) read(quad);
    await(partial);
    add_to_part(sums, part, [&](int i) {
      if (i % 8 == 7 && i / 8 + kAhead < kQuads) read(i / 8 + kAhead);
      return partial[i] * (quads[i / 8][i / 4 % 2 * 2 + i % 2] * row_scales[Partial::half(i)]);
    });
  }
};

}  // namespace narrowbit::hopper
