#include "daemon/engine/striper.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "daemon/engine/tuning.h"

namespace rdmad::engine {
namespace {

// With less, a measurement would be mostly round-trip time.
constexpr uint64_t kLeastMeasuredBytes = 1 * kMiB;

// A far rail counts as this fraction of its speed. So NUMA affinity is only a preference, and a far
// rail still takes its share of a large transfer.
constexpr double kFarDiscount = 0.75;

// A rail with a longer round trip, as between sites, is exempt from its stream's Share, which would
// not fill the link.
constexpr absl::Duration kLongRoundTrip = absl::Milliseconds(5);

// The rail that costs least, and when it would finish the read.
struct Candidate {
  void Consider(size_t other, double its_finish, double its_cost) {
    if (its_cost < cost) *this = {other, its_finish, its_cost};
  }

  std::optional<size_t> rail;
  double finish = std::numeric_limits<double>::infinity();
  double cost = std::numeric_limits<double>::infinity();
};

}  // namespace

bool Striper::State::is_long() const { return arrived_bytes > 0 && shortest_read > kLongRoundTrip; }

Striper::Striper(const std::vector<Rail>& rails)
    : least_window_bytes_(
          std::max(kLeastBytesInFlight / std::max<size_t>(rails.size(), 1), kLeastBytesOfRail)) {
  rails_.reserve(rails.size());
  for (const Rail& rail : rails) {
    rails_.emplace_back(State{rail}).window_bytes = least_window_bytes_;
    ++rails_[rail.shares_port_with.value_or(rails_.size() - 1)].port_rails;
  }
}

std::optional<size_t> Striper::Choose(RailSet allowed, uint64_t bytes, uint64_t queued_bytes,
                                      uint64_t share_bytes) const {
  const bool is_within_share = in_flight_bytes_ == 0 || in_flight_bytes_ < share_bytes;
  double best_speed = 1;
  for (size_t i = 0; i < rails_.size(); ++i) best_speed = std::max(best_speed, KnownSpeed(i));

  auto all_bytes = static_cast<double>(queued_bytes);
  double all_speed = 0;
  double soonest = std::numeric_limits<double>::infinity();
  Candidate in_turn;
  Candidate quickest;
  for (size_t i = 0; i < rails_.size(); ++i) {
    if ((allowed & Only(i)) == 0) continue;
    const State& rail = rails_[i];
    // A rail that has never been measured is assumed to be as fast as the best, so that it gets
    // reads and is measured.
    const double speed =
        (KnownSpeed(i) > 0 ? KnownSpeed(i) : best_speed) * (rail.is_far ? kFarDiscount : 1);
    all_bytes += static_cast<double>(rail.in_flight_bytes);
    all_speed += speed;
    const double finish = static_cast<double>(rail.in_flight_bytes + bytes) / speed;
    soonest = std::min(soonest, finish);
    if (rail.in_flight_bytes >= rail.window_bytes || rail.reads >= kMostReadsOfRail ||
        (!is_within_share && !rail.is_long())) {
      continue;
    }
    // A rail that shares its local port still has its own port at the source. So the cost counts
    // both the local port's bytes and the rail's own.
    const State& port = rails_[rail.shares_port_with.value_or(i)];
    const uint64_t given_bytes = port.port_bytes + (port.port_rails * (rail.given_bytes + bytes));
    in_turn.Consider(i, finish, static_cast<double>(given_bytes) / speed);
    quickest.Consider(i, finish, finish);
  }

  // When too little is in flight to fill the rails, their queues say nothing, so ports take turns.
  // But a slow rail must not be left with the last read after the others have finished.
  const double latest = std::max(soonest, all_bytes / all_speed);
  if (in_turn.finish <= latest) return in_turn.rail;
  return quickest.finish <= latest ? quickest.rail : std::nullopt;
}

Striper::Flight Striper::Start(size_t rail, uint64_t bytes, absl::Time now) {
  State& state = rails_[rail];
  if (state.reads++ == 0) state.busy_since = now;
  state.in_flight_bytes += bytes;
  state.given_bytes += bytes;
  rails_[state.shares_port_with.value_or(rail)].port_bytes += bytes;
  in_flight_bytes_ += bytes;
  return {rail, bytes, now, state.arrived_bytes};
}

void Striper::Finish(const Flight& flight, bool arrived, absl::Time now) {
  State& state = rails_[flight.rail];
  --state.reads;
  state.in_flight_bytes -= flight.bytes;
  in_flight_bytes_ -= flight.bytes;
  state.busy += now - std::exchange(state.busy_since, now);
  if (!arrived) return;
  state.arrived_bytes += flight.bytes;

  const absl::Duration took = std::max(now - flight.started, absl::Microseconds(1));
  state.shortest_read = std::min(state.shortest_read, took);
  const auto delivered = static_cast<double>(state.arrived_bytes - flight.arrived_before);
  state.window_bytes = std::clamp(
      static_cast<uint64_t>(2 * delivered * absl::FDivDuration(state.shortest_read, took)),
      least_window_bytes_, kMostBytesOfRail);
}

RailSet Striper::busy() const {
  RailSet busy = 0;
  for (size_t i = 0; i < rails_.size(); ++i) busy |= rails_[i].reads > 0 ? Only(i) : 0;
  return busy;
}

double Striper::MeasuredSpeed(size_t rail) const {
  const State& state = rails_[rail];
  if (state.arrived_bytes < kLeastMeasuredBytes || state.busy <= absl::ZeroDuration()) return 0;
  return static_cast<double>(state.arrived_bytes) / absl::ToDoubleSeconds(state.busy);
}

double Striper::KnownSpeed(size_t rail) const {
  const double measured = MeasuredSpeed(rail);
  return measured > 0 ? measured : rails_[rail].bytes_per_second;
}

}  // namespace rdmad::engine
