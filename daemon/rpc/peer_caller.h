#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "daemon/rpc/network.h"
#include "daemon/rpc/peer.h"

namespace rdmad::rpc {

// Raise this whenever daemons of two releases could misunderstand each other. A daemon refuses
// calls that carry a different number.
inline constexpr uint32_t kPeerProtocol = 5;

inline constexpr absl::Duration kPeerCallTimeout = absl::Seconds(10);
inline constexpr absl::Duration kPingTimeout = absl::Seconds(2);

// Makes calls in this node's name. Copies are equivalent. Thread-safe.
class PeerCaller {
 public:
  // Serves a call that this node makes to itself.
  using LoopBack = std::function<void(wire::Request, Reply<wire::Response>)>;

  // `network` must outlive every call.
  PeerCaller(Network& network, wire::Process self, std::string cluster, wire::Encryption encryption,
             LoopBack loop_back);

  const wire::Process& self() const { return self_; }

  // Fails with UNAVAILABLE if another node answers at the peer's address, and with NOT_FOUND if the
  // right node answers but has restarted.
  void Call(const Peer& peer, wire::Request request, Reply<wire::Response> reply,
            absl::Duration timeout = kPeerCallTimeout) const;

  // Succeeds if `peer` itself answers within kPingTimeout. Under TLS, `afresh` uses a new
  // connection, so that the certificates are checked again.
  void Ping(const Peer& peer, Reply<wire::Response> reply, bool afresh = false) const;

 private:
  Network* network_;
  wire::Process self_;
  std::string cluster_;
  wire::Encryption encryption_;
  LoopBack loop_back_;
};

}  // namespace rdmad::rpc
