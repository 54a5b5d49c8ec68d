#pragma once

#include <string>
#include <utility>

#include "daemon/metrics/monitor.h"

namespace rdmad::metrics {

// Times the phases of one push or pull, each from the end of the one before.
class Stopwatch {
 public:
  Stopwatch(ActorRef<Monitor> monitor, std::string track)
      : monitor_(std::move(monitor)), track_(std::move(track)), lap_began_(Now()) {}

  void Lap(Sync sync, Phase phase, uint64_t bytes = 0) {
    const absl::Time now = Now();
    Record(std::move(sync), phase, std::exchange(lap_began_, now), now, bytes);
  }

  // For a phase that someone else timed.
  void Record(Sync sync, Phase phase, absl::Time start, absl::Time end, uint64_t bytes) const {
    monitor_.Send(&Monitor::OnSpan, std::move(sync), Span{phase, track_, start, end, bytes});
  }

  absl::Time lap_began() const { return lap_began_; }

 private:
  absl::Time Now() const { return monitor_.mailbox()->runtime().Now(); }

  const ActorRef<Monitor> monitor_;
  const std::string track_;
  absl::Time lap_began_;
};

}  // namespace rdmad::metrics
