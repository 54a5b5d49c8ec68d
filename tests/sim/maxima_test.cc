// Pooling the maxima of FP8 blocks that ranks share. The parts' own bytes play no part in it.

#include <bit>

#include "absl/strings/str_cat.h"
#include "daemon/api/peer_api.h"
#include "tests/sim/sim_test.h"

namespace rdmad::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::Le;

// Some rows of a tensor of 200 x 130, all within one row of its 2 x 2 blocks.
v1::CutBoxes Rows(int64_t start, int64_t end, const std::vector<uint32_t>& maxima,
                  const std::string& name = "w") {
  v1::CutBoxes batch;
  v1::CutBox& box = *batch.add_boxes();
  box.set_name(name);
  box.add_shape(200);
  box.add_shape(130);
  WriteBox({{start, 0}, {end - start, 130}}, box);
  box.mutable_maxima()->Add(maxima.begin(), maxima.end());
  return batch;
}

class MaximaTest : public SimTest {
 protected:
  static constexpr absl::Duration kTimeout = absl::Seconds(100);

  struct Rank {
    absl::Status Share(const v1::CutBoxes& batch) const { return client->ShareMaxima(push, batch); }
    absl::StatusOr<std::vector<uint32_t>> Wait() const { return client->WaitMaxima(push, 0); }

    SimClient* client;
    uint64_t push;
  };

  static Rank Begin(SimClient& client, int rank, int world_size = 2, uint64_t version = 1) {
    const PushOptions options = {
        .version = version, .rank = rank, .world_size = world_size, .timeout = kTimeout};
    return {&client, Must(client.BeginPush(Weights(version, rank, world_size), options))};
  }

  SimProcess job{cluster, "job"};
  SimClient first{cluster, "a", job};
  SimClient second{cluster, "b", job};
};
INSTANTIATE_TEST_SUITE_P(Seeds, MaximaTest, Seeds());

TEST_P(MaximaTest, ARankWaitsOnlyForItsOwnBlocksAndAReplicaMayComeLast) {
  const Rank top = Begin(second, 1, 5);
  ASSERT_TRUE(Succeeds(top.Share(Rows(0, 100, {1, 8}))));
  const Rank edge = Begin(first, 2, 5);
  ASSERT_TRUE(Succeeds(edge.Share(Rows(128, 150, {9, 9}))));
  const Rank middle = Begin(first, 0, 5);
  ASSERT_TRUE(Succeeds(middle.Share(Rows(100, 128, {5, 2}))));
  EXPECT_THAT(Must(top.Wait()), ElementsAre(5, 8));
  EXPECT_THAT(Must(middle.Wait()), ElementsAre(5, 8));

  const Rank replica = Begin(second, 3, 5);
  ASSERT_TRUE(Succeeds(replica.Share(Rows(0, 100, {1, 8}))));
  EXPECT_THAT(Must(replica.Wait()), ElementsAre(5, 8));
  EXPECT_TRUE(Fails(edge.Wait(), Code::kDeadlineExceeded,
                    {"after 100.0 s", "block [128:200, 0:128] of tensor 'w'"}));
}

TEST_P(MaximaTest, ReplicasDoNotStandInForTheRestOfABlock) {
  const std::array ranks = {Begin(first, 0), Begin(second, 1)};
  for (const Rank& rank : ranks) ASSERT_TRUE(Succeeds(rank.Share(Rows(0, 64, {1, 1}))));
  EXPECT_TRUE(Fails(ranks[1].Wait(), Code::kDeadlineExceeded, {"block [0:128, 0:128]"}));
}

TEST_P(MaximaTest, HubsShareTheWorkAndEachRankGetsOnlyItsOwn) {
  constexpr int kRanks = 32;
  constexpr uint32_t kTensors = 40;
  std::map<std::string, size_t> answered;  // By hub.
  cluster.network.tamper = [&](const wire::Request& request, const wire::Response& response) {
    if (request.has_pool_maxima()) answered[request.to().node()] += response.pooled().maxima_size();
  };
  std::list<SimClient> clients;
  std::vector<Rank> ranks;
  for (uint32_t rank = 0; rank < kRanks; ++rank) {
    const std::string node = absl::StrCat("trainer", rank / 8);
    if (rank % 8 == 0) cluster.Start(node);
    ranks.push_back(
        Begin(clients.emplace_back(cluster, node, job), static_cast<int>(rank), kRanks));
    v1::CutBoxes batch;
    for (uint32_t i = 0; i < kTensors; ++i) {
      const int64_t start = int64_t{4} * rank;
      batch.MergeFrom(Rows(start, start + 4, {rank + i, i}, absl::StrCat("w", i)));
    }
    ASSERT_TRUE(Succeeds(ranks.back().Share(batch)));
  }
  std::vector<uint32_t> expected;
  for (uint32_t i = 0; i < kTensors; ++i) expected.insert(expected.end(), {kRanks - 1 + i, i});
  for (const Rank& rank : ranks) EXPECT_EQ(Must(rank.Wait()), expected);
  EXPECT_EQ(answered.size(), 4);
  EXPECT_THAT(answered, Each(testing::Pair(testing::_, Le(kRanks * expected.size() / 2))));
  cluster.network.tamper = nullptr;
}

TEST_P(MaximaTest, CallsThatAreLostAreMadeAgainAndCountOnce) {
  const std::array ranks = {Begin(first, 0, 3), Begin(second, 1, 3), Begin(second, 2, 3)};
  int spoiled = 0;
  cluster.network.tamper = [&](const wire::Request& /*request*/, wire::Response& response) {
    if (response.pooled().maxima_size() > 0 && ++spoiled < 4) response.Clear();
  };
  ASSERT_TRUE(Succeeds(ranks[1].Share(Rows(0, 64, {1, 1}))));
  cluster.runtime.RunFor(kTimeout / 2);  // It asks several times meanwhile.
  ASSERT_TRUE(Succeeds(ranks[2].Share(Rows(64, 128, {7, 0}))));
  for (const Rank& rank : {ranks[1], ranks[2]}) EXPECT_THAT(Must(rank.Wait()), ElementsAre(7, 1));
  EXPECT_EQ(spoiled, 5);
  cluster.network.tamper = nullptr;
}

TEST_P(MaximaTest, MaximaFollowAHubsRankToAnotherNode) {
  for (const Rank& rank : {Begin(second, 0, 3), Begin(second, 1, 3), Begin(second, 2, 3)}) {
    ASSERT_TRUE(Succeeds(second.Seal(rank.push)));
  }
  cluster.runtime.RunFor(absl::Seconds(1));
  const std::array early = {Begin(second, 1, 3, 2), Begin(second, 2, 3, 2)};
  ASSERT_TRUE(Succeeds(early[0].Share(Rows(0, 64, {1, 4}))));
  ASSERT_TRUE(Succeeds(early[1].Share(Rows(64, 128, {3, 2}))));
  EXPECT_THAT(Must(early[0].Wait()), ElementsAre(3, 4));
  const Rank moved = Begin(first, 0, 3, 2);
  ASSERT_TRUE(Succeeds(moved.Share(Rows(0, 64, {1, 4}))));
  EXPECT_THAT(Must(moved.Wait()), ElementsAre(3, 4));
}

TEST_P(MaximaTest, ADeathEndsTheWaitAtOnce) {  // BOUNDED
  auto doomed = std::make_unique<SimClient>(cluster, "a", job);
  Begin(*doomed, 0);
  const Rank waiting = Begin(second, 1);
  ASSERT_TRUE(Succeeds(waiting.Share(Rows(0, 64, {1, 1}))));
  cluster.runtime.RunFor(absl::Seconds(1));
  doomed.reset();
  EXPECT_LT(Time([&] { EXPECT_TRUE(Fails(waiting.Wait(), Code::kAborted, {"rank 0", "died"})); }),
            absl::Seconds(1));
}

TEST_P(MaximaTest, SoDoesTheLossOfAHub) {  // BOUNDED
  Begin(first, 0);
  const Rank waiting = Begin(second, 1);
  ASSERT_TRUE(Succeeds(waiting.Share(Rows(0, 64, {1, 1}))));
  cluster.runtime.RunFor(absl::Seconds(1));
  cluster.Crash("a");
  EXPECT_TRUE(Fails(waiting.Wait(), Code::kAborted, {"node 'a', which held rank 0"}));
}

TEST_P(MaximaTest, ATimeoutNamesAHubsRankThatHasNotBegun) {  // BOUNDED
  const Rank waiting = Begin(second, 1);
  ASSERT_TRUE(Succeeds(waiting.Share(Rows(0, 64, {1, 1}))));
  EXPECT_LE(Time([&] {
              EXPECT_TRUE(Fails(waiting.Wait(), Code::kDeadlineExceeded, {"rank 0 to begin"}));
            }),
            kTimeout + absl::Milliseconds(10));
}

TEST_P(MaximaTest, BadBoxesAreRefused) {  // ALONE
  v1::CutBoxes vast = Rows(0, 64, {1, 1});
  vast.mutable_boxes(0)->set_shape(0, int64_t{1} << 40U);
  v1::CutBoxes reshaped = Rows(0, 64, {1, 1});
  reshaped.MergeFrom(Rows(64, 128, {1, 1}));
  reshaped.mutable_boxes(1)->set_shape(0, 300);
  const std::vector<std::pair<v1::CutBoxes, const char*>> cases = {
      {Rows(0, 64, {1}), "has 1 maxima; give 2"},
      {Rows(0, 0, {}), "no FP8 scale"},
      {Rows(190, 210, {1, 1}), "'w'"},
      {Rows(0, 64, {1, std::bit_cast<uint32_t>(-1.0F)}), "negative or not finite"},
      {reshaped, "[200, 130] with block scales on rank 0 but [300, 130]"},
      {vast, "pooling the maxima"}};
  cluster.defaults.workspace_bytes = kGiB;
  cluster.Start("small");
  SimClient client(cluster, "small", job);
  for (uint64_t version = 1; const auto& [batch, phrase] : cases) {
    const Rank rank = Begin(client, 0, 1, version++);
    EXPECT_TRUE(Fails(rank.Wait(), Code::kFailedPrecondition, {"shared no maxima"}));
    ASSERT_TRUE(Succeeds(rank.Share(batch)));
    EXPECT_THAT(std::string(rank.Wait().status().message()), testing::HasSubstr(phrase));
  }
}

TEST_P(MaximaTest, AHubForgetsAnAttemptOnceItIsDecided) {  // BOUNDED
  cluster.defaults.workspace_bytes = 8 * kMiB;             // Room for a few pools.
  cluster.Start("small");
  SimClient client(cluster, "small", job);
  for (uint32_t version = 1; version < 20; ++version) {
    const Rank rank = Begin(client, 0, 1, version);
    ASSERT_TRUE(Succeeds(rank.Share(Rows(128, 200, {version, 0}))));
    EXPECT_THAT(Must(rank.Wait()), ElementsAre(version, 0));
    ASSERT_TRUE(Succeeds(client.Seal(rank.push)));
    ASSERT_TRUE(Succeeds(client.WaitCommitted(rank.push)));
  }
}

TEST_P(MaximaTest, AHubKeepsNothingOfACallThatItRefuses) {  // ALONE
  cluster.defaults.workspace_bytes = 8 * kMiB;
  cluster.Start("small");
  SimClient client(cluster, "small", job);
  wire::Request call;
  cluster.network.tamper = [&](const wire::Request& request, wire::Response&) {
    if (request.has_pool_maxima()) call = request;
  };
  const std::array ranks = {Begin(client, 0), Begin(second, 1)};
  ASSERT_TRUE(Succeeds(ranks[1].Share(Rows(128, 200, {3, 4}))));
  EXPECT_THAT(Must(ranks[1].Wait()), ElementsAre(3, 4));
  ASSERT_TRUE(call.has_pool_maxima());

  v1::CutBoxes vast = Rows(0, 64, {1, 1});
  vast.mutable_boxes(0)->set_shape(0, int64_t{1} << 40U);
  call.mutable_pool_maxima()->set_boxes(vast.SerializeAsString());
  for (int model = 0; model < 20; ++model) {
    call.mutable_pool_maxima()->set_model(absl::StrCat("other-", model));
    ServePeer(cluster.node("small"), call, {});
  }
  cluster.runtime.RunFor(absl::Seconds(1));
  ASSERT_TRUE(Succeeds(ranks[0].Share(Rows(0, 128, {5, 6}))));
  EXPECT_THAT(Must(ranks[0].Wait()), ElementsAre(5, 6));
}

}  // namespace
}  // namespace rdmad::test
