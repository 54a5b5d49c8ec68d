#include <list>

#include "tests/sim/sim_test.h"

namespace rdmad::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

class TransferTest : public SimTest {
 protected:
  static constexpr int64_t kManyRows = 40'000;  // 40 MiB, and so many batches.

  SimClient reader{cluster, "b"};
};
INSTANTIATE_TEST_SUITE_P(Seeds, TransferTest, Seeds());

TEST_P(TransferTest, OnlyWantedBytesMoveAndReadersOnANodeShareThem) {
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  const RankWeights first(SmallModel(kRows, 1), 1, 4);
  const RankWeights second(SmallModel(kRows, 1), 1, 4);
  const uint64_t stage = Must(reader.Stage(first));
  Must(SimClient(cluster, "b").Pull(second));
  Must(reader.Finish(stage, first));
  Must(reader.Pull(first));
  EXPECT_TRUE(first.Holds(1) && second.Holds(1));
  EXPECT_EQ(cluster.BytesSent("a"), first.size_bytes());
  EXPECT_EQ(cluster.Status("b").bytes_received(), first.size_bytes());
}

TEST_P(TransferTest, ReadersWhosePiecesAWorkerLaysOutShareThemToo) {
  std::vector<TensorPlan> model;
  model.reserve(600);
  for (int i = 0; i < 600; ++i) model.push_back({absl::StrCat("w", i), {512, 256}});
  RankWeights weights(model);
  std::vector<std::unique_ptr<SimClient>> readers;
  std::vector<uint64_t> stages;
  stages.reserve(4);
  for (int i = 0; i < 4; ++i) {
    stages.push_back(
        Must(readers.emplace_back(std::make_unique<SimClient>(cluster, "b"))->Stage(weights)));
  }
  ASSERT_TRUE(Succeeds(SimClient(cluster, "a").PushAndCommit(weights.Fill(1), {})));
  for (size_t i = 0; i < readers.size(); ++i) {
    const v1::Staged staged = Must(readers[i]->Finish(stages[i], weights.Fill(0)));
    EXPECT_EQ(staged.sources_size(), 600);
    EXPECT_TRUE(weights.Holds(1));
  }
  EXPECT_EQ(cluster.Status("b").bytes_received(), weights.size_bytes());
}

TEST_P(TransferTest, ManyReadersShareTheSlotPool) {  // BOUNDED
  ASSERT_TRUE(Succeeds(Publish("a", 1, "", 3 * kManyRows)));
  cluster.fast.longest_read = absl::Seconds(3);  // So that slots run out, and waits for them do.
  std::list<std::pair<RankWeights, uint64_t>> pulls;
  for (int rank = 0; rank < 3; ++rank) {
    auto& [into, stage] =
        pulls.emplace_back(RankWeights({{"up", {3 * kManyRows, 256}, 1}}, 0, 2 + rank), 0);
    stage = Must(reader.Stage(into));
  }
  for (const auto& [into, stage] : pulls) {
    Must(reader.Finish(stage, into));
    EXPECT_TRUE(into.Holds(1));
  }
}

TEST_P(TransferTest, AFlippedBitIsFetchedAgainAnotherWay) {  // CHECKED, LOUD
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  cluster.fast.reads_to_flip = 1000;
  const RankWeights into = Weights(0);
  const v1::Staged staged = Must(reader.Pull(into));
  EXPECT_TRUE(into.Holds(1));
  EXPECT_THAT(staged.bytes_by_transport(), ElementsAre(Key("slow")));
  EXPECT_THAT(staged.routes(0).reason(),
              AllOf(HasSubstr("Using slow"), HasSubstr("damaged over fast [corrupt-data]")));
  EXPECT_EQ(cluster.fast.flipped, 4);  // Once on each pair of ports.
  EXPECT_EQ(cluster.Status("b").checksum_failures(), 4);
}

TEST_P(TransferTest, BothRailsCarryBytesAndEitherCanTakeOver) {  // ALONE
  ASSERT_TRUE(Succeeds(Publish("a", 1, "", 3 * kManyRows)));
  const RankWeights into = Weights(0, 0, 1, 3 * kManyRows);
  const uint64_t stage = Must(reader.Stage(into));
  auto& bytes = cluster.fast.bytes_by_port;
  ASSERT_TRUE(cluster.runtime.RunUntil(
      [&] { return std::min(bytes["fast0"], bytes["fast1"]) > 4 * kMiB; }, absl::Seconds(5)));
  cluster.fast.cut_ports = {"fast1"};
  const uint64_t before_cut = bytes["fast1"];
  EXPECT_THAT(Must(reader.Finish(stage, into)).bytes_by_transport(), ElementsAre(Key("fast")));
  EXPECT_TRUE(into.Holds(1));
  EXPECT_EQ(bytes["fast1"], before_cut);
  EXPECT_EQ(cluster.Status("b").bytes_received(), into.size_bytes());
}

TEST_P(TransferTest, EndlessCorruptionIsAnErrorAndInstallsNothing) {  // CHECKED, WHOLE
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  cluster.fast.reads_to_flip = cluster.slow.reads_to_flip = 1000;
  const RankWeights into = Weights(9);
  EXPECT_TRUE(Fails(reader.Pull(into), Code::kDataLoss, {"node 'a'", "checksum"}));
  EXPECT_TRUE(into.Holds(9));
  EXPECT_EQ(UsedBytes("b"), 0);
}

TEST_P(TransferTest, ACutRailHandsOverMidTransferAndComesBack) {  // LOUD
  ASSERT_TRUE(Succeeds(Publish("a", 1, "", kManyRows)));
  const RankWeights into = Weights(0, 0, 1, kManyRows);
  const uint64_t stage = Must(reader.Stage(into));
  ASSERT_TRUE(cluster.runtime.RunUntil([&] { return cluster.fast.bytes_read > 8 * kMiB; },
                                       absl::Seconds(5)));
  cluster.fast.cut = true;
  EXPECT_EQ(Must(reader.Finish(stage, into)).bytes_by_transport_size(), 2);
  EXPECT_TRUE(into.Holds(1));
  EXPECT_EQ(cluster.Status("b").bytes_received(), into.size_bytes());  // What had arrived was kept.

  cluster.fast.cut = false;
  v1::Staged last;
  for (const uint64_t version : {2, 3}) {
    cluster.runtime.RunFor(absl::Minutes(1));
    ASSERT_TRUE(Succeeds(Publish("a", version)));
    last = Must(reader.Pull(Weights(0)));
  }
  EXPECT_THAT(last.bytes_by_transport(), ElementsAre(Key("fast")));
}

TEST_P(TransferTest, WithNoRouteTheErrorExplainsEveryRung) {  // LOUD
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  cluster.fast.cut = cluster.slow.cut = true;
  EXPECT_TRUE(Fails(PullError("b"), Code::kUnavailable,
                    {"node 'a'", "Not fast", "Not slow", "wire is cut"}));
  cluster.slow.cut = false;
  EXPECT_TRUE(PullGives("b", 1));
}

TEST_P(TransferTest, ACancelledStageKeepsItsMemoryUntilItsReadsDrain) {  // PINNED
  ASSERT_TRUE(Succeeds(Publish("a", 1, "", kManyRows)));
  Must(cluster.Call<v1::ListPeersResponse>(cluster.node("b"), v1::ListPeersRequest()));
  cluster.fast.longest_read = absl::Seconds(8);
  const uint64_t stage = Must(reader.Stage(Weights(0, 0, 1, kManyRows)));
  EXPECT_GT(UsedBytes("b"), 0);
  reader.Release(stage);
  EXPECT_GT(UsedBytes("b"), 0);
  cluster.runtime.RunFor(absl::Seconds(8));
  EXPECT_EQ(UsedBytes("b"), 0);
  EXPECT_EQ(cluster.Status("a").leases_size(), 0);

  // The rail, which other pulls share, is none the worse (ALONE).
  cluster.fast.longest_read = absl::Milliseconds(1);
  EXPECT_THAT(Must(reader.Pull(Weights(0, 0, 2, kManyRows))).bytes_by_transport(),
              ElementsAre(Key("fast")));
}

TEST_P(TransferTest, ALeaseCarriesAPullPastItsVersionsRetirement) {
  ASSERT_TRUE(Succeeds(Publish("a", 1, "", kManyRows)));
  cluster.fast.longest_read = absl::Seconds(8);
  const RankWeights into = Weights(0, 0, 1, kManyRows);
  const uint64_t stage = Must(reader.Stage(into));
  cluster.runtime.RunFor(absl::Milliseconds(100));
  ASSERT_TRUE(Succeeds(cluster.Remove("a")));
  Must(reader.Finish(stage, into));
  EXPECT_TRUE(into.Holds(1));
  EXPECT_EQ(UsedBytes("a") + UsedBytes("b"), 0);
}

TEST_P(TransferTest, AReaderThatVanishesLosesItsLease) {  // BOUNDED
  ASSERT_TRUE(Succeeds(Publish("a", 1, "", kManyRows)));
  cluster.fast.longest_read = absl::Seconds(8);
  Must(reader.Stage(Weights(0, 0, 1, kManyRows)));
  cluster.runtime.RunFor(absl::Milliseconds(100));
  ASSERT_EQ(cluster.Status("a").leases_size(), 1);
  cluster.network.SetIsolated("b", true);
  cluster.runtime.RunFor(absl::Seconds(11));
  EXPECT_EQ(cluster.Status("a").leases_size(), 0);
}

TEST_P(TransferTest, APullGoesOnFromAReplicaWhenItsHolderDies) {
  RankWeights whole({{"w", {kManyRows, 256}, std::nullopt}});
  SimClient first(cluster, "a");
  Must(first.Push(whole.Fill(1), {.version = 1, .world_size = 2}));
  ASSERT_TRUE(Succeeds(SimClient(cluster, "catalog")
                           .PushAndCommit(whole, {.version = 1, .rank = 1, .world_size = 2})));
  const uint64_t stage = Must(reader.Stage(whole.Fill(0)));
  ASSERT_TRUE(
      cluster.runtime.RunUntil([&] { return cluster.fast.bytes_read > kMiB; }, absl::Seconds(5)));
  cluster.Crash("a");
  Must(reader.Finish(stage, whole));
  EXPECT_GT(cluster.BytesSent("catalog"), 0);
  EXPECT_EQ(cluster.Status("b").bytes_received(), whole.size_bytes());  // What had come was kept.
  EXPECT_TRUE(whole.Holds(1));
}

TEST_P(TransferTest, AVersionWhoseHolderIsGoneFailsAtOnceUnlessItIsHere) {
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  ASSERT_TRUE(PullGives("b", 1));
  cluster.Start("a");
  EXPECT_LT(
      Time([&] { EXPECT_TRUE(Fails(PullError("catalog"), Code::kUnavailable, {"node 'a'"})); }),
      absl::Seconds(1));
  EXPECT_TRUE(PullGives("b", 1));
}

}  // namespace
}  // namespace rdmad::test
