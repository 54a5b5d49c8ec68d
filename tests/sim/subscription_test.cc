#include <deque>
#include <list>

#include "common/text.h"
#include "daemon/catalog/catalog.h"
#include "tests/sim/sim_test.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr int64_t kRows = 200;

// One rank of an inference replica. It checks each install, and remembers the versions.
class Subscriber {
 public:
  Subscriber(SimCluster& cluster, const std::string& node, const SubscribeOptions& options = {})
      : client_(cluster, node),
        weights_(SmallModel(kRows, /*matrix_cut=*/1), options.rank, options.size),
        subscription_(client_.Subscribe(weights_, options)) {}

  absl::Status status() const { return subscription_.status(); }

  // DEADLINE_EXCEEDED if there is nothing new.
  absl::Status Update(absl::Duration wait = absl::Seconds(30)) {
    RDMAD_ASSIGN_OR_RETURN(const uint64_t stage, client_.NextUpdate(Must(subscription_), wait));
    const uint64_t version = Must(client_.Finish(stage, weights_)).version();
    EXPECT_TRUE(weights_.Holds(version));  // WHOLE
    installed.push_back(version);
    return absl::OkStatus();
  }

  void CatchUp() {
    while (Update().ok()) continue;
  }

  std::vector<uint64_t> installed;

 private:
  SimClient client_;
  RankWeights weights_;
  const absl::StatusOr<uint64_t> subscription_;
};

SubscribeOptions InGroup(int rank, int size = 2) {
  return {.group = "replica", .rank = rank, .size = size, .timeout = absl::Seconds(20)};
}

using SubscriptionTest = SimTest;
INSTANTIATE_TEST_SUITE_P(Seeds, SubscriptionTest, Seeds());

TEST_P(SubscriptionTest, TheDaemonStagesUnaskedAndASlowReaderSkips) {
  Subscriber reader(cluster, "b");
  EXPECT_TRUE(Fails(reader.Update(), Code::kDeadlineExceeded, {"nothing has been pushed"}));
  for (uint64_t version = 1; version <= 5; ++version) ASSERT_TRUE(Succeeds(Publish("a", version)));
  cluster.runtime.RunFor(absl::Seconds(1));
  cluster.Crash("a");  // It is here already.
  EXPECT_TRUE(Succeeds(reader.Update(absl::ZeroDuration())));
  reader.CatchUp();
  EXPECT_THAT(reader.installed, ElementsAre(5));
}

TEST_P(SubscriptionTest, WhatOneRankTookIsOwedToTheOthersEvenOnceRetired) {
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  Subscriber fast(cluster, "a", InGroup(0));
  EXPECT_TRUE(Fails(fast.Update(), Code::kDeadlineExceeded, {"rank 1 to subscribe"}));
  Subscriber slow(cluster, "b", InGroup(1));
  ASSERT_TRUE(Succeeds(fast.Update()));
  for (uint64_t version = 2; version <= 6; ++version) ASSERT_TRUE(Succeeds(Publish("a", version)));
  EXPECT_TRUE(Fails(fast.Update(), Code::kDeadlineExceeded, {"rank 1 to take version 1"}));
  slow.CatchUp();
  fast.CatchUp();
  EXPECT_THAT(fast.installed, ElementsAre(1, 6));
  EXPECT_THAT(slow.installed, ElementsAre(1, 6));
}

TEST_P(SubscriptionTest, EveryRankNamesJustThoseThatAreStillLate) {
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  std::deque<Subscriber> ranks;
  for (int rank = 0; rank < 10; ++rank)
    ranks.emplace_back(cluster, rank < 5 ? "a" : "b", InGroup(rank, 10));
  for (const int rank : {1, 2, 3, 4, 5, 6, 7, 8}) ASSERT_TRUE(Succeeds(ranks[rank].Update()));
  EXPECT_TRUE(Fails(ranks[7].Update(absl::Milliseconds(500)), Code::kDeadlineExceeded,
                    {"for " + FormatRanks({0, 9}) + " to take version 1"}));
  ASSERT_TRUE(Succeeds(ranks[0].Update()));
  EXPECT_TRUE(Fails(ranks[7].Update(absl::Seconds(2)), Code::kDeadlineExceeded,
                    {"for rank 9 to take version 1"}));
}

TEST_P(SubscriptionTest, AGroupGoesOnAfterItsNodesCatalogActorsRestart) {
  Subscriber first(cluster, "a", InGroup(0));
  Subscriber second(cluster, "b", InGroup(1));
  for (uint64_t version = 1; version <= 4; ++version) {
    ASSERT_TRUE(Succeeds(Publish("catalog", version)));
    ASSERT_TRUE(Succeeds(second.Update()));
    cluster.runtime.RunFor(absl::Seconds(5));
    cluster.node(version % 2 == 0 ? "a" : "b").catalog.mailbox()->Post([] {
      throw std::bad_alloc();
    });
    cluster.runtime.RunFor(absl::Seconds(15));
    ASSERT_TRUE(Succeeds(first.Update()));
  }
  EXPECT_THAT(first.installed, ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(second.installed, ElementsAre(1, 2, 3, 4));
}

TEST_P(SubscriptionTest, ARankThatLeftLongAgoIsNotBroughtBackByARestart) {  // BOUNDED
  const Subscriber stays(cluster, "a", InGroup(0));
  std::optional<Subscriber> leaves(std::in_place, cluster, "b", InGroup(1));
  cluster.runtime.RunFor(absl::Seconds(1));
  cluster.network.SetIsolated("a", true);
  leaves.reset();
  cluster.runtime.RunFor(absl::Minutes(2));
  cluster.Launch("catalog");
  cluster.network.SetIsolated("a", false);
  cluster.runtime.RunFor(absl::Seconds(15));
  EXPECT_TRUE(Succeeds(Subscriber(cluster, "catalog", InGroup(1)).status()));
}

TEST_P(SubscriptionTest, NothingIsOfferedThatOneRankCannotStage) {
  Subscriber here(cluster, "a", InGroup(0));
  Subscriber there(cluster, "b", InGroup(1));
  cluster.fast.cut = cluster.slow.cut = true;
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  EXPECT_TRUE(Fails(here.Update(), Code::kDeadlineExceeded, {"rank 1 to stage version 1"}));
  EXPECT_THAT(std::string(there.Update().message()), HasSubstr("cannot pull version 1"));  // LOUD
  cluster.fast.cut = cluster.slow.cut = false;
  EXPECT_TRUE(Succeeds(here.Update(absl::Minutes(2))));  // BOUNDED: it was tried again.
  EXPECT_TRUE(Succeeds(there.Update()));
}

TEST_P(SubscriptionTest, ARankThatLeavesDoesNotTakeWhatIsOwedAndItsSuccessorGetsTheNewest) {
  Subscriber stays(cluster, "a", InGroup(0));
  std::optional<Subscriber> leaves(std::in_place, cluster, "b", InGroup(1));
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  ASSERT_TRUE(Succeeds(leaves->Update()));
  leaves.reset();
  cluster.runtime.RunFor(absl::Seconds(1));
  EXPECT_TRUE(Succeeds(stays.Update()));

  Subscriber successor(cluster, "catalog", InGroup(1));
  successor.CatchUp();
  stays.CatchUp();
  EXPECT_THAT(successor.installed, ElementsAre(1));
  EXPECT_THAT(stays.installed, ElementsAre(1, 1));
}

TEST_P(SubscriptionTest, ARankIsTakenUntilItsNodeIsGone) {
  const Subscriber first(cluster, "b", InGroup(0));
  EXPECT_TRUE(Fails(Subscriber(cluster, "a", InGroup(0)).status(), Code::kAlreadyExists,
                    {"group 'replica'", "rank 0, on node 'b'"}));
  EXPECT_TRUE(Fails(Subscriber(cluster, "a", InGroup(1, 3)).status(), Code::kInvalidArgument,
                    {"size 2, not 3"}));
  cluster.Start("b");
  EXPECT_TRUE(Succeeds(Subscriber(cluster, "b", InGroup(0, 3)).status()));
}

TEST_P(SubscriptionTest, ARankRejoinsThroughADaemonThatHasOnlyJustRestarted) {
  Subscriber stays(cluster, "a", InGroup(0));
  const Subscriber dies(cluster, "b", InGroup(1));
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  cluster.network.SetIsolated("b", true);
  cluster.Launch("b");
  std::optional<Subscriber> successor;
  EXPECT_LT(Time([&] { successor.emplace(cluster, "b", InGroup(1)); }), absl::Seconds(3));
  EXPECT_TRUE(Fails(successor->Update(absl::Seconds(1)), Code::kDeadlineExceeded, {"catalog"}));
  cluster.network.SetIsolated("b", false);
  EXPECT_TRUE(Succeeds(successor->Update()));
  EXPECT_TRUE(Succeeds(stays.Update()));
}

TEST_P(SubscriptionTest, ADeadRankIsNamedAndItsGroupPinsNothing) {  // BOUNDED
  Subscriber stays(cluster, "a", InGroup(0));
  const Subscriber dies(cluster, "b", InGroup(1));
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  cluster.runtime.RunFor(absl::Seconds(1));
  ASSERT_EQ(cluster.Status("a").leases_size(), 1);
  cluster.Crash("b");
  cluster.runtime.RunFor(absl::Seconds(15));
  EXPECT_TRUE(Fails(stays.Update(), Code::kDeadlineExceeded, {"rank 1, on node 'b', has died"}));
  EXPECT_EQ(cluster.Status("a").leases_size(), 0);
}

// Only node "b" hears that its rank has taken version 1. The catalog then restarts without it.
class UnwitnessedChoiceTest : public SimTest {
 protected:
  void SetUp() override {
    ASSERT_TRUE(Succeeds(Publish("a", 1)));
    cluster.runtime.RunFor(absl::Seconds(1));
    cluster.network.SetIsolated("a", true);
    cluster.runtime.RunFor(absl::Milliseconds(100));
    ASSERT_TRUE(Succeeds(takes.Update()));
    cluster.network.SetIsolated("b", true);
    cluster.Launch("catalog");
    cluster.network.SetIsolated("a", false);
    cluster.runtime.RunFor(absl::Seconds(15));
    ASSERT_TRUE(Succeeds(Publish("a", 2)));
  }

  Subscriber stays{cluster, "a", InGroup(0)};
  Subscriber takes{cluster, "b", InGroup(1)};
};
INSTANTIATE_TEST_SUITE_P(Seeds, UnwitnessedChoiceTest, Seeds());

TEST_P(UnwitnessedChoiceTest, TheOthersWaitForThatNodeAndTakeTheSameVersion) {  // CURRENT
  EXPECT_LT(Time([&] {
              EXPECT_TRUE(Fails(stays.Update(absl::ZeroDuration()), Code::kDeadlineExceeded,
                                {"rank 1, on node 'b', has died or is cut off"}));
            }),
            absl::Milliseconds(100));
  cluster.network.SetIsolated("b", false);
  stays.CatchUp();
  takes.CatchUp();
  EXPECT_THAT(stays.installed, ElementsAre(1, 2));
  EXPECT_THAT(takes.installed, ElementsAre(1, 2));
}

TEST_P(UnwitnessedChoiceTest, ARankOnAnotherNodeCanTakeItsPlace) {  // BOUNDED
  Subscriber successor(cluster, "catalog", InGroup(1));
  successor.CatchUp();
  stays.CatchUp();
  EXPECT_THAT(successor.installed, ElementsAre(2));
  EXPECT_THAT(stays.installed, ElementsAre(2));
}

TEST_P(SubscriptionTest, AGroupIsForgottenInTimeOnceAllHaveLeft) {  // BOUNDED
  const auto is_known = [&](const std::string& node) {
    const auto read = [&](Reply<ModelView> reply) {
      const ModelKey key = {"default", kSimModel, "replica"};
      cluster.node(node).catalog.Send(&Catalog::Read, key, std::move(reply));
    };
    return cluster.Await<ModelView>(read)->record->revision() != 0;
  };
  std::optional<Subscriber> rank(std::in_place, cluster, "b", InGroup(0, 1));
  rank.reset();
  cluster.runtime.RunFor(absl::Seconds(1));
  rank.emplace(cluster, "a", InGroup(0, 1));
  cluster.runtime.RunFor(absl::Minutes(13));
  EXPECT_TRUE(is_known("b"));
  rank.reset();
  cluster.runtime.RunFor(absl::Minutes(13));
  for (const std::string& node : cluster.ListRunning()) EXPECT_FALSE(is_known(node)) << node;
}

TEST_P(SubscriptionTest, ARemovedModelIsNotOfferedAndItsMemoryComesBack) {
  Subscriber reader(cluster, "b");
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  ASSERT_GT(UsedBytes("b"), 0);
  ASSERT_TRUE(Succeeds(cluster.Remove("a")));
  EXPECT_EQ(UsedBytes("b"), 0);
  EXPECT_TRUE(Fails(reader.Update(), Code::kDeadlineExceeded, {"no version"}));
}

TEST_P(SubscriptionTest, ASlowReaderGetsOnWithRoomForOnlyOneVersion) {  // BOUNDED
  cluster.Start("b", 300 * kKiB);
  Subscriber reader(cluster, "b", {.timeout = absl::Seconds(5)});
  for (uint64_t version = 1; version <= 2; ++version) {
    ASSERT_TRUE(Succeeds(Publish("a", version)));
    cluster.runtime.RunFor(absl::Seconds(10));
  }
  ASSERT_TRUE(Succeeds(reader.Update()));
  cluster.runtime.RunFor(absl::Seconds(10));
  ASSERT_TRUE(Succeeds(reader.Update()));
  EXPECT_THAT(reader.installed, ElementsAre(1, 2));
}

TEST_P(SubscriptionTest, ANewRunIsFollowedThoughItsNumbersAreLower) {
  Subscriber reader(cluster, "b");
  ASSERT_TRUE(Succeeds(Publish("a", 9, "first")));
  reader.CatchUp();
  ASSERT_TRUE(Succeeds(Publish("a", 2, "second")));
  reader.CatchUp();
  EXPECT_THAT(reader.installed, ElementsAre(9, 2));
}

// Ranks poll at random moments, while messages are lost, nodes are cut off and the catalog
// restarts.
TEST(SubscriptionChaosTest, RanksInstallTheSameVersionsAndEndOnTheNewest) {
  size_t installs = 0;
  constexpr uint64_t kSeeds = 60;
  constexpr uint64_t kVersions = 20;
  for (uint64_t seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    SimCluster cluster(seed);
    const std::array nodes = {"a", "b", "c"};
    for (const char* node : nodes) cluster.Start(node);
    const auto roll = [&](uint64_t sides) { return cluster.runtime.Random() % sides; };
    const auto publish = [&](uint64_t version) {
      return SimClient(cluster, "a")
          .PushAndCommit(RankWeights(SmallModel(kRows)).Fill(version),
                         {.version = version, .timeout = absl::Seconds(20)});
    };
    std::list<Subscriber> ranks;
    for (int rank = 0; rank < 3; ++rank) ranks.emplace_back(cluster, nodes[rank], InGroup(rank, 3));

    for (uint64_t version = 1; version < kVersions; ++version) {
      cluster.network.SetLoss(roll(6) == 0 ? 30 : 0);
      cluster.network.SetIsolated("c", roll(12) == 0);
      if (roll(15) == 0)
        cluster.runtime.Later(absl::Milliseconds(60), [&] { cluster.Launch("catalog"); });
      publish(version).IgnoreError();
      for (Subscriber& rank : ranks) {
        if (roll(3) != 0) rank.Update(absl::Milliseconds(roll(2) * roll(500))).IgnoreError();
      }
    }
    cluster.network.SetLoss(0);
    cluster.network.SetIsolated("c", false);
    cluster.runtime.RunFor(absl::Seconds(30));
    ASSERT_TRUE(Succeeds(publish(kVersions)));
    for (int turn = 0; turn < 4; ++turn) {
      for (Subscriber& rank : ranks) rank.CatchUp();
    }

    const std::vector<uint64_t> first = ranks.front().installed;
    for (const Subscriber& rank : ranks) EXPECT_EQ(rank.installed, first);
    EXPECT_EQ(std::ranges::adjacent_find(first, std::greater_equal()), first.end());
    EXPECT_THAT(first, testing::Contains(kVersions));  // BOUNDED
    installs += first.size();

    ranks.clear();
    ASSERT_TRUE(Succeeds(cluster.Remove("a")));
    cluster.runtime.RunFor(absl::Seconds(30));
    for (const char* node : nodes) EXPECT_EQ(cluster.Status(node).memory().used_bytes(), 0) << node;
  }
  EXPECT_GT(installs, 3 * kSeeds);
  EXPECT_LT(installs, kVersions * kSeeds);
}

}  // namespace
}  // namespace rdmad::test
