#pragma once

#include <cstdint>
#include <string>

#include "common/status.h"
#include "common/text.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::inline base {

// A local client, from its connection to the descriptor socket until it closes that or dies.
enum class SessionId : uint64_t {};

struct SessionInfo {
  SessionId id = {};
  std::string client;  // For people: "pid 4242".
  uint32_t uid = 0;
};

inline absl::Status NoSuchSession() {
  return Unavailable("the daemon does not know this client's session; connect again");
}

inline absl::Status Draining(const std::string& node) {
  return Unavailable(
      "the daemon on node %s is stopping, and takes no new work; try again when it is back",
      Quote(node));
}

inline void SetFailure(const absl::Status& status, v1::Failure& failure) {
  failure.set_code(static_cast<int>(status.code()));
  failure.set_message(Printable(status.message()));
}

}  // namespace rdmad::inline base
