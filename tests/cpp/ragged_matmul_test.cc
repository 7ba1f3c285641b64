#include <cuda_runtime_api.h>

#include <span>

#include "support/cuda_backend.h"
#include "support/fenced_copy.h"
#include "support/formats.h"
#include "support/ragged_problem.h"

namespace narrowbit::test {
namespace {

constexpr OperandKind pair_of(Format lhs, Format rhs, bool hadamard = false) {
  return {std::pair(lhs, rhs), hadamard};
}

/// One for each main loop of any back end.
constexpr OperandKind kMainKinds[] = {
    {.dtype = DType::kBfloat16},
    {.dtype = DType::kFloat16, .rhs_depth_last = true},
    pair_of(kFp8, kFp8),
    pair_of(kRowBlocks, kTileBlocks),
    pair_of(kRowBlocks, kRowBlocks),
    pair_of(kMxfp8, kMxfp8),
    pair_of(kNvfp4, kNvfp4Tiles, true),
};

constexpr OperandKind kOtherKinds[] = {
    {.dtype = DType::kFloat16},
    {.dtype = DType::kBfloat16, .rhs_depth_last = true},
    pair_of(kFp8Wide, kFp8),
    pair_of(kFp8, kFp8Wide),
    pair_of(kFp8Wide, kFp8Wide),
    pair_of(kFp8, kFp8, true),
    pair_of(kTileBlocks, kRowBlocksWide),
    pair_of(kRowBlocksWide, kTileBlocks, true),
    pair_of(kTileBlocks, kTileBlocksWide),
    pair_of(kMxfp8Wide, kMxfp8),
    pair_of(kMxfp8, kMxfp8Wide, true),
    pair_of(kNvfp4, kNvfp4),
    pair_of(kRowBlocks, kNvfp4),
    pair_of(kFp8, kMxfp8),
    pair_of(kMxfp8, kMxfp4),
};

struct RaggedBackend {
  const char* name;
  std::unique_ptr<Backend> (*make)();
  decltype(&cuda::plan_ragged_matmul) plan;
  decltype(&cuda::ragged_matmul) multiply;
};

constexpr RaggedBackend kRaggedBackends[] = {
    {"Cuda", make_cuda_backend, cuda::plan_ragged_matmul, cuda::ragged_matmul},
    {"Hopper", make_hopper_backend, hopper::plan_ragged_matmul, hopper::ragged_matmul},
};

using Setting = std::tuple<RaggedBackend, Ragged>;

class RaggedMatmulTest : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override {
    gpu_ = backend().make();
    if (!gpu_) GTEST_SKIP() << "This machine cannot run the back end " << backend().name;
  }

  static const RaggedBackend& backend() { return std::get<RaggedBackend>(GetParam()); }
  static Ragged ragged() { return std::get<Ragged>(GetParam()); }
  Backend& gpu() { return *gpu_; }

  /// The workspace starts as NaN in any type.
  RaggedMatmulArgs upload(const RaggedProblem& problem) {
    RaggedMatmulArgs args = problem.upload(gpu());
    args.workspace_bytes = backend().plan(args).workspace_bytes;
    args.workspace = gpu().upload(Bytes(args.workspace_bytes, 0xFF));
    return args;
  }

  void expect_accurate(RaggedCase description, std::span<const OperandKind> kinds = kMainKinds) {
    for (const OperandKind& kind : kinds) {
      description.kind = kind;
      SCOPED_TRACE(description);
      const RaggedProblem problem(description);
      const RaggedMatmulArgs args = upload(problem);
      ASSERT_TRUE(succeeded(backend().multiply(args, nullptr)));
      ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
      EXPECT_TRUE(problem.accepts(gpu().download(args.out)));
    }
  }

 private:
  std::unique_ptr<Backend> gpu_;
};

TEST_P(RaggedMatmulTest, MultipliesGroupsOfAwkwardSizes) {
  expect_accurate({ragged(), awkward_division(), 200, 264});
}

TEST_P(RaggedMatmulTest, MultipliesEveryPairOfFormats) {
  expect_accurate({ragged(), {{130, 0, 37}, 170}, 147, 136}, kOtherKinds);
}

TEST_P(RaggedMatmulTest, CoversOddAndEvenNumbersOfTiles) {
  expect_accurate({ragged(), {{128}, 128}, 128, 256});
  expect_accurate({ragged(), {{256}, 256}, 256, 512});
  expect_accurate({ragged(), {{384, 100}, 484}, 384, 520});
}

TEST_P(RaggedMatmulTest, CoversMoreTilesThanTheGpuHoldsAtOnce) {
  if (ragged() == Ragged::kRows) {
    expect_accurate({ragged(), {{3000, 0, 129, 5500, 4700}, 13500}, 136, 264});
  } else {
    Division division{{}, 3000};
    for (int i = 0; i < 36; ++i) division.sizes.push_back(i % 7 == 3 ? 0 : i * 53 % 170);
    expect_accurate({ragged(), division, 260, 264});
  }
}

TEST_P(RaggedMatmulTest, MultipliesWideOperandsAndLongGroups) {
  expect_accurate({ragged(), {{20, 9}, 29}, 2200, 24});
  expect_accurate({ragged(), {{2200, 9}, 2209}, 24, 24});
}

TEST_P(RaggedMatmulTest, HandlesHundredsOfGroups) {
  for (const int count : {128, 300}) expect_accurate({ragged(), sparse_division(count), 24, 16});
}

TEST_P(RaggedMatmulTest, WritesEveryDTypeAtAnyWidth) {
  for (const DType dtype : kDTypes) {
    for (const int64_t columns : {1, 70, 76, 88, 259}) {
      expect_accurate({ragged(), {{67, 0, 21}, 93}, 37, columns, dtype});
    }
  }
}

// Hopper stores such rows by a rule that turns on how far they reach into a chunk, a panel and a
// tile, and on where they start.
TEST_P(RaggedMatmulTest, WritesUnalignedRowsThatEndAnywhereInATile) {
  const OperandKind kinds[] = {{.dtype = DType::kBfloat16}, pair_of(kMxfp8, kMxfp8)};
  for (const DType dtype : {DType::kBfloat16, DType::kFloat32}) {
    for (const int64_t columns : {3, 7, 9, 15, 31, 63, 65, 121, 127, 129, 249, 255, 257, 510}) {
      expect_accurate({ragged(), {{3, 141, 0, 9}, 155}, 141, columns, dtype}, kinds);
    }
  }
}

TEST_P(RaggedMatmulTest, ClampsSizesAndZeroesWhatNoGroupCovers) {
  for (const Division& division : degenerate_divisions()) {
    expect_accurate({ragged(), division, 40, 24});
  }
}

TEST_P(RaggedMatmulTest, AcceptsOperandsOfNoWidth) {
  expect_accurate({ragged(), {{5, 140}, 150}, 0, 24});
  expect_accurate({ragged(), {{5, 140}, 150}, 24, 0});
}

TEST_P(RaggedMatmulTest, KeepsANanInItsOwnGroup) {
  expect_accurate({.ragged = ragged(),
                   .division = {{21, 30, 0, 150}, 210},
                   .lhs_columns = 40,
                   .out_columns = 24,
                   .nan_group = 1});
}

TEST_P(RaggedMatmulTest, AccumulatesFastWithinTheBoundAtSmallDepth) {
  expect_accurate(
      {ragged(), {{250, 0, 70}, 330}, 256, 264, DType::kFloat32, true},
      std::array{pair_of(kFp8, kFp8), pair_of(kFp8Wide, kFp8), pair_of(kMxfp8, kMxfp8)});
}

TEST_P(RaggedMatmulTest, TouchesNothingBeforeItsOperands) {
  const RaggedProblem problem({ragged(), {{300, 0, 5, 258}, 700}, 139, 261});
  RaggedMatmulArgs args = upload(problem);
  auto& operands = std::get<ValueOperands>(args.operands);
  const FencedCopy lhs(operands.lhs);
  const FencedCopy rhs(operands.rhs);
  operands.lhs.data = lhs.data();
  operands.rhs.data = rhs.data();
  ASSERT_TRUE(succeeded(backend().multiply(args, nullptr)));
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  EXPECT_TRUE(problem.accepts(gpu().download(args.out)));
}

TEST_P(RaggedMatmulTest, ChecksItsArguments) {
  RaggedMatmulArgs args = upload(RaggedProblem({ragged(), {{5, 3}, 8}, 8, 8}));
  args.groups.sizes = nullptr;
  EXPECT_EQ(backend().multiply(args, nullptr).code(), Status::Code::kInvalidArgument);
}

/// Runs what `enqueue(stream)` enqueues as a graph, which is captured once.
class Graph {
 public:
  template <typename Enqueue>
  explicit Graph(const Enqueue& enqueue) {
    EXPECT_EQ(cudaStreamCreate(&stream_), cudaSuccess);
    EXPECT_EQ(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), cudaSuccess);
    EXPECT_TRUE(succeeded(enqueue(stream_)));
    EXPECT_EQ(cudaStreamEndCapture(stream_, &graph_), cudaSuccess);
    EXPECT_EQ(cudaGraphInstantiate(&executable_, graph_, 0), cudaSuccess);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() {
    cudaGraphExecDestroy(executable_);
    cudaGraphDestroy(graph_);
    cudaStreamDestroy(stream_);
  }

  void replay() {
    ASSERT_EQ(cudaGraphLaunch(executable_, stream_), cudaSuccess);
    ASSERT_EQ(cudaStreamSynchronize(stream_), cudaSuccess);
  }

 private:
  cudaStream_t stream_ = nullptr;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
};

/// Casts `input` into `out`, a banded operand of `args`, with current scaling.
Status cast_operand(const RaggedMatmulArgs& args, const ConstView& input, const ScaledView& out,
                    float* amaxes, cudaStream_t stream) {
  const bool rowwise = args.ragged == Ragged::kRows;
  AmaxArgs search{.input = input, .groups = args.groups};
  float*& transformed = rowwise ? search.hadamard_rowwise : search.hadamard_columnwise;
  (out.hadamard ? transformed : search.plain) = amaxes;
  NARROWBIT_RETURN_IF_ERROR(cuda::amax(search, stream));
  QuantizeArgs cast{.input = input, .groups = args.groups};
  (rowwise ? cast.rowwise : cast.columnwise) = Cast{out, amaxes};
  return cuda::quantize(cast, stream);
}

TEST_P(RaggedMatmulTest, ReplaysWithItsCastsInAGraphOnOtherSizes) {
  const std::vector<int32_t> all_sizes[] = {{100, 100, 100}, {0, 299, 1}, {129, 0, 171}};
  for (const OperandKind& kind : kMainKinds) {
    RaggedCase description{.ragged = ragged(),
                           .division = {all_sizes[0], 300},
                           .lhs_columns = 72,
                           .out_columns = 40,
                           .kind = kind};
    const RaggedProblem captured(description);
    RaggedMatmulArgs args = upload(captured);
    int32_t* const sizes = gpu().upload(all_sizes[0]);
    args.groups.sizes = sizes;
    const ConstView lhs = gpu().upload(captured.lhs());
    const ConstView rhs = gpu().upload(captured.rhs());
    auto* const amaxes = gpu().poisoned<float>(args.groups.count);
    Graph graph([&](cudaStream_t stream) {
      if (const auto* const casts = std::get_if<ScaledOperands>(&args.operands)) {
        NARROWBIT_RETURN_IF_ERROR(cast_operand(args, lhs, casts->lhs, amaxes, stream));
        if (ragged() == Ragged::kDepth) {
          NARROWBIT_RETURN_IF_ERROR(cast_operand(args, rhs, casts->rhs, amaxes, stream));
        }
      }
      return backend().multiply(args, stream);
    });
    for (const std::vector<int32_t>& now : all_sizes) {
      description.division.sizes = now;
      SCOPED_TRACE(description);
      ASSERT_EQ(cudaMemcpy(sizes, now.data(), now.size() * sizeof(int32_t), cudaMemcpyDefault),
                cudaSuccess);
      graph.replay();
      EXPECT_TRUE(RaggedProblem(description).accepts(gpu().download(args.out)));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, RaggedMatmulTest,
                         testing::Combine(testing::ValuesIn(kRaggedBackends),
                                          testing::Values(Ragged::kRows, Ragged::kDepth)),
                         [](const testing::TestParamInfo<Setting>& info) {
                           const bool rows = std::get<Ragged>(info.param) == Ragged::kRows;
                           return std::string(std::get<RaggedBackend>(info.param).name) +
                                  (rows ? "Rows" : "Depth");
                         });

}  // namespace
}  // namespace narrowbit::test
