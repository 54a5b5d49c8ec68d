#pragma once

#include <memory>
#include <string>

#include <sys/types.h>
#include "absl/status/statusor.h"
#include "common/unique_fd.h"

namespace rdmad {

// This daemon's ownership of a socket path and of the descriptor socket beside it. It takes over
// what a dead daemon left, refuses a live one's, and never removes anything but a socket.
class SocketClaim {
 public:
  static absl::StatusOr<std::unique_ptr<SocketClaim>> Make(const std::string& socket_path);

  // Removes both sockets.
  ~SocketClaim();

  int descriptor_listener() const { return listener_.get(); }

  // Of both sockets, once both exist.
  absl::Status SetMode(mode_t mode) const;

 private:
  SocketClaim(std::string socket_path, UniqueFd listener);

  const std::string socket_path_;
  const UniqueFd listener_;
};

}  // namespace rdmad
