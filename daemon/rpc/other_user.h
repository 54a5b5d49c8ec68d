#pragma once

// Marks the error of a call to a port that another user has. Its code stays UNAVAILABLE, since
// some other peer may still do.

#include "absl/status/status.h"
#include "absl/strings/cord.h"

namespace rdmad::rpc {

inline constexpr const char* kOtherUserPayload = "rdmad/other-user";

inline absl::Status BlameOtherUser(absl::Status error) {
  error.SetPayload(kOtherUserPayload, absl::Cord());
  return error;
}

inline bool IsOtherUsersFault(const absl::Status& error) {
  return error.GetPayload(kOtherUserPayload).has_value();
}

}  // namespace rdmad::rpc
