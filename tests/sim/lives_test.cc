// CURRENT, where the order of events is the point. tests/python/test_runs.py has real processes.

#include <array>
#include <memory>

#include "tests/sim/sim_test.h"

namespace rdmad::test {
namespace {

class LivesTest : public SimTest {
 protected:
  using Program = std::unique_ptr<SimProgram>;
  using Ranks = std::array<Program, 2>;

  Program Start(const std::string& node, const std::string& job = "", uint32_t uid = 0) {
    return std::make_unique<SimProgram>(cluster, node, job, uid);
  }
  Ranks StartRanks(const std::string& job = "") { return {Start("a", job), Start("b", job)}; }

  static absl::Status Step(SimProgram& trainer, uint64_t version, uint64_t values) {
    return trainer.client.PushAndCommit(Weights(values), {.version = version});
  }

  static absl::StatusOr<uint64_t> PushRank(SimProgram& trainer, int rank, uint64_t version,
                                           uint64_t values) {
    return trainer.client.Push(
        Weights(values, rank, 2),
        {.version = version, .rank = rank, .world_size = 2, .timeout = absl::Seconds(5)});
  }

  static absl::Status Step(const Ranks& ranks, uint64_t version, uint64_t values) {
    RDMAD_RETURN_IF_ERROR(PushRank(*ranks[1], 1, version, values).status());
    RDMAD_ASSIGN_OR_RETURN(const uint64_t push, PushRank(*ranks[0], 0, version, values));
    return ranks[0]->client.WaitCommitted(push);
  }

  // As after a barrier: rank 0 starts while rank 1 is still on its way to a segment.
  absl::Status StepAtOnce(const Ranks& ranks, uint64_t version, uint64_t values) {
    std::optional<absl::StatusOr<uint64_t>> first;
    const Timer timer(cluster.runtime, cluster.runtime.Later(absl::Milliseconds(2), [&] {
      first = PushRank(*ranks[0], 0, version, values);
    }));
    RDMAD_ASSIGN_OR_RETURN(const uint64_t push, PushRank(*ranks[1], 1, version, values));
    RDMAD_RETURN_IF_ERROR(ranks[1]->client.WaitCommitted(push));
    RDMAD_RETURN_IF_ERROR(first.value().status());
    return ranks[0]->client.WaitCommitted(**first);
  }

  void Pass() { cluster.runtime.RunFor(absl::Milliseconds(100)); }
};
INSTANTIATE_TEST_SUITE_P(Seeds, LivesTest, Seeds());

// Ranks that close their clients between pushes, so that none is there for the next to follow.
class ReturningRanksTest : public LivesTest {
 protected:
  void FailAlone(int rank) {
    const uint64_t push = Must(PushRank(*ranks[rank], rank, 1, 1));
    EXPECT_TRUE(Fails(ranks[rank]->client.WaitCommitted(push), Code::kDeadlineExceeded));
    Pass();
  }

  void CloseAll(const Ranks& job) {
    for (const Program& rank : job) {
      rank->client.Leave();
      rank->client.StartOver();
    }
    Pass();
  }

  absl::Status PublishFrom(int rank, uint64_t version) {
    return ranks[rank]->client.PushAndCommit(Weights(version),
                                             {.version = version, .publication = true});
  }

  const Ranks ranks = StartRanks(GetParam() % 2 == 0 ? "job" : "");
};
INSTANTIATE_TEST_SUITE_P(Seeds, ReturningRanksTest, testing::Range(0, 8));

TEST_P(ReturningRanksTest, MeetAfterEachHasFailedAlone) {  // BOUNDED
  FailAlone(1);
  CloseAll(ranks);
  FailAlone(0);
  CloseAll(ranks);
  ASSERT_TRUE(Succeeds(StepAtOnce(ranks, 1, 11)));
  EXPECT_TRUE(PullGives("catalog", 11));
}

TEST_P(ReturningRanksTest, MeetAfterOnlyOneHasFailed) {
  FailAlone(1);
  CloseAll(ranks);
  ASSERT_TRUE(Succeeds(StepAtOnce(ranks, 1, 11)));
  EXPECT_TRUE(PullGives("catalog", 11));
}

TEST_P(ReturningRanksTest, MeetAfterOneHasPushedTheWholeModel) {
  ASSERT_TRUE(Succeeds(Step(*ranks[1], 1, 1)));
  for (const uint64_t step : {2, 3, 4}) {
    CloseAll(ranks);
    ASSERT_TRUE(Succeeds(StepAtOnce(ranks, step, step)));
  }
  EXPECT_TRUE(PullGives("catalog", 4, {.run = ""}));
}

TEST_P(ReturningRanksTest, MeetAfterOneHasPublished) {
  ASSERT_TRUE(Succeeds(Step(ranks, 1, 1)));
  CloseAll(ranks);
  ASSERT_TRUE(Succeeds(PublishFrom(0, 2)));
  CloseAll(ranks);
  ASSERT_TRUE(Succeeds(StepAtOnce(ranks, 3, 3)));
  EXPECT_TRUE(PullGives("catalog", 3, {.run = ""}));
}

TEST_P(ReturningRanksTest, MeetAfterAFailureHasEndedAClient) {
  FailAlone(1);
  ranks[1]->client.StartOver();  // As by an exception, which is a death.
  CloseAll(ranks);
  EXPECT_TRUE(Succeeds(StepAtOnce(ranks, 1, 11)));
}

TEST_P(ReturningRanksTest, GoOnAfterOneHasPublishedAndTheOtherHasReconnected) {
  for (const uint64_t step : {1, 2}) ASSERT_TRUE(Succeeds(Step(ranks, step, step)));
  ASSERT_TRUE(Succeeds(PublishFrom(0, 3)));
  ASSERT_TRUE(Succeeds(Step(ranks, 4, 4)));
  ranks[1]->client.StartOver();
  Pass();
  EXPECT_TRUE(Succeeds(Step(ranks, 5, 5)));
}

TEST_P(ReturningRanksTest, NeverMixWithAJobThatTookATurn) {  // CURRENT
  const Ranks others = StartRanks();
  ASSERT_TRUE(Succeeds(Step(ranks, 1, 1)));
  CloseAll(ranks);
  ASSERT_TRUE(Succeeds(Step(others, 2, 12)));
  CloseAll(others);
  const uint64_t push = Must(PushRank(*ranks[0], 0, 3, 3));
  Pass();
  Must(PushRank(*others[1], 1, 3, 13));
  EXPECT_TRUE(Fails(ranks[0]->client.WaitCommitted(push), Code::kDeadlineExceeded));
}

TEST_P(ReturningRanksTest, NeverMixWithTheirRelaunchAfterAFailedStart) {  // WHOLE
  FailAlone(1);
  Must(ranks[1]->client.Push(
      Weights(1, 1, 2), {.version = 1, .rank = 1, .world_size = 2, .timeout = absl::Minutes(5)}));
  cluster.network.SetIsolated("b", true);
  cluster.runtime.RunFor(absl::Seconds(30));

  const Program relaunched = Start("a", ranks[1]->process.job);  // An ID may outlast a restart.
  const uint64_t push = Must(relaunched->client.Push(
      Weights(11, 0, 2), {.version = 1, .rank = 0, .world_size = 2, .timeout = absl::Minutes(1)}));
  cluster.network.Heal();
  EXPECT_TRUE(Fails(relaunched->client.WaitCommitted(push), Code::kDeadlineExceeded));
}

TEST_P(ReturningRanksTest, StayOneLoop) {
  for (const uint64_t step : {1, 2}) {
    ASSERT_TRUE(Succeeds(StepAtOnce(ranks, step, step)));
    if (step == 1) CloseAll(ranks);
  }
  EXPECT_TRUE(Fails(Publish("b", 9), Code::kFailedPrecondition, {"another job"}));
}

TEST_P(ReturningRanksTest, NeverJoinAJobThatStartedMeanwhile) {  // CURRENT
  FailAlone(0);
  CloseAll(ranks);
  const Ranks others = StartRanks();
  for (const uint64_t step : {1, 2}) ASSERT_TRUE(Succeeds(Step(others, step, step)));
  EXPECT_TRUE(Fails(PushRank(*ranks[0], 0, 3, 13), Code::kFailedPrecondition, {"another job"}));
}

TEST_P(LivesTest, RanksThatStartAtOnceBeginOneRun) {
  ASSERT_TRUE(Succeeds(Publish("a", 5)));
  ASSERT_TRUE(Succeeds(StepAtOnce(StartRanks(), 1, 11)));
  EXPECT_TRUE(PullGives("catalog", 11, {.version = 1, .run = "@2"}));
}

TEST_P(LivesTest, TwoUsersRanksNeverFormOneVersion) {
  const Ranks ranks = {Start("a", "", /*uid=*/1000), Start("b", "", /*uid=*/1001)};
  EXPECT_TRUE(Fails(Step(ranks, 1, 1), Code::kDeadlineExceeded, {"rank 1", "another job"}));
}

TEST_P(LivesTest, ASecondProcessForARankSpoilsAFirstVersion) {
  const Ranks ours = StartRanks();
  const Ranks theirs = StartRanks();
  const uint64_t push = Must(PushRank(*ours[0], 0, 1, 1));
  EXPECT_TRUE(Fails(PushRank(*theirs[0], 0, 1, 2), Code::kAlreadyExists, {"RDMAD_NAMESPACE"}));
  EXPECT_TRUE(Fails(ours[0]->client.WaitCommitted(push), Code::kAlreadyExists, {"two jobs"}));
}

TEST_P(LivesTest, ARankLeftFromAnEarlierLifeIsFenced) {
  Ranks old = StartRanks();
  ASSERT_TRUE(Succeeds(Step(old, 1, 1)));
  old[1].reset();
  const uint64_t stray = Must(PushRank(*old[0], 0, 2, 2));
  Pass();

  const Ranks fresh = StartRanks();
  ASSERT_TRUE(Succeeds(Step(fresh, 2, 12)));
  EXPECT_TRUE(Fails(old[0]->client.WaitCommitted(stray), Code::kFailedPrecondition, {"fenced"}));
  EXPECT_TRUE(Fails(PushRank(*old[0], 0, 3, 3), Code::kFailedPrecondition, {"ranks died"}));
  EXPECT_TRUE(PullGives("catalog", 12));
}

TEST_P(LivesTest, RanksThatCouldNotSeeEachOtherMeet) {  // BOUNDED
  const Ranks ranks = StartRanks();
  Must(PushRank(*ranks[0], 0, 1, 1));
  cluster.Start("a");
  Pass();
  Must(PushRank(*ranks[1], 1, 1, 1));
  ASSERT_TRUE(ranks[0]->client.Reconnect());
  EXPECT_TRUE(Succeeds(Step(ranks, 2, 2)));
}

TEST_P(LivesTest, ARankThatPushedAloneMeetsTheRestAfterItsDaemonRestarts) {  // BOUNDED
  const Ranks ranks = StartRanks("job");
  ASSERT_TRUE(Succeeds(Step(*ranks[0], 1, 1)));
  cluster.Start("a");
  Pass();
  ASSERT_TRUE(ranks[0]->client.Reconnect());
  const uint64_t push = Must(PushRank(*ranks[1], 1, 2, 2));
  Pass();
  Must(PushRank(*ranks[0], 0, 2, 2));
  EXPECT_TRUE(Succeeds(ranks[1]->client.WaitCommitted(push)));
}

TEST_P(LivesTest, ALoopOutlastsItsDaemonAndTheCatalog) {
  const Program trainer = Start("a");
  for (const uint64_t step : {1, 2}) ASSERT_TRUE(Succeeds(Step(*trainer, step, step)));
  cluster.Start("catalog");
  cluster.runtime.RunFor(absl::Seconds(3));
  EXPECT_TRUE(Fails(Publish("b", 9), Code::kFailedPrecondition, {"node 'a'"}));

  cluster.Start("a");
  ASSERT_TRUE(trainer->client.Reconnect());
  EXPECT_TRUE(Fails(Step(*trainer, 2, 2), Code::kFailedPrecondition, {"must increase"}));
  ASSERT_TRUE(Succeeds(Step(*trainer, 3, 3)));
  EXPECT_TRUE(PullGives("b", 3, {.run = ""}));
}

TEST_P(LivesTest, AReaderOfTheOldRunByNameDoesNotReviveIt) {
  ASSERT_TRUE(Succeeds(Step(*Start("a"), 1, 1)));  // It dies.
  Pass();
  const Program evaluator = Start("b");
  Must(evaluator->client.Pull(Weights(0), {.run = ""}));
  EXPECT_TRUE(Fails(PullError("b", {.timeout = absl::Seconds(5)}), Code::kDeadlineExceeded,
                    {"next run", "run=''"}));
}

TEST_P(LivesTest, ASubscriberIsNotOfferedWhatItStagedOfAnEarlierRun) {
  const RankWeights into = Weights(0);
  SimClient reader(cluster, "b");
  const uint64_t subscription = Must(reader.Subscribe(into, {}));
  ASSERT_TRUE(Succeeds(Step(*Start("a"), 5, 5)));
  Pass();

  const Program resumed = Start("a");
  for (SimWire* wire : {&cluster.fast, &cluster.slow}) wire->slow_senders["a"] = absl::Seconds(1);
  ASSERT_TRUE(Succeeds(Step(*resumed, 4, 14)));
  cluster.runtime.RunFor(absl::Milliseconds(20));
  Must(reader.Finish(Must(reader.NextUpdate(subscription, absl::Seconds(30))), into));
  EXPECT_TRUE(into.Holds(14));
}

TEST_P(LivesTest, AGroupPassesOverAVersionThatIsLostButNeverGoesBack) {
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  ASSERT_TRUE(Succeeds(Publish("b", 2)));
  cluster.Crash("b");
  SimClient first(cluster, "a");
  SimClient second(cluster, "catalog");
  const std::array into = {Weights(0, 0, 2), Weights(0, 1, 2)};
  const uint64_t one = Must(first.Subscribe(into[0], {.group = "g", .rank = 0, .size = 2}));
  const uint64_t other = Must(second.Subscribe(into[1], {.group = "g", .rank = 1, .size = 2}));
  const v1::Staged staged =
      Must(first.Finish(Must(first.NextUpdate(one, absl::Seconds(30))), into[0]));
  Must(second.Finish(Must(second.NextUpdate(other, absl::Seconds(30))), into[1]));
  EXPECT_THAT(staged.passed_over(), testing::ElementsAre(2));
  EXPECT_TRUE(into[0].Holds(1) && into[1].Holds(1));
  EXPECT_TRUE(Fails(first.NextUpdate(one, absl::Seconds(30)), Code::kDeadlineExceeded));
}

TEST_P(LivesTest, AGroupsRanksMustFollowTheSameRun) {
  SimClient reader(cluster, "a");
  Must(reader.Subscribe(Weights(0), {.group = "g", .size = 2, .run = "x"}));
  EXPECT_TRUE(Fails(reader.Subscribe(Weights(0), {.group = "g", .rank = 1, .size = 2}),
                    Code::kInvalidArgument, {"run 'x'"}));
}

}  // namespace
}  // namespace rdmad::test
