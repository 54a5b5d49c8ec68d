#include "daemon/catalog/catalog.h"
#include "tests/sim/sim_test.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

using CatalogTest = SimTest;
INSTANTIATE_TEST_SUITE_P(Seeds, CatalogTest, Seeds());

TEST_P(CatalogTest, ARestartKeepsCommitsRunsAndRemovals) {
  ASSERT_TRUE(Succeeds(Publish("a", 1, "old")));
  for (const uint64_t version : {1, 2}) ASSERT_TRUE(Succeeds(Publish("a", version, "new")));
  ASSERT_TRUE(Succeeds(cluster.Remove("b", 2)));

  cluster.Launch("catalog");
  // Its own first client comes at once, and must still lose to what the others know.
  EXPECT_TRUE(Fails(Publish("catalog", 9, "old"), Code::kFailedPrecondition, {"fenced"}));
  EXPECT_TRUE(Fails(Publish("catalog", 2, "new"), Code::kFailedPrecondition, {"must increase"}));
  cluster.AwaitReady(
      "catalog");  // Until then it may have heard only from "a", which can be behind.
  EXPECT_THAT(cluster.ListVersions("catalog"), ElementsAre(1));
  EXPECT_TRUE(PullGives("catalog", 1));
}

TEST_P(CatalogTest, ARemovedModelIsForgottenInTimeAndCanStartAgain) {  // BOUNDED
  const auto count_records = [&](const std::string& node) {
    const auto list = [&](Reply<std::vector<ModelView>> reply) {
      cluster.node(node).catalog.Send(&Catalog::List, "default", "", std::move(reply));
    };
    return cluster.Await<std::vector<ModelView>>(list)->size();
  };
  ASSERT_TRUE(Succeeds(Publish("a", 5)));
  SimClient reader(cluster, "b");
  Must(reader.Pull(Weights(0)));
  cluster.runtime.RunFor(absl::Minutes(13));
  ASSERT_TRUE(Succeeds(cluster.Remove("b")));
  cluster.runtime.RunFor(absl::Minutes(9));
  EXPECT_EQ(count_records("b"), 1);
  cluster.runtime.RunFor(absl::Minutes(4));
  for (const std::string& node : cluster.ListRunning()) EXPECT_EQ(count_records(node), 0) << node;

  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  EXPECT_TRUE(PullGives("b", 1));
}

TEST_P(CatalogTest, PartsWhoseOutcomeIsUnknownCommitAfterARestart) {
  SimClient first(cluster, "a");
  SimClient second(cluster, "b");
  Must(first.Push(Weights(1, 0, 2), {.world_size = 2}));
  ASSERT_TRUE(Succeeds(second.PushAndCommit(Weights(1, 1, 2), {.rank = 1, .world_size = 2})));
  Must(first.Push(Weights(2, 0, 2), {.world_size = 2}));
  cluster.Crash("catalog");
  const uint64_t push = Must(second.Push(Weights(2, 1, 2), {.rank = 1, .world_size = 2}));
  cluster.runtime.RunFor(absl::Seconds(30));
  EXPECT_THAT(cluster.Status("a").waiting_for(), HasSubstr("cannot join the catalog at catalog:1"));

  cluster.Launch("catalog");
  EXPECT_TRUE(Succeeds(second.WaitCommitted(push)));
  EXPECT_TRUE(PullGives("catalog", 2));
}

TEST_P(CatalogTest, VersionsThatCompleteDuringAnOutageCommitInOrder) {
  SimClient trainer(cluster, "a");
  ASSERT_TRUE(Succeeds(trainer.PushAndCommit(Weights(1), {})));
  cluster.Crash("catalog");
  std::vector<uint64_t> pushes;
  for (uint64_t v = 2; v < 8; ++v) pushes.push_back(Must(trainer.Push(Weights(v), {.version = v})));
  cluster.Launch("catalog");
  for (const uint64_t push : pushes) EXPECT_TRUE(Succeeds(trainer.WaitCommitted(push)));
}

TEST_P(CatalogTest, APushOnANodeThatIsStillJoiningGetsTheRightNumber) {
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  cluster.Launch("late");
  EXPECT_TRUE(Succeeds(SimClient(cluster, "late").PushAndCommit(Weights(2), {})));
  EXPECT_THAT(cluster.ListVersions("b"), ElementsAre(1, 2));
}

TEST_P(CatalogTest, CommittedVersionsCanBePulledDuringAnOutage) {
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  ASSERT_THAT(cluster.ListVersions("b"), ElementsAre(1));
  cluster.network.SetIsolated("catalog", true);
  EXPECT_TRUE(PullGives("b", 1));
}

TEST_P(CatalogTest, ANodeThatWasCutOffReturnsWithWhatItHeld) {
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  cluster.network.SetIsolated("a", true);
  cluster.runtime.RunFor(absl::Seconds(30));
  EXPECT_TRUE(Fails(PullError("b"), Code::kUnavailable, {"node 'a'"}));
  cluster.network.SetIsolated("a", false);
  cluster.runtime.RunFor(absl::Seconds(10));
  EXPECT_TRUE(PullGives("b", 1));
}

TEST_P(CatalogTest, RestartableActorsLoseNothing) {
  SimClient first(cluster, "a");
  const uint64_t push = Must(first.Push(Weights(1, 0, 2), {.world_size = 2}));
  const NodeHandle& a = cluster.node("a");
  const std::vector mailboxes = {a.catalog.mailbox(), a.planner.mailbox(), a.committer.mailbox(),
                                 a.piece_server.mailbox(),
                                 cluster.node("catalog").catalog_host.mailbox()};
  for (const std::shared_ptr<Mailbox>& mailbox : mailboxes)
    mailbox->Post([] { throw std::bad_alloc(); });
  cluster.runtime.RunFor(absl::Milliseconds(10));

  const StatusReport status = cluster.Status("a");
  EXPECT_EQ(std::ranges::count(status.actors(), 1, &StatusReport::Actor::restarts), 4);
  EXPECT_TRUE(Succeeds(
      SimClient(cluster, "b").PushAndCommit(Weights(1, 1, 2), {.rank = 1, .world_size = 2})));
  EXPECT_TRUE(Succeeds(first.WaitCommitted(push)));
  EXPECT_TRUE(PullGives("catalog", 1));
}

}  // namespace
}  // namespace rdmad::test
