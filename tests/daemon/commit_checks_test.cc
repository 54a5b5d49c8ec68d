// CURRENT: a version that cannot be meant never commits, and so retires nothing.

#include "daemon/plan/commit_checks.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "daemon/plan/plan.h"
#include "tests/daemon/layouts.h"
#include "tests/support/daemon_names.h"
#include "tests/support/matchers.h"
#include "tests/support/random_boxes.h"

namespace rdmad::test {
namespace {

using ShapePairs = std::vector<std::pair<Dims, Dims>>;

absl::Status MayCommit(const std::vector<TensorSpec>& tensors) {
  return CheckMayCommit(*Must(BuildManifest({WholeTensors(tensors)})));
}

std::vector<TensorSpec> Scaled(const Dims& weight, const Dims& scales, DType dtype = DType::kF32) {
  return {{"w", DType::kF8E4M3, weight}, {"w_scale", dtype, scales}};
}

TEST(CommitChecksTest, TheScalesOfRealCheckpointsPass) {
  for (const auto& [weight, scales] :
       ShapePairs{{{576, 7168}, {}},  // By tensor.
                  {{576, 7168}, {1}},
                  {{576, 7168}, {5, 56}},        // DeepSeek.
                  {{576, 7168}, {56, 5}},        // The same, transposed for a kernel.
                  {{576, 7168}, {5, 1, 56, 1}},  // ModelOpt's blocks.
                  {{576, 7168}, {9, 112}},       // Blocks of 64.
                  {{576, 7168}, {576, 1}},       // compressed-tensors' channels.
                  {{576, 7168}, {576}},
                  {{576, 7168}, {1, 576}},
                  {{576, 7168}, {576, 56}},    // Groups of 128.
                  {{576, 7168}, {576, 224}},   // MXFP8.
                  {{6144, 4096}, {3}},         // Fused Q, K and V.
                  {{13568, 4096}, {108, 32}},  // Fused parts that end in short blocks.
                  {{16 * 1024, 512}, {16}},    // Experts in one matrix.
                  {{8, 1536, 2048}, {8}},      // Stacked experts.
                  {{8, 1536, 2048}, {8, 2}},
                  {{8, 1536, 2048}, {8, 1, 1}},
                  {{8, 1536, 2048}, {8, 1, 2048}},
                  {{8, 1536, 2048}, {8, 1536}},
                  {{8, 1536, 2048}, {8 * 1536, 1}},
                  {{8, 1536, 2048}, {8, 12, 16}},
                  {{64, 3, 7, 7}, {64, 1, 1, 1}},  // A convolution.
                  {{0, 128}, {0, 1}}}) {
    std::vector<TensorSpec> tensors = Scaled(weight, scales);
    tensors.push_back({"norm", DType::kF32, {4}});
    EXPECT_TRUE(Succeeds(MayCommit(tensors)));
  }
  for (const Dims& shuffled : {Dims{640, 224}, Dims{640 * 224}, Dims{160, 896}}) {
    EXPECT_TRUE(Succeeds(MayCommit(Scaled({576, 7168}, shuffled, DType::kF8E8M0))));
  }
  // NVFP4's packed weight is not FP8, and the scale of its FP8 scales has another suffix.
  EXPECT_TRUE(Succeeds(MayCommit({{"w", DType::kU8, {64, 32}},
                                  {"w_scale", DType::kF8E4M3, {64, 4}},
                                  {"w_scale_2", DType::kF32, {}}})));
}

TEST(CommitChecksTest, ScalesThatFitNoWayAreRefusedButCanStillBePulled) {
  for (const auto& [weight, scales] : ShapePairs{{{256, 256}, {1, 2}},
                                                 {{256, 256}, {3, 2}},
                                                 {{256, 256}, {0}},
                                                 {{4096, 4096}, {16, 32}},
                                                 {{4096, 4096}, {32, 4}},
                                                 {{4096, 1024}, {2048, 1}},
                                                 {{4096, 1024}, {2048}},
                                                 {{576, 7168}, {4, 56}},
                                                 {{8, 256, 256}, {4}},
                                                 {{8, 256, 256}, {4, 2, 2}}}) {
    const Layout layout = WholeTensors(Scaled(weight, scales));
    const ManifestRef manifest = Must(BuildManifest({layout}));
    EXPECT_TRUE(Fails(CheckMayCommit(*manifest), Code::kInvalidArgument,
                      {"'w'", "'w_scale'", "do not cover"}))
        << FormatShape(scales);
    EXPECT_TRUE(Succeeds(BuildPlan(*manifest, layout, {Reach::kRemote})));
  }
}

TEST(CommitChecksTest, OneRanksScalesAreRefusedEvenWhereTheyFitTheWhole) {
  const std::vector<TensorSpec> tensors = Scaled({512, 128}, {2, 1});
  EXPECT_TRUE(Succeeds(MayCommit(tensors)));
  std::vector<Layout> ranks(2, WholeTensors(tensors));
  for (const int rank : {0, 1}) ranks[rank].shards[0].box = {{256 * rank, 0}, {256, 128}};
  EXPECT_TRUE(Fails(CheckMayCommit(*Must(BuildManifest(ranks))), Code::kInvalidArgument,
                    {"[4, 1]", "one rank's share"}));
}

TEST(CommitChecksTest, AnyTwoShapesGetAVerdictThatReadersCanFollow) {  // ALONE
  int passed = 0;
  for (uint64_t seed = 0; seed < 20'000; ++seed) {
    Dice dice(seed);
    const Layout layout = WholeTensors(Scaled(dice.Shape(DType::kU8), dice.Shape(DType::kU8)));
    const ManifestRef manifest = Must(BuildManifest({layout}));
    passed += CheckMayCommit(*manifest).ok() ? 1 : 0;
    ASSERT_TRUE(Succeeds(BuildPlan(*manifest, layout, {Reach::kLocal}))) << "seed " << seed;
  }
  EXPECT_GT(passed, 2000);
  EXPECT_LT(passed, 18'000);
}

TEST(CommitChecksTest, PlaceholdersAreRefusedAndAnOccasionalEmptyTensorIsNot) {
  const auto empty = [](std::string name) {
    return TensorSpec{std::move(name), DType::kBF16, {0}};
  };
  const auto real = [](std::string name) { return TensorSpec{std::move(name), DType::kBF16, {4}}; };
  const auto refused = [](const std::vector<TensorSpec>& tensors, const char* name) {
    return Fails(MayCommit(tensors), Code::kInvalidArgument, {name, "placeholder", "ZeRO-3"});
  };
  EXPECT_TRUE(Fails(MayCommit({}), Code::kInvalidArgument, {"no rank pushed a tensor"}));
  EXPECT_TRUE(refused({empty("w")}, "'w'"));
  EXPECT_TRUE(refused({real("mean"), real("var"), empty("bn.weight")}, "'bn.weight'"));
  EXPECT_TRUE(refused({real("freqs"), empty("w1"), empty("w2")}, "'w1'"));
  std::vector<TensorSpec> tuned;  // Adapters are small enough to stay whole.
  for (int i = 0; i < 8; ++i) {
    tuned.insert(tuned.end(),
                 {empty(absl::StrCat(i, ".weight")), real(absl::StrCat(i, ".lora_A.weight")),
                  real(absl::StrCat(i, ".lora_B.weight"))});
  }
  EXPECT_TRUE(refused(tuned, "'0.weight'"));

  EXPECT_TRUE(Succeeds(MayCommit({real("w"), empty("cache")})));
  EXPECT_TRUE(Succeeds(MayCommit({real("a.weight"), empty("unused.weight")})));
  EXPECT_TRUE(Succeeds(MayCommit({real("a.weight"), empty("a.min_val"), empty("a.max_val")})));
}

}  // namespace
}  // namespace rdmad::test
