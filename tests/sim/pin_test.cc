#include "tests/sim/sim_test.h"

namespace rdmad::test {
namespace {

using testing::ElementsAre;

class PinTest : public SimTest {
 protected:
  std::vector<uint64_t> VersionsLater() {
    cluster.runtime.RunFor(kSessionLifetime + absl::Seconds(5));
    return cluster.ListVersions("catalog");
  }
};
INSTANTIATE_TEST_SUITE_P(Seeds, PinTest, Seeds());

TEST_P(PinTest, APinOutlastsTheCatalogAndGoesWithItsNode) {  // BOUNDED
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  SimClient holder(cluster, "b");
  Must(holder.Pin({.version = 1}));
  cluster.Start("catalog");
  for (const uint64_t version : {2, 3, 4}) ASSERT_TRUE(Succeeds(Publish("a", version)));
  EXPECT_THAT(VersionsLater(), ElementsAre(1, 3, 4));
  EXPECT_TRUE(PullGives("catalog", 1, {.version = 1}));
  cluster.Crash("b");
  EXPECT_THAT(VersionsLater(), ElementsAre(3, 4));
}

TEST_P(PinTest, APinThatEndsInAnOutageGoesAfterIt) {  // BOUNDED
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  SimClient holder(cluster, "b");
  const uint64_t pin = Must(holder.Pin({}));
  for (const uint64_t version : {2, 3}) ASSERT_TRUE(Succeeds(Publish("a", version)));
  cluster.network.SetIsolated("b", true);
  holder.Release(pin);
  cluster.node("b").catalog.mailbox()->Post([] { throw std::runtime_error("injected"); });
  cluster.runtime.RunFor(absl::Seconds(1));
  cluster.network.Heal();
  EXPECT_THAT(VersionsLater(), ElementsAre(2, 3));
}

TEST_P(PinTest, APinnedVersionOfAnEarlierRunIsNeverTheNewest) {  // CURRENT
  ASSERT_TRUE(Succeeds(Publish("a", 7)));
  SimClient holder(cluster, "b");
  Must(holder.Pin({}));
  ASSERT_TRUE(Succeeds(Publish("a", 1)));
  EXPECT_TRUE(PullGives("b", 7, {.version = 7, .run = ""}));
  ASSERT_TRUE(Succeeds(cluster.Remove("a", 1)));
  EXPECT_TRUE(Fails(PullError("b", {.timeout = absl::Seconds(5)}), Code::kDeadlineExceeded));
}

}  // namespace
}  // namespace rdmad::test
