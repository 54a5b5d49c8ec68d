// Snapshots that are laid out for their readers, and what a steady step then costs.
#include <array>
#include <map>

#include "tests/sim/sim_test.h"

namespace rdmad::test {
namespace {

class ArrangementTest : public SimTest {
 protected:
  // From one rank on node "a". Returns whether it was arranged.
  bool Push(uint64_t version) {
    EXPECT_TRUE(
        Succeeds(trainer.PushAndCommit(Weights(version, 0, 1, rows), {.version = version})));
    return trainer.was_arranged();
  }

  // Each rank takes columns of one matrix, and rows of the other.
  void Pull(uint64_t version, int ranks = 2, const std::string& node = "b", int cut = 1) {
    for (int rank = 0; rank < ranks; ++rank) {
      const RankWeights into(SmallModel(rows, cut), rank, ranks);
      staged = Must(SimClient(cluster, node).Pull(into, {.version = version}));
      EXPECT_TRUE(into.Holds(version)) << "rank " << rank << " of " << ranks << " on " << node;
    }
  }

  // How many pieces the readers had to describe, or the holder to pack, while `work` ran.
  std::pair<int, int> CountFirstTimeWork(absl::FunctionRef<void()> work) {
    std::pair<int, int> counts;
    cluster.network.tamper = [&](const wire::Request& request, wire::Response& response) {
      counts.first += request.read().descriptions_size();
      for (const wire::Offers::Batch& batch : response.offers().batches()) {
        if (batch.id() != 0) counts.second += batch.pieces_size();
      }
    };
    work();
    cluster.network.tamper = nullptr;
    return counts;
  }

  int64_t rows = 12'000;
  SimClient trainer{cluster, "a"};
  v1::Staged staged;
};

INSTANTIATE_TEST_SUITE_P(Seeds, ArrangementTest, testing::Range(0, 2));

TEST_P(ArrangementTest, FromItsSecondStepALoopDescribesAndPacksNothing) {
  EXPECT_FALSE(Push(1));
  const uint64_t plain_bytes = UsedBytes("a");
  EXPECT_THAT(CountFirstTimeWork([&] { Pull(1); }), testing::Pair(testing::Gt(0), testing::Gt(0)));
  for (uint64_t version = 2; version <= 12; ++version) {
    EXPECT_TRUE(Push(version));
    EXPECT_EQ(CountFirstTimeWork([&] { Pull(version); }), std::pair(0, 0));
  }
  EXPECT_EQ(UsedBytes("a"), 2 * plain_bytes);
}

TEST_P(ArrangementTest, AnyOtherLayoutIsServedFromIt) {
  Push(1);
  Pull(1);
  ASSERT_TRUE(Push(2));
  for (const char* node : {"a", "catalog"}) {
    for (const int cut : {0, 1}) {
      for (const int ranks : {1, 3}) Pull(2, ranks, node, cut);
    }
  }
  Pull(2, 3, "a");
  EXPECT_THAT(staged.bytes_by_transport(), testing::ElementsAre(testing::Key("shm")));
  EXPECT_EQ(staged.sources_size(), 1);  // Straight from the snapshot, with no copy between.
}

TEST_P(ArrangementTest, WhatNoReaderHasAskedForIsStillThere) {
  Push(1);
  Must(SimClient(cluster, "b").Pull(RankWeights(SmallModel(rows, 1), 1, 4)));
  ASSERT_TRUE(Push(2));
  Pull(2, 4);
}

TEST_P(ArrangementTest, ANewFleetTakesOverFromOneThatHasGone) {
  Push(1);
  Pull(1, 2);
  uint64_t version = 2;
  for (; version < 14; ++version) {
    Push(version);
    Pull(version, 3);
  }
  Push(version);
  EXPECT_EQ(CountFirstTimeWork([&] { Pull(version, 3); }), std::pair(0, 0));
}

TEST_P(ArrangementTest, ItNeverCostsAPushItsPlaceInATightBudget) {  // BOUNDED
  rows = 12'002;  // So that the readers' cuts need padding, and repeat a row.
  const uint64_t budget = 2 * RoundUp(Weights(0, 0, 1, rows).size_bytes(), kPageBytes);
  cluster.Start("a", budget);
  ASSERT_TRUE(trainer.Reconnect());
  for (uint64_t version = 1; version <= 4; ++version) {
    Push(version);
    Pull(version);
    Must(SimClient(cluster, "b").Pull(RankWeights({{"down", {rows, 256}}}, 0, 100)));
  }
}

TEST_P(ArrangementTest, AProgramThatNeitherArrangesNorHashesIsServedAllTheSame) {
  for (uint64_t version = 1; version <= 8; ++version) {
    trainer.arranges = version % 4 >= 2;
    trainer.hashes = version % 2 == 0;
    EXPECT_EQ(Push(version), trainer.arranges);
    Pull(version);
  }
}

TEST_P(ArrangementTest, ReplicasAreComparedHoweverEachIsLaidOut) {
  RankWeights whole({{"w", {rows, 256}, std::nullopt}});
  SimClient second(cluster, "catalog");
  second.arranges = false;
  const auto push = [&](uint64_t version, uint64_t second_values) {
    Must(trainer.Push(whole.Fill(version), {.version = version, .world_size = 2}));
    return second.PushAndCommit(whole.Fill(second_values),
                                {.version = version, .rank = 1, .world_size = 2});
  };
  ASSERT_TRUE(Succeeds(push(1, 1)));
  Must(SimClient(cluster, "b").Pull(RankWeights({{"w", {rows, 256}, 1}}, 0, 2)));
  EXPECT_TRUE(Succeeds(push(2, 2)));
  EXPECT_TRUE(trainer.was_arranged());
  EXPECT_TRUE(Fails(push(3, 4), Code::kInvalidArgument, {"tensor 'w'"}));
}

// The clock stands almost still, so nothing that is bounded by time has its turn.
TEST_P(ArrangementTest, ASteadyStepHasAsManyMessagesAtTenTimesTheBytes) {
  cluster.network.SetLongestDelay(absl::ZeroDuration());
  cluster.fast.longest_read = absl::ZeroDuration();
  uint64_t version = 0;
  int transfer_calls = 0;
  cluster.network.tamper = [&](const wire::Request& request, wire::Response& /*response*/) {
    if (request.has_lease() || request.has_read()) ++transfer_calls;
  };
  const auto count_step = [&] {
    const uint64_t calls = cluster.network.calls_made();
    const uint64_t messages = cluster.runtime.messages_posted();
    transfer_calls = 0;
    Push(++version);
    cluster.runtime.RunFor(absl::Milliseconds(20));
    Pull(version);
    cluster.runtime.RunFor(absl::Milliseconds(20));
    return std::pair(cluster.network.calls_made() - calls,
                     cluster.runtime.messages_posted() - messages);
  };
  const auto least_of_steady_steps = [&] {
    for (int step = 0; step < 3; ++step) count_step();
    std::pair<uint64_t, uint64_t> least = {UINT64_MAX, UINT64_MAX};
    for (int step = 0; step < 4; ++step) {
      const auto [calls, messages] = count_step();
      EXPECT_EQ(transfer_calls, 2 * 4) << "for two readers";
      least = {std::min(least.first, calls), std::min(least.second, messages)};
    }
    return least;
  };
  const auto [calls, messages] = least_of_steady_steps();
  rows *= 10;  // Over fifty more pieces.
  const auto [calls_at_ten, messages_at_ten] = least_of_steady_steps();
  // How the catalog's news is batched is a matter of chance.
  EXPECT_LE(calls_at_ten, calls + 2);
  EXPECT_LE(messages_at_ten, messages + 10);
  cluster.network.tamper = nullptr;
}

}  // namespace
}  // namespace rdmad::test
