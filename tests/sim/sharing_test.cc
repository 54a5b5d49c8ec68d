// Several models and namespaces on one daemon.

#include "tests/sim/sim_test.h"

namespace rdmad::test {
namespace {

using testing::ElementsAre;

class SharingTest : public SimTest {
 protected:
  absl::Status PublishAs(const ModelKey& model, uint64_t version, int64_t rows = kRows) {
    return SimClient(cluster, "a", model)
        .PushAndCommit(Weights(version, 0, 1, rows),
                       {.version = version, .keep = 9, .timeout = absl::Seconds(2)});
  }

  std::vector<uint64_t> VersionsOf(const ModelKey& model) {
    cluster.runtime.RunFor(absl::Milliseconds(100));
    v1::ListVersionsRequest request;
    *request.mutable_name() = NameOf(model);
    const auto listed = Must(cluster.Call<v1::ListVersionsResponse>(cluster.node("a"), request));
    std::vector<uint64_t> numbers;
    for (const v1::VersionInfo& info : listed.versions()) numbers.push_back(info.version());
    return numbers;
  }

  void StartWith(std::vector<Quota> quotas) {
    cluster.defaults.quotas = std::move(quotas);
    cluster.Start("a");
  }

  const uint64_t version_bytes = RoundUp(Weights(0).size_bytes(), kPageBytes);
};
INSTANTIATE_TEST_SUITE_P(Seeds, SharingTest, testing::Range(0, 2));

TEST_P(SharingTest, ANamespaceAtItsQuotaGivesUpOnlyItsOwnVersions) {  // ALONE
  StartWith({{"*", "", 2 * version_bytes}, {"large", "", 3 * version_bytes}});
  for (const char* name_space : {"small", "large", "other"}) {
    for (uint64_t v = 1; v <= 4; ++v) ASSERT_TRUE(Succeeds(PublishAs({name_space, "policy"}, v)));
  }
  EXPECT_THAT(VersionsOf({"small", "policy"}), ElementsAre(3, 4));
  EXPECT_THAT(VersionsOf({"large", "policy"}), ElementsAre(2, 3, 4));
  EXPECT_THAT(VersionsOf({"other", "policy"}), ElementsAre(3, 4));
}

TEST_P(SharingTest, AModelIsHeldToItsOwnQuotaAndToItsNamespaces) {
  StartWith({{"team", "", 3 * version_bytes}, {"team", "*", 2 * version_bytes}});
  for (uint64_t v = 1; v <= 3; ++v) ASSERT_TRUE(Succeeds(PublishAs({"team", "policy"}, v)));
  EXPECT_THAT(VersionsOf({"team", "policy"}), ElementsAre(2, 3));
  ASSERT_TRUE(Succeeds(PublishAs({"team", "critic"}, 1)));
  ASSERT_TRUE(Succeeds(PublishAs({"team", "reward"}, 1)));
  EXPECT_THAT(VersionsOf({"team", "policy"}), ElementsAre(3));

  EXPECT_TRUE(Fails(PublishAs({"team", "fourth"}, 1), Code::kResourceExhausted,
                    {"quota of namespace 'team'", "is the newest", "--memory-quota"}));
  EXPECT_TRUE(Fails(PublishAs({"team", "huge"}, 1, 3 * kRows), Code::kResourceExhausted,
                    {"quota of model 'huge'"}));
  EXPECT_TRUE(Succeeds(PublishAs({"elsewhere", "huge"}, 1, 3 * kRows)));
}

TEST_P(SharingTest, CopiesCountAgainstTheReadersQuota) {
  cluster.defaults.quotas = {{"default", "", version_bytes}};
  cluster.Start("b");
  for (uint64_t v = 1; v <= 3; ++v) {
    ASSERT_TRUE(Succeeds(Publish("a", v)));
    Must(SimClient(cluster, "b").Pull(Weights(0)));
    EXPECT_EQ(cluster.Status("b").quotas(0).used_bytes(), version_bytes);
  }
  ASSERT_TRUE(Succeeds(cluster.Remove("a")));
  EXPECT_EQ(UsedBytes("b"), 0);
  EXPECT_EQ(cluster.Status("b").quotas_size(), 0);
}

// A model with many readers gets no more of the limit than a model with one.
TEST_P(SharingTest, TheRateLimitHoldsInEachDirectionAndIsSharedByModel) {
  constexpr int64_t kManyRows = 60'000;
  constexpr double kRate = 1e8;
  for (const char* limited : {"a", "b"}) {
    for (const char* node : {"a", "b"}) {
      cluster.defaults.rate_limit = absl::string_view(node) == limited ? kRate : 0;
      cluster.Start(node);
    }
    const ModelKey busy = {limited, "busy"};
    const ModelKey quiet = {limited, "quiet"};
    ASSERT_TRUE(Succeeds(PublishAs(busy, 1, 3 * kManyRows)));
    ASSERT_TRUE(Succeeds(PublishAs(quiet, 1, kManyRows)));
    SimClient crowd(cluster, "b", busy);
    for (int rank = 0; rank < 3; ++rank)
      Must(crowd.Stage(RankWeights(SmallModel(3 * kManyRows), rank, 3)));

    const RankWeights into(SmallModel(kManyRows));
    const double seconds =
        absl::ToDoubleSeconds(Time([&] { Must(SimClient(cluster, "b", quiet).Pull(into)); }));
    EXPECT_NEAR(seconds * kRate / static_cast<double>(into.size_bytes()), 2, 0.4) << limited;
  }
}

}  // namespace
}  // namespace rdmad::test
