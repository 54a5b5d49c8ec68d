// Nobody starves: not a distant reader, nor a trainer, nor a large request for memory.

#include <deque>
#include <list>

#include "tests/sim/sim_test.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {
namespace {

// A trainer on node "a" whose versions retire sooner than a message reaches "b" or "c".
class FastTrainerTest : public SimTest {
 protected:
  static constexpr int kBurst = 200;

  FastTrainerTest() {
    cluster.Start("c");
    for (const char* node : {"b", "c"}) cluster.network.SetDistance(node, absl::Milliseconds(100));
  }

  void Train(int steps) {
    if (!trainer) trainer.emplace(cluster, "a");
    for (int i = 0; i < steps; ++i) {
      ++newest;
      ASSERT_TRUE(Succeeds(trainer->PushAndCommit(Weights(newest), {.version = newest})));
      cluster.runtime.RunFor(absl::Milliseconds(10));
    }
  }

  // The pull must have its version before the trainer stops.
  void ExpectAPullToCatchUp() {
    SimClient reader(cluster, "b");
    const RankWeights into = Weights(0);
    const uint64_t asked_at = newest;
    const uint64_t stage = Must(reader.Stage(into));
    Train(kBurst);
    const uint64_t version = Must(reader.Finish(stage, into)).version();
    EXPECT_GE(version, asked_at);
    EXPECT_LT(version, newest - 2);
    EXPECT_TRUE(into.Holds(version));
  }

  std::optional<SimClient> trainer;
  uint64_t newest = 0;
};
INSTANTIATE_TEST_SUITE_P(Seeds, FastTrainerTest, Seeds());

TEST_P(FastTrainerTest, PullsOfTheNewestSucceedAndTheMemoryComesBack) {
  Train(5);
  for (int i = 0; i < 3; ++i) ExpectAPullToCatchUp();

  cluster.runtime.RunFor(absl::Seconds(15));
  const uint64_t at_rest = UsedBytes("a");
  EXPECT_LT(at_rest, 3 * Weights(0).size_bytes());
  Train(20);
  EXPECT_EQ(UsedBytes("a"), at_rest);  // BOUNDED: nothing lingers once nobody is late.
}

TEST_P(FastTrainerTest, ATrainerWithNoSpareMemoryWaitsForThemAndGoesOn) {
  cluster.Start("a", (3 * Weights(0).size_bytes()) + (16 * kKiB));
  Train(5);
  for (int i = 0; i < 2; ++i) ExpectAPullToCatchUp();
}

TEST_P(FastTrainerTest, AGroupKeepsInstalling) {
  std::array<SimClient, 2> ranks = {SimClient(cluster, "b"), SimClient(cluster, "c")};
  const std::array<RankWeights, 2> weights = {Weights(0, 0, 2), Weights(0, 1, 2)};
  std::array<uint64_t, 2> subscriptions = {};
  for (const int rank : {0, 1}) {
    subscriptions[rank] =
        Must(ranks[rank].Subscribe(weights[rank], {.group = "replica", .rank = rank, .size = 2}));
  }
  for (int round = 0; round < 2; ++round) {
    const uint64_t before = newest;
    Train(2 * kBurst);
    for (const int rank : {0, 1}) {
      // Polls do not wait for a stage, so only what both staged while the trainer ran will do.
      // One waits a second for the group's choice, which at this distance can take longer.
      const auto poll = [&] { return ranks[rank].NextUpdate(subscriptions[rank], {}); };
      absl::StatusOr<uint64_t> stage = poll();
      if (!stage.ok()) {
        Train(kBurst / 4);
        stage = poll();
      }
      const uint64_t version = Must(ranks[rank].Finish(Must(stage), weights[rank])).version();
      EXPECT_GT(version, before + kBurst);
      EXPECT_TRUE(weights[0].Holds(version) && weights[rank].Holds(version));
    }
  }
}

TEST_P(FastTrainerTest, WhatWasDescribedAsTheNewestCanBePulledByItsNumber) {
  Train(5);
  SimClient reader(cluster, "b");
  const RankWeights into = Weights(0);
  v1::DescribeRequest request;
  *request.mutable_query()->mutable_name() = NameOf({"", kSimModel});
  request.mutable_query()->set_timeout_seconds(10);
  int failures = 0;
  for (; failures < 4; ++failures) {
    const uint64_t version =
        Must(cluster.Call<v1::DescribeResponse>(cluster.node("b"), request)).info().version();
    Train(10);
    const uint64_t stage = Must(reader.Stage(into, {.version = version}));
    Train(30);
    if (!reader.Finish(stage, into).ok()) continue;
    EXPECT_TRUE(into.Holds(version));
    break;
  }
  EXPECT_EQ(failures, 2);
}

TEST_P(FastTrainerTest, ARemovedModelDoesNotLinger) {
  Train(5);
  ExpectAPullToCatchUp();
  ASSERT_GT(cluster.Status("a").memory().used_bytes(), 3 * Weights(0).size_bytes());
  ASSERT_TRUE(Succeeds(cluster.Remove("a")));
  EXPECT_EQ(UsedBytes("a"), 0);
}

// Each reader's node has room for one version, which another model's push has taken.
class WaitingReaderTest : public SimTest {
 protected:
  void LimitTo(const std::string& node, uint64_t versions) {
    cluster.Start(node, (versions * Weights(0).size_bytes()) + (16 * kKiB));
  }
  void FillUp(const std::string& node) {
    LimitTo(node, 1);
    Must(hogs.emplace_back(cluster, node, ModelKey{"", "on-" + node}).BeginPush(Weights(0), {}));
  }

  std::list<SimClient> hogs;
  const RankWeights into = Weights(0);
};
INSTANTIATE_TEST_SUITE_P(Seeds, WaitingReaderTest, Seeds());

TEST_P(WaitingReaderTest, TheyDoNotStopATrainerAndThenGetTheNewest) {  // ALONE
  LimitTo("a", 3);
  std::list<std::pair<SimClient, uint64_t>> readers;
  for (const char* node : {"b", "c", "d"}) FillUp(node);
  uint64_t version = 0;
  for (const char* node : {"b", "c", "d"}) {
    ASSERT_TRUE(Succeeds(Publish("a", ++version)));
    auto& [reader, stage] = readers.emplace_back(
        std::piecewise_construct, std::forward_as_tuple(cluster, node), std::tuple(0));
    stage = Must(reader.Stage(into, {.timeout = absl::Minutes(10)}));
    cluster.runtime.RunFor(absl::Milliseconds(100));
  }
  while (version < 40) {
    ASSERT_TRUE(Succeeds(Publish("a", ++version)));
    cluster.runtime.RunFor(absl::Milliseconds(700));
  }
  hogs.clear();
  for (auto& [reader, stage] : readers)
    EXPECT_TRUE(into.Holds(Must(reader.Finish(stage, into)).version()));
}

TEST_P(WaitingReaderTest, OneThatAskedForANumberIsToldThatItHasGone) {
  LimitTo("a", 2);
  FillUp("b");
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  SimClient reader(cluster, "b");
  const uint64_t stage = Must(reader.Stage(into, {.version = 1}));
  cluster.runtime.RunFor(absl::Seconds(1));
  SimProgram trainer(cluster, "a");
  for (const uint64_t version : {2, 3})
    ASSERT_TRUE(Succeeds(trainer.client.PushAndCommit(Weights(version), {.version = version})));
  EXPECT_TRUE(Fails(reader.Finish(stage, into), Code::kNotFound, {"retired"}));
}

TEST_P(WaitingReaderTest, ALeaseIsFirmAgainOnceTheMemoryHasCome) {
  cluster.defaults.rate_limit = 10'000;  // So that the transfer outlasts the push's timeout.
  constexpr int64_t kManyRows = 12'000;
  const RankWeights large = Weights(0, 0, 1, kManyRows);
  cluster.Start("b", large.size_bytes() + kMiB);
  cluster.defaults.rate_limit = 0;
  cluster.Start("a", (2 * large.size_bytes()) + kMiB);
  Must(hogs.emplace_back(cluster, "b", ModelKey{"", "other"}).BeginPush(large, {}));
  ASSERT_TRUE(Succeeds(Publish("a", 1, "", kManyRows)));
  SimClient reader(cluster, "b");
  Must(reader.Stage(large, {.version = 1, .timeout = absl::Hours(1)}));
  cluster.runtime.RunFor(absl::Seconds(1));
  hogs.clear();
  ASSERT_TRUE(Succeeds(Publish("a", 2, "", kManyRows)));
  EXPECT_TRUE(Fails(SimClient(cluster, "a").Push(large, {.timeout = absl::Seconds(5)}),
                    Code::kResourceExhausted, {"node 'b' has held version 1"}));
}

TEST_P(WaitingReaderTest, NorDoesOneOnTheTrainersOwnNode) {  // ALONE
  // Node "a" has room for two of its rank's halves, and so for no copy of the other's.
  LimitTo("a", 1);
  std::array<SimClient, 2> ranks = {SimClient(cluster, "a"), SimClient(cluster, "b")};
  const auto step = [&](uint64_t version) {
    const PushOptions options = {.version = version, .world_size = 2};
    const uint64_t push = Must(ranks[0].Push(Weights(version, 0, 2), options));
    Must(ranks[1].Push(Weights(version, 1, 2), {.version = version, .rank = 1, .world_size = 2}));
    return ranks[0].WaitCommitted(push);
  };
  ASSERT_TRUE(Succeeds(step(1)));
  const uint64_t push = Must(ranks[0].Push(Weights(2, 0, 2), {.version = 2, .world_size = 2}));
  SimClient reader(cluster, "a");
  const uint64_t stage = Must(reader.Stage(into, {.version = 1, .timeout = absl::Hours(1)}));
  cluster.runtime.RunFor(absl::Seconds(1));
  Must(ranks[1].Push(Weights(2, 1, 2), {.version = 2, .rank = 1, .world_size = 2}));
  ASSERT_TRUE(Succeeds(ranks[0].WaitCommitted(push)));

  EXPECT_TRUE(Succeeds(step(3)));
  EXPECT_TRUE(Fails(reader.Finish(stage, into), Code::kNotFound, {"waited for memory"}));
}

// Node "b" has room for five small models, or for one large one and one small.
class LargeRequestTest : public SimTest {
 protected:
  LargeRequestTest() {
    cluster.Start("b", (5 * Weights(0).size_bytes()) + (32 * kKiB));
    EXPECT_TRUE(Succeeds(Publish("a", 1, "", 4 * kRows)));
  }

  // Stages a new small model on "b", and holds it until it is taken from `small`.
  void StageSmall() {
    const ModelKey model = {"", absl::StrCat("small-", ++models)};
    const RankWeights weights = Weights(1);
    ASSERT_TRUE(Succeeds(SimClient(cluster, "a", model).PushAndCommit(weights, {})));
    small.push_back({std::make_unique<SimClient>(cluster, "b", model)});
    small.back().stage = Must(small.back().client->Stage(weights, {.timeout = absl::Minutes(10)}));
    cluster.runtime.RunFor(absl::Milliseconds(300));
  }
  bool IsStaged(const std::string& model) {
    const StatusReport status = cluster.Status("b");
    return std::ranges::any_of(status.transfers(), [&](const StatusReport::Transfer& transfer) {
      return transfer.name().model() == model && transfer.phase() == "install";
    });
  }
  bool IsLastSmallStaged() { return IsStaged(absl::StrCat("small-", models)); }

  struct Small {
    std::unique_ptr<SimClient> client;
    uint64_t stage = 0;
  };
  std::deque<Small> small;
  int models = 0;
  const RankWeights large = Weights(0, 0, 1, 4 * kRows);
};
INSTANTIATE_TEST_SUITE_P(Seeds, LargeRequestTest, Seeds());

TEST_P(LargeRequestTest, AStreamOfSmallOnesDoesNotStarveIt) {
  for (int i = 0; i < 3; ++i) StageSmall();
  SimClient reader(cluster, "b");
  const uint64_t stage = Must(reader.Stage(large, {.timeout = absl::Minutes(10)}));
  int overtakers = 0;
  for (; overtakers < 50 && !IsStaged(kSimModel); ++overtakers) {
    StageSmall();
    small.pop_front();
  }
  EXPECT_LE(overtakers, 6);
  small.pop_front();
  Must(reader.Finish(stage, large));
  EXPECT_TRUE(large.Holds(1));
  for (const auto& [client, small_stage] : small) Must(client->Finish(small_stage, Weights(0)));
}

TEST_P(LargeRequestTest, OneThatOlderLoansBlockHoldsUpNobody) {  // ALONE
  for (int i = 0; i < 2; ++i) StageSmall();
  SimClient reader(cluster, "b");
  Must(reader.Stage(large, {.timeout = absl::Minutes(10)}));
  for (int i = 0; i < 20; ++i) {
    StageSmall();
    EXPECT_TRUE(IsLastSmallStaged());
    small.pop_back();
  }
}

TEST_P(LargeRequestTest, OneWhoseOvertakersNeverFinishHasOnlyOneTurn) {  // ALONE
  for (int i = 0; i < 2; ++i) StageSmall();
  SimClient reader(cluster, "b");
  Must(reader.Stage(large, {.timeout = absl::Minutes(10)}));
  for (int i = 0; i < 2; ++i) StageSmall();
  for (int i = 0; i < 2; ++i) small.pop_front();

  int held_up = 0;
  for (int i = 0; i < 100; ++i) {
    StageSmall();
    if (!IsLastSmallStaged()) held_up = i + 1;
    small.pop_back();
  }
  EXPECT_GT(held_up, 0);
  EXPECT_LT(held_up, 10);
}

}  // namespace
}  // namespace rdmad::test
