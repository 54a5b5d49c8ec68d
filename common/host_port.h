#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace rdmad {

// A TCP endpoint as users write it: "node-a:7450", "10.0.0.1:7450" or "[::1]:7450".
struct HostPort {
  std::string host;
  uint16_t port = 0;

  static absl::StatusOr<HostPort> Parse(absl::string_view text);
  // From "ipv4:10.0.0.1:7450" or "ipv6:%5B::1%5D:7450", as gRPC names a caller. Otherwise empty.
  static HostPort FromUri(absl::string_view uri);
  std::string ToString() const;
  bool operator==(const HostPort&) const = default;
};

// An IPv4 or IPv6 address with its port.
struct SocketAddress {
  sockaddr_storage storage = {};
  socklen_t size = sizeof(storage);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }

  HostPort ToHostPort() const;
  bool IsLoopback() const;
  bool IsWildcard() const;
};

// Returns at least one address. May block on DNS.
absl::StatusOr<std::vector<SocketAddress>> Resolve(const HostPort& endpoint);

}  // namespace rdmad
