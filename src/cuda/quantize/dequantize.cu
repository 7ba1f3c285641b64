// A thread decodes eight elements at a time, so that in bfloat16 a warp stores whole cache lines.
#include <cstdint>
#include <type_traits>

#include "core/checks.h"
#include "core/dispatch.h"
#include "cuda/quantize/tile.cuh"
#include "narrowbit/dequantize.h"

namespace narrowbit::cuda {
namespace {

constexpr int kGroupLength = 8;
constexpr int kGroupsPerRow = kTileSide / kGroupLength;
constexpr int kRowsPerStep = kThreads / kGroupsPerRow;
constexpr int kSteps = kTileSide / kRowsPerStep;

using Group = float[kGroupLength];

template <Element kElement>
__device__ __forceinline__ void decode_group(uint2 codes, Group& values) {
#pragma unroll
  for (int i = 0; i < kGroupLength; i += 2) {
    const float2 pair = ptx::from_fp8x2<kElement>((i < 4 ? codes.x : codes.y) >> (i % 4 * 8));
    values[i] = pair.x;
    values[i + 1] = pair.y;
  }
}

/// Laid over the low end of float32's exponent, an E2M1 code reads as its value times 2^-126.
template <Element kElement>
__device__ __forceinline__ void decode_group(uint32_t codes, Group& values) {
#pragma unroll
  for (int i = 0; i < kGroupLength; ++i) {
    const auto on_top = static_cast<int32_t>(codes << (28 - 4 * i));
    values[i] = float_of((on_top >> 6) & 0x81C00000) * 0x1p126F;
  }
}

template <Scaling kScaling, typename Stored>
__device__ __forceinline__ float decode_scale(Stored stored) {
  if constexpr (kScaling == Scaling::kMx) {
    return decode_e8m0(stored);
  } else if constexpr (is_nv(kScaling)) {
    return ptx::from_fp8x2<Element::kE4M3>(stored).x;
  } else {
    return stored;
  }
}

__device__ __forceinline__ void store_group(const Group& v, const View& out, int64_t offset) {
  if (out.dtype == DType::kBfloat16) {
    *reinterpret_cast<uint4*>(static_cast<uint16_t*>(out.data) + offset) = {
        ptx::to_bfloat16x2(v[0], v[1]), ptx::to_bfloat16x2(v[2], v[3]),
        ptx::to_bfloat16x2(v[4], v[5]), ptx::to_bfloat16x2(v[6], v[7])};
  } else {
    auto* const target = reinterpret_cast<float4*>(static_cast<float*>(out.data) + offset);
    target[0] = {v[0], v[1], v[2], v[3]};
    target[1] = {v[4], v[5], v[6], v[7]};
  }
}

template <Element kElement, Scaling kScaling>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(DequantizeArgs args, ScaledLayout layout, GridOrigin origin) {
  using Codes = std::conditional_t<kElement == Element::kE2M1, uint32_t, uint2>;
  using Stored = std::conditional_t<kScaling == Scaling::kMx || is_nv(kScaling), uint8_t, float>;
  layout.format = {kElement, kScaling};  // The same value, but known to the compiler.
  const Shape& shape = args.out.shape;
  const TilePlace place(shape, origin.z + blockIdx.z, origin.y + blockIdx.y, blockIdx.x);
  const uint32_t column = place.column + threadIdx.x % kGroupsPerRow * kGroupLength;
  const uint32_t first_row = place.row + threadIdx.x / kGroupsPerRow;
  const auto rows = static_cast<uint32_t>(shape.rows);
  if (column >= shape.columns) return;

  const uint8_t* const all_codes =
      args.input.codes + place.matrix * layout.code_bytes() + column / codes_per_byte(kElement);
  const Stored* const all_scales =
      static_cast<const Stored*>(args.input.scales) + place.matrix * layout.scale_count();
  Codes codes[kSteps];
  Stored scales[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint32_t row = min(first_row + step * kRowsPerStep, rows - 1);
    codes[step] = __ldg(reinterpret_cast<const Codes*>(all_codes + row * layout.row_bytes()));
    if constexpr (kScaling == Scaling::kTensor) {
      scales[step] = 1.0F;
    } else {
      scales[step] = __ldg(all_scales + layout.scale_index<kScaling>(row, column));
    }
  }
  const bool scaled = has_tensor_scale(kScaling) && args.input.tensor_scales != nullptr;
  const float tensor_scale = scaled ? args.input.tensor_scales[place.tensor] : 1.0F;

#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint32_t row = first_row + step * kRowsPerStep;
    Group values;
    decode_group<kElement>(codes[step], values);
    const float scale = decode_scale<kScaling>(scales[step]);
#pragma unroll
    for (float& value : values) value = value * scale * tensor_scale;
    if (row < rows)
      store_group(values, args.out, (place.matrix * rows + row) * shape.columns + column);
  }
}

}  // namespace

Status dequantize(const DequantizeArgs& args, Stream stream) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  return dispatch(args.input.format, [&]<Element kElement, Scaling kScaling>() {
    auto* const kernel = dequantize_kernel<kElement, kScaling>;
    return launch_tiles("dequantize", args.out.shape, [&](dim3 grid, GridOrigin origin) {
      kernel<<<grid, kThreads, 0, stream>>>(args, args.input.layout(), origin);
    });
  });
}

}  // namespace narrowbit::cuda
