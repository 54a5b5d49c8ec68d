#include "daemon/engine/striper.h"

#include <gmock/gmock.h>

#include <map>

#include "common/units.h"
#include "tests/support/daemon_names.h"

namespace rdmad {
namespace {

constexpr uint64_t kBatchBytes = 8 * kMiB;
constexpr double kGigabyte = 1e9;

struct Outcome {
  std::vector<int> batches;  // By rail.
  double seconds = 0;
};

// Plays a transfer out on rails that each do one batch at a time, at their true speeds.
Outcome Play(Striper striper, const std::vector<double>& speeds, int batches) {
  Outcome outcome = {std::vector<int>(speeds.size())};
  std::vector<double> free_at(speeds.size());
  std::multimap<double, size_t> finishes;
  const auto now = [&] { return absl::UnixEpoch() + absl::Seconds(outcome.seconds); };
  while (batches > 0 || !finishes.empty()) {
    const auto rail =
        batches > 0 ? striper.Choose(kBatchBytes, batches * kBatchBytes) : std::nullopt;
    if (rail) {
      striper.OnStarted(*rail, kBatchBytes, now());
      free_at[*rail] = std::max(free_at[*rail], outcome.seconds) + (kBatchBytes / speeds[*rail]);
      finishes.emplace(free_at[*rail], *rail);
      ++outcome.batches[*rail];
      --batches;
    } else {
      const auto next = finishes.extract(finishes.begin());
      outcome.seconds = next.key();
      striper.OnFinished(next.mapped(), kBatchBytes, true, now());
    }
  }
  return outcome;
}

TEST(Striper, UnequalRailsFinishTogetherWhateverWasGuessed) {
  const std::vector<double> speeds = {40 * kGigabyte, 20 * kGigabyte, 5 * kGigabyte};
  const double ideal = 400 * kBatchBytes / (65 * kGigabyte);
  for (const auto& guesses :
       {std::vector<Striper::Rail>(3), {{speeds[2]}, {speeds[1]}, {speeds[0]}}}) {
    EXPECT_LT(Play(Striper(guesses), speeds, 400).seconds, 1.03 * ideal);
  }
}

TEST(Striper, AKnownSlowRailGetsNoneOfASmallTransfer) {
  EXPECT_THAT(
      Play(Striper({{kGigabyte}, {40 * kGigabyte}}), {kGigabyte, 40 * kGigabyte}, 20).batches,
      testing::ElementsAre(0, 20));
}

TEST(Striper, TheNearRailComesFirstAndTheFarOneStillHelps) {
  const Striper striper({{.is_far = true}, {}});
  EXPECT_THAT(Play(striper, {kGigabyte, kGigabyte}, 1).batches, testing::ElementsAre(0, 1));
  EXPECT_THAT(Play(striper, {kGigabyte, kGigabyte}, 100).batches, testing::Each(testing::Ge(45)));
}

TEST(Striper, ADroppedRailGetsNothing) {
  Striper striper({{}, {}});
  striper.Drop(0);
  EXPECT_THAT(Play(striper, {kGigabyte, kGigabyte}, 10).batches, testing::ElementsAre(0, 10));
  striper.Drop(1);
  EXPECT_EQ(striper.Choose(1, 1), std::nullopt);
}

}  // namespace
}  // namespace rdmad
