// Whom bad bytes and other faults are blamed on.
#include "tests/sim/sim_test.h"

namespace rdmad::test {
namespace {

using testing::ElementsAre;
using testing::Key;

class DamageTest : public SimTest {
 protected:
  static constexpr int64_t kTall = 12'000;

  void Push(uint64_t version) {
    ASSERT_TRUE(
        Succeeds(trainer.PushAndCommit(Weights(version, 0, 1, kTall), {.version = version})));
  }

  // As a stray write through the trainer's mapping would.
  void DamageSnapshot() {
    const Mapping snapshot = Must(trainer.MapToDamage(trainer.pushed_segment()));
    for (uint64_t at = 0; at < snapshot.size_bytes(); at += 100)
      snapshot.data()[at] ^= std::byte{1};
  }

  absl::StatusOr<v1::Staged> Pull(const std::string& node, int cut) {
    into = RankWeights(SmallModel(kTall, cut), 1, 2);
    return SimClient(cluster, node).Pull(into.Fill(0));
  }

  void ExpectNoRailBlamed(const std::string& node) {
    const auto peers =
        Must(cluster.Call<v1::ListPeersResponse>(cluster.node(node), v1::ListPeersRequest()));
    for (const auto& peer : peers.peers()) {
      EXPECT_EQ(peer.route().transport(), "fast");
      EXPECT_EQ(peer.route().rails_size(), 2);
      EXPECT_THAT(peer.route().findings(), testing::IsEmpty());
    }
  }

  SimClient trainer{cluster, "a"};
  RankWeights into = Weights(0);
};

INSTANTIATE_TEST_SUITE_P(Seeds, DamageTest, testing::Range(0, 2));

// Read in place or packed, from a plain snapshot or an arranged one, in its layout or another.
TEST_P(DamageTest, ADamagedSnapshotIsNeverServedAndCostsNoRail) {  // CHECKED, ALONE
  for (const uint64_t version : {1, 3}) {
    Push(version);
    EXPECT_EQ(trainer.was_arranged(), version == 3);
    DamageSnapshot();
    for (const int cut : {1, 0}) {
      EXPECT_TRUE(Fails(Pull("b", cut), Code::kDataLoss, {"node 'a'", "no link is at fault"}));
      EXPECT_TRUE(into.Holds(0));
    }
    ExpectNoRailBlamed("b");
    Push(version + 1);
    EXPECT_THAT(Must(Pull("b", 1)).bytes_by_transport(), ElementsAre(Key("fast")));
    EXPECT_TRUE(into.Holds(version + 1));
  }
}

TEST_P(DamageTest, DamageAfterAnEarlierReadersCheckIsNotServedEither) {  // CHECKED
  Push(1);
  SimClient first(cluster, "b");
  Must(first.Pull(RankWeights(SmallModel(kTall, 1), 0, 2)));
  cluster.runtime.RunFor(absl::Seconds(1));
  DamageSnapshot();
  EXPECT_TRUE(Fails(Pull("catalog", 1), Code::kDataLoss, {"no link is at fault"}));
}

TEST_P(DamageTest, AStagedCopyThatAPeerFindsDamagedIsNotInstalled) {  // CHECKED
  Push(1);
  SimClient reader(cluster, "b");
  const RankWeights waiting(SmallModel(kTall, 1), 1, 2);
  const uint64_t stage = Must(reader.Stage(waiting));
  cluster.runtime.RunFor(absl::Seconds(1));
  cluster.fast.damaged_memory = {"b"};
  Must(Pull("catalog", 1));
  EXPECT_TRUE(Fails(reader.Finish(stage, waiting), Code::kNotFound, {"found damaged"}));
}

TEST_P(DamageTest, AHolderWhoseWorkersHangIsGivenUpOn) {  // BOUNDED
  Push(1);
  cluster.runtime.Hang(Work::kCompute);
  const RankWeights whole = Weights(0, 0, 1, kTall);
  const auto pulled = SimClient(cluster, "b").Pull(whole, {.timeout = absl::Minutes(30)});
  EXPECT_TRUE(Fails(pulled, Code::kUnavailable, {"may have hung"}));
}

TEST_P(DamageTest, APullOutlastsTheFailureOfManyRailsOneByOne) {
  cluster.fast.ports = 8;
  for (const char* node : {"a", "b"}) cluster.Start(node);
  ASSERT_TRUE(Succeeds(Publish("a", 1)) && PullGives("b", 1));
  ASSERT_TRUE(Succeeds(Publish("a", 2)));
  cluster.fast.cut = true;
  EXPECT_TRUE(PullGives("b", 2, {.version = 2}));
}

TEST_P(DamageTest, AStalledHolderUsesUpNoneOfAReadersRateLimit) {  // ALONE
  cluster.defaults.rate_limit = 1e8;
  cluster.Start("b");
  const RankWeights large = Weights(1, 0, 1, 10 * kTall);
  const RankWeights small = Weights(1, 0, 1, kTall);
  ASSERT_TRUE(Succeeds(trainer.PushAndCommit(large, {.version = 1})));
  ASSERT_TRUE(Succeeds(SimClient(cluster, "catalog", {"", "other"}).PushAndCommit(small, {})));
  SimClient stalled(cluster, "b");
  Must(stalled.Stage(large));
  while (cluster.fast.bytes_read < 4 * kMiB) cluster.runtime.RunFor(absl::Milliseconds(1));
  cluster.fast.slow_senders["a"] = absl::Hours(1);
  cluster.runtime.RunFor(absl::Milliseconds(500));
  const auto pull = [&] { Must(SimClient(cluster, "b", {"", "other"}).Pull(small)); };
  EXPECT_LT(Time(pull), 1.7 * absl::Seconds(static_cast<double>(small.size_bytes()) / 1e8));
}

TEST_P(DamageTest, ADamagedRelayCostsNoRailAndStopsUsingItsCopy) {  // CHECKED, ALONE
  Push(1);
  Must(Pull("b", 1));
  cluster.runtime.RunFor(absl::Milliseconds(100));
  cluster.fast.damaged_memory = {"b"};
  EXPECT_THAT(Must(Pull("catalog", 1)).bytes_by_transport(), ElementsAre(Key("fast")));
  EXPECT_TRUE(into.Holds(1));
  EXPECT_GT(cluster.Status("catalog").checksum_failures(), 0);
  ExpectNoRailBlamed("catalog");

  cluster.fast.Heal();
  Must(Pull("b", 1));
  EXPECT_TRUE(into.Holds(1));
}

TEST_P(DamageTest, AWorkerThatFailsWhileRegisteringCostsNoRail) {  // ALONE
  Push(1);
  cluster.fast.registrations_to_throw = 1;
  EXPECT_THAT(Must(Pull("b", 1)).bytes_by_transport(), ElementsAre(Key("fast")));
  EXPECT_TRUE(into.Holds(1));
  EXPECT_EQ(cluster.fast.registrations_to_throw, 0);
  ExpectNoRailBlamed("b");
}

TEST_P(DamageTest, OffersThatDoNotFitTheRequestWriteNothingWrong) {  // CHECKED, ALONE
  const std::vector<std::function<void(wire::Offers::Batch&)>> lies = {
      [](auto& batch) { batch.set_pieces(0, 1'000'000); },
      [](auto& batch) { batch.MergeFrom(wire::Offers::Batch(batch)); },
      [](auto& batch) { batch.clear_checksums(); },
      [](auto& batch) { batch.set_in_regions(0, 99); },
      [](auto& batch) { batch.set_offsets(0, UINT64_MAX - 8); },
      [](auto& batch) { batch.set_delta_bytes(0, INT32_MAX); },
      [](auto& batch) { batch.mutable_regions(0)->set_rails(0, 64); }};
  for (uint64_t version = 1; const auto& lie : lies) {
    Push(version);
    int lies_told = 0;
    cluster.network.tamper = [&](const wire::Request& /*request*/, wire::Response& response) {
      if (response.offers().batches().empty() || lies_told > 0) return;
      lie(*response.mutable_offers()->mutable_batches(0));
      ++lies_told;
    };
    Must(Pull("b", 1));
    cluster.network.tamper = nullptr;
    EXPECT_EQ(lies_told, 1);
    EXPECT_TRUE(into.Holds(version++));
  }
}

}  // namespace
}  // namespace rdmad::test
