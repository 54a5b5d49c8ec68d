#include "daemon/pull/delta_policy.h"

#include <gtest/gtest.h>

#include "common/units.h"
#include "daemon/engine/tuning.h"
#include "tests/support/daemon_names.h"

namespace rdmad {
namespace {

constexpr uint32_t kOnAnySocket = 8;

class DeltaPolicyTest : public testing::Test {
 protected:
  // Pieces are asked for eight at a time, and share the link.
  void Receive(uint64_t total_bytes, double speed, bool among_deltas = false) {
    for (uint64_t done = 0; done < total_bytes; done += 8 * kMiB) {
      const absl::Time asked = now;
      if (among_deltas) policy.OnShortened("tcp", now);
      for (int i = 0; i < 8; ++i) {
        now += absl::Seconds(static_cast<double>(kMiB) / speed);
        policy.OnWhole("tcp", kMiB, asked, now);
      }
    }
  }

  DeltaPolicy policy{DeltaMode::kAuto, /*rate_limit=*/0};
  absl::Time now;
};

TEST_F(DeltaPolicyTest, TheSlowerTheLinkTheLargerADeltaMayBe) {
  EXPECT_EQ(policy.MostPercent("tcp", false, 0), kOnAnySocket);
  Receive(4 * kGiB, 1.25e8);
  EXPECT_EQ(policy.MostPercent("tcp", false, 0), kMostDeltaPercent);
  EXPECT_EQ(policy.MostPercent("verbs", true, 0), 0);
  Receive(4 * kGiB, 1.5e9);
  EXPECT_NEAR(policy.MostPercent("tcp", false, 0), 25, 1);
  Receive(4 * kGiB, 1e10);
  EXPECT_EQ(policy.MostPercent("tcp", false, 0), kOnAnySocket);
}

TEST_F(DeltaPolicyTest, NeitherIdleTimeNorDeltasCountAsTheLinksSpeed) {
  Receive(64 * kMiB, 1e10);
  now += absl::Hours(1);
  Receive(64 * kMiB, 1e10);
  Receive(4 * kGiB, 1e6, /*among_deltas=*/true);
  EXPECT_EQ(policy.MostPercent("tcp", false, 0), kOnAnySocket);
}

TEST_F(DeltaPolicyTest, AFastNicGetsDeltasOnlyUnderARateLimitOrWhenTold) {
  Receive(64 * kMiB, 1e8);
  EXPECT_EQ(policy.MostPercent("tcp", true, 5e10), 0);
  EXPECT_EQ(DeltaPolicy(DeltaMode::kAuto, 1e8).MostPercent("verbs", true, 5e10), kMostDeltaPercent);
  EXPECT_EQ(DeltaPolicy(DeltaMode::kAlways, 0).MostPercent("verbs", true, 5e10), kMostDeltaPercent);
  EXPECT_EQ(DeltaPolicy(DeltaMode::kNever, 1e8).MostPercent("tcp", false, 0), 0);
}

}  // namespace
}  // namespace rdmad
