// The limits on layouts, manifests and plans, at their real figures.

#include "absl/strings/str_cat.h"
#include "client/pull/install.h"
#include "daemon/base/limits.h"
#include "daemon/plan/commit_checks.h"
#include "daemon/plan/plan.h"
#include "daemon/plan/replan.h"
#include "tests/daemon/layouts.h"
#include "tests/limits/caps.h"
#include "tests/support/daemon_names.h"
#include "tests/support/matchers.h"
#include "tests/support/random_boxes.h"

namespace rdmad::test {
namespace {

// One shard for each index of dimension `d`.
Layout Slices(const TensorSpec& tensor, size_t d) {
  Layout layout;
  Box box = Box::Whole(tensor.shape);
  box.extent[d] = 1;
  for (; box.offset[d] < tensor.shape[d]; ++box.offset[d]) layout.shards.push_back({tensor, box});
  return layout;
}

TensorSpec Matrix(int64_t rows, int64_t columns) { return {"w", DType::kU8, {rows, columns}}; }

// What each of the most ranks that there may be pushes, if `layout` is rank 0's.
std::vector<PartLayoutRef> OnEveryRank(const Layout& layout) {
  return {kMaxWorldSize, PartLayout::Generalise(layout, 0, kMaxWorldSize)};
}

// A row of each of `count` tensors, no two of which have the same shape.
Layout FirstRows(int count) {
  Layout layout;
  for (int i = 1; i <= count; ++i) {
    layout.shards.push_back({{absl::StrCat(i), DType::kU8, {kMaxWorldSize, i}}, {{0, 0}, {1, i}}});
  }
  return layout;
}

TEST(PlanningLimitsTest, CopiesAreCountedBeforeAnyIsStored) {
  const Caps caps(16 * kMiB);
  const ManifestRef rows = Must(BuildManifest({Slices(Matrix(4001, 4000), 0)}));
  EXPECT_TRUE(Fails(BuildPlan(*rows, Slices(Matrix(4001, 4000), 1), {Reach::kRemote}),
                    Code::kResourceExhausted, {"16000000 copies"}));
  // One row fewer is within that limit, and is then counted against the workspace.
  const ManifestRef fewer = Must(BuildManifest({Slices(Matrix(4000, 4000), 0)}));
  EXPECT_TRUE(Fails(
      BuildPlan(*fewer, Slices(Matrix(4000, 4000), 1), {Reach::kRemote}, plan::Workspace(kGiB)),
      Code::kResourceExhausted, {"workspace, which is 1.00 GiB"}));
}

// The figures are those of docs/limits.md.
TEST(PlanningLimitsTest, APlanStaysWithinTheWorkspaceThatItAskedFor) {
  constexpr uint64_t kCopies = 490'000;
  const ManifestRef rows = Must(BuildManifest({Slices(Matrix(700, 700), 0)}));
  const Layout columns = Slices(Matrix(700, 700), 1);
  for (const auto& [reach, bytes_per_copy] :
       {std::pair(Reach::kLocal, 230), {Reach::kRemote, 460}}) {
    const Caps caps(kCopies * bytes_per_copy);
    EXPECT_EQ(Must(BuildPlan(*rows, columns, {reach}, plan::Workspace(kCopies * bytes_per_copy)))
                  ->copies_made,
              kCopies);
    EXPECT_TRUE(
        Fails(BuildPlan(*rows, columns, {reach}, plan::Workspace(kCopies * (bytes_per_copy - 30))),
              Code::kResourceExhausted, {"workspace"}));
  }
}

TEST(PlanningLimitsTest, AManifestStaysWithinTheWorkspaceThatItAskedFor) {
  constexpr uint64_t kBytes = uint64_t{337} * kMaxWorldSize;
  const std::vector<PartLayoutRef> ranks = OnEveryRank(FirstRows(1));
  const Caps caps(kBytes);
  EXPECT_TRUE(Succeeds(Manifest::Build(ranks, plan::Workspace(kBytes))));
}

// Comparing each shard with every other would take minutes.
TEST(PlanningLimitsTest, ManyShardsOfOneTensorTakeLittleTime) {
  const Caps caps(512 * kMiB);
  Layout rows = Slices(Matrix(300'000, 2), 0);
  EXPECT_EQ(Must(BuildPlan(*Must(BuildManifest({rows})), rows, {Reach::kLocal}))->copies_made,
            300'000);
  rows.shards.pop_back();
  EXPECT_TRUE(
      Fails(BuildManifest({rows}), Code::kInvalidArgument, {"gap at [299999:300000, 0:2]"}));
}

TEST(PlanningLimitsTest, ShardsThatNoIndexHelpsWithAreGivenUpOn) {
  const Caps caps(512 * kMiB);
  const TensorSpec tensor = {"w", DType::kU8, Dims(48, 2)};
  Dice dice(1);
  Layout layout;
  while (layout.shards.size() < 24'000) {
    Box box = Box::Whole(tensor.shape);
    for (size_t d = 0; d < box.dimensions(); ++d) {
      if (dice.Between(1, 8) == 1) continue;  // So that some shards lie across any cut.
      box.offset[d] = dice.Between(0, 1);
      box.extent[d] = 1;
    }
    layout.shards.push_back({tensor, box});
  }
  EXPECT_TRUE(Fails(BuildManifest({layout}), Code::kInvalidArgument, {"'w'", "16777216 steps"}));
}

TEST(PlanningLimitsTest, TheMostRanksMakeAVersionThatCanBePulled) {
  const Caps caps(256 * kMiB);
  const ManifestRef manifest = Must(Manifest::Build(OnEveryRank(FirstRows(8))));
  EXPECT_TRUE(Succeeds(CheckMayCommit(*manifest)));
  const PlanRef plan =
      Must(BuildPlan(*manifest, {.everything = true}, std::vector(kMaxWorldSize, Reach::kRemote)));
  EXPECT_EQ(plan->copies_made, 8 * kMaxWorldSize);
}

TEST(PlanningLimitsTest, BoxesAreCountedBeforeRulesAreExpanded) {
  const Caps caps(16 * kMiB);
  EXPECT_TRUE(Fails(Manifest::Build(OnEveryRank(FirstRows(977))), Code::kInvalidArgument,
                    {"16007168 boxes", "at most 16000000"}));
  EXPECT_TRUE(Fails(Manifest::Build(OnEveryRank(FirstRows(976)), plan::Workspace(kGiB)),
                    Code::kResourceExhausted, {"manifest", "workspace"}));
}

TEST(PlanningLimitsTest, ReplicasAreCountedBeforeTheyAreListed) {
  const Caps caps(16 * kMiB);
  const auto commit = [](int count) {
    std::vector<TensorSpec> tensors(count, Matrix(2, 2));
    for (int i = 0; i < count; ++i) tensors[i].name = absl::StrCat(i);
    return CheckMayCommit(*Must(Manifest::Build(OnEveryRank(WholeTensors(tensors)))));
  };
  EXPECT_TRUE(Succeeds(commit(976)));
  EXPECT_TRUE(
      Fails(commit(977), Code::kInvalidArgument, {"16007168 replicas", "at most 16000000"}));
}

TEST(PlanningLimitsTest, APeersLayoutIsCountedBeforeItIsParsed) {
  const Caps caps(64 * kMiB);
  std::string empty_shards;
  for (size_t i = 0; i <= kMaxShardsInLayout; ++i) empty_shards.append("\x0a\x00", 2);
  EXPECT_TRUE(Fails(PartLayout::Parse(std::make_shared<Document>(std::move(empty_shards))),
                    Code::kInvalidArgument, {"at most 4000000 shards"}));
}

TEST(PlanningLimitsTest, ComparisonsOfScalesAreCountedBeforeAnyIsMade) {
  const Caps caps(16 * kMiB);
  const TensorSpec weight = {
      "w", DType::kF8E4M3, {5793, 2}};  // The first whose square is over 2^25.
  const TensorSpec scales = {"w_scale", DType::kF32, {5793, 1}};
  const ManifestRef manifest = Must(BuildManifest({WholeTensors({weight, scales})}));
  Layout wants = Slices(weight, 0);
  for (const Layout::Shard& shard : Slices(scales, 0).shards) wants.shards.push_back(shard);
  EXPECT_TRUE(Fails(BuildPlan(*manifest, wants, {Reach::kLocal}), Code::kResourceExhausted,
                    {"33554432 comparisons"}));
  wants.skip_missing = true;
  EXPECT_TRUE(Succeeds(BuildPlan(*manifest, wants, {Reach::kLocal})));
}

TEST(PlanningLimitsTest, ASearchOfOtherNodesCopiesEnds) {
  const Caps caps(128 * kMiB, 60);
  const Layout rows = Slices(Matrix(24'000, 2), 0);
  const ManifestRef manifest = Must(BuildManifest({rows}));
  const PlanRef plan = Must(BuildPlan(*manifest, rows, {Reach::kGone}));
  EXPECT_TRUE(Fails(Replan(*manifest, *plan, {true}, plan->pieces), Code::kResourceExhausted,
                    {"268435456 comparisons"}));
}

TEST(PlanningLimitsTest, AProofThatDestinationsDoNotOverlapEnds) {
  const Caps caps(16 * kMiB);
  tensors::LocalShard shard = {
      .name = "w", .global_shape = Dims(40, 2), .box = Box::Whole(Dims(40, 2))};
  Dice dice(1);
  for (int64_t stride = int64_t{1} << 46U; shard.strides.size() < 40;) {
    stride += dice.Between(1, int64_t{1} << 41U);
    shard.strides.push_back(stride);
  }
  v1::InstallPlan plan;
  plan.add_tensors(0);
  EXPECT_TRUE(
      Fails(pull::PrepareInstall(plan, {}, {shard}), Code::kInvalidArgument, {"2^24 steps"}));
}

}  // namespace
}  // namespace rdmad::test
