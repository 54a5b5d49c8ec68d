#pragma once

#include <cstdint>

#include "daemon/actor/runtime.h"

namespace rdmad::inline actor {

// Calendar time, for timestamps that users and other nodes see. Thread-safe.
class WallClock {
 public:
  // `offset` is calendar time minus the runtime's monotonic time.
  WallClock(const Runtime& runtime, absl::Duration offset) : runtime_(&runtime), offset_(offset) {}

  // These count from the Unix epoch.
  int64_t MicrosAt(absl::Time runtime_time) const {
    return absl::ToUnixMicros(runtime_time + offset_);
  }
  uint64_t NowMicros() const { return static_cast<uint64_t>(MicrosAt(runtime_->Now())); }

 private:
  const Runtime* runtime_;
  absl::Duration offset_;
};

}  // namespace rdmad::inline actor
