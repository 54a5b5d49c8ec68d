#pragma once

#include <memory>
#include <string>
#include <vector>

#include "daemon/gpu/proximity.h"
#include "daemon/wire/peer.pb.h"
#include "rdmad/v1/daemon.pb.h"
#include "transports/transport.h"

namespace rdmad::fabric {

// What a device actor last found out about its port.
struct LocalPort {
  std::string transport;
  PortInfo info;
  absl::Status verdict;            // OK once bytes went through it and compared equal (LOUD).
  std::vector<std::string> tried;  // The steps of its self-test, up to any that failed.

  // Set if the port may be tried with peers: it passed its self-test, or only a peer can test it.
  std::shared_ptr<Port> port;
  uint32_t opening = 0;  // How often the port has been reopened, which ends its connections.
  gpu::PortRole role;
  Slice pattern;  // The bytes that readers fetch to test their rails.
};

// Best transport first. A transport that could find no port has one entry that says why.
using LocalPorts = std::vector<LocalPort>;

// A random ID for one link.
enum class LinkId : uint64_t {};

// A proved connection from one of this node's ports to one of a holder's.
struct Rail {
  std::string holder_port;
  std::shared_ptr<Port> port;
  std::shared_ptr<Channel> channel;
  ChannelInfo info;
  uint32_t holder_opening = 0;
};

using RailRef = std::shared_ptr<const Rail>;

// What transfers have shown of a rail.
struct RailUse {
  RailRef rail;
  uint64_t bytes = 0;
  double bytes_per_second = 0;  // Zero until it has been measured.
};

// How to read from one holder now: all the working rails of the best transport that has any, plus
// the crossings of the GPU that the route was requested for.
struct Route {
  std::vector<RailUse> rails;
  v1::Route description;                    // Without its rails and findings.
  std::string address;                      // Of the holder's control port.
  std::vector<std::string> fallback_codes;  // Why each better transport was passed over.
};

}  // namespace rdmad::fabric
