#include "narrowbit/rotary.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <string>

namespace narrowbit {
namespace {

alignas(kBufferAlignment) constexpr double kFrequency = 0.7;
constexpr int32_t kPosition = 1 << 20;

/// One token with a query, a key and a value of two features.
struct Token {
  alignas(kBufferAlignment) float x[6] = {1, 0, 0, 2, 3, 4};
  alignas(kBufferAlignment) float query[2] = {};
  alignas(kBufferAlignment) float key[2] = {};
  alignas(kBufferAlignment) float value[2] = {};
  RotateArgs args{{.x = {x, DType::kFloat32, {1, 1, 1, 6}},
                   .members = 3,
                   .features = 2,
                   .splits = true,
                   .rotation = {.pairs = 1, .frequencies = &kFrequency, .positions = &kPosition}},
                  {query, key, value}};
};

TEST(RotaryTest, TurnsQueriesAndKeysExactlyAtAFarPosition) {
  Token token;  // NOLINT(misc-const-correctness): the call writes to it.
  ASSERT_TRUE(cpu::rotate(token.args, {}).ok());
  EXPECT_NEAR(token.query[1], std::sin(kPosition * kFrequency), 1e-6);
  EXPECT_NEAR(token.key[1], 2 * std::cos(kPosition * kFrequency), 1e-6);
  EXPECT_EQ(token.value[1], 4);
}

TEST(RotaryTest, RefusesHeadsThatDoNotFit) {
  const auto expect_refused = [](const auto& change, const char* words) {
    Token token;
    change(token.args);
    const Status status = cpu::rotate(token.args, {});
    EXPECT_NE(status.message().find(words), std::string::npos) << status.message();
  };
  expect_refused([](RotateArgs& args) { args.heads.members = 4; }, "whole groups");
  expect_refused([](RotateArgs& args) { args.heads.rotation.offset = 1; }, "within the 2 features");
  expect_refused([](RotateArgs& args) { args.out.key = nullptr; }, "null key");
}

}  // namespace
}  // namespace narrowbit
