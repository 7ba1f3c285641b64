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
};

/// A quantization format. kE2M1 goes with kNv and kNv2d; the FP8 elements go with the rest.
struct Format {
  Element element;
  Scaling scaling;

  friend constexpr bool operator==(Format, Format) = default;
};

NARROWBIT_INLINE constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

NARROWBIT_INLINE constexpr int codes_per_byte(Element element) {
  return element == Element::kE2M1 ? 2 : 1;
}

NARROWBIT_INLINE constexpr bool is_block128(Scaling scaling) {
  return scaling == Scaling::kBlock1x128 || scaling == Scaling::kBlock128x128;
}

NARROWBIT_INLINE constexpr bool is_nv(Scaling scaling) {
  return scaling == Scaling::kNv || scaling == Scaling::kNv2d;
}

NARROWBIT_INLINE constexpr bool has_tensor_scale(Scaling scaling) {
  return scaling == Scaling::kTensor || is_nv(scaling);
}

/// The length of a block along a row; meaningless for kTensor.
NARROWBIT_INLINE constexpr int block_length(Scaling scaling) {
  if (is_nv(scaling)) return 16;
  return scaling == Scaling::kMx ? 32 : 128;
}

}  // namespace narrowbit
