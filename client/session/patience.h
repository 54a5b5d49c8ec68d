#pragma once

#include "common/status.h"
#include "common/units.h"

namespace rdmad::session {

// How much longer than it was asked to wait the daemon may take to answer.
inline constexpr absl::Duration kAnswerGrace = absl::Seconds(5);

// Asking this often is how a client notices that its daemon has hung.
inline constexpr absl::Duration kLongestPoll = absl::Seconds(1);

inline absl::Status NoAnswer(absl::Duration waited) {
  return DeadlineExceeded(
      "the daemon did not answer within %s; check whether it is stopped or overloaded",
      FormatSeconds(waited));
}

}  // namespace rdmad::session
