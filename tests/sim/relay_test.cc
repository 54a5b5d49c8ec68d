#include <list>

#include "daemon/engine/tuning.h"
#include "daemon/rpc/peer_caller.h"
#include "tests/sim/sim_test.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

class RelayTest : public SimTest {
 protected:
  static constexpr int64_t kManyRows = 40'000;  // 40 MiB, and so many batches.

  // A reader of the whole model, on a node of its own.
  struct Replica {
    Replica(SimCluster& cluster, const std::string& name)
        : node(name), client(cluster, name), weights(SmallModel(kManyRows)) {}

    void Begin() { stage = Must(client.Stage(weights)); }
    v1::Staged Finish() {
      v1::Staged staged = Must(client.Finish(stage, weights));
      EXPECT_TRUE(weights.Holds(1));
      return staged;
    }

    std::string node;
    SimClient client;
    RankWeights weights;
    uint64_t stage = 0;
  };

  Replica& AddReplica() {
    const std::string name = absl::StrCat("r", replicas.size());
    cluster.Start(name);
    return replicas.emplace_back(cluster, name);
  }

  // The limit holds for the trainer's node, and for those that start later.
  void PublishUnderLimit(double bytes_per_second) {
    cluster.defaults.rate_limit = bytes_per_second;
    cluster.Start("a");
    ASSERT_TRUE(Succeeds(Publish("a", 1, "", kManyRows)));
  }

  // The trainer's node sends slowly enough that a transfer has a middle.
  void PublishSlowly() {
    PublishUnderLimit(4e7);
    cluster.defaults.rate_limit = 0;
  }

  // Each is then behind the one before.
  void LineUp(int count) {
    for (int i = 0; i < count; ++i) AddReplica();
    for (Replica& replica : replicas) {
      replica.Begin();
      cluster.runtime.RunFor(absl::Milliseconds(20));
    }
  }

  void RunUntilSomeHasReached(const Replica& replica) {
    while (Received(replica) == 0) cluster.runtime.RunFor(absl::Milliseconds(5));
    ASSERT_LT(Received(replica), replica.weights.size_bytes());
  }

  // The catalog hears of it at once, or when the session expires, as the seed has it.
  void LoseTrainer() {
    cluster.Crash("a");
    cluster.runtime.RunFor(absl::Seconds(1));
  }

  uint64_t Received(const Replica& replica) {
    return cluster.Status(replica.node).bytes_received();
  }
  uint64_t Sent(const std::string& node) { return cluster.BytesSent(node); }

  static std::vector<std::string> Sources(const v1::Staged& staged) {
    std::vector<std::string> nodes;
    for (const v1::Route& route : staged.routes()) nodes.push_back(route.node());
    return nodes;
  }

  std::list<Replica> replicas;
};
INSTANTIATE_TEST_SUITE_P(Seeds, RelayTest, testing::Range(0, 2));

TEST_P(RelayTest, ReadersThatComeAtOnceFormAPipeline) {
  PublishSlowly();
  for (int i = 0; i < 5; ++i) AddReplica();
  const absl::Duration all = Time([&] {
    for (Replica& replica : replicas) replica.Begin();
    for (Replica& replica : replicas) replica.Finish();
  });
  const uint64_t model_bytes = replicas.front().weights.size_bytes();
  EXPECT_EQ(Sent("a"), model_bytes);
  for (const Replica& replica : replicas) EXPECT_LE(Sent(replica.node), model_bytes);
  EXPECT_LT(all, absl::Seconds(1.2 * static_cast<double>(model_bytes) / 4e7));
}

TEST_P(RelayTest, ARelaysProgressMarksAreBoundedByTime) {
  // So many pieces arrive so fast that a mark for each would be far more.
  std::vector<TensorPlan> model;
  model.reserve(600);
  for (int i = 0; i < 600; ++i) model.push_back({absl::StrCat("w", i), {512, 256}});
  RankWeights weights(model);
  ASSERT_TRUE(Succeeds(SimClient(cluster, "a").PushAndCommit(weights.Fill(1), {})));
  for (const char* node : {"b", "catalog"}) {
    Must(cluster.Call<v1::ListPeersResponse>(cluster.node(node), v1::ListPeersRequest()));
  }
  cluster.network.SetLongestDelay(absl::ZeroDuration());
  cluster.fast.longest_read = absl::Milliseconds(20);
  int marks = 0;
  cluster.network.tamper = [&](const wire::Request& request, wire::Response& /*response*/) {
    marks += request.read().more() && request.to().node() != "a" ? 1 : 0;
  };
  SimClient first(cluster, "b");
  SimClient second(cluster, "catalog");
  const absl::Duration time = Time([&] {
    const uint64_t stage = Must(first.Stage(weights));
    Must(second.WaitStaged(Must(second.Stage(weights))));
    Must(first.WaitStaged(stage));
  });
  cluster.network.tamper = nullptr;
  EXPECT_GT(marks, 1);
  EXPECT_LE(marks, time / engine::kShortestMarkInterval);
  EXPECT_LT(time / engine::kShortestMarkInterval, 200);
}

TEST_P(RelayTest, LateReadersSpreadOverTheFinishedCopies) {
  PublishSlowly();
  LineUp(2);
  for (Replica& replica : replicas) replica.Finish();
  Replica& third = AddReplica();
  Replica& fourth = AddReplica();
  third.Begin();
  fourth.Begin();
  EXPECT_THAT((std::vector{Sources(third.Finish()), Sources(fourth.Finish())}),
              UnorderedElementsAre(ElementsAre("r0"), ElementsAre("r1")));
}

TEST_P(RelayTest, AReaderWhoseRelayDiesKeepsWhatItHas) {  // ALONE
  PublishSlowly();
  LineUp(3);
  RunUntilSomeHasReached(replicas.back());
  cluster.Crash("r1");
  EXPECT_THAT(Sources(replicas.back().Finish()), UnorderedElementsAre("r1", "r0"));
  EXPECT_EQ(Received(replicas.back()), replicas.back().weights.size_bytes());
  EXPECT_EQ(Sent("a"), replicas.back().weights.size_bytes());
}

TEST_P(RelayTest, ARelayWhoseReaderGivesUpHoldsNobodyUp) {  // ALONE
  PublishSlowly();
  LineUp(2);
  RunUntilSomeHasReached(replicas.back());
  replicas.pop_front();
  EXPECT_LT(Time([&] { replicas.back().Finish(); }), absl::Seconds(2));
}

TEST_P(RelayTest, NobodyWaitsForASlowOrSilentRelay) {  // ALONE
  const std::vector<std::function<void()>> faults = {
      [&] { cluster.fast.slow_receivers["r0"] = absl::Minutes(1); },
      [&] { cluster.fast.slow_senders["r0"] = absl::Minutes(1); },
      [&] { cluster.network.SetIsolated("r0", true); }};
  for (const std::function<void()>& fault : faults) {
    replicas.clear();
    cluster.fast.Heal();
    cluster.network.Heal();
    cluster.Remove("b").IgnoreError();
    PublishSlowly();
    LineUp(3);
    RunUntilSomeHasReached(replicas.back());
    fault();
    // Sooner than any timeout would tell of it.
    EXPECT_LT(Time([&] { replicas.back().Finish(); }), kPeerCallTimeout - absl::Seconds(2));
    EXPECT_EQ(Received(replicas.back()), replicas.back().weights.size_bytes());
  }
}

TEST_P(RelayTest, ASlowHolderIsNotMistakenForASlowRelay) {
  PublishUnderLimit(5e6);
  LineUp(4);
  for (Replica& replica : replicas) replica.Finish();
  // Each trial takes a piece or two from the holder. A reader that left its relay would take more.
  EXPECT_LT(Sent("a"), replicas.back().weights.size_bytes() * 7 / 5);
}

TEST_P(RelayTest, ARelayThatFillsTheReadersLimitIsNotTriedAgainstTheHolder) {
  PublishUnderLimit(16e6);
  LineUp(2);
  for (Replica& replica : replicas) replica.Finish();
  EXPECT_EQ(Sent("a"), replicas.back().weights.size_bytes());
}

TEST_P(RelayTest, ARelayOnAWorseTransportThanTheHolderIsPassedOver) {  // LOUD
  PublishSlowly();
  cluster.fast.corrupting_nodes = {"r0"};
  LineUp(2);
  const v1::Staged staged = replicas.back().Finish();
  EXPECT_THAT(Sources(staged), ElementsAre("a"));
  EXPECT_EQ(staged.routes(0).transport(), "fast");
}

TEST_P(RelayTest, ARelayCannotBlessDamageToItsCopy) {  // CHECKED
  ASSERT_TRUE(Succeeds(Publish("a", 1, "", kManyRows)));
  LineUp(1);
  replicas.front().Finish();
  cluster.fast.damaged_memory = cluster.slow.damaged_memory = {"r0"};
  Replica& second = AddReplica();
  second.Begin();
  EXPECT_THAT(Sources(second.Finish()), testing::Contains("a"));
  EXPECT_GT(cluster.Status(second.node).checksum_failures(), 0);
}

TEST_P(RelayTest, AReaderWhoseHolderDiesGoesOnFromAFinishedCopy) {
  PublishSlowly();
  LineUp(1);
  replicas.front().Finish();
  Replica& second = AddReplica();
  cluster.network.Part("r0", "r1");
  second.Begin();
  RunUntilSomeHasReached(second);
  cluster.network.Heal();
  cluster.Crash("a");
  EXPECT_THAT(Sources(second.Finish()), UnorderedElementsAre("a", "r0"));
  EXPECT_EQ(Received(second), second.weights.size_bytes());
}

TEST_P(RelayTest, ALateJoinerNeedsNoTrainer) {
  ASSERT_TRUE(Succeeds(Publish("a", 1, "", kManyRows)));
  LineUp(1);
  replicas.front().Finish();
  LoseTrainer();
  for (const char* source : {"r0", "r1"}) {  // The copy of a copy will do too.
    Replica& late = AddReplica();
    late.Begin();
    EXPECT_THAT(Sources(late.Finish()), ElementsAre(source));
    cluster.Crash(source);
  }
}

TEST_P(RelayTest, ALateJoinerWithAnotherLayoutIsServedByAllWhoHaveSome) {
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  Must(SimClient(cluster, "b").Pull(RankWeights(SmallModel(kRows, 1), 0, 2)));
  Must(SimClient(cluster, "catalog").Pull(RankWeights(SmallModel(kRows, 1), 1, 2)));
  LoseTrainer();
  for (const int cut : {0, 1}) {
    const RankWeights into(SmallModel(kRows, cut), 1, 3);
    const v1::Staged staged = Must(AddReplica().client.Pull(into));
    EXPECT_TRUE(into.Holds(1));
    EXPECT_EQ(staged.bytes_by_transport().at("fast"), into.size_bytes());
  }
}

TEST_P(RelayTest, WhatNoPeerHasIsNamedAtOnce) {  // WHOLE
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  ASSERT_TRUE(PullGives("b", 1));
  LoseTrainer();
  cluster.runtime.RunFor(absl::Seconds(10));
  const RankWeights into = Weights(9);
  const auto pull = [&] {
    EXPECT_TRUE(Fails(SimClient(cluster, "catalog").Pull(into), Code::kUnavailable,
                      {"no other node has box", "tensor 'up'", "node 'a'"}));
  };
  EXPECT_LT(Time(pull), absl::Seconds(1));
  EXPECT_TRUE(into.Holds(9));
}

}  // namespace
}  // namespace rdmad::test
