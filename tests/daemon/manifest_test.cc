#include <set>

#include "absl/strings/str_cat.h"
#include "daemon/plan/plan.h"
#include "daemon/plan/replicas.h"
#include "kernels/fp8_layout.h"
#include "tests/daemon/layouts.h"
#include "tests/support/daemon_names.h"
#include "tests/support/matchers.h"
#include "tests/support/random_boxes.h"

namespace rdmad::test {
namespace {

Layout Holding(const Box& box, const TensorSpec& tensor = {"w", DType::kF32, {8, 8}},
               bool per_rank = false) {
  return {.shards = {{tensor, box, per_rank}}};
}

const Box kTop = {{0, 0}, {4, 8}};
const Box kBottom = {{4, 0}, {4, 8}};
const Box kAll = Box::Whole({8, 8});

TEST(ManifestTest, ErrorsNameTheTensorAndTheRanks) {
  EXPECT_TRUE(Fails(BuildManifest({Holding(kTop), Holding({{4, 0}, {4, 6}})}),
                    Code::kInvalidArgument, {"'w'", "gap at [4:8, 6:8]", "ranks 0-1"}));
  EXPECT_TRUE(Fails(BuildManifest({Holding(kTop), Holding(kTop), Holding({{3, 0}, {5, 8}})}),
                    Code::kInvalidArgument, {"'w'", "of rank 0 overlaps", "of rank 2"}));
  EXPECT_TRUE(Fails(BuildManifest({Holding(kTop), Holding(kBottom, {"w", DType::kI32, {8, 8}})}),
                    Code::kInvalidArgument, {"F32 [8, 8] on rank 0", "I32 [8, 8] on rank 1"}));
}

TEST(ManifestTest, AcceptsExactlyTheShardsThatCoverEveryElementOnce) {
  int accepted = 0;
  for (uint64_t seed = 0; seed < 20'000; ++seed) {
    Dice dice(seed);
    Dims shape(dice.Between(0, 3));
    for (int64_t& size : shape) size = dice.Between(1, 3);
    std::vector<Layout> ranks;
    std::set<Box> distinct;
    for (int64_t i = dice.Between(1, 5); i > 0; --i) {
      const Box box = dice.BoxIn(DType::kU8, Box::Whole(shape));
      ranks.push_back(Holding(box, {"w", DType::kU8, shape}));
      distinct.insert(box);
    }
    std::map<Dims, int> covers;
    for (const Box& box : distinct) ForEachIndex(box, [&](const Dims& index) { ++covers[index]; });
    const bool exact =
        std::ssize(covers) == Box::Whole(shape).Elements() &&
        std::ranges::all_of(covers, [](const auto& entry) { return entry.second == 1; });
    ASSERT_EQ(BuildManifest(ranks).ok(), exact) << "seed " << seed;
    accepted += exact ? 1 : 0;
  }
  EXPECT_GT(accepted, 2000);
  EXPECT_LT(accepted, 18'000);
}

TEST(ManifestTest, ReplicasAreComparedUnlessTheyAreMarkedPerRank) {
  const ManifestRef same = Must(BuildManifest({Holding(kTop), Holding(kBottom), Holding(kBottom)}));
  EXPECT_EQ(ListReplicatedShards(*same),
            (std::map<int, std::vector<uint32_t>>{{1, {0}}, {2, {0}}}));
  EXPECT_TRUE(Succeeds(CheckReplicasAgree(*same, {{1, {5}}, {2, {5}}})));
  EXPECT_TRUE(Fails(CheckReplicasAgree(*same, {{1, {5}}, {2, {6}}}), Code::kInvalidArgument,
                    {"ranks 1 and 2"}));

  const Layout own = Holding(kAll, {"w", DType::kF32, {8, 8}}, /*per_rank=*/true);
  const ManifestRef differing = Must(BuildManifest({own, own}));
  EXPECT_TRUE(ListReplicatedShards(*differing).empty());
  // Even a reader beside rank 1 must get what all the others get.
  EXPECT_EQ(Must(BuildPlan(*differing, own, {Reach::kRemote, Reach::kLocal}))->pieces.at(0).rank,
            0);
}

TEST(ManifestTest, AnAliasMustNameOnePushedTensor) {
  const auto with = [](Aliases aliases) {
    Layout layout = Holding(kAll);
    layout.aliases = std::move(aliases);
    return layout;
  };
  EXPECT_EQ(Must(BuildManifest({with({{"tied", "w"}}), with({})}))->Find("tied"), 0);
  EXPECT_TRUE(
      Fails(BuildManifest({with({{"tied", "x"}})}), Code::kInvalidArgument, {"no rank pushed"}));
  EXPECT_TRUE(
      Fails(BuildManifest({with({{"a", "w"}, {"b", "a"}})}), Code::kInvalidArgument, {"'b'"}));
  EXPECT_TRUE(Fails(BuildManifest({with({{"w", "w"}})}), Code::kInvalidArgument, {"both"}));
  EXPECT_TRUE(Fails(BuildManifest({with({{"a", "w"}}), with({{"a", "x"}})}), Code::kInvalidArgument,
                    {"both"}));
}

Layout RegularRank(int tensors, int rank, int rows_ways, int column_ways) {
  Layout layout;
  for (int i = 0; i < tensors; ++i) {
    const Dims shape = {7000 + (i % 5), 2048};  // Uneven, and so empty on the last ranks.
    const Interval rows = Chunk(shape[0], rows_ways, rank / column_ways);
    const Interval columns = Chunk(shape[1], column_ways, rank % column_ways);
    layout.shards.push_back({{absl::StrCat("experts.", i), DType::kBF16, shape},
                             {{rows.offset, columns.offset}, {rows.extent, columns.extent}}});
  }
  return layout;
}

TEST(ManifestTest, RegularShardingIsStoredAsARule) {
  std::vector<Layout> fsdp;
  std::vector<Layout> mesh;
  for (int rank = 0; rank < 256; ++rank) {
    fsdp.push_back(RegularRank(100, rank, 256, 1));
    mesh.push_back(RegularRank(100, rank, 32, 8));
  }
  // One layout, and one tiling for each of the five shapes, against 25,600 shards.
  EXPECT_LE(Must(BuildManifest(fsdp))->CountRecords(), 100 + (5 * 256));
  EXPECT_LT(Must(BuildManifest(mesh))->CountRecords(), 256 * 100 / 8);
}

TEST(ManifestTest, SoAreTheScalesOfBlocksThatItCuts) {
  constexpr int kRanks = 256;
  std::vector<Layout> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    Layout& layout = ranks.emplace_back();
    for (const int64_t rows : {768, 7168, 53'248}) {
      const Dims shape = {rows, 2000};
      const Interval held = Chunk(rows, kRanks, rank);
      const Box box = {{held.offset, 0}, {held.extent, 2000}};
      layout.shards.push_back({{absl::StrCat(rows), DType::kF8E4M3, shape}, box});
      layout.shards.push_back(
          {{absl::StrCat(rows, "_scale_inv"), DType::kF32, BlocksOf(Box::Whole(shape)).extent},
           BlocksStartingIn(box)});
    }
  }
  const ManifestRef manifest = Must(BuildManifest(ranks));
  for (int rank = 0; rank < kRanks; ++rank) {
    const PartLayout& layout = *manifest->layout(rank);
    EXPECT_EQ(layout.document->id, manifest->layout(0)->document->id) << rank;
    EXPECT_EQ(layout.shards.back().BoxFor(rank), ranks[rank].shards.back().box) << rank;
  }
}

TEST(ManifestTest, ATrillionParameterModelIsNoLargerThanOneRanksLayout) {
  const PartLayoutRef layout = PartLayout::Generalise(RegularRank(140'000, 3, 256, 1), 3, 256);
  const ManifestRef manifest = Must(Manifest::Build(std::vector(256, layout)));
  EXPECT_GT(manifest->size_bytes() / 2, 1'000'000'000'000);
  EXPECT_LT(manifest->CountRecords(), 142'000);
}

}  // namespace
}  // namespace rdmad::test
