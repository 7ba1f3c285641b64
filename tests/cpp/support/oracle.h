// The ops, one element at a time. They rest on the scalar rules, which have tests of their own.
#pragma once

#include <cstdint>
#include <vector>

#include "narrowbit/tensor.h"
#include "support/array.h"
#include "support/division.h"

namespace narrowbit::test {

/// The buffers of a ScaledView, on the host.
struct Quantized {
  Format format;
  bool hadamard;
  Shape shape;
  Bytes codes;
  Bytes scales;
  std::vector<float> tensor_scales;

  [[nodiscard]] ScaledLayout layout() const { return {format, shape}; }
};

/// The settings of a Cast.
struct CastOptions {
  Format format;
  bool hadamard = false;
  bool stochastic = false;
  uint32_t stream = 0;
  int32_t margin = 0;
  float amax_factor = 1.0F;  ///< Makes the amax stale, as in delayed scaling.
};

namespace oracle {

/// One per tensor, after the Hadamard transform along rows if `hadamard`.
std::vector<float> amax(const Array& input, bool hadamard);

/// One for each row of each matrix, likewise.
std::vector<float> row_amax(const Array& input, bool hadamard);

/// What `Cast::amax` and `Cast::seed` hold in `quantize`. They are empty if the cast needs none.
std::vector<float> cast_amax(const Array& input, const CastOptions& options);
std::vector<uint32_t> cast_seed(const Array& input, const CastOptions& options);

/// The rowwise cast.
Quantized quantize(const Array& input, const CastOptions& options);

/// One per group, as `amax` gives it for the group alone or for its transpose.
std::vector<float> group_amax(const Array& input, const Division& division, bool columnwise,
                              bool hadamard);

/// The `RowAmax` of a banded copy.
std::vector<float> group_row_amax(const Array& input, const Division& division, bool columnwise,
                                  bool hadamard);

/// The banded copy, put together from the cast of each group alone. Every byte that belongs to no
/// group is `filler`.
Quantized quantize_groups(const Array& input, const Division& division, bool columnwise,
                          const CastOptions& options, uint8_t filler);

/// The whole padded matrices in float32. Empty tensor scales are left out.
Array dequantize(const Quantized& input);

}  // namespace oracle
}  // namespace narrowbit::test
