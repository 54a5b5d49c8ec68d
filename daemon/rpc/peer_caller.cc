#include "daemon/rpc/peer_caller.h"

#include <utility>

#include "common/version.h"

namespace rdmad::rpc {

PeerCaller::PeerCaller(Network& network, wire::Process self, std::string cluster,
                       wire::Encryption encryption, LoopBack loop_back)
    : network_(&network),
      self_(std::move(self)),
      cluster_(std::move(cluster)),
      encryption_(encryption),
      loop_back_(std::move(loop_back)) {}

void PeerCaller::Call(const Peer& peer, wire::Request request, Reply<wire::Response> reply,
                      absl::Duration timeout) const {
  request.set_protocol(kPeerProtocol);
  request.set_release(ReleaseVersion());
  request.set_cluster(cluster_);
  request.set_encryption(encryption_);
  *request.mutable_from() = self_;
  if (peer.is_local()) {
    *request.mutable_to() = self_;
    return loop_back_(std::move(request), std::move(reply));
  }
  request.mutable_to()->set_node(peer.node);
  request.mutable_to()->set_incarnation(peer.incarnation);
  request.set_dialled(peer.address);
  network_->Call(peer.address, std::move(request), timeout, std::move(reply));
}

void PeerCaller::Ping(const Peer& peer, Reply<wire::Response> reply, bool afresh) const {
  wire::Request request;
  request.mutable_ping()->set_afresh(afresh);
  Call(peer, std::move(request), std::move(reply), kPingTimeout);
}

}  // namespace rdmad::rpc
