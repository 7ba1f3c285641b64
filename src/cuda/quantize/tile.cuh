// A 128x128 tile of the input in shared memory, which reads as fast by columns as by rows.
//
// A "line" is a row or a column of the tile, and so a row of the quantized copy. Eight adjacent
// lanes share a line, a run of 16 elements each, so that their codes leave as one contiguous
// store. A warp covers 16 lines, and so whole 16x16 blocks. One body of code thus serves both
// copies.
#pragma once

#include <cstdint>
#include <optional>

#include "core/checks.h"
#include "cuda/group_scan.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/values.cuh"
#include "narrowbit/tensor.h"

namespace narrowbit::cuda {

inline constexpr int kTileSide = 128;
inline constexpr int kRunsPerLine = kTileSide / kRunLength;
static_assert(kBandRows == kTileSide);

/// The bits of a lane's number that choose its run in a line, and its line in the warp.
inline constexpr int kRunLanes = kRunsPerLine - 1;
inline constexpr int kLineLanes = kWarpSize - kRunsPerLine;

enum class Direction { kRowwise, kColumnwise };

/// Which tile a thread block works on.
struct TilePlace {
  int64_t matrix;
  int64_t tensor;
  uint32_t row;  ///< Of its first element.
  uint32_t column;

  __device__ TilePlace(const Shape& shape, int64_t matrix, uint32_t tile_row, uint32_t tile_column)
      : matrix(matrix),
        tensor(shape.tensors == 1 ? 0 : tensor_of(matrix, shape.batch)),
        row(tile_row * kTileSide),
        column(tile_column * kTileSide) {}

 private:
  /// A division would delay the tile's load.
  static __device__ int64_t tensor_of(int64_t matrix, int64_t batch) {
    return batch == 1 ? matrix : matrix / batch;
  }
};

/// The input of an amax or a cast. If groups divide it, the tiles cover the banded matrix.
struct TiledInput {
  ConstView view;
  bool grouped;
  Groups groups;
  Shape tiled_shape;

  TiledInput(const ConstView& view, const std::optional<Groups>& groups)
      : view(view),
        grouped(groups.has_value()),
        groups(groups.value_or(Groups{})),
        tiled_shape(copy_shape(view.shape, groups)) {}
};

/// The rows of the input that a tile holds.
struct TileSource {
  int64_t tensor;     ///< Or group: whose amax and tensor scale apply.
  int64_t first_row;  ///< Counted through all matrices.
  int rows;           ///< May pass the tile's end. 0 for a band that no group uses.

  /// Without groups.
  __device__ __forceinline__ TileSource(const Shape& shape, const TilePlace& place)
      : tensor(place.tensor),
        first_row(place.matrix * shape.rows + place.row),
        rows(static_cast<int>(shape.rows) - place.row) {}

  /// The whole thread block must call this.
  __device__ __forceinline__ TileSource(const TiledInput& input, const TilePlace& place)
      : TileSource(input.view.shape, place) {
    if (!input.grouped) return;
    const Band band = find_band_together(input.groups, place.row / kBandRows);
    tensor = band.group;
    first_row = band.first_row;
    rows = band.rows;
  }
};

/// Tiles run along the rows, so that the tiles in flight cover a few whole bands.
template <typename Launch>
Status launch_tiles(const char* op, const Shape& shape, const Launch& launch) {
  return launch_grid(op, ceil_div(shape.columns, kTileSide), ceil_div(shape.rows, kTileSide),
                     shape.matrices(), launch);
}

/// For `__launch_bounds__`: an SM's shared memory holds only three float32 tiles.
constexpr int resident_blocks(DType dtype, int wanted) {
  return dtype == DType::kFloat32 ? 3 : wanted;
}

template <DType kDType>
class Tile {
 public:
  static constexpr int kElementBytes = size_of(kDType);
  static constexpr int kRowBytes = kTileSide * kElementBytes;
  static constexpr int kBytes = kTileSide * kRowBytes;
  using Word = Bits<kDType>;
  static constexpr int kChunkLength = kChunkBytes / kElementBytes;
  static constexpr int kChunksPerRow = kTileSide / kChunkLength;
  static constexpr int kRowsPerStep = kThreads / kChunksPerRow;

  /// Takes the `index`-th `kBytes` of the kernel's dynamic shared memory.
  __device__ explicit Tile(int index = 0) {
    // Aligned, so that the kernel's static shared memory does not shift rows across the banks.
    extern __shared__ __align__(128) uint4 dynamic_shared[];
    bytes_ = reinterpret_cast<char*>(dynamic_shared) + index * kBytes;
  }

  /// Loads the tile, with zeros beyond the edges of the matrix or the group. `wait` must follow.
  __device__ __forceinline__ void fetch(const ConstView& input, const TilePlace& place,
                                        const TileSource& source) const {
    const Shape& shape = input.shape;
    const auto* corner =
        static_cast<const Word*>(input.data) + source.first_row * shape.columns + place.column;
    fetch(corner, shape.columns, source.rows, static_cast<int>(shape.columns) - place.column,
          shape.columns % kChunkLength == 0);
  }

  /// `rows` and `columns` count from `corner` to the edges. If `aligned`, rows hold whole chunks.
  __device__ __forceinline__ void fetch(const Word* corner, uint32_t pitch, int rows, int columns,
                                        bool aligned) const {
    if (aligned) {
      fetch_chunks(corner, pitch, rows, columns);
    } else {
      fetch_skewed(corner, pitch, rows, columns);
    }
  }

  /// Returns when the whole thread block may read the tile.
  __device__ __forceinline__ void wait() const {
    ptx::wait_for_copies();
    __syncthreads();
  }

  /// Where in its lines this thread's runs start.
  static __device__ __forceinline__ int run_start() {
    return threadIdx.x % kRunsPerLine * kRunLength;
  }

  /// Calls `visit(line, run, amax)` for each of this thread's four runs, with the warp converged.
  template <Direction kDirection, typename Visit>
  __device__ __forceinline__ void for_each_run(const Visit& visit) const {
    constexpr int kRunWords = kRunLength * kElementBytes / 4;
    int line = first_line();
    keep_in_register(line);
    // Rolled, to keep the longest casts within the instruction cache.
#pragma unroll 1
    for (int pair = 0; pair < 2; ++pair, line += 8) {
      // Lines go in pairs because one word holds two columns.
      uint32_t words[2 * kRunWords];
      read_pair<kDirection>(line, words);
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        Run run;
#pragma unroll
        for (int i = 0; i < kRunLength; ++i) {
          run[i] = widen<kDType>(
              words, kDirection == Direction::kRowwise ? which * kRunLength + i : 2 * i + which);
        }
        visit(line + which, run,
              kDirection == Direction::kRowwise
                  ? packed_amax<kDType, kRunWords>(words + which * kRunWords)
                  : packed_amax<kDType, 2 * kRunWords, 2>(words, which));
      }
    }
  }

  /// Calls `visit(parts)` with the amaxes of the parts of each of this thread's two patches.
  template <typename Visit>
  __device__ __forceinline__ void for_each_patch(const Visit& visit) const {
    constexpr int kRunWords = kRunLength * kElementBytes / 4;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      uint32_t words[2 * kRunWords];
      read_pair<Direction::kRowwise>(first_line() + 8 * pair, words);
      float parts[2][4];
#pragma unroll
      for (int part = 0; part < 8; ++part) {
        parts[part / 4][part % 4] =
            packed_amax<kDType, kRunWords / 2, 2>(words + part / 2 * kRunWords / 2, part % 2);
      }
      visit(parts);
    }
  }

  __device__ __forceinline__ uint4& chunk(uint32_t row, uint32_t column) const {
    return *reinterpret_cast<uint4*>(address(row, column));
  }

 private:
  static constexpr int kWarps = kThreads / kWarpSize;
  /// The rows that the thread block covers with a thread for each element of one chunk.
  static constexpr int kRestStep = kThreads / kChunkLength;

  /// The first of this thread's lines. The others are 1, 8 and 9 further.
  static __device__ __forceinline__ int first_line() {
    return threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / kRunsPerLine * 2;
  }

  /// Swizzles the chunks of a row so that the eight runs of any line lie in different banks.
  static __device__ __forceinline__ uint32_t offset(uint32_t row, uint32_t column) {
    const uint32_t chunk = column / kChunkLength;
    const uint32_t swizzled = chunk ^ (chunk / 8) ^ (row / kRunLength);
    return row * kRowBytes + swizzled * kChunkBytes + column % kChunkLength * kElementBytes;
  }

  __device__ __forceinline__ char* address(uint32_t row, uint32_t column) const {
    return bytes_ + offset(row, column);
  }

  /// What lies `rows` below an offset, whose own row has no bit in common with `rows`.
  template <typename Value>
  __device__ __forceinline__ Value& below(uint32_t offset, uint32_t rows) const {
    const uint32_t swizzled = offset ^ rows / kRunLength * kChunkBytes;
    return *reinterpret_cast<Value*>(bytes_ + swizzled + rows * kRowBytes);
  }

  __device__ __forceinline__ void fetch_chunks(const Word* corner, uint32_t pitch, int rows,
                                               int columns) const {
    const int column = threadIdx.x % kChunksPerRow * kChunkLength;
    const int first_row = threadIdx.x / kChunksPerRow;
    const Word* source = corner + uint64_t{pitch} * first_row + column;
    const int own_rows = column < columns ? rows - first_row : 0;
#pragma unroll
    for (int row = 0; row < kTileSide; row += kRowsPerStep) {
      ptx::copy_async(address(row, column) + first_row * kRowBytes, source, row < own_rows);
      source += uint64_t{pitch} * kRowsPerStep;
    }
  }

  /// For rows that start within a chunk. A warp takes every eighth row, since those have the same
  /// *skew*. It copies whole aligned chunks, shifts them into place, and adds the rest of each row.
  __device__ __forceinline__ void fetch_skewed(const Word* corner, uint32_t pitch, int rows,
                                               int columns) const {
    // The shuffle shows that a warp branches as one, which keeps the casts in their registers.
    int thread = threadIdx.x;
    keep_in_register(thread);
    const uint32_t warp = __shfl_sync(kAllLanes, static_cast<uint32_t>(thread), 0) / kWarpSize;
    const uint32_t lane = static_cast<uint32_t>(thread) % kWarpSize;
    const uint32_t skew =
        (reinterpret_cast<uintptr_t>(corner) / kElementBytes + pitch * warp) % kChunkLength;
    const uint32_t width = min(max(columns, 0), kTileSide);
    const uint32_t copied = (skew + width) / kChunkLength * kChunkLength;

    const uint32_t column = lane % kChunksPerRow * kChunkLength;
    const int first_row = warp + lane / kChunksPerRow * kWarps;
    const uint32_t own = offset(first_row, column);
    const int own_rows = column < copied ? rows - first_row : 0;
    const Word* source = corner + uint64_t{pitch} * first_row + column - skew;
#pragma unroll
    for (int row = 0; row < kTileSide; row += kRowsPerStep) {
      ptx::copy_async(&below<uint4>(own, row), source, row < own_rows);
      source += uint64_t{pitch} * kRowsPerStep;
    }

    // A column before the first wraps around, and so lies outside too.
    const uint32_t rest_column = copied - skew + lane % kChunkLength;
    const int rest_row = warp + lane / kChunkLength * kWarps;
    const int rest_rows = rest_column < width ? rows - rest_row : 0;
    Word rest[kTileSide / kRestStep];
    source = corner + uint64_t{pitch} * rest_row + rest_column;
#pragma unroll
    for (int row = 0; row < kTileSide; row += kRestStep, source += uint64_t{pitch} * kRestStep)
      rest[row / kRestStep] = row < rest_rows ? __ldg(source) : 0;

    ptx::wait_for_copies();
    __syncwarp();
    if (skew != 0) {
      const uint32_t next = offset(first_row, (column + kChunkLength) % kTileSide);
      const uint32_t bits = skew * kElementBytes % 4 * 8;
      switch (skew * kElementBytes / 4) {
        case 0: shift_chunks<0>(own, next, bits); break;
        case 1: shift_chunks<1>(own, next, bits); break;
        case 2: shift_chunks<2>(own, next, bits); break;
        default: shift_chunks<3>(own, next, bits);
      }
      __syncwarp();
    }
    const auto fill = [&](uint32_t at, const auto& values) {
      const uint32_t top = offset(rest_row, at);
#pragma unroll
      for (int row = 0; row < kTileSide; row += kRestStep)
        below<Word>(top, row) = values[row / kRestStep];
    };
    if (rest_column < width) fill(rest_column, rest);
    // What the shift wrapped around into the padding.
    const uint32_t last_column = kTileSide - kChunkLength + lane % kChunkLength;
    constexpr Word kZeros[kTileSide / kRestStep] = {};
    if (last_column >= width) fill(last_column, kZeros);
  }

  /// Moves this thread's chunks `kWords` words and `bits` to the left, and fills them from the
  /// next.
  template <int kWords>
  __device__ __forceinline__ void shift_chunks(uint32_t own, uint32_t next, uint32_t bits) const {
    constexpr int kInFlight = 2;
#pragma unroll
    for (int band = 0; band < kTileSide; band += kInFlight * kRowsPerStep) {
      uint32_t words[kInFlight][8];
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) {
        unpack(below<uint4>(own, band + step * kRowsPerStep), words[step]);
        unpack(below<uint4>(next, band + step * kRowsPerStep), words[step] + 4);
      }
      __syncwarp();
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) {
        const auto word = [&](int i) {
          return __funnelshift_r(words[step][kWords + i], words[step][kWords + i + 1], bits);
        };
        below<uint4>(own, band + step * kRowsPerStep) = {word(0), word(1), word(2), word(3)};
      }
    }
  }

  /// Rowwise, one run follows the other in `words`; columnwise, their elements alternate.
  template <Direction kDirection>
  __device__ __forceinline__ void read_pair(int line, uint32_t* words) const {
    if constexpr (kDirection == Direction::kRowwise) {
      constexpr int kChunksPerRun = kRunLength / kChunkLength;
#pragma unroll
      for (int chunk = 0; chunk < kChunksPerRun; ++chunk) {
        const char* source = address(line, run_start() + chunk * kChunkLength);
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          unpack(*reinterpret_cast<const uint4*>(source + which * kRowBytes),
                 words + 4 * (which * kChunksPerRun + chunk));
        }
      }
    } else {
      const char* source = address(run_start(), line);
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        if constexpr (kElementBytes == 2) {
          words[i] = *reinterpret_cast<const uint32_t*>(source + i * kRowBytes);
        } else {
          const uint2 pair = *reinterpret_cast<const uint2*>(source + i * kRowBytes);
          words[2 * i] = pair.x;
          words[2 * i + 1] = pair.y;
        }
      }
    }
  }

  char* bytes_;
};

/// The amax of the finite values of this thread's runs, as a cast would see them. `is_finite`,
/// unless null, is cleared if the warp has met any other.
template <Direction kDirection, DType kDType>
__device__ __forceinline__ float thread_amax(const Tile<kDType>& tile, bool hadamard,
                                             bool* is_finite = nullptr) {
  float amax = 0.0F;
  if (hadamard) {
    tile.template for_each_run<kDirection>([&](int, Run& run, float) {
      hadamard_transform(run);
      amax = fold_amax(amax, run_amax(run));
    });
    // Rounding keeps the order, so the maximum alone needs it.
    amax = ptx::round_to_bfloat16(amax);
  } else {
    tile.template for_each_run<kDirection>(
        [&](int, const Run&, float of_run) { amax = fold_amax(amax, of_run); });
  }
  if (__builtin_expect(__all_sync(kAllLanes, amax < INFINITY), 1)) return amax;

  // Leaving values out is slower, so only a warp that has met an infinity or a NaN does it.
  if (is_finite != nullptr) *is_finite = false;
  amax = 0.0F;
  tile.template for_each_run<kDirection>([&](int, Run& run, float) {
    if (hadamard) transform_and_round(run);
    amax = fmaxf(amax, finite_amax(run, INFINITY));
  });
  return amax;
}

}  // namespace narrowbit::cuda
