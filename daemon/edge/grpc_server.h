#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/listener.h"
#include "common/poller.h"
#include "daemon/api/node_handle.h"

namespace rdmad::edge {

class TlsFolder;

// A gRPC server whose handlers only post to the node's actors. A call that waits holds no thread.
//
// We accept connections ourselves and hand them to gRPC, because gRPC's own listener stops for good
// when descriptors run out, and cannot check who is calling.
class GrpcServer {
 public:
  // rdmad.v1.Daemon, with the health service and reflection.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> ForClients();

  // rdmad.wire.Peer. `tls` is null for plain text, or else must outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> ForPeers(const TlsFolder* tls);

  // Cancels the calls that are under way. Later answers to them are dropped.
  virtual ~GrpcServer() = default;

  // `node` must outlive the server, and `poller` must stop before the server goes.
  virtual void Start(const api::NodeHandle& node,
                     const std::vector<std::shared_ptr<Listener>>& listeners, Poller& poller) = 0;
};

}  // namespace rdmad::edge
