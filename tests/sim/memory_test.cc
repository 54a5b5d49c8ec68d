#include "tests/sim/sim_test.h"

namespace rdmad::test {
namespace {

using testing::ElementsAre;

class MemoryTest : public SimTest {
 protected:
  // Makes node "a" again, with room for this many versions.
  void LimitTo(uint64_t versions) {
    cluster.Start("a", (versions * Weights(0).size_bytes()) + (16 * kKiB));
  }
};
INSTANTIATE_TEST_SUITE_P(Seeds, MemoryTest, Seeds());

TEST_P(MemoryTest, ASteadyLoopReusesItsSegments) {
  for (uint64_t version = 1; version <= 12; ++version) {
    ASSERT_TRUE(Succeeds(Publish("a", version)));
    ASSERT_TRUE(PullGives("b", version));
  }
  EXPECT_EQ(cluster.Status("a").memory().segments(), 3);  // Two kept, and one to push into.
  EXPECT_EQ(cluster.Status("b").memory().segments(), 2);
}

TEST_P(MemoryTest, EachRankGetsBackTheSegmentsThatItHasMapped) {
  std::array<SimClient, 2> ranks = {SimClient(cluster, "a"), SimClient(cluster, "a")};
  std::map<uint64_t, int> writers;
  for (uint64_t version = 1; version <= 12; ++version) {
    const int first = version % 4 < 2 ? 0 : 1;
    for (const int rank : {first, 1 - first}) {
      Must(ranks[rank].Push(Weights(version, rank, 2),
                            {.version = version, .rank = rank, .world_size = 2}));
    }
    const v1::Staged staged = Must(SimClient(cluster, "a").Pull(Weights(0), {.version = version}));
    for (const int rank : {0, 1}) {
      EXPECT_EQ(writers.try_emplace(staged.sources(rank).segment(), rank).first->second, rank);
    }
    cluster.runtime.RunFor(absl::Milliseconds(100));
  }
  EXPECT_EQ(writers.size(), 6);
}

TEST_P(MemoryTest, UnderALimitSparesAreFreedBeforeTheirRoomIsUsed) {
  cluster.defaults.owns_pages = true;
  LimitTo(3);
  for (const uint64_t version : {1, 2, 3}) ASSERT_TRUE(Succeeds(Publish("a", version)));
  cluster.runtime.RunFor(absl::Seconds(1));
  ASSERT_GT(cluster.Status("a").memory().free_bytes(), 0);

  SimClient trainer(cluster, "a");
  Must(trainer.BeginPush(Weights(4, 0, 4), {.world_size = 4}));  // The spare is too large for it.
  EXPECT_EQ(cluster.Status("a").memory().free_bytes(), 0);
  EXPECT_THAT(cluster.ListVersions("b"), ElementsAre(2, 3));
}

TEST_P(MemoryTest, APushEvictsOldVersions) {
  LimitTo(2);
  for (const uint64_t version : {1, 2}) ASSERT_TRUE(Succeeds(Publish("a", version)));
  SimClient trainer(cluster, "a");
  Must(trainer.BeginPush(Weights(3), {}));
  cluster.runtime.RunFor(absl::Seconds(1));
  EXPECT_THAT(cluster.ListVersions("b"), ElementsAre(2));
}

TEST_P(MemoryTest, TheNewestVersionIsNeverEvicted) {
  LimitTo(1);
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  EXPECT_TRUE(Fails(Publish("a", 2), Code::kResourceExhausted,
                    {"version 1", "is the newest", "--host-memory"}));
  EXPECT_TRUE(PullGives("b", 1));
}

TEST_P(MemoryTest, NothingIsEvictedForAPushThatCannotFit) {
  LimitTo(2);
  for (const uint64_t version : {1, 2}) ASSERT_TRUE(Succeeds(Publish("a", version)));
  EXPECT_TRUE(Fails(Publish("a", 3, "", 2 * kRows), Code::kResourceExhausted, {"timed out"}));
  EXPECT_TRUE(
      Fails(Publish("a", 3, "other", 3 * kRows), Code::kResourceExhausted, {"whole budget"}));
  EXPECT_TRUE(Fails(
      SimClient(cluster, "a").Push(Weights(3, 0, 2, 6 * kRows), {.world_size = 2, .run = "other"}),
      Code::kResourceExhausted));
  cluster.runtime.RunFor(absl::Seconds(1));
  EXPECT_TRUE(PullGives("b", 1, {.version = 1}));  // Nor did those fence the run.
}

TEST_P(MemoryTest, ALoanOutlastsItsVersionAndIsNamed) {  // PINNED
  LimitTo(2);
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  SimClient reader(cluster, "a");
  const RankWeights into = Weights(0);
  const uint64_t stage = Must(reader.Stage(into));
  const v1::Staged staged = Must(reader.WaitStaged(stage));
  ASSERT_TRUE(Succeeds(Publish("a", 2)));
  ASSERT_TRUE(Succeeds(cluster.Remove("a", 1)));

  EXPECT_TRUE(
      Fails(Publish("a", 3), Code::kResourceExhausted, {"a simulated client has held version 1"}));
  cluster.runtime.RunFor(absl::Minutes(30));
  EXPECT_TRUE(cluster.Status("a").leases(0).overdue());
  ASSERT_TRUE(Succeeds(reader.Install(staged, into)));
  EXPECT_TRUE(into.Holds(1));

  reader.Release(stage);
  EXPECT_TRUE(Succeeds(Publish("a", 3)));
}

TEST_P(MemoryTest, AnAbortedPushKeepsItsSegmentWhileTheClientLives) {  // PINNED
  std::optional<SimClient> stopped(std::in_place, cluster, "a");
  Must(stopped->BeginPush(Weights(1, 0, 2), {.world_size = 2}));
  EXPECT_TRUE(
      Fails(SimClient(cluster, "b").PushAndCommit(Weights(1, 1, 2), {.rank = 1, .world_size = 2}),
            Code::kDeadlineExceeded, {"rank 0"}));
  EXPECT_GT(UsedBytes("a"), 0);
  stopped.reset();
  EXPECT_EQ(UsedBytes("a"), 0);
}

TEST_P(MemoryTest, ATinyFetchThatWaitsForMemoryKeepsItsVersion) {
  constexpr int64_t kFewRows = 14;  // One piece, of under 16 KiB.
  cluster.Start("a", 24 * kKiB);
  const RankWeights into = Weights(0, 0, 1, kFewRows);
  std::optional<SimClient> hog(std::in_place, cluster, "a", ModelKey{"", "other"});
  Must(hog->BeginPush(into, {}));
  ASSERT_TRUE(Succeeds(Publish("b", 1, "", kFewRows)));
  SimClient reader(cluster, "a");
  const uint64_t stage = Must(reader.Stage(into, {.version = 1}));
  cluster.runtime.RunFor(absl::Seconds(1));
  for (const uint64_t version : {2, 3}) ASSERT_TRUE(Succeeds(Publish("b", version, "", kFewRows)));
  cluster.runtime.RunFor(absl::Seconds(1));
  EXPECT_EQ(cluster.Status("a").bytes_received(), 0);
  hog.reset();
  Must(reader.Finish(stage, into));
  EXPECT_TRUE(into.Holds(1));
}

TEST_P(MemoryTest, AReaderWithRoomForOneVersionFollowsTheTrainer) {
  LimitTo(1);
  for (uint64_t version = 1; version <= 3; ++version) {
    ASSERT_TRUE(Succeeds(Publish("b", version)));
    const RankWeights into = Weights(0);
    Must(SimClient(cluster, "a").Pull(into));
    EXPECT_TRUE(into.Holds(version));
  }
}

}  // namespace
}  // namespace rdmad::test
