#include <cstddef>
#include <numeric>

#include "example.h"
#include "narrowbit/amax.h"
#include "narrowbit/dequantize.h"
#include "narrowbit/quantize.h"

namespace example::cpu {
namespace {

/// A real program hands the tasks to its thread pool.
void serially(int64_t count, const std::function<void(int64_t)>& task) {
  for (int64_t i = 0; i < count; ++i) task(i);
}

Floats round_to_fp8(const Bfloat16s& values) {
  const nb::ConstView input{values.data(), nb::DType::kBfloat16, kShape};
  float amax = 0;
  require(nb::cpu::amax({.input = input, .plain = &amax}, serially));

  std::vector<uint8_t> codes(nb::ScaledLayout(kFp8, kShape).code_bytes());
  float scale = 0;
  const nb::ScaledView fp8{
      .format = kFp8, .shape = kShape, .codes = codes.data(), .tensor_scales = &scale};
  require(nb::cpu::quantize({.input = input, .rowwise = nb::Cast{fp8, &amax}}, serially));

  Floats rounded(kShape.size());
  require(nb::cpu::dequantize({fp8, {rounded.data(), nb::DType::kFloat32, kShape}}, serially));
  return rounded;
}

}  // namespace

// A CPU has no FP8 unit and the API no CPU matmul, so this multiplies the decoded values.
Floats multiply(const Bfloat16s& x, const Bfloat16s& w) {
  const Floats lhs = round_to_fp8(x);
  const Floats rhs = round_to_fp8(w);
  Floats out;
  for (auto row = lhs.begin(); row != lhs.end(); row += kSize) {
    for (auto column = rhs.begin(); column != rhs.end(); column += kSize) {
      out.push_back(std::inner_product(row, row + kSize, column, 0.0F));
    }
  }
  return out;
}

Bfloat16s attend(const Bfloat16s& query, const Bfloat16s& key, const Bfloat16s& value) {
  const int64_t bytes = nb::cpu::attention_workspace_bytes(kCausalHead, nb::Pass::kForward);
  std::vector<std::byte> workspace(bytes);
  Bfloat16s out(kShape.size());
  Floats log_sum_exp(kSize);
  const nb::AttentionInputs inputs{.spec = kCausalHead,
                                   .query = query.data(),
                                   .key = key.data(),
                                   .value = value.data(),
                                   .workspace = workspace.data(),
                                   .workspace_bytes = bytes};
  require(nb::cpu::attention(
      {.inputs = inputs, .out = out.data(), .log_sum_exp = log_sum_exp.data()}, serially));
  return out;
}

}  // namespace example::cpu
