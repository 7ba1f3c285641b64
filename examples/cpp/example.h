// The two jobs of the example, which cpu.cc and gpu.cc each do with narrowbit.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "narrowbit/attention.h"
#include "narrowbit/status.h"
#include "narrowbit/tensor.h"

namespace example {

namespace nb = narrowbit;

using Floats = std::vector<float>;
using Bfloat16s = std::vector<uint16_t>;

/// The shape of every input and result: 64 tokens of 64 features.
inline constexpr int64_t kSize = 64;
inline constexpr nb::Shape kShape{.rows = kSize, .columns = kSize};

inline constexpr nb::Format kFp8{nb::Element::kE4M3, nb::Scaling::kTensor};

inline constexpr nb::AttentionSpec kCausalHead{.batch = 1,
                                               .queries = kSize,
                                               .keys = kSize,
                                               .query_heads = 1,
                                               .key_heads = 1,
                                               .key_width = kSize,
                                               .value_width = kSize,
                                               .window_right = 0,
                                               .scale = 0.125F};

inline void require(const nb::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

namespace cpu {
/// x * w^T, with both cast to FP8.
Floats multiply(const Bfloat16s& x, const Bfloat16s& w);
Bfloat16s attend(const Bfloat16s& query, const Bfloat16s& key, const Bfloat16s& value);
}  // namespace cpu

namespace gpu {
/// 90 for compute capability 9.0, and 0 if there is no GPU.
int capability();
Floats multiply(const Bfloat16s& x, const Bfloat16s& w);
Bfloat16s attend(const Bfloat16s& query, const Bfloat16s& key, const Bfloat16s& value);
}  // namespace gpu

}  // namespace example
