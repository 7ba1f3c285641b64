// The sources that can be read in squares: gathered rows, an RMSNorm, plain SwiGLU and its
// gradient, and the gradient of logits without a cap.
#include <cstdint>
#include <variant>

#include "core/cross_entropy.h"
#include "core/fused_checks.h"
#include "cuda/fused/activation.cuh"
#include "cuda/loss/softmax_math.cuh"
#include "cuda/quantize/launch_squares.cuh"
#include "cuda/quantize/squares.h"

namespace narrowbit::cuda {
namespace {

constexpr const char* kOp = "fused";

class GatherReader {
 public:
  using Arguments = Gathered;
  static constexpr int kHalves = 1;
  static constexpr int kRowsInFlight = kSquareSide;
  static constexpr int kResidentBlocks = 4;
  /// The L2 cache holds a column of x's tiles, so memory is read once however often a row is named.
  static constexpr bool kGoesDown = true;

  __device__ __forceinline__ GatherReader(const Gathered& source, const SquareSource& square)
      : x_(source.x), square_(square) {
#pragma unroll
    for (int row = 0; row < kSquareSide; ++row) {
      indices_[row] = row < square.rows ? __ldg(source.indices + square.first_row + row) : -1;
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint4 load(int row) const {
    const bool exists = indices_[row] < static_cast<uint32_t>(x_.shape.rows);
    return square_.load(static_cast<const uint16_t*>(x_.data), indices_[row], exists);
  }

  static __device__ __forceinline__ void compute(int /*row*/, uint4 loaded, uint4 (&out)[kHalves]) {
    out[0] = loaded;
  }

 private:
  const ConstView& x_;
  SquareSource square_;
  uint32_t indices_[kSquareSide];
};

/// For an RMSNorm of a single tensor, without a bias.
class NormReader {
 public:
  using Arguments = Normalized;
  static constexpr int kHalves = 1;
  static constexpr int kRowsInFlight = kSquareSide;
  static constexpr int kResidentBlocks = 4;
  static constexpr bool kGoesDown = false;

  __device__ __forceinline__ NormReader(const Normalized& norm, const SquareSource& square)
      : square_(square),
        x_(static_cast<const uint16_t*>(norm.x.data) + square.first_row * square.width),
        scale_(Values::of_parameters(norm.scale, norm.parameter_dtype, square.column,
                                     {square.rows > 0 ? Values::kLength : 0, true})) {
    if (const int row = square.shared_row(); row >= 0) {
      factor_ = __ldg(norm.inverse_deviation + square.first_row + row);
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint4 load(int row) const {
    return square_.load(x_, row, row < square_.rows);
  }

  __device__ __forceinline__ void compute(int row, uint4 loaded, uint4 (&out)[kHalves]) const {
    const RowStatistics statistics{0.0F, SquareSource::of_row(factor_, row)};
    Values x = Values::widened(loaded);
#pragma unroll
    for (int i = 0; i < Values::kLength; ++i) {
      x.values[i] = statistics.normalized(x.values[i], scale_.values[i], 0.0F);
    }
    out[0] = row < square_.rows ? x.rounded() : uint4{};
  }

 private:
  using Values = Chunk<DType::kBfloat16>;

  SquareSource square_;
  const uint16_t* x_;
  Values scale_;
  float factor_ = 0.0F;
};

struct GateArguments {
  Activated of;
  const void* dy = nullptr;
  float* weight_grads = nullptr;
};

/// For halves of whole tiles. A row of x counts as two, one for each half.
template <bool kIsGradient>
class GateReader {
 public:
  using Arguments = GateArguments;
  static constexpr int kHalves = kIsGradient ? 2 : 1;
  static constexpr int kRowsInFlight = kQuadRows;
  static constexpr int kResidentBlocks = kIsGradient ? 3 : 4;
  static constexpr bool kGoesDown = false;

  struct Loaded {
    uint4 gate;
    uint4 up;
    uint4 dy;
    float weight;
  };

  __device__ __forceinline__ GateReader(const GateArguments& source, const SquareSource& square)
      : source_(source), square_(square) {}

  [[nodiscard]] __device__ __forceinline__ Loaded load(int row) const {
    const bool exists = row < square_.rows;
    const int64_t start = square_.first_row * square_.width;
    const auto* const x = static_cast<const uint16_t*>(source_.of.x.data) + 2 * start;
    Loaded loaded{square_.load(x, 2 * row, exists), square_.load(x, 2 * row + 1, exists), {}, 1.0F};
    if constexpr (kIsGradient) {
      loaded.dy = square_.load(static_cast<const uint16_t*>(source_.dy) + start, row, exists);
    }
    const float* const weights = source_.of.row_weights;
    if (weights != nullptr && exists) loaded.weight = __ldg(weights + square_.first_row + row);
    return loaded;
  }

  __device__ __forceinline__ void compute(int row, const Loaded& loaded,
                                          uint4 (&out)[kHalves]) const {
    Values gate = Values::widened(loaded.gate);
    Values up = Values::widened(loaded.up);
    if constexpr (kIsGradient) {
      const float share =
          replace_by_gradients(swiglu(), loaded.weight, Values::widened(loaded.dy), gate, up);
      out[1] = up.rounded();
      if (source_.weight_grads != nullptr) store_weight_grad(row, share);
    } else {
      replace_by_activation(swiglu(), loaded.weight, gate, up);
    }
    out[0] = gate.rounded();
  }

 private:
  using Values = Chunk<DType::kBfloat16>;
  static_assert(kWeightGradColumns == kTileSide);

  __device__ __forceinline__ void store_weight_grad(int row, float share) const {
    const int64_t term = (square_.first_row + row) * gridDim.x + blockIdx.x;
    ptx::store_if(squares_across() == 0 && row < square_.rows, source_.weight_grads + term,
                  weight_grad_term<DType::kBfloat16>(share));
  }

  const GateArguments& source_;
  SquareSource square_;
};

/// For a single matrix.
class LogitsReader {
 public:
  using Arguments = CrossEntropy;
  static constexpr int kHalves = 1;
  static constexpr int kRowsInFlight = kSquareSide;
  static constexpr int kResidentBlocks = 4;
  static constexpr bool kGoesDown = false;

  __device__ __forceinline__ LogitsReader(const CrossEntropy& rows, const SquareSource& square)
      : rows_(rows), square_(square) {}

  [[nodiscard]] __device__ __forceinline__ uint4 load(int row) const {
    const auto* const logits = static_cast<const uint16_t*>(rows_.logits.data);
    return square_.load(logits + square_.first_row * square_.width, row, row < square_.rows);
  }

  __device__ __forceinline__ void compute(int row, uint4 loaded, uint4 (&out)[kHalves]) const {
    __shared__ RowGradient rules[kSquaresPerLine][kSquareSide];
    // Any earlier, the logits' loads would wait for those of the rules.
    if (row == 0) find_rules(rules[squares_down()]);
    auto logits = Chunk<DType::kBfloat16>::widened(loaded);
    const RowGradient rule = rules[squares_down()][row];
    rule.apply<SoftmaxMath>(0.0F, static_cast<int>(square_.column), logits.values);
    out[0] = logits.rounded();
  }

 private:
  /// The threads along a line of squares share these. A row past the end gives zeros.
  __device__ __forceinline__ void find_rules(RowGradient* rules) const {
    const int rows = __shfl_sync(kAllLanes, square_.rows, 0, kSquaresPerLine);
    if (const auto own = static_cast<int>(squares_across()); own < kSquareSide) {
      const int64_t row = square_.first_row + own;
      rules[own] =
          own < rows ? RowGradient::of(rows_, 0, row, rows_.summaries[row]) : RowGradient{};
    }
    __syncwarp();
  }

  const CrossEntropy& rows_;
  SquareSource square_;
};

}  // namespace

bool wants_squares(const FusedArgs& args) {
  if (!wants_squares(casts_of(args)) || args.values != nullptr ||
      args.hadamard_rowwise_amax != nullptr || args.hadamard_columnwise_amax != nullptr) {
    return false;
  }
  if (const auto* gathered = std::get_if<Gathered>(&args.source)) {
    return gathered->x.shape.columns % kSquareSide == 0;
  }
  if (const auto* norm = std::get_if<Normalized>(&args.source)) {
    return norm->mean == nullptr && norm->bias == nullptr && norm->x.shape.tensors == 1 &&
           norm->x.shape.columns % kSquareSide == 0;
  }
  if (const auto* loss = std::get_if<LogitsGrad>(&args.source)) {
    const Shape& shape = loss->of.logits.shape;
    return loss->of.softcap == 0.0F && shape.matrices() == 1 && shape.columns % kSquareSide == 0 &&
           !args.groups && args.rowwise && args.rowwise->out.format.scaling == Scaling::kTensor;
  }
  const Activated* of = activation_of(args.source);
  return of != nullptr && is_swiglu(of->activation) && of->x.shape.columns / 2 % kTileSide == 0;
}

Status cast_squares(const FusedArgs& args, Stream stream) {
  const QuantizeArgs casts = casts_of(args);
  if (const auto* gathered = std::get_if<Gathered>(&args.source)) {
    return launch_squares<GatherReader>(kOp, casts, *gathered, stream);
  }
  if (const auto* norm = std::get_if<Normalized>(&args.source)) {
    return launch_squares<NormReader>(kOp, casts, *norm, stream);
  }
  if (const auto* loss = std::get_if<LogitsGrad>(&args.source)) {
    return launch_twins<LogitsReader>(kOp, casts, loss->of, stream);
  }
  if (const auto* grad = std::get_if<ActivationGrad>(&args.source)) {
    return launch_squares<GateReader<true>>(kOp, casts, {grad->of, grad->dy, args.weight_grads},
                                            stream);
  }
  return launch_squares<GateReader<false>>(kOp, casts, {std::get<Activated>(args.source)}, stream);
}

}  // namespace narrowbit::cuda
