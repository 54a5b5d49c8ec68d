#include "daemon/engine/striper.h"

#include <algorithm>
#include <limits>

#include "common/units.h"
#include "daemon/engine/batches.h"

namespace rdmad::engine {
namespace {

// With less, the time is mostly round trips.
constexpr uint64_t kLeastMeasuredBytes = 1 * kMiB;

// Affinity is only a preference: a far rail still takes its share of a large transfer.
constexpr double kFarDiscount = 0.75;

}  // namespace

Striper::Striper(const std::vector<Rail>& rails) {
  rails_.reserve(rails.size());
  for (const Rail& rail : rails) rails_.push_back({rail});
}

std::optional<size_t> Striper::Choose(uint64_t batch_bytes, uint64_t queued_bytes) const {
  const std::vector<double> speeds = EstimateSpeeds();
  const size_t window =
      std::max(kBatchesInFlight / std::max<size_t>(CountLive(), 1), kLeastBatchesOfRail);
  double all_bytes = static_cast<double>(queued_bytes);
  double all_speed = 0;
  size_t all_batches = 0;
  double soonest = std::numeric_limits<double>::infinity();
  double soonest_with_room = soonest;
  std::optional<size_t> chosen;
  for (size_t i = 0; i < rails_.size(); ++i) {
    const State& rail = rails_[i];
    all_batches += rail.batches;
    if (rail.dropped) continue;
    all_bytes += static_cast<double>(rail.in_flight_bytes);
    all_speed += speeds[i];
    const double finish = static_cast<double>(rail.in_flight_bytes + batch_bytes) / speeds[i];
    soonest = std::min(soonest, finish);
    if (rail.batches < window && finish < soonest_with_room) {
      soonest_with_room = finish;
      chosen = i;
    }
  }
  if (!chosen || all_batches >= kMostBatchesInFlight) return std::nullopt;
  // A slow rail must not be left holding the last batch when the others are done.
  return soonest_with_room <= std::max(soonest, all_bytes / all_speed) ? chosen : std::nullopt;
}

void Striper::OnStarted(size_t rail, uint64_t bytes, absl::Time now) {
  State& state = rails_[rail];
  if (state.batches++ == 0) state.busy_since = now;
  state.in_flight_bytes += bytes;
}

void Striper::OnFinished(size_t rail, uint64_t bytes, bool arrived, absl::Time now) {
  State& state = rails_[rail];
  --state.batches;
  state.in_flight_bytes -= bytes;
  if (arrived) state.arrived_bytes += bytes;
  state.busy += now - std::exchange(state.busy_since, now);
}

size_t Striper::CountLive() const { return std::ranges::count(rails_, false, &State::dropped); }

double Striper::MeasuredSpeed(size_t rail) const {
  const State& state = rails_[rail];
  if (state.arrived_bytes < kLeastMeasuredBytes || state.busy <= absl::ZeroDuration()) return 0;
  return static_cast<double>(state.arrived_bytes) / absl::ToDoubleSeconds(state.busy);
}

// A rail that has never been measured is taken to be as fast as the best, so that it gets to be.
std::vector<double> Striper::EstimateSpeeds() const {
  std::vector<double> speeds(rails_.size());
  double best = 1;
  for (size_t i = 0; i < rails_.size(); ++i) {
    speeds[i] = MeasuredSpeed(i) > 0 ? MeasuredSpeed(i) : rails_[i].bytes_per_second;
    best = std::max(best, speeds[i]);
  }
  for (size_t i = 0; i < rails_.size(); ++i) {
    if (speeds[i] == 0) speeds[i] = best;
    if (rails_[i].is_far) speeds[i] *= kFarDiscount;
  }
  return speeds;
}

}  // namespace rdmad::engine
