#pragma once

#include <chrono>

#include "absl/time/time.h"

namespace rdmad {

// The time for deadlines and intervals. It never jumps, and says nothing about the date.
inline absl::Time MonotonicNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace rdmad
