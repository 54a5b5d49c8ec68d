#pragma once

#include <cstdint>
#include <string>

#include "daemon/wire/peer.pb.h"

namespace rdmad::rpc {

// Whether both name the same node, with no restart of its daemon in between.
inline bool IsSameProcess(const wire::Process& a, const wire::Process& b) {
  return a.node() == b.node() && a.incarnation() == b.incarnation();
}

// Whom a call is for, and where to find it. Any other daemon at that address refuses the call.
struct Peer {
  std::string node;          // Empty for whichever daemon is there, as when a user gives HOST:PORT.
  std::string address;       // Empty for this daemon. Such a call stays in the process.
  uint64_t incarnation = 0;  // Zero accepts any incarnation of the node.

  static Peer Of(const wire::Process& process, const std::string& address) {
    return {process.node(), address, process.incarnation()};
  }
  static Peer Of(const wire::Member& member) { return Of(member.process(), member.address()); }

  bool is_local() const { return address.empty(); }
  bool operator==(const Peer&) const = default;
};

}  // namespace rdmad::rpc
