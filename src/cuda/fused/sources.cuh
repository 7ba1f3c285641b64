// Computes a source's tile in shared memory, in the place of the input that it is made from.
#pragma once

#include <algorithm>
#include <cstdint>
#include <variant>

#include "core/cross_entropy.h"
#include "core/elementwise.h"
#include "cuda/fused/activation.cuh"
#include "cuda/fused/chunk.cuh"
#include "cuda/loss/softmax_math.cuh"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/quantize/tile.cuh"
#include "narrowbit/fused.h"

namespace narrowbit::cuda {

/// A `Source`, for the device.
struct SourceParams {
  enum class Kind { kNormalized, kActivated, kActivationGrad, kLogitsGrad, kGathered, kHeadsGrad };

  Kind kind;
  ConstView x;
  Normalized norm;
  Activation activation;
  CrossEntropy loss;
  const void* dy = nullptr;
  const float* row_weights = nullptr;
  float* weight_grads = nullptr;
  const int32_t* indices = nullptr;
  int width;       ///< Of x, or of each half if it is gated.
  int halves = 1;  ///< 2 for a gated gradient, whose thread blocks make a tile of each half.

  explicit SourceParams(const Source& source) {
    if (const auto* normalized = std::get_if<Normalized>(&source)) {
      kind = Kind::kNormalized;
      norm = *normalized;
      x = norm.x;
    } else if (const auto* logits_grad = std::get_if<LogitsGrad>(&source)) {
      kind = Kind::kLogitsGrad;
      loss = logits_grad->of;
      x = loss.logits;
    } else if (const auto* gathered = std::get_if<Gathered>(&source)) {
      kind = Kind::kGathered;
      x = gathered->x;
      indices = gathered->indices;
    } else if (std::holds_alternative<HeadsGrad>(source)) {
      kind = Kind::kHeadsGrad;
      x = matrix_of(source);
    } else {
      const auto* grad = std::get_if<ActivationGrad>(&source);
      const Activated& activated = grad == nullptr ? std::get<Activated>(source) : grad->of;
      kind = grad == nullptr ? Kind::kActivated : Kind::kActivationGrad;
      x = activated.x;
      activation = activated.activation;
      row_weights = activated.row_weights;
      if (grad != nullptr) dy = grad->dy;
      if (grad != nullptr && activation.gated) halves = 2;
    }
    width = static_cast<int>(x.shape.columns / (activation.gated ? 2 : 1));
  }
};

/// From a thread block's tile to that of the one which starts about when it ends.
struct Lead {
  int columns = 0;
  int rows = 0;
  int band_rows = 0;  ///< From a band to the next, which is negative if the grid goes backwards.
  int64_t all_rows = 0;

  /// Leads to no tile.
  Lead() = default;

  Lead(const SourceParams& source, bool backwards, int tiles)
      : band_rows(backwards ? -kTileSide : kTileSide),
        all_rows(source.x.shape.matrices() * source.x.shape.rows) {
    const auto across = static_cast<int>(std::max<int64_t>(ceil_div(source.width, kTileSide), 1));
    columns = tiles % across * kTileSide;
    rows = tiles / across * band_rows;
  }
};

/// A thread keeps to one chunk's columns, and walks down the tile. Without `kMayWeigh`, the source
/// has no row weights.
template <DType kDType, bool kMayWeigh = true>
class TileComputer {
 public:
  /// Some GPUs cannot hold two float32 tiles, so there a second half bypasses shared memory.
  static constexpr int kMaxTiles = kDType == DType::kFloat32 ? 1 : 2;

  /// `values`, unless null, gets the matrix too.
  __device__ __forceinline__ TileComputer(const SourceParams& source, const TilePlace& place,
                                          const TileSource& rows, void* values)
      : source_(source),
        first_row_(rows.first_row),
        rows_(min(rows.rows, kTileSide)),
        tensor_(place.tensor),
        tile_column_(place.column),
        count_(source.width - tile_column_ - column()),
        values_(static_cast<Word*>(values)) {
    keep_in_register(count_);
    keep_in_register(rows_);
  }

  /// For any source but `Gathered` and `HeadsGrad`. Returns when the whole thread block may read
  /// the tiles.
  template <typename WhileLoading>
  __device__ __forceinline__ void compute(const Lead& lead,
                                          const WhileLoading& while_loading) const {
    const auto pitch = static_cast<uint32_t>(source_.x.shape.columns);
    const Word* corner =
        static_cast<const Word*>(source_.x.data) + first_row_ * pitch + tile_column_;
#pragma unroll 1
    for (int half = 0; half < min(source_.halves, kMaxTiles); ++half) {
      Shared(half).fetch(corner + half * source_.width, pitch, rows_, source_.width - tile_column_,
                         is_aligned());
    }
    while_loading();
    if (source_.kind == SourceParams::Kind::kNormalized) {
      normalize();
    } else if (source_.kind == SourceParams::Kind::kActivated) {
      activate(corner, pitch);
    } else if (source_.kind == SourceParams::Kind::kLogitsGrad) {
      differentiate_loss();
    } else {
      differentiate();
    }
    prefetch_later_tile(lead);
    __syncthreads();
    if (values_ != nullptr) store_values();
  }

  /// Starts the copies of a `Gathered` source's rows. The tile's `wait` must follow.
  __device__ __forceinline__ void start_gathering(const Tile<kDType>& tile) const {
    constexpr int kSteps = kTileSide / kStep;
    uint32_t indices[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int row = top_row() + step * kStep;
      indices[step] = row < rows_ && count_ > 0 ? __ldg(source_.indices + first_row_ + row) : -1;
    }
    const Word* x = static_cast<const Word*>(source_.x.data) + tile_column_ + column();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const bool exists = indices[step] < static_cast<uint32_t>(source_.x.shape.rows);
      const Word* chunk = x + uint64_t{indices[step]} * static_cast<uint32_t>(source_.width);
      uint4& target = tile.chunk(top_row() + step * kStep, column());
      if (is_aligned()) {
        ptx::copy_async(&target, chunk, exists);
      } else {
        target = load_chunk(chunk, {exists ? count_ : 0, false});
      }
    }
  }

 private:
  using Shared = Tile<kDType>;
  using Word = Shared::Word;
  using Values = Chunk<kDType>;
  static constexpr int kStep = Shared::kRowsPerStep;
  static_assert(Shared::kChunksPerRow == lanes_per_term(kDType));

  static __device__ __forceinline__ int column() {
    return threadIdx.x % Shared::kChunksPerRow * Values::kLength;
  }
  static __device__ __forceinline__ int top_row() { return threadIdx.x / Shared::kChunksPerRow; }

  __device__ __forceinline__ bool is_aligned() const {
    return source_.width % Values::kLength == 0;
  }
  __device__ __forceinline__ Reach reach(int row) const {
    return {row < rows_ ? count_ : 0, is_aligned()};
  }

  /// Of this thread's chunk, in the source's matrix.
  __device__ __forceinline__ int64_t offset(int half, int row) const {
    return ((first_row_ + row) * source_.halves + half) * source_.width + tile_column_ + column();
  }

  __device__ __forceinline__ Values read(int half, int row) const {
    if (kMaxTiles == 1 && half == 1) {
      const Word* x = static_cast<const Word*>(source_.x.data);
      return Values::widened(load_chunk(x + offset(half, row), reach(row)));
    }
    return Values::widened(Shared(half).chunk(row, column()));
  }
  __device__ __forceinline__ void write(int half, int row, Values& values) const {
    if (half >= kMaxTiles) {
      if (values_ != nullptr)
        store_chunk(values_ + offset(half, row), values.rounded(), reach(row));
      return;
    }
    values.clear_beyond(reach(row));
    Shared(half).chunk(row, column()) = values.rounded();
  }

  /// Calls `visit(row, chunks)` with `kRows` steps of one more input, which may be null.
  /// A tile of its own would halve the thread blocks on an SM, so it goes through registers.
  template <int kRows, typename Visit>
  __device__ __forceinline__ void walk_with(const Word* corner, uint32_t pitch,
                                            const Visit& visit) const {
    const uint64_t step = uint64_t{pitch} * kStep;
    const Word* next = corner + uint64_t{pitch} * top_row() + column();
    const int rows = corner == nullptr ? 0 : rows_;
    uint4 bits[kRows] = {};
    const auto load = [&](int row) {
#pragma unroll
      for (int i = 0; i < kRows; ++i, next += step) {
        if (row + i * kStep < rows) bits[i] = load_chunk(next, {count_, is_aligned()});
      }
    };
    load(top_row());
    Shared().wait();
#pragma unroll 1
    for (int row = top_row(); row < kTileSide; row += kRows * kStep) {
      Values chunks[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) chunks[i] = Values::widened(bits[i]);
      load(row + kRows * kStep);
      visit(row, chunks);
    }
  }

  /// While a thread block casts, no load of its own keeps the memory busy. So it brings a later
  /// one's inputs into the L2 cache, half a row for each thread.
  __device__ __forceinline__ void prefetch_later_tile(const Lead& lead) const {
    constexpr int kLineLength = 128 / sizeof(Word);
    int column = tile_column_ + lead.columns;
    int64_t row = first_row_ + lead.rows + threadIdx.x / 2;
    if (column >= source_.width) {
      column -= gridDim.x * kTileSide;
      row += lead.band_rows;
    }
    if (row < 0 || row >= lead.all_rows) return;
    column += threadIdx.x % 2 * (kTileSide / 2);
    const Word* x = static_cast<const Word*>(source_.x.data) + row * source_.x.shape.columns;
    const auto* dy = static_cast<const Word*>(source_.dy);
#pragma unroll
    for (int i = 0; i < kTileSide / 2; i += kLineLength) {
      if (column + i >= source_.width) return;
      ptx::prefetch(x + column + i);
      if (source_.activation.gated) ptx::prefetch(x + source_.width + column + i);
      if (dy != nullptr) ptx::prefetch(dy + row * source_.width + column + i);
    }
  }

  __device__ __forceinline__ bool has_weights() const {
    return kMayWeigh && source_.row_weights != nullptr;
  }

  /// The weights of the tile's rows, which are ready once the tile is.
  __device__ __forceinline__ const float* load_weights() const {
    __shared__ float weights[kTileSide];
    if (has_weights() && static_cast<int>(threadIdx.x) < rows_) {
      weights[threadIdx.x] = __ldg(source_.row_weights + first_row_ + threadIdx.x);
    }
    return weights;
  }

  /// Where the tile's term of a row's weight gradient goes.
  __device__ __forceinline__ float* weight_grad_of(int row) const {
    const uint32_t terms = (static_cast<uint32_t>(source_.width) + kTileSide - 1) / kTileSide;
    return source_.weight_grads + (first_row_ + row) * terms + tile_column_ / kTileSide;
  }

  __device__ __forceinline__ void normalize() const {
    __shared__ RowStatistics of_row[kTileSide];
    if (threadIdx.x < kTileSide) {
      const int row = min(static_cast<int>(threadIdx.x), rows_ - 1);
      of_row[threadIdx.x] = statistics_of(source_.norm, first_row_ + row);
    }
    const int64_t first = tensor_ * source_.width + tile_column_ + column();
    const Values scale =
        Values::of_parameters(source_.norm.scale, source_.norm.parameter_dtype, first, reach(0));
    const Values bias =
        Values::of_parameters(source_.norm.bias, source_.norm.parameter_dtype, first, reach(0));
    Shared().wait();
#pragma unroll 2
    for (int row = top_row(); row < kTileSide; row += kStep) {
      const RowStatistics statistics = of_row[row];
      Values x = read(0, row);
#pragma unroll
      for (int i = 0; i < Values::kLength; ++i) {
        x.values[i] = statistics.normalized(x.values[i], scale.values[i], bias.values[i]);
      }
      write(0, row, x);
    }
  }

  __device__ __forceinline__ void activate(const Word* corner, uint32_t pitch) const {
    const Activation& activation = source_.activation;
    // Two rows at a time halve the share of the activation's branches.
    constexpr int kRows = 2;
    constexpr int kLength = Values::kLength;
    const float* const weights = load_weights();
    const Word* const up_corner = activation.gated ? corner + source_.width : nullptr;
    walk_with<kRows>(up_corner, pitch, [&](int row, const Values(&ups)[kRows]) {
      Values xs[kRows] = {read(0, row), read(0, row + kStep)};
      float x[kRows * kLength];
      float up[kRows * kLength];
#pragma unroll
      for (int i = 0; i < kRows * kLength; ++i) {
        x[i] = xs[i / kLength].values[i % kLength];
        up[i] = ups[i / kLength].values[i % kLength];
      }
      Activator<kRows * kLength, Sigmoid>(activation, x).forward(x, up);
#pragma unroll
      for (int i = 0; i < kRows * kLength; ++i) xs[i / kLength].values[i % kLength] = x[i];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (has_weights()) weigh(xs[i], weights[row + i * kStep]);
        write(0, row + i * kStep, xs[i]);
      }
    });
  }

  __device__ __forceinline__ void differentiate() const {
    const Activation& activation = source_.activation;
    const Word* corner =
        static_cast<const Word*>(source_.dy) + first_row_ * source_.width + tile_column_;
    const float* const weights = load_weights();
    walk_with<1>(corner, source_.width, [&](int row, const Values(&dy)[1]) {
      Values x = read(0, row);
      Values up = read(activation.gated ? 1 : 0, row);
      const float weight = has_weights() ? weights[row] : 1.0F;
      const float product = replace_by_gradients(activation, weight, dy[0], x, up);
      write(0, row, x);
      if (activation.gated) write(1, row, up);
      if (!kMayWeigh || source_.weight_grads == nullptr) return;
      const float term = weight_grad_term<kDType>(product);
      if (column() == 0 && row < rows_) *weight_grad_of(row) = term;
    });
  }

  __device__ __forceinline__ void differentiate_loss() const {
    __shared__ RowGradient of_row[kTileSide];
    const CrossEntropy& loss = source_.loss;
    if (threadIdx.x < kTileSide) {
      const int64_t row = first_row_ + threadIdx.x;
      of_row[threadIdx.x] = static_cast<int>(threadIdx.x) < rows_
                                ? RowGradient::of(loss, tensor_, row, loss.summaries[row])
                                : RowGradient{};
    }
    Shared().wait();
#pragma unroll 2
    for (int row = top_row(); row < kTileSide; row += kStep) {
      const RowGradient rule = of_row[row];
      Values logits = read(0, row);
      rule.apply<SoftmaxMath>(loss.softcap, tile_column_ + column(), logits.values);
      Shared().chunk(row, column()) = logits.rounded();
    }
  }

  __device__ __forceinline__ void store_values() const {
    const int64_t pitch = int64_t{source_.width} * source_.halves;
#pragma unroll 1
    for (int half = 0; half < min(source_.halves, kMaxTiles); ++half) {
      Word* target = values_ + offset(half, top_row());
#pragma unroll 2
      for (int row = top_row(); row < kTileSide; row += kStep, target += kStep * pitch) {
        store_chunk(target, Shared(half).chunk(row, column()), reach(row));
      }
    }
  }

  const SourceParams& source_;
  int64_t first_row_;
  int rows_;
  int64_t tensor_;
  int tile_column_;
  int count_;  ///< As in `Reach`, for the rows that the matrix has.
  Word* values_;
};

}  // namespace narrowbit::cuda
