// The twins of a matrix in memory.
#include <cstdint>

#include "cuda/quantize/twins.cuh"
#include "cuda/quantize/twins.h"

namespace narrowbit::cuda {
namespace {

class PlainReader {
 public:
  using Arguments = ConstView;
  static constexpr int kHalves = 1;
  static constexpr int kRowsInFlight = kSquareSide;
  static constexpr int kResidentBlocks = 4;
  static constexpr bool kGoesDown = false;

  __device__ __forceinline__ PlainReader(const ConstView& x, const SquareSource& square)
      : square_(square),
        x_(static_cast<const uint16_t*>(x.data) + square.first_row * square.width) {}

  [[nodiscard]] __device__ __forceinline__ uint4 load(int row) const {
    return square_.load(x_, row, row < square_.rows);
  }

  static __device__ __forceinline__ void compute(int /*row*/, uint4 loaded, uint4 (&out)[kHalves]) {
    out[0] = loaded;
  }

 private:
  SquareSource square_;
  const uint16_t* x_;
};

}  // namespace

bool wants_twins(const QuantizeArgs& args) { return has_only_twins(args); }

Status cast_twins(const QuantizeArgs& args, Stream stream) {
  return launch_twins<PlainReader>("quantize", args, args.input, stream);
}

}  // namespace narrowbit::cuda
