// How a thread block reads a row of logits: in *spans* of 2 KiB, each of which one warp takes.
//
// The caches lose a long row between two sweeps, so its first spans may be *held* in shared memory.
// A thread reads only the chunks there that it has fetched itself, and so needs no barrier.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/fused/chunk.cuh"
#include "cuda/ptx/copy_batches.cuh"
#include "cuda/ptx/memory.cuh"

namespace narrowbit::cuda {

/// A thread's chunks of a span, which it loads at once.
constexpr int kSpanChunks = 4;
constexpr int kSpanBytes = kSpanChunks * kWarpSize * kChunkBytes;

template <DType kDType>
class Spans {
 public:
  using Word = Bits<kDType>;
  using Values = Chunk<kDType>;
  static constexpr int kLength = kSpanBytes / size_of(kDType);
  static constexpr Reach kWhole{Values::kLength, true};

  __device__ __forceinline__ Spans(const Word* row, int columns, int held)
      : row_(row), columns_(columns), held_(held) {}

  /// A warp takes every `stride()`-th span from `first()` on.
  static __device__ __forceinline__ int first() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int stride() { return blockDim.x / kWarpSize; }
  __device__ __forceinline__ int count() const { return (columns_ - 1) / kLength + 1; }

  /// Where this thread's chunk `i` of a span starts.
  static __device__ __forceinline__ uint32_t column(uint32_t span, int i) {
    return span * kLength + (i * kWarpSize + threadIdx.x % kWarpSize) * Values::kLength;
  }

  __device__ __forceinline__ Reach reach(int column) const {
    return {columns_ - column, columns_ % Values::kLength == 0};
  }

  __device__ __forceinline__ void start_fetching() const {
#pragma unroll
    for (int turn = 0; turn < kLead; ++turn) fetch(first() + turn * stride());
  }

  /// The first sweep calls this before each `load`. It keeps the fetches ahead.
  __device__ __forceinline__ void wait_for(int span) const {
    if (span >= held_) return;
    fetch(span + kLead * stride());
    ptx::wait_for_copy_batches<kLead>();
  }

  /// For a whole span of an aligned row.
  __device__ __forceinline__ void load(int span, Values (&chunks)[kSpanChunks]) const {
    uint4 bits[kSpanChunks];
    if (span < held_) {
#pragma unroll
      for (int i = 0; i < kSpanChunks; ++i) bits[i] = *slot(span, i);
    } else {
#pragma unroll
      for (int i = 0; i < kSpanChunks; ++i) bits[i] = load_chunk(at(row_, span, i), kWhole);
    }
#pragma unroll
    for (int i = 0; i < kSpanChunks; ++i) chunks[i] = Values::widened(bits[i]);
  }

  /// Calls `visit(column, chunk)` for any span. Past the row's end, chunks hold zeros.
  template <typename Visit>
  __device__ __forceinline__ void for_each_chunk(int span, const Visit& visit) const {
    const auto start = [&](int i) {
      return static_cast<int>(min(column(span, i), static_cast<uint32_t>(columns_)));
    };
    uint4 bits[kSpanChunks];
#pragma unroll
    for (int i = 0; i < kSpanChunks; ++i) bits[i] = load_chunk(row_ + start(i), reach(start(i)));
#pragma unroll
    for (int i = 0; i < kSpanChunks; ++i) {
      Values chunk = Values::widened(bits[i]);
      visit(start(i), chunk);
    }
  }

  /// `row + column(span, i)`, in a form whose `i` becomes a constant offset.
  template <typename Element>
  static __device__ __forceinline__ Element* at(Element* row, int span, int i) {
    return row + column(span, 0) + ptrdiff_t{i} * kWarpSize * Values::kLength;
  }

 private:
  /// The spans that a warp fetches ahead.
  static constexpr int kLead = 2;

  static __device__ __forceinline__ uint4* slot(int span, int i) {
    extern __shared__ uint4 held_chunks[];
    return &held_chunks[(span * kSpanChunks + i) * kWarpSize + threadIdx.x % kWarpSize];
  }

  __device__ __forceinline__ void fetch(int span) const {
    if (span < held_) {
#pragma unroll
      for (int i = 0; i < kSpanChunks; ++i) ptx::copy_async(slot(span, i), at(row_, span, i), true);
    }
    ptx::close_copy_batch();
  }

  const Word* row_;
  int columns_;
  int held_;
};

}  // namespace narrowbit::cuda
