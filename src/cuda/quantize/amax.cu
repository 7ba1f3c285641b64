// The kernels walk the input backwards: its end is what its producer left in the L2 cache, and
// its start is then there for the cast that follows.
#include <cstdint>

#include "core/checks.h"
#include "core/dispatch.h"
#include "cuda/clear.cuh"
#include "cuda/quantize/tile.cuh"
#include "narrowbit/amax.h"

namespace narrowbit::cuda {
namespace {

constexpr const char* kOp = "amax";
constexpr int kChunksPerThread = 8;
constexpr int kBlockBytes = kThreads * kChunksPerThread * kChunkBytes;

struct Results {
  float* plain;
  float* hadamard_rowwise;
  float* hadamard_columnwise;
};

/// Reads a tensor, or a group's band, as one flat array, so its shape does not matter.
template <DType kDType>
__global__ void __launch_bounds__(kThreads)
    flat_amax_kernel(const __grid_constant__ TiledInput input, int64_t array_bytes, float* amaxes,
                     GridOrigin origin) {
  constexpr int kElementBytes = size_of(kDType);
  const auto* const data = static_cast<const char*>(input.view.data);
  const int64_t array = origin.z + gridDim.z - 1 - blockIdx.z;
  int64_t tensor = array;
  int64_t begin = array * array_bytes;
  int64_t end = begin + array_bytes;
  if (input.grouped) {
    const Band band = find_band_together(input.groups, static_cast<uint32_t>(array));
    if (band.rows == 0) return;
    const int64_t row_bytes = input.view.shape.columns * kElementBytes;
    tensor = band.group;
    begin = band.first_row * row_bytes;
    end = begin + band.rows * row_bytes;
  }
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
  float amax = finite_packed_amax<kDType, 4 * kChunksPerThread>(words);

  if (blockIdx.x == 0) {
    const auto fold_loose_elements = [&](int64_t from, int64_t to) {
      const int64_t offset = from + threadIdx.x * kElementBytes;
      if (offset >= to) return;
      const uint32_t word = *reinterpret_cast<const Bits<kDType>*>(data + offset);
      amax = fold_amax(amax, finite_magnitude(widen<kDType>(&word, 0)));
    };
    fold_loose_elements(begin, chunks_begin);
    fold_loose_elements(chunks_end, end);
  }
  // NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
  publish_amax(amax, amaxes + tensor);
}

__device__ __forceinline__ TilePlace place_from_end(const TiledInput& input, GridOrigin origin) {
  return {input.view.shape, origin.z + gridDim.z - 1 - blockIdx.z,
          origin.y + gridDim.y - 1 - blockIdx.y, blockIdx.x};
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads, resident_blocks(kDType, 5))
    hadamard_amax_kernel(const __grid_constant__ TiledInput input, Results results,
                         GridOrigin origin) {
  const TilePlace place = place_from_end(input, origin);
  const TileSource source(input, place);
  if (source.rows == 0) return;
  const Tile<kDType> tile;
  tile.fetch(input.view, place, source);
  tile.wait();
  if (results.plain != nullptr) {
    publish_amax(thread_amax<Direction::kRowwise>(tile, false), results.plain + source.tensor);
  }
  if (results.hadamard_rowwise != nullptr) {
    publish_amax(thread_amax<Direction::kRowwise>(tile, true),
                 results.hadamard_rowwise + source.tensor);
  }
  if (results.hadamard_columnwise != nullptr) {
    publish_amax(thread_amax<Direction::kColumnwise>(tile, true),
                 results.hadamard_columnwise + source.tensor);
  }
}

/// Merges the first `lines` lines of a tile into `amaxes`, as bits, which order as magnitudes do.
template <Direction kDirection, DType kDType>
__device__ __forceinline__ void merge_lines(const Tile<kDType>& tile, bool hadamard, int lines,
                                            float* amaxes) {
  tile.template for_each_run<kDirection>([&](int line, Run& run, float amax) {
    if (hadamard) amax = transform_and_round(run);
    amax = lanes_amax<kRunLanes>(finite_amax(run, amax));
    if (tile.run_start() == 0 && line < lines) {
      atomicMax(reinterpret_cast<uint32_t*>(amaxes) + line, bits_of(amax));
    }
  });
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads, resident_blocks(kDType, 5))
    row_amax_kernel(const __grid_constant__ TiledInput input, RowAmax rowwise, RowAmax columnwise,
                    GridOrigin origin) {
  const Shape& shape = input.view.shape;
  const TilePlace place = place_from_end(input, origin);
  const TileSource source(input, place);
  if (source.rows == 0) return;
  const Tile<kDType> tile;
  tile.fetch(input.view, place, source);
  tile.wait();
  if (rowwise.amax != nullptr) {
    merge_lines<Direction::kRowwise>(tile, rowwise.hadamard, source.rows,
                                     rowwise.amax + place.matrix * shape.rows + place.row);
  }
  if (columnwise.amax != nullptr) {
    const int64_t set = input.grouped ? source.tensor : place.matrix;
    merge_lines<Direction::kColumnwise>(tile, columnwise.hadamard,
                                        static_cast<int>(shape.columns - place.column),
                                        columnwise.amax + set * shape.columns + place.column);
  }
}

template <DType kDType>
Status launch_rows(const TiledInput& input, const AmaxArgs& args, cudaStream_t stream) {
  const Shape& shape = args.input.shape;
  // These may be too many for `clear_by_kernel`.
  const auto clear = [&](float* amaxes, int64_t count) {
    if (amaxes == nullptr || count == 0) return Status{};
    return checked(kOp, cudaMemsetAsync(amaxes, 0, count * sizeof(float), stream));
  };
  NARROWBIT_RETURN_IF_ERROR(clear(args.rowwise.amax, rowwise_amax_count(shape, args.groups)));
  NARROWBIT_RETURN_IF_ERROR(clear(args.columnwise.amax, columnwise_amax_count(shape, args.groups)));
  auto* const kernel = row_amax_kernel<kDType>;
  NARROWBIT_RETURN_IF_ERROR(allow_shared_memory(kOp, kernel, Tile<kDType>::kBytes));
  return launch_tiles(kOp, input.tiled_shape, [&](dim3 grid, GridOrigin origin) {
    kernel<<<grid, kThreads, Tile<kDType>::kBytes, stream>>>(input, args.rowwise, args.columnwise,
                                                             origin);
  });
}

template <DType kDType>
Status launch_flat(const TiledInput& input, float* amaxes, cudaStream_t stream) {
  const Shape& shape = input.tiled_shape;
  const int64_t arrays = input.grouped ? shape.rows / kBandRows : shape.tensors;
  const int64_t array_rows = input.grouped ? kBandRows : shape.batch * shape.rows;
  const int64_t array_bytes = array_rows * shape.columns * size_of(kDType);
  return launch_grid(
      kOp, ceil_div(array_bytes, kBlockBytes), 1, arrays, [&](dim3 grid, GridOrigin origin) {
        flat_amax_kernel<kDType><<<grid, kThreads, 0, stream>>>(input, array_bytes, amaxes, origin);
      });
}

template <DType kDType>
Status launch_hadamard(const TiledInput& input, const Results& results, cudaStream_t stream) {
  auto* const kernel = hadamard_amax_kernel<kDType>;
  NARROWBIT_RETURN_IF_ERROR(allow_shared_memory(kOp, kernel, Tile<kDType>::kBytes));
  return launch_tiles(kOp, input.tiled_shape, [&](dim3 grid, GridOrigin origin) {
    kernel<<<grid, kThreads, Tile<kDType>::kBytes, stream>>>(input, results, origin);
  });
}

}  // namespace

Status amax(const AmaxArgs& args, Stream stream) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  const TiledInput input(args.input, args.groups);
  const int64_t tensors = tensor_count(args.input.shape, args.groups);
  for (float* result : {args.plain, args.hadamard_rowwise, args.hadamard_columnwise}) {
    NARROWBIT_RETURN_IF_ERROR(clear_by_kernel(kOp, result, tensors, stream));
  }
  return dispatch(args.input.dtype, [&]<DType kDType>() {
    if (args.rowwise.amax != nullptr || args.columnwise.amax != nullptr) {
      NARROWBIT_RETURN_IF_ERROR(launch_rows<kDType>(input, args, stream));
    }
    if (args.hadamard_rowwise != nullptr || args.hadamard_columnwise != nullptr) {
      return launch_hadamard<kDType>(
          input, {args.plain, args.hadamard_rowwise, args.hadamard_columnwise}, stream);
    }
    return args.plain != nullptr ? launch_flat<kDType>(input, args.plain, stream) : Status{};
  });
}

}  // namespace narrowbit::cuda
