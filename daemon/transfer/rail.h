#pragma once

#include <memory>
#include <string>
#include <vector>

#include "daemon/wire/peer.pb.h"
#include "rdmad/v1/daemon.pb.h"
#include "transports/transport.h"

namespace rdmad {

// What a device actor last found out about its port.
struct LocalPort {
  std::string transport;
  std::string name;
  absl::Status verdict;        // OK once bytes went through it and compared equal (LOUD).
  std::shared_ptr<Port> port;  // Null unless the verdict is OK.
  Grant probe;                 // The pattern that readers prove their rails with.
};

// Best transport first. A transport with no port at all has one entry that says why.
using LocalPorts = std::vector<LocalPort>;

// A proved connection from one of this node's ports to one of a holder's.
struct Rail {
  std::string transport;
  std::string holder_port;
  std::shared_ptr<Port> port;
  std::shared_ptr<Channel> channel;
  std::string reason;          // For people: what it is, and why nothing better is used.
  std::string fallback_cause;  // The latter alone. Empty if this is the first choice.
};

using RailRef = std::shared_ptr<const Rail>;

inline v1::Route DescribeRoute(const std::string& node, const Rail& rail) {
  v1::Route route;
  route.set_node(node);
  route.set_transport(rail.transport);
  route.set_reason(rail.reason);
  route.set_fallback_cause(rail.fallback_cause);
  return route;
}

inline void ToWire(RemoteSlice slice, wire::RemoteSlice& message) {
  message.set_address(slice.address);
  message.set_key(slice.key);
}

inline RemoteSlice FromWire(const wire::RemoteSlice& message) {
  return {message.address(), message.key()};
}

}  // namespace rdmad
