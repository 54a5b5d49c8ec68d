#include "daemon/base/limits.h"
#include "tests/sim/sim_test.h"

namespace rdmad::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class CommitTest : public SimTest {
 protected:
  static PushOptions Rank(int rank, uint64_t version = 1, int world_size = 2) {
    return {.version = version, .rank = rank, .world_size = world_size};
  }

  SimClient first{cluster, "a"};
  SimClient second{cluster, "b"};
};
INSTANTIATE_TEST_SUITE_P(Seeds, CommitTest, Seeds());

TEST_P(CommitTest, RacesForAVersionLeaveBothNodesAbleToCommit) {  // BOUNDED
  for (uint64_t version = 1; version < 40; ++version) {
    const PushOptions options = {.version = version, .timeout = absl::Seconds(5)};
    SimClient first(cluster, "a");
    SimClient second(cluster, "b");
    const uint64_t one = Must(first.BeginPush(Weights(1), options));
    const uint64_t other = Must(second.BeginPush(Weights(2), options));
    ASSERT_TRUE(Succeeds(first.Seal(one)));
    cluster.runtime.RunFor(absl::Microseconds(100 * version));
    ASSERT_TRUE(Succeeds(second.Seal(other)));
    for (const absl::Status& outcome : {first.WaitCommitted(one), second.WaitCommitted(other)}) {
      ASSERT_FALSE(absl::IsDeadlineExceeded(outcome)) << outcome;
    }
  }
  EXPECT_TRUE(Succeeds(Publish("a", 40)));
  EXPECT_TRUE(Succeeds(Publish("b", 41)));
}

TEST_P(CommitTest, CommitsOnlyWhenEveryRankHasSealed) {  // WHOLE
  const uint64_t push = Must(first.Push(Weights(1, 0, 2), Rank(0)));
  const uint64_t open = Must(second.BeginPush(Weights(1, 1, 2), Rank(1)));
  cluster.runtime.RunFor(absl::Seconds(30));
  EXPECT_THAT(cluster.ListVersions("catalog"), IsEmpty());

  ASSERT_TRUE(Succeeds(second.Seal(open)));
  EXPECT_TRUE(Succeeds(first.WaitCommitted(push)));
  EXPECT_TRUE(Succeeds(second.WaitCommitted(open)));
  for (const char* node : {"a", "b", "catalog"}) EXPECT_TRUE(PullGives(node, 1));
}

TEST_P(CommitTest, TimeoutNamesTheMissingRanks) {  // BOUNDED
  const uint64_t push = Must(first.Push(Weights(1, 2, 5), Rank(2, 1, 5)));
  EXPECT_TRUE(Fails(first.WaitCommitted(push), Code::kDeadlineExceeded, {"ranks 0-1, 3-4 of 5"}));
  EXPECT_EQ(UsedBytes("a"), 0);
}

TEST_P(CommitTest, ARankThatLeavesAbortsTheVersionAndARetryCommits) {
  const uint64_t push = Must(first.Push(Weights(7, 0, 3), Rank(0, 1, 3)));
  Must(SimClient(cluster, "b").Push(Weights(7, 1, 3), Rank(1, 1, 3)));
  EXPECT_TRUE(Fails(first.WaitCommitted(push), Code::kAborted, {"rank 1", "died"}));

  // A rank that was connected all along hears of it too, instead of waiting for the dead.
  EXPECT_TRUE(Fails(second.Push(Weights(7, 2, 3), Rank(2, 1, 3)), Code::kAborted, {"rank 1"}));

  SimClient replacement(cluster, "b");
  Must(first.Push(Weights(1, 0, 3), Rank(0, 1, 3)));
  Must(replacement.Push(Weights(1, 1, 3), Rank(1, 1, 3)));
  ASSERT_TRUE(Succeeds(second.PushAndCommit(Weights(1, 2, 3), Rank(2, 1, 3))));
  EXPECT_TRUE(PullGives("catalog", 1));
}

TEST_P(CommitTest, AnAbortIsForgottenWithItsModel) {  // BOUNDED
  ASSERT_TRUE(Succeeds(Publish("b", 1)));
  const uint64_t push = Must(first.Push(Weights(7, 0, 3), Rank(0, 2, 3)));
  Must(SimClient(cluster, "b").Push(Weights(7, 1, 3), Rank(1, 2, 3)));
  ASSERT_TRUE(Fails(first.WaitCommitted(push), Code::kAborted, {"rank 1", "died"}));
  ASSERT_TRUE(Succeeds(cluster.Remove("b")));
  cluster.runtime.RunFor(absl::Minutes(13));  // The catalog remembers a removal for ten.
  EXPECT_TRUE(Succeeds(second.Push(Weights(2, 2, 3), Rank(2, 2, 3))));
}

TEST_P(CommitTest, ANodeThatDiesAbortsTheVersionAtOnce) {
  const uint64_t push = Must(first.Push(Weights(1, 0, 3), Rank(0, 1, 3)));
  Must(second.Push(Weights(1, 1, 3), Rank(1, 1, 3)));
  cluster.runtime.RunFor(absl::Seconds(1));
  cluster.Crash("b");
  EXPECT_LT(Time([&] {
              EXPECT_TRUE(Fails(first.WaitCommitted(push), Code::kAborted, {"'b'", "rank 1"}));
            }),
            absl::Seconds(15));
}

TEST_P(CommitTest, RankZerosNodeIsMissedHoweverSoonAfterASealItGoes) {
  cluster.network.SetLongestDelay(absl::ZeroDuration());
  Must(first.Push(Weights(1, 0, 3), Rank(0, 1, 3)));
  cluster.runtime.RunFor(absl::Seconds(1));
  const uint64_t push = Must(second.Push(Weights(1, 1, 3), Rank(1, 1, 3)));
  cluster.Crash("a");
  cluster.Launch("a");
  EXPECT_LT(Time([&] {
              EXPECT_TRUE(Fails(second.WaitCommitted(push), Code::kAborted, {"'a'", "rank 0"}));
            }),
            absl::Milliseconds(100));
}

TEST_P(CommitTest, ReplicasThatDifferAreRefused) {
  const uint64_t push = Must(first.Push(Weights(1, 0, 2), Rank(0)));
  EXPECT_TRUE(Fails(second.PushAndCommit(Weights(2, 1, 2), Rank(1)), Code::kInvalidArgument,
                    {"'norm'", "ranks 0 and 1"}));
  EXPECT_TRUE(Fails(first.WaitCommitted(push), Code::kInvalidArgument));
}

TEST_P(CommitTest, RanksMustAgreeOnTheWorldSize) {
  Must(first.Push(Weights(1, 0, 2), Rank(0)));
  EXPECT_TRUE(Fails(second.PushAndCommit(Weights(1, 1, 3), Rank(1, 1, 3)), Code::kInvalidArgument,
                    {"world size"}));
}

TEST_P(CommitTest, ARankCannotBePushedTwice) {
  Must(first.Push(Weights(1, 0, 2), Rank(0)));
  EXPECT_TRUE(Fails(SimClient(cluster, "a").Push(Weights(1, 0, 2), Rank(0)), Code::kAlreadyExists));
  EXPECT_TRUE(
      Fails(second.PushAndCommit(Weights(1, 0, 2), Rank(0)), Code::kAlreadyExists, {"twice"}));
}

TEST_P(CommitTest, PendingVersionsAreCappedAndCommitInOrder) {  // BOUNDED
  for (uint64_t v = 1; v <= kMaxPendingVersions; ++v)
    Must(first.Push(Weights(v, 0, 2), Rank(0, v)));
  EXPECT_TRUE(Fails(first.Push(Weights(99, 0, 2), Rank(0, 99)), Code::kResourceExhausted,
                    {"every rank pushes"}));
  std::vector<uint64_t> pushes;
  for (uint64_t v = 1; v <= kMaxPendingVersions; ++v)
    pushes.push_back(Must(second.Push(Weights(v, 1, 2), Rank(1, v))));
  for (const uint64_t push : pushes) EXPECT_TRUE(Succeeds(second.WaitCommitted(push)));
  EXPECT_THAT(cluster.ListVersions("a"), ElementsAre(kMaxPendingVersions - 1, kMaxPendingVersions));
}

TEST_P(CommitTest, ARanksPartsDoNotOvertakeEachOther) {  // ALONE
  cluster.network.SetLongestDelay(absl::Milliseconds(50));
  for (uint64_t v = 1; v <= 8; ++v) Must(first.Push(Weights(v, 0, 2), Rank(0, v)));
  std::vector<uint64_t> pushes;
  for (uint64_t v = 1; v <= 8; ++v)
    pushes.push_back(Must(second.BeginPush(Weights(v, 1, 2), Rank(1, v))));
  for (const uint64_t push : pushes) ASSERT_TRUE(Succeeds(second.Seal(push)));
  for (const uint64_t push : pushes) EXPECT_TRUE(Succeeds(second.WaitCommitted(push)));
}

TEST_P(CommitTest, RanksNeverGuessNumbersPastAPendingVersion) {  // WHOLE
  Must(first.Push(Weights(1, 0, 2), {.world_size = 2}));
  EXPECT_TRUE(Fails(first.Push(Weights(2, 0, 2), {.world_size = 2}), Code::kAlreadyExists,
                    {"its own version"}));
}

TEST_P(CommitTest, AHolderThatHangsInOneCommitDoesNotHoldUpTheNext) {  // ALONE
  Must(second.Push(Weights(1, 1, 2), Rank(1)));
  cluster.runtime.RunFor(absl::Milliseconds(100));
  cluster.network.SetIsolated("b", true);
  EXPECT_TRUE(Fails(first.PushAndCommit(Weights(1, 0, 2), Rank(0)), Code::kAborted, {"'b'"}));
  EXPECT_LT(Time([&] { EXPECT_TRUE(Succeeds(Publish("a", 2))); }), absl::Seconds(1));
}

TEST_P(CommitTest, VersionsMustIncreaseWithinARun) {
  ASSERT_TRUE(Succeeds(first.PushAndCommit(Weights(5), {.version = 5})));
  for (const uint64_t version : {4, 5}) {
    EXPECT_TRUE(Fails(first.Push(Weights(4), {.version = version}), Code::kFailedPrecondition,
                      {"version 5", "new run label"}));
    EXPECT_TRUE(Fails(Publish("b", version), Code::kFailedPrecondition, {"version 5", "node 'a'"}));
  }
  ASSERT_TRUE(Succeeds(second.PushAndCommit(Weights(6), {})));
  EXPECT_THAT(cluster.ListVersions("a"), ElementsAre(5, 6));
}

TEST_P(CommitTest, ANewRunFencesTheOldOne) {
  ASSERT_TRUE(Succeeds(Publish("a", 5, "old")));
  const uint64_t late = Must(first.BeginPush(Weights(6), {.version = 6, .run = "old"}));
  const uint64_t fresh = Must(second.BeginPush(Weights(50), {.version = 5, .run = "new"}));

  ASSERT_TRUE(Succeeds(first.Seal(late)));
  EXPECT_TRUE(Fails(first.WaitCommitted(late), Code::kFailedPrecondition, {"'old' is fenced"}));
  EXPECT_TRUE(PullGives("catalog", 5));  // The newest is still the old run's,
  EXPECT_TRUE(
      Fails(PullError("catalog", {.version = 5}), Code::kDeadlineExceeded));  // but numbers wait.

  ASSERT_TRUE(Succeeds(second.Seal(fresh)));
  EXPECT_TRUE(PullGives("catalog", 50, {.version = 5}));
  EXPECT_EQ(UsedBytes("a"), 0);
}

TEST_P(CommitTest, RetiredAndRemovedVersionsFailAtOnce) {
  for (const uint64_t v : {1, 2, 3}) ASSERT_TRUE(Succeeds(first.PushAndCommit(Weights(v), {})));
  EXPECT_TRUE(Fails(PullError("b", {.version = 1}), Code::kNotFound, {"retired", "3, 2"}));
  ASSERT_TRUE(Succeeds(cluster.Remove("b", 3)));
  EXPECT_TRUE(Fails(PullError("a", {.version = 3}), Code::kNotFound));
  EXPECT_TRUE(PullGives("b", 2));

  ASSERT_TRUE(Succeeds(cluster.Remove("b")));
  EXPECT_EQ(UsedBytes("a") + UsedBytes("b"), 0);
  const RankWeights into = Weights(0);
  const uint64_t waiting = Must(second.Stage(into, {.version = 2}));  // Numbers start again.
  cluster.runtime.RunFor(absl::Seconds(1));
  ASSERT_TRUE(Succeeds(first.PushAndCommit(Weights(20), {.version = 2})));
  Must(second.Finish(waiting, into));
  EXPECT_TRUE(into.Holds(20));
}

TEST_P(CommitTest, TheEndOfAPushListsJustTheEarlierOnesThatAreDecided) {
  SimClient first(cluster, "a");
  const auto push = [&](uint64_t version) {
    return Must(first.BeginPush(Weights(version, 0, 2), {.version = version, .world_size = 2}));
  };
  const uint64_t earliest = push(1);
  EXPECT_THAT(Must(first.SealAndList(earliest)), testing::IsEmpty());
  EXPECT_THAT(Must(first.SealAndList(push(2))), testing::IsEmpty());
  SimClient second(cluster, "b");
  ASSERT_TRUE(
      Succeeds(second.PushAndCommit(Weights(1, 1, 2), {.version = 1, .rank = 1, .world_size = 2})));
  EXPECT_THAT(Must(first.SealAndList(push(3))), testing::ElementsAre(earliest));
  ASSERT_TRUE(Succeeds(first.WaitCommitted(earliest)));
  EXPECT_THAT(Must(first.SealAndList(push(4))), testing::IsEmpty());
}

}  // namespace
}  // namespace rdmad::test
