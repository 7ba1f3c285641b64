// Both passes of attention on every back end, against the oracle.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <random>
#include <string_view>
#include <thread>

#include "support/attention_cases.h"
#include "support/attention_oracle.h"
#include "support/backend.h"

namespace narrowbit::test {
namespace {

using Cases = std::vector<AttentionCase>;

constexpr Pair kNarrow{128, 0};
constexpr Pair kHopperWidths[] = {{128, 128}, {64, 64}, {192, 128}, {128, 64}, {256, 256}};

/// Gives the cases each of Hopper's widths in turn, and makes every third deterministic.
Cases across_kernels(Cases cases) {
  for (size_t i = 0; i < cases.size(); ++i) {
    cases[i] = with_widths(cases[i], kHopperWidths[i % std::size(kHopperWidths)]);
    AttentionSpec& spec = cases[i].spec;
    spec.deterministic = i % 3 == 2;
    // Only a bias gradient that is not broadcast can be deterministic on a GPU.
    if (spec.deterministic && spec.bias_grad.size() != 0) {
      spec.bias_grad = {spec.batch, spec.query_heads, spec.queries, spec.keys};
    }
  }
  return cases;
}

/// Bit i of `full` says that axis i is not broadcast.
PairShape broadcast(const AttentionSpec& spec, uint32_t full) {
  const auto extent = [&](int axis, int64_t size) { return (full >> axis & 1) != 0 ? size : 1; };
  return {extent(0, spec.batch), extent(1, spec.query_heads), extent(2, spec.queries),
          extent(3, spec.keys)};
}

/// What a back end may not refuse.
bool promises(std::string_view backend, const AttentionSpec& spec) {
  if (backend == "Cpu") return true;
  if (spec.scale <= 0) return false;
  const bool sums_bias_grad =
      spec.bias_grad.size() > 0 && spec.bias_grad.size() < broadcast(spec, 0b1111).size();
  return spec.key_width % 8 == 0 && spec.value_width % 8 == 0 &&
         (!spec.deterministic || !sums_bias_grad);
}

struct Trial {
  explicit Trial(const AttentionCase& description) : problem(description), oracle(problem) {}

  AttentionProblem problem;
  AttentionOracle oracle;
};

class AttentionTest : public BackendTest {
 protected:
  /// Runs the cases that the back end serves. Those that are not float32 get each of its dtypes in
  /// turn.
  void check(const Cases& cases) {
    const Cases served = select(cases);
    if (served.empty() && !HasFailure()) GTEST_SKIP() << GetParam() << " lacks this feature";

    // The oracles take most of the time, so they run ahead on other threads.
    const size_t lead = std::clamp(std::thread::hardware_concurrency(), 1U, 16U);
    std::vector<std::future<Trial>> trials;
    int failures = 0;
    for (size_t i = 0; i < served.size(); ++i) {
      while (trials.size() < std::min(served.size(), i + lead)) {
        trials.push_back(
            std::async(std::launch::async, [next = served[trials.size()]] { return Trial(next); }));
      }
      try {
        const std::string faults = find_faults(trials[i].get());
        // Details of the first few are enough, and keep a log short.
        if (!faults.empty()) ADD_FAILURE() << served[i] << (++failures <= 3 ? faults : "");
      } catch (const std::runtime_error& error) {
        FAIL() << served[i] << "\n  " << error.what();
      }
    }
  }

 private:
  Cases select(const Cases& cases) {
    const size_t dtypes = std::string_view(GetParam().name) == "Cpu" ? 3 : 2;
    Cases served;
    for (size_t i = 0; i < cases.size(); ++i) {
      AttentionCase description = cases[i];
      // The second term keeps the dtype out of step with the loops that made the cases.
      if (description.spec.dtype != DType::kFloat32) {
        description.spec.dtype = static_cast<DType>((i + i / 6) % dtypes);
      }
      const Status status = backend().check_attention(description.spec);
      if (status.ok()) {
        served.push_back(description);
      } else if (promises(GetParam().name, description.spec)) {
        ADD_FAILURE() << description << "\n  is refused: " << status.message();
      }
    }
    return served;
  }

  static std::string find_faults(const Trial& trial) {
    const auto run = [&] { return run_attention(*GetParam().make(), trial.problem); };
    const AttentionResults<float> results = run();
    std::string faults = trial.oracle.faults(results);
    if (trial.problem.spec.deterministic && faults.empty() && run() != results) {
      return "\n  a second run gives other results";
    }
    return faults;
  }
};

TEST_P(AttentionTest, EveryKernel) {
  Cases cases;
  for (const Pair& widths : kHopperWidths) {
    for (const bool deterministic : {false, true}) {
      for (AttentionCase description :
           {make_case(1, {150, 290}, {2, 2}, kEverything),
            make_case(1, {397, 397}, {2, 1}, kCausal), make_case(1, {300, 300}, {4, 1}, kNarrow)}) {
        description.spec.deterministic = deterministic;
        cases.push_back(with_widths(description, widths));
      }
    }
  }
  check(cases);
}

TEST_P(AttentionTest, OtherWidths) {
  Cases cases;
  for (const Pair& widths : {Pair{8, 8},
                             {32, 32},
                             {40, 24},
                             {64, 128},
                             {80, 80},
                             {96, 96},
                             {136, 200},
                             {248, 16},
                             {8, 256},
                             {1, 1},
                             {7, 19},
                             {255, 3},
                             {33, 255}}) {
    cases.push_back(with_widths(make_case(2, {141, 203}, {2, 1}, {kUnbounded, 40}), widths));
  }
  // Rows long enough to share the query gradient, and windows narrow enough to slide.
  for (const Pair& widths : {Pair{24, 40}, {72, 72}, {96, 96}, {112, 56}, {56, 120}, {160, 184}}) {
    cases.push_back(with_widths(make_case(1, {141, 400}, {2, 1}, kEverything), widths));
    cases.push_back(with_widths(make_case(1, {290, 290}, {6, 2}, {70, 0}), widths));
  }
  check(cases);
}

TEST_P(AttentionTest, Lengths) {
  Cases cases;
  for (const Pair& lengths : {Pair{1, 1},
                              {1, 300},
                              {300, 1},
                              {2, 7},
                              {63, 65},
                              {128, 128},
                              {129, 127},
                              {256, 256},
                              {33, 520},
                              {520, 33}}) {
    // Short cases get more heads, so that their errors are not left to a few draws.
    const Pair heads = lengths.first < 10 ? Pair{24, 12} : Pair{2, 1};
    for (const Pair& window : {kEverything, kCausal, Pair{16, 0}}) {
      cases.push_back(make_case(2, lengths, heads, window));
    }
  }
  cases.push_back(make_case(1, {1100, 1100}, {1, 1}, kCausal));
  check(across_kernels(cases));
}

TEST_P(AttentionTest, NothingToAttend) {
  Cases cases;
  for (const Segments segments : {Segments::kNone, Segments::kTrailingPadding}) {
    for (const Pair& window : {kEverything, kNarrow}) {
      for (AttentionCase description : {make_case(2, {0, 150}, {4, 2}, window, segments),
                                        make_case(2, {150, 0}, {4, 2}, window, segments),
                                        make_case(2, {0, 0}, {4, 2}, window, segments),
                                        make_case(0, {150, 150}, {4, 2}, window, segments),
                                        make_case(2, {150, 150}, {4, 2}, {-5, 2}, segments)}) {
        description.sinks = description.log_sum_exp_grad = window == kNarrow;
        cases.push_back(description);
      }
    }
  }
  check(across_kernels(cases));
}

TEST_P(AttentionTest, Groups) {
  Cases cases;
  for (const Pair& heads : {Pair{3, 3}, {4, 2}, {6, 2}, {8, 2}, {32, 2}, {32, 1}}) {
    const int64_t length = heads.first > 8 ? 141 : 270;
    for (const Pair& window : {kCausal, Pair{40, 0}}) {
      cases.push_back(make_case(1, {length, length}, heads, window));
    }
  }
  check(across_kernels(cases));
}

TEST_P(AttentionTest, Windows) {
  Cases cases;
  for (const Pair& window : {Pair{0, 0},
                             {1, 0},
                             {63, 0},
                             {127, 0},
                             {129, 0},
                             {256, 0},
                             {300, 0},
                             {0, 50},
                             {20, 30},
                             {64, 64},
                             {200, 150},
                             {5, kUnbounded},
                             {-3, 40},
                             {140, -70}}) {
    cases.push_back(make_case(1, {530, 530}, {2, 1}, window));
    cases.push_back(
        make_case(1, cases.size() % 4 == 1 ? Pair{190, 400} : Pair{400, 190}, {2, 2}, window));
  }
  Cases all = across_kernels(cases);
  for (const Pair& heads : {Pair{16, 1}, {32, 1}}) {
    all.push_back(with_widths(make_case(1, {333, 333}, heads, kNarrow), {128, 128}));
  }
  check(all);
}

/// Hopper slides along these, in chunks of 128 tokens or more, and takes four heads at a time.
TEST_P(AttentionTest, NarrowBands) {
  Cases cases;
  for (const int64_t group : {3, 4, 5, 8, 12}) {
    for (const Pair& widths : {Pair{128, 128}, {64, 64}, {128, 64}}) {
      constexpr Pair kWindows[] = {kNarrow, {50, 78}, {0, 0}, {127, 0}, {0, 128}, {3, 9}, kNarrow};
      constexpr Pair kLengths[] = {{403, 403}, {256, 256}, {290, 131}, {21, 21}};
      const size_t i = cases.size();
      const int64_t key_heads = group < 5 ? 2 : 1;
      AttentionCase description =
          make_case(group == 5 ? 2 : 1, kLengths[i % std::size(kLengths)],
                    {group * key_heads, key_heads}, kWindows[i % std::size(kWindows)]);
      description.sinks = description.log_sum_exp_grad = i % 2 == 1;
      description.spec.deterministic = true;
      cases.push_back(with_widths(description, widths));
    }
  }
  check(cases);
}

/// With this many keys to a query, both GPU back ends sum the query gradient with atomics.
TEST_P(AttentionTest, LongRows) {
  Cases cases;
  for (const Segments segments :
       {Segments::kNone, Segments::kTrailingPadding, Segments::kDocuments, Segments::kScattered}) {
    cases.push_back(with_widths(make_case(1, {790, 790}, {2, 1}, kCausal, segments), {128, 128}));
    cases.push_back(with_widths(make_case(2, {141, 400}, {3, 1}, {300, 200}, segments), {128, 64}));
    cases.push_back(with_widths(make_case(1, {790, 790}, {2, 1}, kCausal, segments), {64, 64}));
    cases.push_back(with_widths(make_case(2, {141, 400}, {3, 1}, {300, 200}, segments), {64, 64}));
  }
  cases.push_back(with_widths(make_case(1, {37, 385}, {32, 2}, kEverything), {64, 64}));
  cases.push_back(with_widths(make_case(1, {37, 385}, {32, 2}, kEverything), {128, 128}));
  cases.push_back(with_widths(make_case(1, {0, 400}, {2, 1}, kEverything), {128, 128}));
  cases.push_back(with_widths(make_case(1, {70, 400}, {2, 1}, kEverything), {104, 72}));
  // Enough thread blocks that each takes a whole group of heads.
  cases.push_back(with_widths(make_case(8, {9, 400}, {16, 8}, kEverything), {128, 128}));

  AttentionCase featured = with_widths(
      make_case(1, {150, 420}, {4, 2}, {350, 90}, Segments::kKeyPadding, Positions::kShuffled),
      {128, 128});
  featured.spec.softcap = 5.0F;
  featured.sinks = featured.log_sum_exp_grad = true;
  cases.push_back(featured);
  cases.push_back(with_widths(featured, {64, 64}));
  featured.spec.dropout_rate = 0.25F;
  featured.spec.mask = featured.spec.bias = broadcast(featured.spec, 0b1100);
  cases.push_back(featured);
  check(cases);
}

TEST_P(AttentionTest, MoreTilesThanProcessors) {
  check({with_widths(make_case(35, {135, 135}, {4, 4}, kCausal), {64, 64}),
         with_widths(make_case(9, {520, 520}, {8, 4}, {12, 0}), {64, 64}),
         with_widths(make_case(12, {270, 270}, {4, 4}, kCausal, Segments::kShort), {128, 128})});
}

TEST_P(AttentionTest, Segments) {
  Cases cases;
  for (const Segments segments : {Segments::kTrailingPadding, Segments::kKeyPadding,
                                  Segments::kDocuments, Segments::kShort, Segments::kScattered}) {
    cases.push_back(make_case(3, {200, 330}, {2, 2}, kEverything, segments));
    cases.push_back(make_case(2, {650, 650}, {2, 1}, kCausal, segments));
    cases.push_back(make_case(2, {400, 400}, {4, 1}, kNarrow, segments));
    cases.push_back(make_case(2, {390, 260}, {3, 1}, {30, 20}, segments));
  }
  check(across_kernels(cases));
}

TEST_P(AttentionTest, Positions) {
  Cases cases;
  for (const Positions positions :
       {Positions::kLastQueries, Positions::kRestarting, Positions::kStriped, Positions::kZigzag,
        Positions::kShuffled}) {
    cases.push_back(make_case(1, {270, 530}, {2, 1}, kCausal, Segments::kNone, positions));
    cases.push_back(make_case(2, {512, 512}, {1, 1}, kCausal, Segments::kDocuments, positions));
    cases.push_back(make_case(2, {330, 200}, {2, 1}, {40, 9}, Segments::kScattered, positions));
  }
  cases.push_back(make_case(1, {300, 300}, {4, 1}, kNarrow, Segments::kNone, Positions::kShuffled));
  check(across_kernels(cases));
}

TEST_P(AttentionTest, SoftCapSinksAndLogSumExpGradient) {
  Cases cases;
  for (int features = 1; features < 8; ++features) {
    for (AttentionCase description :
         {make_case(2, {200, 270}, {2, 1}, kCausal), make_case(2, {270, 150}, {4, 1}, {50, 0}),
          make_case(2, {200, 200}, {2, 2}, kEverything, Segments::kScattered)}) {
      if ((features & 1) != 0) description.spec.softcap = features > 4 ? 30.0F : 2.0F;
      description.sinks = (features & 2) != 0;
      description.log_sum_exp_grad = (features & 4) != 0;
      cases.push_back(description);
    }
  }
  check(across_kernels(cases));
}

TEST_P(AttentionTest, Scales) {
  Cases cases;
  // At 30 the logits overflow an exponential that is taken before their peak is subtracted.
  for (const float scale : {30.0F, 0.01F, 0.0F, -1.0F}) {
    for (const Pair& window : {kCausal, Pair{30, 0}, kEverything}) {
      cases.push_back(make_case(1, {200, 200}, {2, 1}, window));
      cases.back().spec.scale = scale;
    }
  }
  // Over several tiles, some rows' maxima outgrow the base of their weights, and others do not.
  for (const float scale : {2.0F, 4.0F, 30.0F}) {
    for (size_t kernel = 0; kernel < std::size(kHopperWidths); ++kernel) {
      cases.push_back(make_case(1, {70, 650}, {2, 1}, kEverything));
      cases.back().spec.scale = scale;
    }
  }
  check(across_kernels(cases));
}

TEST_P(AttentionTest, BiasesAndMasksBroadcast) {
  Cases cases;
  for (uint32_t full = 0; full < 16; ++full) {
    AttentionCase description =
        make_case(3, {133, 150}, {4, 2}, full % 3 == 0 ? kCausal : kEverything);
    AttentionSpec& spec = description.spec;
    spec.mask = broadcast(spec, full);
    cases.push_back(with_widths(description, {32, 32}));
    spec.mask = {};
    spec.bias = broadcast(spec, full);
    spec.bias_dtype = static_cast<DType>(full % 3);
    // The error of a gradient with a handful of elements is luck.
    spec.bias_grad = broadcast(spec, full < 4 ? full | 4 : full);
    description.log_sum_exp_grad = true;
    cases.push_back(with_widths(description, {64, 40}));
  }
  AttentionCase per_head = make_case(8, {70, 70}, {8, 4}, kCausal);
  per_head.spec.bias = per_head.spec.bias_grad = {8, 8, 1, 1};
  per_head.log_sum_exp_grad = true;
  cases.push_back(with_widths(per_head, {16, 16}));
  check(cases);
}

TEST_P(AttentionTest, Dropout) {
  Cases cases;
  for (const float rate : {0.1F, 0.75F}) {
    for (const Pair& window : {kEverything, kCausal, Pair{50, 3}}) {
      cases.push_back(make_case(2, {150, 203}, {4, 2}, window));
      cases.back().spec.dropout_rate = rate;
    }
  }
  check(across_kernels(cases));
}

/// The bits of `features` ask for a bias, a mask and dropout.
AttentionCase pairwise_case(int features, bool deterministic, DType bias_dtype) {
  AttentionCase description = make_case(2, {141, deterministic ? 208 : 403}, {2, 1}, kEverything);
  AttentionSpec& spec = description.spec;
  spec.deterministic = deterministic;
  if ((features & 1) != 0) {
    spec.bias = broadcast(spec, 0b1110);
    spec.bias_grad = broadcast(spec, deterministic ? 0b1111 : 0b1110);
    spec.bias_dtype = bias_dtype;
  }
  if ((features & 2) != 0) spec.mask = broadcast(spec, deterministic ? 0b1111 : 0b1101);
  if ((features & 4) != 0) spec.dropout_rate = 0.25F;
  return description;
}

/// Each feature alone and all together, in each of Hopper's kernels for them.
TEST_P(AttentionTest, PairwiseKernels) {
  Cases cases;
  for (const Pair& widths : {Pair{64, 64}, {128, 128}, {256, 256}, {160, 184}}) {
    for (const int features : {1, 2, 4, 7}) {
      for (const bool deterministic : {false, true}) {
        const auto bias_dtype = static_cast<DType>(cases.size() % 3);
        cases.push_back(with_widths(pairwise_case(features, deterministic, bias_dtype), widths));
        if (features == 7 && widths.first != 64) cases.back().spec.softcap = 5.0F;
      }
    }
  }
  check(cases);
}

/// The other settings cycle with `i`.
AttentionCase decoding_case(size_t i, int64_t queries, Pair heads, Segments segments) {
  constexpr Pair kWidths[] = {{128, 128}, {64, 64}, {72, 24}, {192, 128}};
  // One query gets more batch rows, so that its errors are not left to a few draws.
  AttentionCase description =
      make_case(queries == 1 ? 6 : 2, {queries, i % 2 == 0 ? 701 : 130}, heads,
                i % 5 == 0 ? Pair{300, 0} : kCausal, segments, Positions::kLastQueries);
  AttentionSpec& spec = description.spec;
  description.sinks = i % 4 == 1;
  if (i % 7 == 2) spec.softcap = 5.0F;
  if (i % 5 == 1) spec.mask = broadcast(spec, i % 2 == 0 ? 0b1101 : 0b1111);
  if (i % 5 == 2) spec.bias = broadcast(spec, 0b1110);
  spec.bias_dtype = static_cast<DType>(i / 5 % 3);
  return with_widths(description, kWidths[i % std::size(kWidths)]);
}

/// Hopper divides the keys among thread blocks, and packs any number of heads into a tile.
TEST_P(AttentionTest, Decoding) {
  Cases cases;
  for (const int64_t queries : {1, 3, 16}) {
    for (const Pair& heads : {Pair{14, 2}, {8, 8}, {12, 1}}) {
      for (const Segments segments : {Segments::kNone, Segments::kKeyPadding, Segments::kScattered})
        cases.push_back(decoding_case(cases.size(), queries, heads, segments));
    }
  }
  cases.push_back(with_widths(make_case(1, {1, 20000}, {4, 1}, kEverything), {64, 64}));
  // Enough rows that the keys are not split, and enough keys that a block lists them in laps.
  cases.push_back(with_widths(make_case(66, {1, 2111}, {8, 8}, kEverything), {8, 8}));
  check(cases);
}

/// Each of the GPUs' float32 kernels, with and without shares of the query gradient.
Cases float32_cases(bool allows_tf32) {
  AttentionCase featured =
      make_case(2, {141, 270}, {2, 1}, kCausal, Segments::kDocuments, Positions::kLastQueries);
  featured.spec.bias = featured.spec.bias_grad = featured.spec.mask =
      broadcast(featured.spec, 0b1110);
  featured.spec.bias_dtype = DType::kFloat32;
  featured.spec.softcap = 5.0F;
  featured.spec.dropout_rate = 0.25F;
  featured.sinks = featured.log_sum_exp_grad = true;
  AttentionCase deterministic = make_case(1, {263, 263}, {2, 1}, kCausal);
  deterministic.spec.deterministic = true;

  Cases cases;
  for (const Pair& widths : {Pair{64, 64}, {104, 128}, {256, 136}}) {
    for (AttentionCase description :
         {make_case(2, {93, 397}, {2, 2}, kEverything),
          make_case(2, {141, 390}, {2, 1}, kEverything, Segments::kTrailingPadding),
          make_case(2, {33, 150}, {4, 2}, {40, 70}), deterministic, featured}) {
      description.spec.dtype = DType::kFloat32;
      description.spec.allows_tf32 = allows_tf32;
      cases.push_back(with_widths(description, widths));
    }
  }
  return cases;
}

TEST_P(AttentionTest, Float32) { check(float32_cases(false)); }

TEST_P(AttentionTest, Float32InTf32) { check(float32_cases(true)); }

/// The least work for which Hopper adds the shares of a deterministic query gradient in order.
TEST_P(AttentionTest, Float32SharesInOrder) {
  if (std::string_view(GetParam().name) != "Hopper") GTEST_SKIP() << "only Hopper orders them";
  AttentionCase description = make_case(11, {130, 770}, {48, 2}, kCausal);
  description.spec.dtype = DType::kFloat32;
  description.spec.deterministic = true;
  check({with_widths(description, {24, 8}), with_widths(description, {136, 8})});
}

TEST_P(AttentionTest, RandomCombinations) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  const auto side = [&] { return below(2) == 0 ? kUnbounded : below(200); };
  Cases cases;
  for (int i = 0; i < 40; ++i) {
    const int64_t batch = 1 + below(2);
    const Pair lengths{20 + below(300), 20 + below(300)};
    const int64_t key_heads = 1 + below(2);
    const Pair heads{key_heads * (1 + below(4)), key_heads};
    const Pair window{side(), below(2) == 0 ? 0 : side()};
    const auto segments = static_cast<Segments>(below(6));
    AttentionCase description =
        make_case(batch, lengths, heads, window, segments, static_cast<Positions>(below(6)));
    AttentionSpec& spec = description.spec;
    spec.softcap = below(3) == 0 ? 5.0F : 0.0F;
    description.sinks = below(2) == 0;
    description.log_sum_exp_grad = below(2) == 0;
    // The other half keeps to the plain kernels.
    if (i % 2 == 1) {
      spec.dropout_rate = below(2) == 0 ? 0.25F : 0.0F;
      if (below(2) == 0) spec.mask = broadcast(spec, below(16));
      if (below(4) != 0) spec.bias = broadcast(spec, below(16) | 8);
      if (below(4) != 0) spec.bias_grad = spec.bias;
      spec.bias_dtype = static_cast<DType>(below(3));
    }
    cases.push_back(description);
  }
  check(across_kernels(cases));
}

TEST_P(AttentionTest, RefusesBadArgumentsBeforeItStarts) {
  AttentionInputs inputs{with_widths(make_case(1, {8, 8}, {2, 1}, kCausal), {64, 64}).spec};
  inputs.workspace_bytes = kUnbounded;
  for (const char* words : {"null query", "2 query heads and 0 key heads"}) {
    EXPECT_THAT(backend().attention({inputs}).message(), testing::HasSubstr(words));
    EXPECT_THAT(backend().attention_backward({inputs}).message(), testing::HasSubstr(words));
    inputs.spec.key_heads = 0;
  }
}

constexpr BackendFactory kAttentionBackends[] = {
    {"Cpu", make_cpu_backend},
#ifdef NARROWBIT_TEST_CUDA
    {"Cuda", make_cuda_backend},
    {"Hopper", make_hopper_backend},
#endif
};

INSTANTIATE_TEST_SUITE_P(, AttentionTest, testing::ValuesIn(kAttentionBackends),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace narrowbit::test
