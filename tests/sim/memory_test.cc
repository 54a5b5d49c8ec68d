#include "daemon/memory/memory.h"
#include "tests/sim/sim_test.h"
#include "tests/support/daemon_names.h"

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

// With segments that are large enough to prepare.
class WarmUpTest : public SimTest {
 protected:
  static constexpr int64_t kManyRows = 5000;

  WarmUpTest() { cluster.defaults.prepares_segments = true; }

  void Step(SimClient& trainer, uint64_t version, int keep = 0) {
    const RankWeights weights = Weights(version, 0, 1, kManyRows);
    ASSERT_TRUE(Succeeds(trainer.PushAndCommit(weights, {.version = version, .keep = keep})));
    Must(SimClient(cluster, "b").Pull(into, {.version = version}));
    EXPECT_TRUE(into.Holds(version));
    cluster.runtime.RunFor(absl::Seconds(1));
  }
  uint64_t Segments(const std::string& node) { return cluster.Status(node).memory().segments(); }

  const RankWeights into = Weights(0, 0, 1, kManyRows);
};
INSTANTIATE_TEST_SUITE_P(Seeds, WarmUpTest, Seeds());

TEST_P(WarmUpTest, OnlyTheFirstTwoStepsMakeSegmentsAndALoopGetsNoMoreThanItNeeds) {
  for (const char* node : {"a", "b"}) cluster.Start(node);
  SimClient trainer(cluster, "a");
  std::vector<std::pair<uint64_t, uint64_t>> counts;
  for (uint64_t version = 1; version <= 6; ++version) {
    Step(trainer, version, /*keep=*/3);
    counts.emplace_back(Segments("a"), Segments("b"));
  }
  using testing::Pair;
  EXPECT_THAT(counts,
              ElementsAre(Pair(1, 1), Pair(3, 3), Pair(4, 3), Pair(4, 3), Pair(4, 3), Pair(4, 3)));
}

TEST_P(WarmUpTest, ALoopWhoseSegmentAnotherTakesIsGivenANewOne) {
  cluster.Start("a");
  SimClient first(cluster, "a");
  SimClient second(cluster, "a", {"", "other"});
  for (const uint64_t version : {1, 2}) {
    for (SimClient* trainer : {&first, &second}) {
      ASSERT_TRUE(Succeeds(trainer->PushAndCommit(into, {.version = version})));
    }
  }
  EXPECT_EQ(Segments("a"), 2 * 3);
}

TEST_P(WarmUpTest, WhatGoesUnusedIsReturned) {  // BOUNDED
  cluster.Start("a");
  SimClient trainer(cluster, "a");
  for (const uint64_t version : {1, 2}) Step(trainer, version);
  EXPECT_EQ(Segments("a"), 3);
  cluster.runtime.RunFor(absl::Minutes(5));
  EXPECT_EQ(Segments("a"), 2);
}

TEST_P(WarmUpTest, ItStaysWithinTheBudgetAndTheQuota) {
  const uint64_t room_bytes = 5 * into.size_bytes() / 2;
  cluster.Start("a", room_bytes);
  cluster.defaults.quotas = {{"*", "*", room_bytes}};
  cluster.Start("b");
  SimClient trainer(cluster, "a");
  for (const uint64_t version : {1, 2}) Step(trainer, version, /*keep=*/3);
  EXPECT_EQ(Segments("a"), 2);
  EXPECT_EQ(Segments("b"), 2);
  EXPECT_THAT(cluster.ListVersions("b"), ElementsAre(1, 2));
}

TEST_P(WarmUpTest, OnlyItsTrainerMayMapItForWriting) {  // FROZEN
  cluster.Start("a");
  SimClient trainer(cluster, "a");
  for (const uint64_t version : {1, 2}) Step(trainer, version);
  const auto ask = [&](const v1::MapRequest& request) {
    return Must(cluster.Await<DescriptorMessage>([&](Reply<DescriptorMessage> reply) {
      cluster.node("a").memory.Send(&Memory::Map, SessionId{1}, request, std::move(reply));
    }));
  };
  v1::MapRequest request;
  request.add_mapped(Must(SimClient(cluster, "a").Pull(into, {.version = 1})).sources(0).segment());
  v1::MapResponse response;
  ASSERT_TRUE(response.ParseFromString(ask(request).payload));
  ASSERT_EQ(response.prepared_size(), 1);
  request.set_segment(response.prepared(0).segment());
  EXPECT_TRUE(ask(request).descriptor.valid());
  request.set_writable(true);
  EXPECT_FALSE(ask(request).descriptor.valid());
}

}  // namespace
}  // namespace rdmad::test
