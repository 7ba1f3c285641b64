#include "narrowbit/dequantize.h"

#include <algorithm>
#include <cstdint>

#include "core/checks.h"
#include "core/codes.h"
#include "cpu/dtypes.h"
#include "cpu/formats.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace narrowbit::cpu {
namespace {

/// Regions are wide, so that the output, which is most of the traffic, is written in long runs.
constexpr int kRegionRows = 32;
constexpr int kRegionColumns = 1024;

/// The columns whose block scales lie together.
constexpr int kGroupColumns = 128;

/// Decodes `count` codes, which is an even number.
template <Element kElement>
void decode_codes(const uint8_t* codes, int count, float* values) {
  if constexpr (kElement == Element::kE2M1) {
#pragma omp simd
    for (int64_t i = 0; i < count / 2; ++i) {
      values[2 * i] = decode<kElement>(codes[i] & 0xF);
      values[2 * i + 1] = decode<kElement>(codes[i] >> 4);
    }
  } else {
#pragma omp simd
    for (int i = 0; i < count; ++i) values[i] = decode<kElement>(codes[i]);
  }
}

template <Scaling kScaling>
float decode_scale(const void* scales, int64_t index) {
  if constexpr (is_block128(kScaling)) {
    return static_cast<const float*>(scales)[index];
  } else {
    const uint8_t byte = static_cast<const uint8_t*>(scales)[index];
    return kScaling == Scaling::kMx ? decode_e8m0(byte) : decode<Element::kE4M3>(byte);
  }
}

template <Element kElement, Scaling kScaling>
void dequantize_region(const DequantizeArgs& args, const Region& region) {
  const ScaledView input = args.input;
  const ScaledLayout layout = input.layout();
  const bool has_scale = has_tensor_scale(kScaling) && input.tensor_scales != nullptr;
  const float tensor_scale = has_scale ? input.tensor_scales[region.tensor] : 1.0F;
  const int count = region.columns;
  for (int64_t row = region.row; row < region.row + region.rows; ++row) {
    alignas(64) float values[kRegionColumns];
    decode_codes<kElement>(input.codes + region.matrix * layout.code_bytes() +
                               row * layout.row_bytes() + region.column / codes_per_byte(kElement),
                           static_cast<int>(round_up(count, 32)), values);
    if constexpr (kScaling != Scaling::kTensor) {
      for (int first = 0; first < count; first += kLanes) {
        const float scale = decode_scale<kScaling>(
            input.scales, region.matrix * layout.scale_count() +
                              layout.scale_index<kScaling>(row, region.column + first));
        for_each_lane(first, [&](int i) { values[i] = multiply(values[i], scale); });
      }
    }
    const int64_t offset =
        region.offset(args.out.shape) + (row - region.row) * args.out.shape.columns;
    if (args.out.dtype == DType::kFloat32) {
      float* out = static_cast<float*>(args.out.data) + offset;
      for (int i = 0; i < count; ++i) out[i] = multiply(values[i], tensor_scale);
    } else {
      Bfloat16* out = static_cast<Bfloat16*>(args.out.data) + offset;
      for (int i = 0; i < count; ++i) out[i] = to_bfloat16(multiply(values[i], tensor_scale));
    }
  }
}

}  // namespace

Status dequantize(const DequantizeArgs& args, const ParallelFor& parallel_for) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  for_each_region(args.out.shape, kRegionRows, kRegionColumns, parallel_for,
                  [&](const Region& region) {
                    visit_format(args.input.format, [&](auto element, auto scaling) {
                      vectorised([&] { dequantize_region<element(), scaling()>(args, region); });
                    });
                  });
  return {};
}

}  // namespace narrowbit::cpu
