#pragma once

#include "common/status.h"
#include "common/units.h"

namespace rdmad::session {

// How late the daemon's answer may be, beyond the wait that the request asked for.
inline constexpr absl::Duration kAnswerGrace = absl::Seconds(5);

// The longest wait to ask for in one polling call. Short polls let a client notice a hung daemon.
inline constexpr absl::Duration kLongestPoll = absl::Seconds(1);

inline absl::Status NoAnswer(absl::Duration waited) {
  return DeadlineExceeded(
      "the daemon did not answer within %s; check whether it is stopped or overloaded",
      FormatSeconds(waited));
}

}  // namespace rdmad::session
