#include <cstdint>

#include "core/dispatch.h"
#include "cuda/quantize/recast.cuh"
#include "cuda/quantize/recast.h"

namespace narrowbit::cuda {
namespace {

template <DType kDType>
__global__ void __launch_bounds__(kThreads, kRecastBlocksPerProcessor)
    recast_kernel(const __grid_constant__ Recast recast) {
  recast.for_each_wrong_tile([&](const TilePlace& place, const TileSource& source) {
    const Tile<kDType> tile;
    tile.fetch(recast.input().view, place, source);
    tile.wait();
    recast.cast(tile, place, source);
  });
}

}  // namespace

Status recast(const QuantizeArgs& args, Stream stream) {
  constexpr const char* kOp = "quantize";
  if (!has_guess(args)) return {};
  const Recast params(args, args.input.shape.columns);
  return dispatch(args.input.dtype, [&]<DType kDType>() {
    auto* const kernel = recast_kernel<kDType>;
    NARROWBIT_RETURN_IF_ERROR(allow_shared_memory(kOp, kernel, Tile<kDType>::kBytes));
    return params.launch(kOp, kernel, Tile<kDType>::kBytes, stream);
  });
}

}  // namespace narrowbit::cuda
