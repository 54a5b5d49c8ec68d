#pragma once

#include <string>

#include "daemon/node_context.h"

namespace rdmad {

// The protocols that this release speaks. The newest changes whenever daemons of two releases could
// misunderstand each other. A request must be one that the oldest allows, unless a response from
// that peer has named a newer.
inline constexpr uint32_t kOldestPeerProtocol = 2;
inline constexpr uint32_t kPeerProtocol = 2;

inline constexpr absl::Duration kPeerCallTimeout = absl::Seconds(10);

// A node and the way to it. An empty address means this node, and stays in this process.
struct Peer {
  std::string node;
  std::string address;
};

// Signs `request` as this node's and sends it.
void CallPeer(const NodeContext& context, const std::string& address, wire::Request request,
              Reply<wire::Response> reply, absl::Duration timeout = kPeerCallTimeout);

// Checks who is calling, and posts the request to the actor that serves it. Thread-safe.
void ServePeer(const NodeContext& context, wire::Request request, Reply<wire::Response> reply);

}  // namespace rdmad
