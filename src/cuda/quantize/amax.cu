// Both kernels walk the input backwards: its end is what its producer left in the L2 cache, and
// its start is then there for the cast that follows.
#include <cstdint>

#include "core/checks.h"
#include "core/dispatch.h"
#include "cuda/quantize/tile.cuh"
#include "narrowbit/amax.h"

namespace narrowbit::cuda {
namespace {

constexpr const char* kOp = "amax";
constexpr int kChunksPerThread = 8;
constexpr int kBlockBytes = kThreads * kChunksPerThread * kChunkBytes;

/// Reads a tensor as one flat array, so its shape does not matter.
template <DType kDType>
__global__ void __launch_bounds__(kThreads)
    flat_amax_kernel(const char* data, int64_t tensor_bytes, float* amaxes, GridOrigin origin) {
  constexpr int kElementBytes = size_of(kDType);
  const int64_t tensor = origin.z + blockIdx.z;
  const int64_t begin = tensor * tensor_bytes;
  const int64_t end = begin + tensor_bytes;
  const int64_t chunks_begin = min(round_up(begin, kChunkBytes), end);
  const int64_t chunks_end = max(end / kChunkBytes * kChunkBytes, chunks_begin);

  // NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): offsets in a block are small.
  const int64_t first =
      chunks_begin + int64_t{gridDim.x - 1 - blockIdx.x} * kBlockBytes + threadIdx.x * kChunkBytes;
  uint32_t words[4 * kChunksPerThread] = {};
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    const int64_t offset = first + i * kThreads * kChunkBytes;
    if (offset < chunks_end)
      unpack(__ldg(reinterpret_cast<const uint4*>(data + offset)), words + 4 * i);
  }
  float amax = packed_amax<kDType, 4 * kChunksPerThread>(words);

  if (blockIdx.x == 0) {
    const auto fold_loose_elements = [&](int64_t from, int64_t to) {
      const int64_t offset = from + threadIdx.x * kElementBytes;
      if (offset >= to) return;
      const uint32_t word = *reinterpret_cast<const Bits<kDType>*>(data + offset);
      amax = fold_amax(amax, widen<kDType>(&word, 0));
    };
    fold_loose_elements(begin, chunks_begin);
    fold_loose_elements(chunks_end, end);
  }
  // NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
  publish_amax(amax, amaxes + tensor);
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads, resident_blocks(kDType, 5))
    hadamard_amax_kernel(const __grid_constant__ AmaxArgs args, GridOrigin origin) {
  const TilePlace place(args.input.shape, origin.z + blockIdx.z,
                        origin.y + gridDim.y - 1 - blockIdx.y, blockIdx.x);
  const Tile<kDType> tile;
  tile.fetch(args.input, place);
  tile.wait();
  if (args.plain != nullptr) {
    publish_amax(thread_amax<Direction::kRowwise>(tile, false), args.plain + place.tensor);
  }
  if (args.hadamard_rowwise != nullptr) {
    publish_amax(thread_amax<Direction::kRowwise>(tile, true),
                 args.hadamard_rowwise + place.tensor);
  }
  if (args.hadamard_columnwise != nullptr) {
    publish_amax(thread_amax<Direction::kColumnwise>(tile, true),
                 args.hadamard_columnwise + place.tensor);
  }
}

template <DType kDType>
Status launch_flat(const AmaxArgs& args, cudaStream_t stream) {
  const Shape& shape = args.input.shape;
  const int64_t tensor_bytes = shape.batch * shape.rows * shape.columns * size_of(kDType);
  return launch_grid(kOp, ceil_div(tensor_bytes, kBlockBytes), 1, shape.tensors,
                     [&](dim3 grid, GridOrigin origin) {
                       flat_amax_kernel<kDType><<<grid, kThreads, 0, stream>>>(
                           static_cast<const char*>(args.input.data), tensor_bytes, args.plain,
                           origin);
                     });
}

template <DType kDType>
Status launch_hadamard(const AmaxArgs& args, cudaStream_t stream) {
  auto* const kernel = hadamard_amax_kernel<kDType>;
  NARROWBIT_RETURN_IF_ERROR(allow_shared_memory(kOp, kernel, Tile<kDType>::kBytes));
  return launch_tiles(kOp, args.input.shape, [&](dim3 grid, GridOrigin origin) {
    kernel<<<grid, kThreads, Tile<kDType>::kBytes, stream>>>(args, origin);
  });
}

}  // namespace

Status amax(const AmaxArgs& args, Stream stream) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  for (float* result : {args.plain, args.hadamard_rowwise, args.hadamard_columnwise}) {
    NARROWBIT_RETURN_IF_ERROR(clear_maxima(kOp, result, args.input.shape.tensors, stream));
  }
  return dispatch(args.input.dtype, [&]<DType kDType>() {
    if (args.hadamard_rowwise != nullptr || args.hadamard_columnwise != nullptr) {
      return launch_hadamard<kDType>(args, stream);
    }
    return args.plain != nullptr ? launch_flat<kDType>(args, stream) : Status{};
  });
}

}  // namespace narrowbit::cuda
