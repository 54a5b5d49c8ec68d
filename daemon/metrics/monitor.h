#pragma once

#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/actor/wall_clock.h"
#include "daemon/metrics/status_report.h"
#include "daemon/metrics/tally.h"

namespace rdmad::metrics {

using BytesByPort = std::vector<std::pair<std::string, uint64_t>>;

// Counts what the other actors do, and remembers this node's share of the latest syncs.
class Monitor final : public Actor {
 public:
  Monitor(const ActorRef<Monitor>& address, WallClock clock) : Actor(address), clock_(clock) {}

  void OnSent(const BytesByPort& sent) {
    for (const auto& [port, bytes] : sent) traffic_[port].sent_bytes += bytes;
  }
  void OnReceived(const BytesByPort& received) {
    for (const auto& [port, bytes] : received) traffic_[port].received_bytes += bytes;
  }
  void OnRetry(Retry kind) { ++tally_.retries.at(static_cast<size_t>(kind)); }
  void OnEnded(Ending ending) { ++tally_.endings.at(static_cast<size_t>(ending)); }
  void OnFallback(const std::string& to, const std::string& cause) {
    ++tally_.fallbacks[{to, cause}];
  }
  void OnSpan(const Sync& sync, Span span);
  void OnSpans(const Sync& sync, std::vector<Span> spans) {
    for (Span& span : spans) OnSpan(sync, std::move(span));
  }

  void GetTally(Reply<Tally> reply);
  void ListSpans(const wire::Process& from, const wire::ListSpans& request,
                 Reply<wire::Response> reply);

  // Adds the traffic to a report that lists the ports.
  void Complete(StatusReport report, Reply<StatusReport> reply);

 private:
  struct Traffic {
    uint64_t sent_bytes = 0;
    uint64_t received_bytes = 0;
  };
  struct Trace {
    Sync sync;
    std::vector<Span> spans;
    uint64_t omitted = 0;
  };

  const WallClock clock_;
  Tally tally_;
  std::map<std::string, Traffic> traffic_;  // By local port.
  std::deque<Trace> traces_;                // Newest first.
};

}  // namespace rdmad::metrics
