// Nodes that lose the catalog while it goes on without them.

#include "daemon/catalog/catalog.h"
#include "tests/sim/sim_test.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {
namespace {

using testing::ElementsAre;

class OutageTest : public SimTest {
 protected:
  void CutFromCatalog(const std::string& node, absl::Duration wait = 3 * kSessionLifetime) {
    cluster.network.Part(node, "catalog");
    cluster.runtime.RunFor(wait);
  }

  void Heal() {
    cluster.network.Heal();
    cluster.runtime.RunFor(kSessionLifetime);
  }

  ModelRecord RecordOf(const std::string& node, const ModelKey& key) {
    const auto read = [&](Reply<ModelView> reply) {
      cluster.node(node).catalog.Send(&Catalog::Read, key, std::move(reply));
    };
    return Must(cluster.Await<ModelView>(read)).record;
  }

  const PullOptions briefly = {.timeout = absl::Seconds(20)};
};
INSTANTIATE_TEST_SUITE_P(Seeds, OutageTest, Seeds());

// ---- Members

TEST_P(OutageTest, ADaemonThatDiesBetweenTwoWatchesLeavesAtOnce) {
  const auto count_peers = [&] {
    return Must(cluster.Call<v1::ListPeersResponse>(cluster.node("b"), v1::ListPeersRequest()))
        .peers_size();
  };
  for (const absl::Duration age : {absl::Seconds(1), absl::Minutes(12)}) {
    cluster.Start("late");
    cluster.runtime.RunFor(age);
    const int before = count_peers();
    bool answered = false;
    cluster.network.tamper = [&](const wire::Request& request, const wire::Response&) {
      answered |= request.watch().has_after() && request.from().node() == "late";
    };
    ASSERT_TRUE(cluster.runtime.RunUntil([&] { return answered; }, kSessionLifetime));
    cluster.network.tamper = nullptr;
    cluster.Crash("late");
    cluster.runtime.RunFor(absl::Seconds(1));
    EXPECT_EQ(count_peers(), before - 1);
  }
}

// ---- Holders

TEST_P(OutageTest, AHolderThatHasLostOnlyTheCatalogServesEvenANewcomer) {
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  CutFromCatalog("a");
  EXPECT_TRUE(PullGives("b", 1));
  cluster.Start("late");
  cluster.Crash("b");  // Or it would relay.
  EXPECT_TRUE(PullGives("late", 1));

  cluster.Crash("a");
  cluster.Crash("late");
  cluster.Start("b");
  EXPECT_TRUE(Fails(PullError("b"), Code::kUnavailable, {"node 'a'", "died"}));
}

TEST_P(OutageTest, ALoopIsNotOverBecauseItsNodeHasLostTheCatalog) {  // CURRENT
  SimProgram trainer(cluster, "a");
  for (const uint64_t v : {1, 2})
    ASSERT_TRUE(Succeeds(trainer.client.PushAndCommit(Weights(v), {})));
  ASSERT_TRUE(PullGives("catalog", 2));
  CutFromCatalog("a");
  EXPECT_TRUE(PullGives("b", 2, briefly));
}

TEST_P(OutageTest, ACopyIsFoundWhenTheHolderTakesTheCatalogWithIt) {
  ASSERT_TRUE(Succeeds(Publish("catalog", 1)));
  ASSERT_TRUE(PullGives("a", 1));
  ASSERT_THAT(cluster.ListVersions("b"), ElementsAre(1));
  cluster.Crash("catalog");
  EXPECT_TRUE(PullGives("b", 1, {.version = 1}));
}

// ---- Readers

TEST_P(OutageTest, AReaderThatIsCutOffLearnsTheNewestFromPeers) {  // CURRENT
  uint64_t version = 1;
  ASSERT_TRUE(Succeeds(Publish("a", version)));
  ASSERT_TRUE(PullGives("b", version));
  // Before it has noticed, and after.
  for (const absl::Duration wait : {absl::ZeroDuration(), 3 * kSessionLifetime}) {
    CutFromCatalog("b", wait);
    ASSERT_TRUE(Succeeds(Publish("a", ++version)));
    EXPECT_TRUE(PullGives("b", version));
  }
}

TEST_P(OutageTest, AReaderThatCanAskNobodyIsServedOnlyByNumber) {  // CURRENT
  ASSERT_TRUE(Succeeds(Publish("b", 1)));
  cluster.network.SetIsolated("b", true);
  ASSERT_TRUE(Succeeds(Publish("a", 2)));
  EXPECT_TRUE(Fails(PullError("b", briefly), Code::kDeadlineExceeded,
                    {"cannot tell which version is the newest", "node 'a' cannot be asked"}));
  EXPECT_TRUE(PullGives("b", 1, {.version = 1}));

  SimClient subscriber(cluster, "b");
  const RankWeights into = Weights(0);
  const uint64_t subscription = Must(subscriber.Subscribe(into, {}));
  EXPECT_TRUE(Fails(subscriber.NextUpdate(subscription, absl::Seconds(20)), Code::kDeadlineExceeded,
                    {"cannot be asked"}));
  Heal();
  const uint64_t stage = Must(subscriber.NextUpdate(subscription, absl::Seconds(20)));
  EXPECT_EQ(Must(subscriber.Finish(stage, into)).version(), 2);
}

// ---- Removals

TEST_P(OutageTest, ANodeThatMissedARemovalDoesNotBringItBack) {
  for (const uint64_t version : {1, 2}) ASSERT_TRUE(Succeeds(Publish("a", version)));
  cluster.network.SetIsolated("a", true);
  ASSERT_TRUE(Succeeds(cluster.Remove("b", 2)));

  // The node that knows better returns only after the new catalog has decided on the old record.
  cluster.network.SetIsolated("b", true);
  cluster.network.SetIsolated("a", false);
  cluster.Start("catalog");
  cluster.runtime.RunFor(kSessionLifetime);
  ASSERT_TRUE(Succeeds(Publish("a", 3)));
  Heal();
  for (const std::string& node : cluster.ListRunning())
    EXPECT_THAT(cluster.ListVersions(node), ElementsAre(3)) << node;
}

TEST_P(OutageTest, NorDoesOneThatWasAwayUntilTheCatalogForgotTheModel) {
  for (const bool restarts : {false, true}) {
    ASSERT_TRUE(Succeeds(Publish("a", 1)));
    cluster.network.SetIsolated("a", true);
    ASSERT_TRUE(Succeeds(cluster.Remove("b")));
    cluster.runtime.RunFor(absl::Minutes(15));
    ASSERT_EQ(RecordOf("b", {"default", kSimModel})->revision(), 0);
    if (restarts) cluster.Start("catalog");
    Heal();
    for (const std::string& node : cluster.ListRunning())
      EXPECT_THAT(cluster.ListVersions(node), ElementsAre()) << node;
    EXPECT_EQ(UsedBytes("a"), 0);
  }
}

TEST_P(OutageTest, NorDoesItServeItAsTheNewestWhileItIsAway) {
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  CutFromCatalog("a");
  ASSERT_TRUE(Succeeds(cluster.Remove("b")));
  cluster.runtime.RunFor(absl::Minutes(15));
  EXPECT_TRUE(Fails(PullError("a", briefly), Code::kDeadlineExceeded, {"cannot tell"}));
}

TEST_P(OutageTest, AGroupWhoseNodesHaveAllDiedIsForgotten) {  // BOUNDED
  const ModelKey key = {"default", kSimModel, "replica"};
  SimClient first(cluster, "a");
  SimClient second(cluster, "b");
  Must(first.Subscribe(Weights(0), {.group = key.group, .rank = 0, .size = 2}));
  Must(second.Subscribe(Weights(0), {.group = key.group, .rank = 1, .size = 2}));
  cluster.Start("a");
  cluster.runtime.RunFor(absl::Minutes(15));
  EXPECT_EQ(RecordOf("catalog", key)->group().members_size(), 2);
  cluster.Crash("b");
  cluster.runtime.RunFor(absl::Minutes(9));
  EXPECT_NE(RecordOf("catalog", key)->revision(), 0);
  cluster.runtime.RunFor(absl::Minutes(4));
  for (const std::string& node : cluster.ListRunning())
    EXPECT_EQ(RecordOf(node, key)->revision(), 0) << node;
}

}  // namespace
}  // namespace rdmad::test
