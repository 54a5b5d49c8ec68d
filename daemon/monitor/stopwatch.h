#pragma once

#include <string>
#include <utility>

#include "daemon/monitor/monitor.h"

namespace rdmad {

// Times the phases of one push or pull, each from the end of the one before.
class Stopwatch {
 public:
  Stopwatch(const NodeContext& context, std::string track)
      : context_(context), track_(std::move(track)), lap_began_(context.runtime.Now()) {}

  void Lap(Sync sync, Phase phase, uint64_t bytes = 0) {
    const absl::Time now = context_.runtime.Now();
    Record(std::move(sync), phase, std::exchange(lap_began_, now), now, bytes);
  }

  // For a phase that someone else timed.
  void Record(Sync sync, Phase phase, absl::Time start, absl::Time end, uint64_t bytes) const {
    context_.monitor.Send(&Monitor::OnSpan, std::move(sync),
                          Span{phase, track_, start, end, bytes});
  }

  absl::Time lap_began() const { return lap_began_; }

 private:
  const NodeContext& context_;
  const std::string track_;
  absl::Time lap_began_;
};

}  // namespace rdmad
