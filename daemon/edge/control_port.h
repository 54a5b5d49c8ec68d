#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/listener.h"
#include "daemon/config/options.h"

namespace rdmad::edge {

// The sockets behind --listen: one for each address of its host, all on one port. Either wildcard
// address serves both IPv4 and IPv6, as far as the host has them.
struct ControlPort {
  static absl::StatusOr<ControlPort> Open(const config::Options& options);

  uint16_t number = 0;  // The port that was bound, even if port 0 was asked for.
  std::vector<std::shared_ptr<Listener>> listeners;
};

}  // namespace rdmad::edge
