#include "core/checks.h"
#include "support/backend.h"
#include "support/formats.h"
#include "support/minifloat.h"

namespace narrowbit::test {
namespace {

class AmaxTest : public BackendTest {
 protected:
  /// Asks for every combination of results, since each may take a path of its own.
  void expect_oracle_amax(const Array& input) {
    const std::vector<float> expected[] = {oracle::amax(input, false), oracle::amax(input, true),
                                           oracle::amax(input.transposed(), true)};
    const ConstView view = backend().upload(input);
    const int64_t tensors = input.shape.tensors;
    for (int wanted = 0; wanted < 8; ++wanted) {
      float* results[3] = {};
      for (int i = 0; i < 3; ++i) {
        if ((wanted >> i & 1) != 0) results[i] = backend().poisoned<float>(tensors);
      }
      ASSERT_TRUE(succeeded(backend().amax({view, results[0], results[1], results[2]})));
      for (int i = 0; i < 3; ++i) {
        if (results[i] == nullptr) continue;
        EXPECT_TRUE(identical(backend().download<float>(results[i], tensors), expected[i]))
            << input.dtype << ' ' << input.shape << ", result " << i << " of set " << wanted;
      }
    }
  }
};

TEST_P(AmaxTest, MatchesTheOracleOnAwkwardShapes) {
  for (const DType dtype : kDTypes) {
    for (const Shape& shape : kAwkwardShapes) expect_oracle_amax(Array::normal(dtype, shape));
  }
}

TEST_P(AmaxTest, FindsThatOfEachRowOfEitherCopy) {
  for (size_t i = 0; i < kAwkwardShapes.size(); ++i) {
    const Array input = Array::varied(kDTypes[i % kDTypes.size()], kAwkwardShapes[i]);
    for (const bool hadamard : {false, true}) {
      SCOPED_TRACE(testing::Message() << input.shape << ", hadamard " << hadamard);
      const std::vector<float> of_rows = oracle::row_amax(input, hadamard);
      const std::vector<float> of_columns = oracle::row_amax(input.transposed(), !hadamard);
      const AmaxArgs args{
          .input = backend().upload(input),
          .rowwise = {backend().poisoned<float>(std::ssize(of_rows)), hadamard},
          .columnwise = {backend().poisoned<float>(std::ssize(of_columns)), !hadamard}};
      ASSERT_TRUE(succeeded(backend().amax(args)));
      EXPECT_TRUE(
          identical(backend().download<float>(args.rowwise.amax, std::ssize(of_rows)), of_rows));
      EXPECT_TRUE(identical(backend().download<float>(args.columnwise.amax, std::ssize(of_columns)),
                            of_columns));
    }
  }
}

TEST_P(AmaxTest, SeesEitherEndOfATensorAndNothingOfTheNext) {
  Array input = Array::normal(DType::kBfloat16, {3, 1, 301, 257});
  const int64_t size = input.shape.size() / 3;
  input.values[size - 1] = -64.0F;
  input.values[2 * size] = 128.0F;
  expect_oracle_amax(input);
}

TEST_P(AmaxTest, KeepsSubnormals) {
  for (const DType dtype : kDTypes) {
    expect_oracle_amax(Array::normal(dtype, {1, 1, 130, 260}, subnormal_scale(dtype) / 4));
  }
}

TEST_P(AmaxTest, LeavesNonFiniteValuesOut) {
  for (const DType dtype : kDTypes) {
    Array input = Array::normal(dtype, {3, 1, 20, 150});
    input.values[7] = -kInfinity;
    input.values[3001] = kInfinity;
    input.values[5999] = kNan;
    expect_oracle_amax(input);
    expect_oracle_amax({dtype, {1, 1, 1, 3}, {kNan, kInfinity, -kInfinity}});
  }
  // These are finite, but most of their transforms are not.
  Array huge = Array::normal(DType::kFloat32, {1, 1, 16, 32});
  for (float& value : huge.values) value = std::copysign(0x1.8p127F, value);
  expect_oracle_amax(huge);
}

TEST_P(AmaxTest, ChecksItsArguments) {
  EXPECT_EQ(backend().amax({{nullptr, DType::kFloat32, {1, 1, 4, 4}}}).code(),
            Status::Code::kInvalidArgument);
}

NARROWBIT_TEST_ON_ALL_BACKENDS(AmaxTest);

}  // namespace
}  // namespace narrowbit::test
