#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define NARROWBIT_INLINE __host__ __device__ __forceinline__
#else
#define NARROWBIT_INLINE [[gnu::always_inline]] inline
#endif

namespace narrowbit {

/// The types of unquantized values.
enum class DType : int32_t { kBfloat16, kFloat16, kFloat32 };

/// The types of codes.
enum class Element : int32_t { kE4M3, kE5M2, kE2M1 };

/// Which elements share a scale, and how that scale is derived and stored.
enum class Scaling : int32_t {
  kTensor,        ///< One float32 per tensor.
  kBlock1x128,    ///< A float32 power of two per 128 elements of a row.
  kBlock128x128,  ///< A float32 power of two per 128x128 tile.
  kMx,            ///< An E8M0 byte per 32 elements of a row.
  kNv,            ///< An E4M3 byte per 16 elements of a row, and a float32 per tensor.
  kNv2d,          ///< As kNv, with one value per 16x16 tile, repeated for each of its rows.
  kRow,           ///< Any float32 per row, stored as kBlock1x128: repeated for each 128 elements.
};

/// A quantization format. The valid ones are those of `kAllFormats`.
struct Format {
  Element element;
  Scaling scaling;

  friend constexpr bool operator==(Format, Format) = default;
};

inline constexpr Format kAllFormats[] = {
    {Element::kE4M3, Scaling::kTensor},       {Element::kE5M2, Scaling::kTensor},
    {Element::kE4M3, Scaling::kBlock1x128},   {Element::kE5M2, Scaling::kBlock1x128},
    {Element::kE4M3, Scaling::kBlock128x128}, {Element::kE5M2, Scaling::kBlock128x128},
    {Element::kE4M3, Scaling::kMx},           {Element::kE5M2, Scaling::kMx},
    {Element::kE2M1, Scaling::kNv},           {Element::kE2M1, Scaling::kNv2d},
    {Element::kE4M3, Scaling::kRow},          {Element::kE2M1, Scaling::kMx},
};

/// How the scale of a block is stored.
enum class BlockScale : int32_t { kNone, kFloat32, kE8M0, kE4M3 };

struct ScalingTraits {
  int32_t block_rows;
  int32_t block_length;  ///< Along a row. Without block scales, what kernels take at a time.
  BlockScale block_scale;
  bool has_tensor_scale;
};

// The tables are switches, which device code can read. They have no default, so the build fails
// until a new member has its row. Only a number that is no member gets past them.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"

NARROWBIT_INLINE constexpr ScalingTraits traits_of(Scaling scaling) {
  switch (scaling) {
    case Scaling::kTensor: return {1, 128, BlockScale::kNone, true};
    case Scaling::kRow:
    case Scaling::kBlock1x128: return {1, 128, BlockScale::kFloat32, false};
    case Scaling::kBlock128x128: return {128, 128, BlockScale::kFloat32, false};
    case Scaling::kMx: return {1, 32, BlockScale::kE8M0, false};
    case Scaling::kNv: return {1, 16, BlockScale::kE4M3, true};
    case Scaling::kNv2d: return {16, 16, BlockScale::kE4M3, true};
  }
  return {1, 1, BlockScale::kNone, false};
}

NARROWBIT_INLINE constexpr int codes_per_byte(Element element) {
  switch (element) {
    case Element::kE4M3:
    case Element::kE5M2: return 1;
    case Element::kE2M1: return 2;
  }
  return 1;
}

NARROWBIT_INLINE constexpr float max_value(Element element) {
  switch (element) {
    case Element::kE4M3: return 448.0F;
    case Element::kE5M2: return 57344.0F;
    case Element::kE2M1: return 6.0F;
  }
  return 0.0F;
}

#pragma GCC diagnostic pop

NARROWBIT_INLINE constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

NARROWBIT_INLINE constexpr bool is_block128(Scaling scaling) {
  return traits_of(scaling).block_scale == BlockScale::kFloat32;
}

NARROWBIT_INLINE constexpr bool is_nv(Scaling scaling) {
  return traits_of(scaling).block_scale == BlockScale::kE4M3;
}

NARROWBIT_INLINE constexpr bool has_tensor_scale(Scaling scaling) {
  return traits_of(scaling).has_tensor_scale;
}

NARROWBIT_INLINE constexpr int block_length(Scaling scaling) {
  return traits_of(scaling).block_length;
}

}  // namespace narrowbit
