#pragma once

#include <cstdint>
#include <functional>

struct CUstream_st;

namespace narrowbit {

namespace cpu {

/// Calls `task(0)` to `task(count - 1)`, on any threads, and returns when all have ended.
/// An empty one leaves all the work to the calling thread.
using ParallelFor = std::function<void(int64_t count, const std::function<void(int64_t)>& task)>;

}  // namespace cpu

namespace cuda {

/// A `cudaStream_t`. Entry points only enqueue work: they never allocate or synchronise.
using Stream = CUstream_st*;

}  // namespace cuda

}  // namespace narrowbit
