// Multiplies in FP8 and runs causal attention, on the CPU and on a GPU if there is one.
// The exit status is 1 if a result is far from that of plain float arithmetic.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <random>

#include "example.h"

namespace example {
namespace {

Bfloat16s random_matrix(uint32_t seed) {
  std::mt19937 bits(seed);
  std::normal_distribution<float> normal;
  Bfloat16s values(kShape.size());
  std::ranges::generate(values, [&] { return std::bit_cast<uint32_t>(normal(bits)) >> 16; });
  return values;
}

Floats widen(const Bfloat16s& values) {
  Floats wide;
  for (const uint32_t value : values) wide.push_back(std::bit_cast<float>(value << 16));
  return wide;
}

float dot(const Floats& lhs, int64_t lhs_row, const Floats& rhs, int64_t rhs_row) {
  const float* row = &lhs[lhs_row * kSize];
  return std::inner_product(row, row + kSize, &rhs[rhs_row * kSize], 0.0F);
}

Floats plain_product(const Floats& x, const Floats& w) {
  Floats out;
  for (int64_t i = 0; i < kShape.size(); ++i) out.push_back(dot(x, i / kSize, w, i % kSize));
  return out;
}

Floats plain_attention(const Floats& query, const Floats& key, const Floats& value) {
  Floats out(kShape.size());
  for (int64_t q = 0; q < kSize; ++q) {
    float total = 0;
    for (int64_t k = 0; k <= q; ++k) {
      const float weight = std::exp(kCausalHead.scale * dot(query, q, key, k));
      for (int64_t i = 0; i < kSize; ++i) out[q * kSize + i] += weight * value[k * kSize + i];
      total += weight;
    }
    for (int64_t i = 0; i < kSize; ++i) out[q * kSize + i] /= total;
  }
  return out;
}

void compare(const char* name, const Floats& found, const Floats& expected, float bound) {
  float difference = 0;
  float norm = 0;
  for (int64_t i = 0; i < kShape.size(); ++i) {
    difference = std::hypot(difference, found[i] - expected[i]);
    norm = std::hypot(norm, expected[i]);
  }
  std::cout << "  " << name << ": relative error " << difference / norm << '\n';
  if (!(difference <= bound * norm)) throw std::runtime_error("The error is too large.");
}

void run(decltype(cpu::multiply) multiply, decltype(cpu::attend) attend) {
  const Bfloat16s a = random_matrix(1);
  const Bfloat16s b = random_matrix(2);
  const Bfloat16s c = random_matrix(3);
  compare("FP8 matmul", multiply(a, b), plain_product(widen(a), widen(b)), 0.05F);
  compare("attention", widen(attend(a, b, c)), plain_attention(widen(a), widen(b), widen(c)),
          0.005F);
}

}  // namespace
}  // namespace example

int main() try {
  std::cout << "CPU\n";
  example::run(example::cpu::multiply, example::cpu::attend);
#ifdef EXAMPLE_HAS_CUDA
  if (const int capability = example::gpu::capability()) {
    std::cout << "sm_" << capability << " GPU\n";
    example::run(example::gpu::multiply, example::gpu::attend);
  } else {
    std::cout << "No GPU was found.\n";
  }
#endif
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
