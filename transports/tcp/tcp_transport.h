#pragma once

#include <memory>

#include "common/host_port.h"
#include "common/listener.h"
#include "transports/tcp/tls.h"
#include "transports/transport.h"

namespace rdmad {

struct TcpOptions {
  HostPort listen;                // Port 0 takes any free one.
  int streams = 4;                // Connections in each channel.
  int threads = 2;                // Shared by all connections, in both directions.
  std::shared_ptr<tcp::Tls> tls;  // For every connection, in both directions. Null for clear text.
  absl::Duration stall_timeout = kDefaultStallTimeout;
  // If set, every connection in either direction must be with a process of this user.
  Listener::OnStranger on_stranger;
};

// Binds the data port at once, so that a clash is an error at start-up.
absl::StatusOr<std::unique_ptr<Transport>> NewTcpTransport(const TcpOptions& options);

}  // namespace rdmad
