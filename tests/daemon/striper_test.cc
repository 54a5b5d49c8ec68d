#include "daemon/engine/striper.h"

#include <gmock/gmock.h>

#include <map>

#include "common/units.h"
#include "daemon/engine/share.h"
#include "tests/support/daemon_names.h"

namespace rdmad {
namespace {

constexpr uint64_t kPieceBytes = 2 * kMiB;
constexpr double kGigabyte = 1e9;

struct Outcome {
  std::vector<int> pieces;  // By rail.
  double seconds = 0;
  size_t most_in_flight = 0;
};

// Plays a transfer out on rails that each do one read at a time, at their true speeds.
Outcome Play(Striper striper, const std::vector<double>& speeds, int pieces,
             RailSet allowed = kAllRails, double round_trip = 0,
             uint64_t share_bytes = UINT64_MAX) {
  Outcome outcome = {std::vector<int>(speeds.size())};
  std::vector<double> free_at(speeds.size());
  std::multimap<double, Striper::Flight> finishes;
  const auto now = [&] { return absl::UnixEpoch() + absl::Seconds(outcome.seconds); };
  while (pieces > 0 || !finishes.empty()) {
    const auto rail = pieces > 0
                          ? striper.Choose(allowed, kPieceBytes, pieces * kPieceBytes, share_bytes)
                          : std::nullopt;
    if (rail) {
      free_at[*rail] = std::max(free_at[*rail], outcome.seconds) + (kPieceBytes / speeds[*rail]);
      finishes.emplace(free_at[*rail] + round_trip, striper.Start(*rail, kPieceBytes, now()));
      ++outcome.pieces[*rail];
      --pieces;
      outcome.most_in_flight = std::max(outcome.most_in_flight, finishes.size());
    } else {
      const auto next = finishes.extract(finishes.begin());
      outcome.seconds = next.key();
      striper.Finish(next.mapped(), true, now());
    }
  }
  return outcome;
}

TEST(Striper, UnequalRailsFinishTogetherWhateverWasGuessed) {
  const std::vector<double> speeds = {40 * kGigabyte, 20 * kGigabyte, 5 * kGigabyte};
  const double ideal = 400 * kPieceBytes / (65 * kGigabyte);
  for (const auto& guesses :
       {std::vector<Striper::Rail>(3), {{speeds[2]}, {speeds[1]}, {speeds[0]}}}) {
    EXPECT_LT(Play(Striper(guesses), speeds, 400).seconds, 1.03 * ideal);
  }
}

TEST(Striper, AKnownSlowRailGetsNoneOfASmallTransfer) {
  EXPECT_THAT(
      Play(Striper({{kGigabyte}, {40 * kGigabyte}}), {kGigabyte, 40 * kGigabyte}, 20).pieces,
      testing::ElementsAre(0, 20));
}

TEST(Striper, TheNearRailComesFirstAndTheFarOneStillHelps) {
  const Striper striper({{.is_far = true}, {}});
  EXPECT_THAT(Play(striper, {kGigabyte, kGigabyte}, 1).pieces, testing::ElementsAre(0, 1));
  EXPECT_THAT(Play(striper, {kGigabyte, kGigabyte}, 100).pieces, testing::Each(testing::Ge(45)));
}

TEST(Striper, ARailThatCannotReachThePieceGetsNothing) {
  const Striper striper({{}, {}});
  EXPECT_THAT(Play(striper, {kGigabyte, kGigabyte}, 10, Only(1)).pieces,
              testing::ElementsAre(0, 10));
  EXPECT_EQ(striper.Choose(/*allowed=*/0, 1, 1), std::nullopt);
}

TEST(Striper, ALongLinkFills) {
  const double ideal = 10'000 * kPieceBytes / (2 * kGigabyte);  // 160 MB fit in the round trip.
  EXPECT_LT(Play(Striper({Striper::Rail()}), {2 * kGigabyte}, 10'000, kAllRails, 0.08).seconds,
            1.04 * ideal);
}

TEST(Striper, ASmallShareStillUsesEveryRail) {
  const std::vector<double> speeds(8, 50 * kGigabyte);
  for (const uint64_t share : {uint64_t{0}, 3 * kPieceBytes}) {
    const Outcome outcome =
        Play(Striper(std::vector<Striper::Rail>(8)), speeds, 800, kAllRails, 0, share);
    EXPECT_EQ(outcome.most_in_flight, std::max<uint64_t>(share / kPieceBytes, 1));
    EXPECT_THAT(outcome.pieces, testing::Each(testing::Ge(95)));
  }
}

TEST(Striper, ALongLinkFillsWhateverItsShare) {
  const double ideal = 10'000 * kPieceBytes / (2 * kGigabyte);
  EXPECT_LT(Play(Striper({Striper::Rail()}), {2 * kGigabyte}, 10'000, kAllRails, 0.08, 0).seconds,
            1.05 * ideal);
}

TEST(Share, AnAmountIsDividedByWeightAmongThoseThatAreLeft) {
  const auto total = std::make_shared<std::atomic<uint64_t>>(0);
  Share first(total);
  EXPECT_EQ(first.Claim(1, 100), UINT64_MAX);
  {
    Share second(total);
    EXPECT_EQ(second.Claim(9, 100), 90);
    EXPECT_EQ(second.Claim(3, 100), 75);
    EXPECT_EQ(first.Claim(1, 100), 25);
  }
  EXPECT_EQ(first.Claim(1, 100), UINT64_MAX);
}

TEST(Striper, ThirtyTwoRailsAreAllBusy) {
  const std::vector<double> speeds(32, 12 * kGigabyte);
  EXPECT_THAT(Play(Striper(std::vector<Striper::Rail>(32)), speeds, 3200).pieces,
              testing::Each(testing::Ge(98)));
}

}  // namespace
}  // namespace rdmad
