#pragma once

#include "daemon/network/peer.h"
#include "daemon/node_context.h"

namespace rdmad {

// The protocols that this release speaks. The newest changes whenever daemons of two releases could
// misunderstand each other. A request must be one that the oldest allows, unless a response from
// that peer has named a newer.
inline constexpr uint32_t kOldestPeerProtocol = 3;
inline constexpr uint32_t kPeerProtocol = 3;

inline constexpr absl::Duration kPeerCallTimeout = absl::Seconds(10);

// Sends `request` as this node's, for `peer`. Fails with UNAVAILABLE if another node answers at its
// address, and with NOT_FOUND if another life of that node does.
void CallPeer(const NodeContext& context, const Peer& peer, wire::Request request,
              Reply<wire::Response> reply, absl::Duration timeout = kPeerCallTimeout);

// Succeeds if `peer` itself answers, and soon.
void PingPeer(const NodeContext& context, const Peer& peer, Reply<wire::Response> reply,
              bool afresh = false);
inline constexpr absl::Duration kPingTimeout = absl::Seconds(2);

// Checks who is calling, and for whom, and posts the request to the actor that serves it.
// Thread-safe.
void ServePeer(const NodeContext& context, wire::Request request, Reply<wire::Response> reply);

}  // namespace rdmad
