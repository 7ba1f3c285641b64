#include "narrowbit/dequantize.h"

#include <cstdint>

#include "core/checks.h"
#include "core/codes.h"
#include "core/dispatch.h"
#include "cpu/dtypes.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace narrowbit::cpu {
namespace {

/// Regions are wide, so that the output, which is most of the traffic, is written in long runs.
constexpr int kRegionRows = 32;
constexpr int kRegionColumns = 1024;

/// The columns whose block scales lie together.
constexpr int kGroupColumns = 128;

/// The width of the output is a multiple of this.
constexpr int kStep = 8;

/// The values of a region's block scales.
template <Scaling kScaling>
class BlockScales {
 public:
  NARROWBIT_INLINE BlockScales(const ScaledView& input, const Region& region) {
    if constexpr (kScaling != Scaling::kTensor) {
      const ScaledLayout layout = input.layout();
      const int count = kSharedByRows ? 1 : region.rows * kPerRow;
      for (int column = 0; column < region.columns; column += kGroupColumns) {
        const int64_t first = region.matrix * layout.scale_count() +
                              layout.scale_index<kScaling>(region.row, region.column + column);
        float* const group = values_[column / kGroupColumns];
        const void* const scales = input.scales;
#pragma omp simd
        for (int i = 0; i < count; ++i) group[i] = decode_scale(scales, first + i);
      }
    }
  }

  [[nodiscard]] float at(uint32_t row, uint32_t column) const {
    if constexpr (kScaling == Scaling::kTensor) return 1.0F;
    const uint32_t block = column % kGroupColumns / block_length(kScaling);
    return values_[column / kGroupColumns][kSharedByRows ? 0 : row * kPerRow + block];
  }

 private:
  static constexpr bool kSharedByRows = kScaling == Scaling::kBlock128x128;
  static constexpr int kPerRow = kGroupColumns / block_length(kScaling);

  static float decode_scale(const void* scales, int64_t index) {
    if constexpr (is_block128(kScaling)) return static_cast<const float*>(scales)[index];
    const uint8_t byte = static_cast<const uint8_t*>(scales)[index];
    return kScaling == Scaling::kMx ? decode_e8m0(byte) : decode<Element::kE4M3>(byte);
  }

  float values_[kRegionColumns / kGroupColumns][kRegionRows * kPerRow];
};

/// Gives each code a word, so that the loop that decodes them has lanes of one width.
template <Element kElement>
void unpack(const uint8_t* bytes, int64_t count, uint32_t* codes) {
#pragma omp simd
  for (int64_t i = 0; i < count / codes_per_byte(kElement); ++i) {
    if constexpr (kElement == Element::kE2M1) {
      codes[2 * i] = bytes[i] & 0xF;
      codes[2 * i + 1] = bytes[i] >> 4;
    } else {
      codes[i] = bytes[i];
    }
  }
}

template <Element kElement, Scaling kScaling, typename Value>
void dequantize_region(const DequantizeArgs& args, const Region& region) {
  const ScaledView& input = args.input;
  const ScaledLayout layout = input.layout();
  const BlockScales<kScaling> scales(input, region);
  const bool scaled = has_tensor_scale(kScaling) && input.tensor_scales != nullptr;
  const float tensor_scale = scaled ? input.tensor_scales[region.tensor] : 1.0F;
  const uint8_t* const bytes = input.codes + region.code_offset(layout);
  Value* const out = static_cast<Value*>(args.out.data) + region.offset(args.out.shape);
  for (int row = 0; row < region.rows; ++row) {
    alignas(kCacheLine) uint32_t codes[kRegionColumns];
    unpack<kElement>(bytes + row * layout.row_bytes(), region.columns, codes);
    Value* const values = out + row * args.out.shape.columns;
    for (int first = 0; first < region.columns; first += kStep) {
      const float scale = scales.at(row, first);
      for_each_lane<kStep>(first, [&](int i) {
        store(multiply(multiply(decode<kElement>(codes[i]), scale), tensor_scale), values[i]);
      });
    }
  }
}

template <Element kElement, Scaling kScaling, typename Value>
void dequantize_to(const DequantizeArgs& args, const ParallelFor& parallel_for) {
  for_each_region(args.out.shape, kRegionRows, kRegionColumns, parallel_for,
                  [&](const Region& region) {
                    vectorised([&] { dequantize_region<kElement, kScaling, Value>(args, region); });
                  });
}

}  // namespace

Status dequantize(const DequantizeArgs& args, const ParallelFor& parallel_for) {
  NARROWBIT_RETURN_IF_ERROR(check(args));
  dispatch(args.input.format, [&]<Element kElement, Scaling kScaling>() {
    if (args.out.dtype == DType::kFloat32) {
      dequantize_to<kElement, kScaling, float>(args, parallel_for);
    } else {
      dequantize_to<kElement, kScaling, Bfloat16>(args, parallel_for);
    }
  });
  return {};
}

}  // namespace narrowbit::cpu
