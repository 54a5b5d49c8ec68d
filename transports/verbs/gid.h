#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/host_port.h"

namespace rdmad::verbs {

// An address on the fabric. On RoCE it is an IPv6 address, or an IPv4 one mapped into IPv6.
struct Gid {
  std::array<uint8_t, 16> bytes = {};

  bool IsEmpty() const;
  bool IsIpv4() const;
  bool IsLinkLocal() const;
  std::string ToString() const;
  SocketAddress WithPort(uint16_t port) const;

  // The network that holds this address, as "10.1.0.0/24".
  std::string Subnet(int prefix_bits) const;

  bool operator==(const Gid&) const = default;
};

// One occupied slot of a port's GID table.
struct GidEntry {
  int index = 0;
  Gid gid;
  bool roce_v2 = false;

  // Set if an interface in our network namespace has this address. A container can see other
  // containers' GIDs, but cannot use them.
  std::optional<int> prefix_bits;
  std::string interface;
};

// "3 (RoCE v2, 10.1.0.5), 4 (...)"
std::string ListGids(const std::vector<GidEntry>& table);

// An address of an interface in this network namespace.
struct InterfaceAddress {
  Gid address;
  int prefix_bits = 0;
  std::string interface;
};
std::vector<InterfaceAddress> ListInterfaceAddresses();

// Picks a RoCE port's GID by type and address, never by index: ours before another namespace's,
// routable before link-local, v2 before v1, IPv4 before IPv6.
std::optional<GidEntry> ChooseRoceGid(const std::vector<GidEntry>& table);

}  // namespace rdmad::verbs
