#pragma once

#include <memory>
#include <string>

#include <sys/types.h>
#include "absl/status/statusor.h"
#include "common/listener.h"

namespace rdmad::edge {

// This daemon's ownership of a socket path and of the descriptor socket beside it. It takes over a
// dead daemon's sockets, refuses a live daemon's, and never removes anything but a socket.
class SocketClaim {
 public:
  static absl::StatusOr<std::unique_ptr<SocketClaim>> Make(const std::string& socket_path);

  // Removes both sockets.
  ~SocketClaim();

  const std::shared_ptr<Listener>& rpc_listener() const { return rpc_listener_; }
  const std::shared_ptr<Listener>& descriptor_listener() const { return descriptor_listener_; }

  // Of both sockets.
  absl::Status SetMode(mode_t mode) const;

 private:
  SocketClaim(std::string socket_path, UniqueFd rpc_socket, UniqueFd descriptor_socket);

  const std::string socket_path_;
  const std::shared_ptr<Listener> rpc_listener_;
  const std::shared_ptr<Listener> descriptor_listener_;
};

}  // namespace rdmad::edge
