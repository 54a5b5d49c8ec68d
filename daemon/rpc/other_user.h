#pragma once

// Marks the error of a call that reached a port of another user's process. The code stays
// UNAVAILABLE, because another peer may still be able to serve the request.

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
