// What the GPU back ends say of a call of attention before they run it. This needs no GPU.
#include <gmock/gmock.h>

#include "support/attention_cases.h"
#include "support/backend.h"

namespace narrowbit::test {
namespace {

TEST(CudaAttentionTest, SaysWhatItCannotServe) {
  const AttentionSpec served = with_widths(make_case(2, {8, 8}, {2, 1}, kCausal), {64, 64}).spec;
  const auto refusal = [&](const auto& change) {
    AttentionSpec spec = served;
    change(spec);
    return cuda::check_attention(spec).message();
  };
  EXPECT_TRUE(succeeded(cuda::check_attention(served)));
  EXPECT_EQ(refusal([](AttentionSpec& spec) { spec.dtype = DType::kFloat32; }), "");
  EXPECT_THAT(refusal([](AttentionSpec& spec) { spec.value_width = 20; }),
              testing::HasSubstr("multiples of 8"));
  EXPECT_THAT(refusal([](AttentionSpec& spec) {
                spec.deterministic = true;
                spec.bias = spec.bias_grad = {1, 2, 8, 8};
              }),
              testing::HasSubstr("give it the full shape"));
}

TEST(CudaAttentionTest, HopperReservesCopiesInTf32OnlyForSegments) {
  const auto bytes = [](Pass pass, Segments segments, Positions positions) {
    AttentionSpec spec =
        with_widths(make_case(2, {512, 512}, {2, 2}, kCausal, segments, positions), {256, 256})
            .spec;
    spec.dtype = DType::kFloat32;
    spec.allows_tf32 = true;
    return hopper::attention_workspace_bytes(spec, pass);
  };
  constexpr int64_t kArrayBytes = int64_t{2} * 512 * 2 * 256 * sizeof(float);
  for (const auto& [pass, copies] : {std::pair{Pass::kForward, 2}, {Pass::kBackward, 4}}) {
    const int64_t with_positions = bytes(pass, Segments::kNone, Positions::kLastQueries);
    EXPECT_LT(with_positions, kArrayBytes / 8);
    EXPECT_EQ(bytes(pass, Segments::kScattered, Positions::kLastQueries) - with_positions,
              copies * kArrayBytes);
  }
}

}  // namespace
}  // namespace narrowbit::test
