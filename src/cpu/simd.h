// Turns plain loops into vector code for the CPU that runs them.
#pragma once

#include <type_traits>

#include "narrowbit/format.h"

namespace narrowbit::cpu {

/// The floats in the widest vector. Narrower units take several steps over them.
inline constexpr int kLanes = 16;

inline constexpr int kCacheLine = 64;

/// Calls `body(i)` for i from `first` to `first + kCount`. The calls must be independent.
template <int kCount = kLanes, typename Body>
NARROWBIT_INLINE void for_each_lane(int first, const Body& body) {
#pragma omp simd
  for (int lane = 0; lane < kCount; ++lane) body(first + lane);
}

/// Calls `body(i)` for i below `count`, a multiple of kLanes. The calls must be independent.
template <typename Body>
NARROWBIT_INLINE void for_lanes_below(int count, const Body& body) {
  for (int first = 0; first < count; first += kLanes) for_each_lane(first, body);
}

namespace detail {

template <int kWidth, typename Kernel>
NARROWBIT_INLINE auto run(Kernel& kernel) {
  if constexpr (std::is_invocable_v<Kernel>) {
    return kernel();
  } else {
    return kernel.template operator()<kWidth>();
  }
}

template <typename Kernel>
[[gnu::flatten, gnu::noinline]] auto run_baseline(Kernel kernel) {
  return run<4>(kernel);
}

#ifdef __x86_64__
template <typename Kernel>
[[gnu::flatten, gnu::target("avx2,fma")]] auto run_avx2(Kernel kernel) {
  return run<8>(kernel);
}

template <typename Kernel>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512vl,fma")]] auto run_avx512(Kernel kernel) {
  return run<16>(kernel);
}
#endif

}  // namespace detail

/// Compiles `kernel`, with all that it calls, once per vector unit, and runs the widest present.
/// A kernel that has a template parameter gets in it the number of floats in that unit's vectors.
/// Clang follows only direct calls, so a large function further down needs NARROWBIT_INLINE.
template <typename Kernel>
auto vectorised(const Kernel& kernel) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    return detail::run_avx512(kernel);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return detail::run_avx2(kernel);
  }
#endif
  return detail::run_baseline(kernel);
}

}  // namespace narrowbit::cpu
