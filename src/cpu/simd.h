// Turns plain loops into vector code for the CPU that runs them.
#pragma once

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

template <typename Kernel>
[[gnu::flatten, gnu::noinline]] auto run_baseline(Kernel kernel) {
  return kernel();
}

#ifdef __x86_64__
template <typename Kernel>
[[gnu::flatten, gnu::target("avx2")]] auto run_avx2(Kernel kernel) {
  return kernel();
}

template <typename Kernel>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512vl")]] auto run_avx512(Kernel kernel) {
  return kernel();
}
#endif

}  // namespace detail

/// Compiles `kernel`, with all that it calls, once per vector unit, and runs the widest present.
/// Clang follows only direct calls, so a large function further down needs NARROWBIT_INLINE.
template <typename Kernel>
auto vectorised(const Kernel& kernel) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    return detail::run_avx512(kernel);
  }
  if (__builtin_cpu_supports("avx2")) return detail::run_avx2(kernel);
#endif
  return detail::run_baseline(kernel);
}

}  // namespace narrowbit::cpu
