#include "core/fused_checks.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <string>

namespace narrowbit {
namespace {

/// No check reads a buffer, so one serves for all.
alignas(kBufferAlignment) float buffer[8];

const ConstView kInput{buffer, DType::kFloat32, {1, 1, 2, 4}};
const Normalized kNorm{kInput, buffer, nullptr, nullptr, buffer};

void expect_refused(const Status& status, const char* words) {
  EXPECT_NE(status.message().find(words), std::string::npos) << status.message();
}

Status check_source(const Source& source) {
  FusedArgs args;
  args.source = source;
  return check(args);
}

TEST(FusedChecks, RefuseAnUnsoundNorm) {
  EXPECT_TRUE(check(NormArgs{kNorm}).ok());
  expect_refused(check(NormArgs{kNorm, -1.0F}), "epsilon is -1");
  expect_refused(check(NormArgs{kNorm, 0.0F, buffer + 1}), "align the buffer");
  expect_refused(check(NormArgs{{kInput}}), "null scale");
  expect_refused(check(NormArgs{{{buffer, DType::kFloat32, {1, 1, 2, 0}}}}), "takes from 1 to");
  expect_refused(check(NormGradArgs{kNorm, buffer, buffer}), "scale_sums has null data");
  expect_refused(
      check(NormGradArgs{kNorm, buffer, buffer, buffer, nullptr, nullptr, buffer, buffer}),
      "bias_sums has null data");
  expect_refused(check(NormArgs{{kInput, buffer, nullptr, nullptr, buffer, DType{7}}}),
                 "parameter_dtype 7");

  FusedArgs args;
  args.source = kNorm;
  args.norm_epsilon = -1.0F;
  expect_refused(check(args), "epsilon is -1");
  args.source = Activated{kInput, {}};
  expect_refused(check(args), "the source is no norm");
}

TEST(FusedChecks, RefuseAnUnsoundActivation) {
  const ConstView odd{buffer, DType::kFloat32, {1, 1, 1, 3}};
  EXPECT_TRUE(check_source(Activated{odd, {}}).ok());
  expect_refused(check_source(Activated{odd, {.gated = true}}), "an even number of columns");
  expect_refused(check_source(Activated{kInput, {.alpha = 2.0F}}), "only kSilu");
  expect_refused(check_source(Activated{kInput, {.limit = 0.0F}}), "make it positive");
  expect_refused(check_source(Activated{kInput, {.offset = 1.0F}}), "set gated too");
  expect_refused(check_source(ActivationGrad{{kInput, {}}}), "null dy");
}

TEST(FusedChecks, RefuseUnsoundHeads) {
  Heads heads{{nullptr, DType::kBfloat16, {1, 2, 5, 24}}, 3, 8, true};
  const SplitHeads<const void> dy{buffer, buffer, buffer};
  EXPECT_TRUE(check_source(HeadsGrad{heads, dy}).ok());
  EXPECT_EQ(matrix_of(HeadsGrad{heads, dy}).shape, (Shape{1, 1, 10, 24}));
  expect_refused(check_source(HeadsGrad{heads, {buffer, buffer}}), "null value");
  heads.scales = buffer;
  expect_refused(check_source(HeadsGrad{heads, dy}), "heads with a norm");
}

TEST(FusedChecks, RefuseCeilingsThatDoNotFitTheSource) {
  FusedArgs args;
  args.source = Activated{kInput, {}};
  args.x_ceilings = buffer;
  EXPECT_TRUE(check(args).ok());
  args.source = ActivationGrad{{kInput, {}}, buffer};
  expect_refused(check(args), "dy_ceilings too");
  args.dy_ceilings = buffer;
  EXPECT_TRUE(check(args).ok());
  args.source = kNorm;
  expect_refused(check(args), "serve only an activation");
}

TEST(FusedChecks, RefuseUnsoundRowsOfExperts) {
  constexpr int32_t kIndices[] = {1, 0, 1};
  const Gathered gathered{kInput, kIndices, 3};
  EXPECT_TRUE(check_source(gathered).ok());
  expect_refused(check_source(Gathered{kInput, nullptr, 3}), "null indices");
  expect_refused(check_source(Gathered{{buffer, DType::kFloat32, {2, 1, 1, 4}}}), "single matrix");

  FusedArgs args;
  args.source = gathered;
  args.groups = Groups{kIndices, 3, 2};
  expect_refused(check(args), "its groups divide");
  args.groups = Groups{kIndices, 3, 3};
  EXPECT_TRUE(check(args).ok());
  args.weight_grads = buffer;
  expect_refused(check(args), "with row_weights");
  args.values = buffer;
  expect_refused(check(args), "values is given with groups");
}

}  // namespace
}  // namespace narrowbit
