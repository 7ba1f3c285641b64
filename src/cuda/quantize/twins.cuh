// The kernel for twins, whose codes are each other's transposes.
//
// A value is measured and encoded once, in the registers that it was loaded or computed in. That
// takes less than half the instructions of the tile kernel. Each thread has a *square* of 8x8
// values of a tile, and stores their codes row by row. It then transposes the codes, and swaps them
// in shared memory with the thread across the diagonal. So both copies leave as whole lines.
//
// A `Reader` gives the values of a thread's square, a chunk at a time:
//
//   Reader(arguments, square)   takes its `Arguments` and a `SquareSource`
//   load(row)                   starts a row's loads. Beyond the edges, its values must be zeros
//   compute(row, loaded, out)   gives a chunk for each of `kHalves`. The whole warp calls this
//   kRowsInFlight               how many rows it has the registers to load at once
//   kResidentBlocks             for `__launch_bounds__`
//   kGoesDown                   whether the grid goes down each column of tiles, not along the rows
#pragma once

#include <cstdint>

#include "cuda/ptx/passing_store.cuh"
#include "cuda/quantize/caster.cuh"
#include "cuda/quantize/peak.cuh"

namespace narrowbit::cuda {

inline constexpr int kSquareSide = kChunkBytes / size_of(DType::kBfloat16);
inline constexpr int kSquaresPerLine = kTileSide / kSquareSide;
static_assert(kSquaresPerLine * kSquaresPerLine == kThreads);

/// The rows whose codes of one column fill a word.
inline constexpr int kQuadRows = 4;

/// Which of a tile's squares is this thread's.
__device__ __forceinline__ uint32_t squares_down() { return threadIdx.x / kSquaresPerLine; }
__device__ __forceinline__ uint32_t squares_across() { return threadIdx.x % kSquaresPerLine; }

/// Where a thread's square lies in the input, or in each of its halves.
struct SquareSource {
  int64_t first_row;  ///< Counted through all matrices.
  uint32_t column;
  uint32_t width;
  int rows;  ///< May pass the square's end. Not positive for a square beyond the edges.

  /// The square's chunk in a row of `x`, whose rows have `width` values; or else zeros.
  [[nodiscard]] __device__ __forceinline__ uint4 load(const uint16_t* x, uint32_t row,
                                                      bool exists) const {
    const char* const chunk =
        reinterpret_cast<const char*>(x + column) + uint64_t{row} * (2 * width);
    return exists ? __ldg(reinterpret_cast<const uint4*>(chunk)) : uint4{};
  }
};

/// This thread's square in a copy's tile, which starts at `row` and `column` of that copy.
/// A grid that goes down does so to find its input in the L2 cache, which `kSparesCache` helps.
template <bool kSparesCache>
class CodeSquare {
 public:
  __device__ __forceinline__ CodeSquare(const Copy& copy, int64_t matrix, uint32_t row,
                                        uint32_t column)
      : pitch_(copy.layout.columns) {
    row += squares_down() * kSquareSide;
    column += squares_across() * kSquareSide;
    codes_ = copy.cast.out.codes + matrix * copy.code_bytes + uint64_t{row} * pitch_ + column;
    // The padding makes a copy whole squares.
    exists_ = row < static_cast<uint32_t>(copy.layout.rows) && column < pitch_;
  }

  __device__ __forceinline__ void store(uint32_t row, uint2 codes) const {
    uint8_t* const target = codes_ + uint64_t{pitch_} * row;
    if constexpr (kSparesCache) {
      ptx::store_in_passing_if(exists_, target, codes);
    } else {
      ptx::store_if(exists_, target, codes);
    }
  }

 private:
  uint32_t pitch_;
  uint8_t* codes_;
  bool exists_;
};

/// A tile's codes on their way across the diagonal, in shared memory.
class Transposer {
 public:
  /// Takes the codes of the square's upper or lower quad.
  __device__ __forceinline__ void put(int quad, const uint2 (&rows)[kQuadRows]) {
    const uint32_t own = slot(squares_down(), squares_across());
    columns_[quad][0][own] = transposed({rows[0].x, rows[1].x, rows[2].x, rows[3].x});
    columns_[quad][1][own] = transposed({rows[0].y, rows[1].y, rows[2].y, rows[3].y});
  }

  /// The thread block must have synchronized.
  template <bool kSparesCache>
  __device__ __forceinline__ void store(const CodeSquare<kSparesCache>& square) const {
    const uint32_t mirrored = slot(squares_across(), squares_down());
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      uint32_t upper[kQuadRows];
      uint32_t lower[kQuadRows];
      unpack(columns_[0][side][mirrored], upper);
      unpack(columns_[1][side][mirrored], lower);
#pragma unroll
      for (int i = 0; i < kQuadRows; ++i) square.store(side * kQuadRows + i, {upper[i], lower[i]});
    }
  }

 private:
  /// Swizzled, so that neither a row nor a column of squares shares a bank.
  static __device__ __forceinline__ uint32_t slot(uint32_t down, uint32_t across) {
    return down * kSquaresPerLine + (across ^ down);
  }

  /// Of 4x4 bytes.
  static __device__ __forceinline__ uint4 transposed(uint4 rows) {
    const uint2 left{__byte_perm(rows.x, rows.y, 0x5140), __byte_perm(rows.z, rows.w, 0x5140)};
    const uint2 right{__byte_perm(rows.x, rows.y, 0x7362), __byte_perm(rows.z, rows.w, 0x7362)};
    return {__byte_perm(left.x, left.y, 0x5410), __byte_perm(left.x, left.y, 0x7632),
            __byte_perm(right.x, right.y, 0x5410), __byte_perm(right.x, right.y, 0x7632)};
  }

  uint4 columns_[2][2][kThreads];  ///< By quad, and by the square's left or right side.
};

/// Casts this thread's square of each half, and returns its share in their peak.
template <typename Reader, Element kElement>
__device__ __forceinline__ Peak cast_squares(const CastParams& params, const Reader& reader,
                                             const TilePlace& place, const TileSource& source,
                                             uint32_t width, Transposer* transposers) {
  const Cast& cast = params.rowwise.cast;
  const float amax = cast.amax[source.tensor];
  float multiplier = 0.0F;
  ChunkPeak peak(params.input.grouped);
#pragma unroll 1
  for (int first = 0; first < kSquareSide; first += Reader::kRowsInFlight) {
    decltype(reader.load(0)) loaded[Reader::kRowsInFlight];
#pragma unroll
    for (int row = 0; row < Reader::kRowsInFlight; ++row) loaded[row] = reader.load(first + row);
    // Any earlier, the loads would wait for the amax.
    if (first == 0) multiplier = per_tensor_scale(amax, kElement, cast.margin).multiplier;

#pragma unroll
    for (int top = 0; top < Reader::kRowsInFlight; top += kQuadRows) {
      uint4 quads[Reader::kHalves][kQuadRows];
#pragma unroll
      for (int row = 0; row < kQuadRows; ++row) {
        uint4 chunks[Reader::kHalves];
        reader.compute(first + top + row, loaded[top + row], chunks);
#pragma unroll
        for (int half = 0; half < Reader::kHalves; ++half) quads[half][row] = chunks[half];
      }
#pragma unroll
      for (int half = 0; half < Reader::kHalves; ++half) {
        peak.measure_and_screen(quads[half]);
        const CodeSquare<Reader::kGoesDown> square(params.rowwise, place.matrix, place.row,
                                                   place.column + half * width);
        uint2 codes[kQuadRows];
#pragma unroll
        for (int row = 0; row < kQuadRows; ++row) {
          codes[row] = encode_chunk<kElement>(quads[half][row], multiplier);
          square.store(first + top + row, codes[row]);
        }
        transposers[half].put((first + top) / kQuadRows, codes);
      }
    }
  }
  return peak.value();
}

template <typename Reader, Element kElement>
__global__ void __launch_bounds__(kThreads, Reader::kResidentBlocks)
    twins_kernel(const __grid_constant__ CastParams params,
                 const __grid_constant__ typename Reader::Arguments arguments, GridOrigin origin) {
  __shared__ Transposer transposers[Reader::kHalves];
  const Shape& shape = params.input.view.shape;
  const uint32_t y = origin.y + blockIdx.y;
  const TilePlace place(shape, origin.z + blockIdx.z, Reader::kGoesDown ? blockIdx.x : y,
                        Reader::kGoesDown ? y : blockIdx.x);
  const TileSource source(params.input, place);
  if (source.rows == 0) {
    params.take_turn();
    store_tensor_scales(params, place);
    return;
  }

  const uint32_t width = static_cast<uint32_t>(shape.columns) / Reader::kHalves;
  const int top = static_cast<int>(squares_down()) * kSquareSide;
  const uint32_t column = place.column + squares_across() * kSquareSide;
  const Reader reader(
      arguments, {source.first_row + top, column, width, column < width ? source.rows - top : 0});
  const Peak peak =
      cast_squares<Reader, kElement>(params, reader, place, source, width, transposers);
  __syncthreads();
#pragma unroll
  for (int half = 0; half < Reader::kHalves; ++half) {
    transposers[half].store(CodeSquare<Reader::kGoesDown>(params.columnwise, place.matrix,
                                                          place.column + half * width, place.row));
  }
  params.take_turn();
  if (params.peaks != nullptr) publish_peak(peak, params.peaks + source.tensor);
  store_tensor_scales(params, place);
}

/// Whether a call's copies are twins, of rows that hold whole chunks, with no results but peaks.
inline bool has_only_twins(const QuantizeArgs& args) {
  const Copy first(args.rowwise);
  const Copy second(args.columnwise);
  return first.wanted && second.wanted && first.is_plain() && second.is_plain() &&
         first.layout.format.scaling == Scaling::kTensor &&
         first.layout.format == second.layout.format && first.cast.amax == second.cast.amax &&
         first.cast.margin == second.cast.margin && args.amax == nullptr &&
         args.column_sums == nullptr && args.input.dtype == DType::kBfloat16 &&
         args.input.shape.columns % kSquareSide == 0;
}

template <typename Reader>
Status launch_twins(const char* op, const QuantizeArgs& args,
                    const typename Reader::Arguments& arguments, cudaStream_t stream) {
  const CastParams params(args);
  const Shape& shape = params.input.tiled_shape;
  const int64_t across = ceil_div(shape.columns / Reader::kHalves, kTileSide);
  const int64_t down = ceil_div(shape.rows, kTileSide);
  auto* const kernel = params.rowwise.layout.format.element == Element::kE4M3
                           ? twins_kernel<Reader, Element::kE4M3>
                           : twins_kernel<Reader, Element::kE5M2>;
  return launch_grid(op, Reader::kGoesDown ? down : across, Reader::kGoesDown ? across : down,
                     shape.matrices(), [&](dim3 grid, GridOrigin origin) {
                       launch_kernel(kernel, params.overlaps(), grid, 0, stream, params, arguments,
                                     origin);
                     });
}

}  // namespace narrowbit::cuda
